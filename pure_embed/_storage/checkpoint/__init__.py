"""Checkpoints: a safetensors file whose metadata describes the nest in JSON. docs/formats.md has the format."""

from .reading import load
from .writing import save

__all__ = ["load", "save"]
