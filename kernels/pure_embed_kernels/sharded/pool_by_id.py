"""Pools the answers to ids that travelled singly. They form a small table, on which the plain kernels run."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from torch import Tensor

from ..call.counters import FIRST_COUNT
from ..call.key_index import PADDING
from ..call.layout import Group, TableLayout
from ..call.operands import Operands, bags_in
from ..call.row_format import BufferFormat, RowFormat, summary
from ..devices import device_backend
from .routing import ById


@functools.lru_cache(maxsize=256)
def _group(routed: Group, features: tuple[int, ...], rows: int) -> Group:
    """Returns the group of a table of answers.

    Its rule stores a row's summed gradient. Joined rows lie in the same columns as in the `routed` call.
    """
    weights = BufferFormat("weights", routed.rows.compute_dtype, wide=True)
    on_answers = [
        routed.features[i]._replace(name="answers", table=0, padding_id=PADDING, counter=FIRST_COUNT) for i in features
    ]
    return Group(
        rows=summary(RowFormat(routed.rows.dim, (weights,)), squares=False),
        hyper_count=1,
        tables=(TableLayout("answers", 0, rows, skip_bad_ids=True, salt=0),),
        features=tuple(on_answers),
        joined_width=routed.joined_width,
    )


def _call_on(answers: Tensor, call: Operands, by_id: ById) -> Operands:
    rows = 1 << len(answers).bit_length()  # so that few groups serve all batches. No id is past the answers
    group = _group(call.group, tuple(by_id.features), rows)
    return Operands(group, (), [answers], call.counters, call.hyper.new_zeros(1, 1), by_id.ids, by_id.weights)


def pool(answers: Tensor, call: Operands, by_id: ById, out: Tensor) -> None:
    """Writes the rows of the features of `by_id`: into their columns of a joined output, or else end to end."""
    local = _call_on(answers, call, by_id)
    device_backend(local.group, out.device).bind_lookup(local, bags_in(local.group, [out]))(out, *local.tensors)


def summed(answers: Tensor, call: Operands, by_id: ById, grads: Sequence[Tensor]) -> Tensor:
    """Writes each answer's gradient over it. Only max pooling reads the answers first."""
    local = _call_on(answers, call, by_id)
    if not call.group.joined_width:
        grads = [grads[i] for i in by_id.features]
    prepare = device_backend(local.group, answers.device).bind_update(local, grads)
    prepare(grads, None, call.counters.clone(), *local.tensors).write([answers], None)
    return answers
