"""Ratings for notebooks and experiments."""

from __future__ import annotations

from pathlib import Path

from ._ratings_data import Ratings, read, synthetic

__all__ = ["load_ratings"]


def load_ratings(path: str | Path | None = None) -> Ratings:
    """The tensors `(user, item, rating)`, with ids numbered from 0: from a file, or else seeded synthetic ones."""
    return synthetic() if path is None else read(path)
