"""The operator that checks the chances of a `multinomial`, as torch does.

A compiled assertion would throw inside Inductor's threads, which ends the process.
"""

from __future__ import annotations

import torch
from torch import Tensor

from .library import define
from .torch_private import assert_in_graph

_BAD_CHANCES = (
    "invalid multinomial distribution: a chance is negative, infinite or NaN, or all the chances of a row are zero."
)


def _checked_chances(chances: Tensor) -> list[Tensor]:
    """Returns a copy, so that whatever uses that comes after the check. A GPU asserts without being waited for."""
    least, greatest = chances.aminmax(dim=-1)
    assert_in_graph(((least >= 0) & (greatest > 0) & greatest.isfinite()).all(), _BAD_CHANCES)
    return [chances.clone()]


checked_chances = define(
    "checked_chances", "Tensor chances", _checked_chances, lambda chances: [torch.empty_like(chances)]
)
