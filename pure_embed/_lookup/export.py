"""`lookup` in torch's own operators, so that an exported model runs where this library is not installed.

It keeps to those that also convert to ONNX, and that ONNX Runtime gets right for repeated indices.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from pure_embed_kernels.call.layout import Pooling
from pure_embed_kernels.private_torch import pytree
from pure_embed_kernels.private_torch.operators import assert_in_graph, assume
from pure_embed_kernels.private_torch.transforms import is_batched, is_under_vmap
from pure_embed_kernels.reference.bags import bag_numbers
from pure_embed_kernels.rules.builtin import RENORM_EPS, limit_norm

from .._base.pytrees import PyTree
from .._base.tracing import is_tracing_vmap, static
from .._ids.containers import Bags, FeatureIds, check_bags
from .._ids.packed_tensors import bags_of
from .._tables.config import Table
from .._tables.spec import SPECS
from .._tables.state import Embeddings

_LENGTH_POWERS = {Pooling.MEAN: 1, Pooling.SQRTN: 0.5}


@static
def require_whole(spec_key: str) -> None:
    SPECS[spec_key].require_whole("exported")


@static
def _is_of_plain_floats(spec_key: str, table: str) -> bool:
    group = SPECS[spec_key].group_of(table)
    return not (group.layout.rows.bits or group.layout.keying or group.usage.read)


@static
def _table_of(spec_key: str, feature: str) -> str:
    return SPECS[spec_key].feature(feature).table


@static
def _quoted(name: str) -> str:
    """Returns `ascii(name)`, which the tracer of torch 2.11 cannot follow."""
    return ascii(name)


def is_portable(emb: Embeddings, table: str) -> bool:
    """Returns whether torch's operators are to read this table in an exported program.

    A state that the program takes or makes may be updated. That costs only the touched rows if our operators read it,
    so such a state is not portable.
    """
    return _is_of_plain_floats(emb._key, table) and (emb._spec.is_frozen or emb._is_a_constant_of_an_export())


def can_check(ids: PyTree) -> bool:
    """Returns whether `checked` can refuse these ids. Under vmap, no operator of torch can refuse one member's."""
    leaves = pytree.tree_leaves(ids)
    if not leaves or not is_tracing_vmap():
        return True
    return not is_dynamo_compiling() and not any(map(is_batched, leaves))


def can_look_up(emb: Embeddings, ids: Mapping[str, FeatureIds]) -> bool:
    """Returns whether `lookup` below can serve."""
    if not can_check(dict(ids)):
        return False
    return all([is_portable(emb, _table_of(emb._key, feature)) for feature in ids])  # noqa: C419


def lookup(emb: Embeddings, ids: Mapping[str, FeatureIds]) -> dict[str, Tensor]:
    result = {}
    for name, given in ids.items():
        feature = emb._spec.features[name]
        pooling = Pooling.named(feature.pooling)
        bags = bags_of(given, feature.ignore_weights)
        check_bags(name, pooling, bags, emb.device)
        pool = _pool_even_bags if bags.offsets is None else _pool_jagged_bags
        result[name] = pool(name, pooling, emb.table(feature.table), emb._spec.tables[feature.table], bags)
    return result


def as_read(rows: Tensor, table: Table) -> Tensor:
    """Returns stored rows as a lookup sees them: in the dtype that it computes in, and limited to `max_norm`."""
    rows = rows.to(torch.promote_types(table.dtype, torch.float32))
    return rows if table.max_norm is None else limit_norm(rows, table.max_norm, RENORM_EPS)


def checked(value: Tensor, faults: Tensor, message: str) -> Tensor:
    """Returns the int64 tensor `value` unchanged, but makes the program raise if any of `faults` is true.

    The check has a branch of its own, because a failure inside one of Inductor's parallel loops ends the process.
    """

    def fail(count: Tensor) -> tuple[Tensor]:
        assert_in_graph(count == 0, message)
        return (torch.zeros_like(count).index_select(0, count),)  # ONNX has no assertions, but this is out of range

    def succeed(count: Tensor) -> tuple[Tensor]:
        return (torch.zeros_like(count),)

    count = faults.long().sum().reshape(1)
    if not is_dynamo_compiling() and is_under_vmap():
        # Under vmap, torch cannot branch on what the members share. It checks a Python number outside its loops too.
        number = count.item()
        assume(number < 1)
        zero = torch.zeros_like(count).index_select(0, torch.full_like(count, number))
    else:
        (zero,) = torch.ops.higher_order.cond(count > 0, fail, succeed, (count,))  # `torch.cond` would start a tracer
    return value + zero.reshape(())


def checked_bag_numbers(offsets: Tensor, values: Tensor, owner: str) -> Tensor:
    """Returns the bag of each value. Those past the last offset get the number of bags."""
    offsets, count = offsets.long(), values.shape[0]
    ends = torch.cat([offsets[1:], offsets.new_full((1,), count)])
    offsets = checked(offsets, (ends < offsets) | (offsets[:1] != 0), f"{owner} has bad offsets.")
    return bag_numbers(offsets, count)


def _rows(name: str, stored: Tensor, table: Table, ids: Tensor, present: Tensor) -> tuple[Tensor, Tensor]:
    """Returns a row for each id, and whether that id counts. An id that does not count gets an arbitrary row."""
    ids = ids.long()
    if table.padding_id is not None:
        present = present & (ids != table.padding_id)
    usable = present & (ids >= 0) & (ids < table.rows)
    numbers = torch.where(usable, ids, 0)
    if table.bad_ids == "raise":
        numbers = checked(
            numbers, present & ~usable, f"Feature {_quoted(name)} has an id outside the range [0, {table.rows})."
        )
    stored = stored if table.rows else stored.new_zeros(1, table.dim)
    return as_read(torch.nn.functional.embedding(numbers, stored), table), usable.unsqueeze(-1)


def _pool_even_bags(name: str, pooling: Pooling, stored: Tensor, table: Table, bags: Bags) -> Tensor:
    rows, usable = _rows(name, stored, table, bags.values, torch.ones_like(bags.values, dtype=torch.bool))
    if pooling is Pooling.NONE or bags.values.dim() == 1:
        return torch.where(usable, rows, 0)
    lengths = usable.long().sum(1)
    if pooling is Pooling.MAX:
        # Each bag gets one more row, because a maximum of no rows is an error.
        candidates = torch.nn.functional.pad(torch.where(usable, rows, -math.inf), (0, 0, 0, 1), value=-math.inf)
        return torch.where(lengths > 0, candidates.amax(1), 0)
    # The sum is in float64, so that long bags do not drift.
    return _divided(torch.where(usable, rows, 0).double().sum(1), lengths, pooling).to(rows.dtype)


def _pool_jagged_bags(name: str, pooling: Pooling, stored: Tensor, table: Table, bags: Bags) -> Tensor:
    assert bags.offsets is not None
    count = bags.offsets.shape[0] - 1
    bag = checked_bag_numbers(bags.offsets, bags.values, f"Feature {_quoted(name)}")
    rows, usable = _rows(name, stored, table, bags.values, present=bag < count)
    if bags.weights is not None:
        rows = rows * bags.weights.to(rows.dtype).unsqueeze(-1)
    if pooling is Pooling.NONE:
        return torch.where(usable, rows, 0)
    # What counts for nothing goes to a spare bag at the end.
    bag = torch.where(usable, bag.unsqueeze(-1), count)
    lengths = bag.new_zeros(count + 1, 1).scatter_add(0, bag, torch.ones_like(bag))
    if pooling is Pooling.MAX:
        peaks = rows.new_full((count + 1, table.dim), -math.inf).scatter_reduce(0, bag.expand_as(rows), rows, "amax")
        return torch.where(lengths > 0, peaks, 0)[:-1]
    zeros = rows.new_zeros(count + 1, table.dim, dtype=torch.float64)
    totals = zeros.scatter_add(0, bag.expand_as(rows), rows.double())
    return _divided(totals, lengths, pooling)[:-1].to(rows.dtype)


def _divided(totals: Tensor, lengths: Tensor, pooling: Pooling) -> Tensor:
    if pooling not in _LENGTH_POWERS:
        return totals
    return totals / lengths.clamp(min=1).double() ** _LENGTH_POWERS[pooling]
