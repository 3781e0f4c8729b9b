"""A back end for tables that lie across ranks. It routes ids to the shards, where the device's own kernels run."""

from .lookup import lookup
from .update import Update

__all__ = ["Update", "lookup"]
