"""The order of a state's counters, and the function that counts a step in them.

They are the step, the seed, the key counts of each keyed table, the faults of each feature, and three more at the end.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from torch import Tensor

from ..memory.streams import SharedConstant
from .vmap_axes import Members

STEP, SEED, FIRST_COUNT = range(3)
# Counted from the start of a feature's faults.
BAD_IDS, WORST_ID, BAD_OFFSETS, FAULTS_WIDTH = range(4)
# Counted from the end: the steps skipped since the last update, an unused one, and what tells a sweep's members apart.
SKIPPED_STEPS, _UNUSED, SWEEP_MARK = range(-3, 0)


def step_counter(like: Tensor, where: Tensor | None, members: Members) -> Callable[[Tensor, Tensor | None], Tensor]:
    """Returns the function that makes new counters for each member, with the step counted, in calls like this one."""
    one_step = _one_step(like.shape[-1]).on(like.device)
    if where is None and like.shape[:-1] == members and like.is_contiguous():
        return lambda counters, _: counters + one_step

    def count_step(counters: Tensor, where: Tensor | None) -> Tensor:
        result = counters + (one_step if where is None else one_step * where.unsqueeze(-1))
        return result.expand(*members, -1).contiguous() if members else result

    return count_step


@functools.lru_cache(maxsize=256)
def _one_step(count: int) -> SharedConstant:
    return SharedConstant([int(index == STEP) for index in range(count)])
