"""Ratings for notebooks and experiments."""

from __future__ import annotations

from pathlib import Path

from ._ratings_data import Ratings, read, synthetic

__all__ = ["load_ratings"]


def load_ratings(path: str | Path | None = None) -> Ratings:
    """The tensors `(user, item, rating)`, with ids numbered from 0: from a file, or else seeded synthetic ones.

    Args:
        path: A file as the ratings example reads it.

    Returns:
        Three flat tensors of one length.

    Example:
        >>> from pure_embed.examples.data import load_ratings
        >>> user, item, rating = load_ratings()
        >>> rating.shape
        torch.Size([30000])
    """
    return synthetic() if path is None else read(path)
