"""The rows that shards answer with for ids that travelled singly. They are a small table, which plain kernels pool."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from ..back_ends import device_backend
from ..call.counters import FIRST_COUNT
from ..call.keying import PADDING
from ..call.layout import FeatureLayout, Group, Pooling, TableLayout
from ..call.operands import Operands
from ..call.rows import BufferFormat, RowFormat, summary
from ..memory import recycled
from .routing import ById


@functools.lru_cache(maxsize=256)
def _group(dim: int, dtype: torch.dtype, poolings: tuple[Pooling, ...], rows: int) -> Group:
    """Its rule stores a row's summed gradient."""
    form = summary(RowFormat(dim, (BufferFormat("weights", dtype, wide=True),)), squares=False)
    features = tuple(FeatureLayout("answers", 0, pooling, PADDING, FIRST_COUNT) for pooling in poolings)
    return Group(form, 1, (TableLayout("answers", 0, rows, skip_bad_ids=True, salt=0),), features)


def _call_on(answers: Tensor, call: Operands, by_id: ById) -> Operands:
    poolings = tuple(call.group.features[i].pooling for i in by_id.features)
    rows = 1 << len(answers).bit_length()  # so that few groups serve all batches. No id is past the answers
    group = _group(answers.shape[1], answers.dtype, poolings, rows)
    return Operands(group, (), [answers], call.counters, call.hyper.new_zeros(1, 1), by_id.ids, by_id.weights)


def pooled(answers: Tensor, call: Operands, by_id: ById, outputs: Sequence[int]) -> Sequence[Tensor]:
    """For each feature of `by_id`, which has so many output rows."""
    own = _call_on(answers, call, by_id)
    out = recycled((sum(outputs), answers.shape[1]), answers.dtype, answers.device)
    device_backend(own.group, out.device).bind_lookup(own, len(out))(out, *own.tensors)
    return out.split(list(outputs))


def summed(answers: Tensor, call: Operands, by_id: ById, grads: Sequence[Tensor]) -> Tensor:
    """Writes each answer's gradient over it. Only max pooling reads the answers first."""
    own = _call_on(answers, call, by_id)
    prepare = device_backend(own.group, answers.device).bind_update(own, grads)
    prepare(grads, None, call.counters.clone(), *own.tensors).write([answers], None)
    return answers
