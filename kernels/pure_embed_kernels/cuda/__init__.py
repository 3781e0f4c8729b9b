"""Triton kernels. Nothing here waits for the device, so bad ids are masked and counted, not raised."""

from .lookup import lookup
from .update import Update

__all__ = ["Update", "lookup"]
