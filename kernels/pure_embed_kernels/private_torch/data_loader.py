"""Reaches the table by which a `DataLoader` joins examples."""

from __future__ import annotations

from collections.abc import Callable

import torch


def collate_with(cls: type, collate: Callable[..., object]) -> None:
    """Has a `DataLoader` join examples of this class with `collate`. torch documents this private dict."""
    torch.utils.data._utils.collate.default_collate_fn_map[cls] = collate
