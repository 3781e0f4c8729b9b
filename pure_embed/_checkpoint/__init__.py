"""Checkpoints: a safetensors file whose metadata describes the nest in JSON. docs/formats.md has the format."""
