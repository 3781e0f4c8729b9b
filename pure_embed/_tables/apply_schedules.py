"""Applies the schedules of a state's learning rates."""

from __future__ import annotations

import torch
from torch import Tensor

from pure_embed_kernels.call.counters import STEP

from .._base.tracing import opaque, static
from .._optim.algorithm import Algorithm, is_user_schedule, schedule_factor
from .spec import SPECS
from .state import Embeddings


def scheduled(emb: Embeddings, updating: bool) -> Embeddings:
    """Returns `emb` with the learning rates of the coming update, for use in one call.

    A lookup needs them only for the groups whose rows it reads through a rule.
    """
    if not emb._spec.has_schedules:
        return emb
    groups = _scheduled_groups(emb._key, updating)
    if not groups or emb._counters.dim() != 1:
        return emb
    hyper = list(emb._hyper)
    for index, is_users_schedule in groups:
        # A user's schedule is called here, where the tracer sees it and guards what it reads.
        factor = schedule_factor(emb._spec.schedules[index], emb._counters[STEP]) if is_users_schedule else None
        hyper[index] = _with_rate(emb._key, index, hyper[index], emb._counters, factor)
    return Embeddings(emb._spec, emb._buffers, tuple(hyper), emb._counters)


@static
def _scheduled_groups(spec_key: str, updating: bool) -> tuple[tuple[int, bool], ...]:
    """Returns the index of each group that needs its schedule, and whether a user wrote that schedule."""
    spec = SPECS[spec_key]
    needed = [index for index in spec.schedules if updating or spec.groups[index].usage.read]
    return tuple((index, is_user_schedule(spec.schedules[index])) for index in needed)


@opaque
def _with_rate(spec_key: str, index: int, hyper: Tensor, counters: Tensor, factor: Tensor | None) -> Tensor:
    spec = SPECS[spec_key]
    algorithm = spec.groups[index].usage
    assert isinstance(algorithm, Algorithm)
    if factor is None:
        factor = schedule_factor(spec.schedules[index], counters[STEP])
    is_rate = torch.arange(hyper.shape[-1], device=hyper.device) == algorithm.column("lr")
    return hyper * torch.where(is_rate, factor, 1)
