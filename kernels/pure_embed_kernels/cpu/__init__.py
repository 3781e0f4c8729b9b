"""Numba kernels."""

from .lookup import lookup
from .update import Update

__all__ = ["Update", "lookup"]
