"""Saves and loads checkpoints. One is a safetensors file whose metadata describes the nest; see docs/formats.md."""
