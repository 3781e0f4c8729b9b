"""Differentiates one step by the rows that it reads, and not by whole tables.

The step runs twice, on stand-ins for its buffers. The first run calls the kernels, and saves the *residuals*: which
rows each call named, and what they held. The second has only those, and autograd follows it on the reference path.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from pure_embed_kernels.call.layout import Layout
from pure_embed_kernels.call.layout_json import encode
from pure_embed_kernels.call.operands import Fetched, Operands, split
from pure_embed_kernels.call.row_format import USED
from pure_embed_kernels.keyed import differentiable
from pure_embed_kernels.operators import ops
from pure_embed_kernels.operators.sparse_rows import leaders, locate_in_graph
from pure_embed_kernels.private_torch.transforms import is_batched, is_plain_eager, without_transforms
from pure_embed_kernels.reference import step
from pure_embed_kernels.reference.locate import Located

from .._history import update_buffers
from .._lookup.dispatch import StandIn
from .._tables.call_plan import revision

T = TypeVar("T")


class Read(NamedTuple):
    rows: Tensor  # for each position, or a negative number where it has none
    values: Tensor


class Write(NamedTuple):
    rows: Tensor  # for each position that leads its row, and else -1
    values: Tensor | None  # only the second run has them


class Residuals(NamedTuple):
    indices: list[list[Tensor]]  # the integers that the second run needs, in the order in which it asks for them
    reads: list[list[Read]]  # for each input of the step


@dataclasses.dataclass(frozen=True, eq=False)
class BufferVersion(StandIn):
    """One of the step's inputs after some of its updates.

    It travels in `Operands`, whose buffers are declared as tensors. So this module types each buffer as `Any`.
    """

    reference: _StepRun
    source: int  # the index of that input
    tensor: Tensor | None  # only the first run has it
    writes: tuple[Write, ...] = ()


class _StepRun:
    """What both runs share. They make the same calls in the same order, so a residual serves the same calls in each."""

    def __init__(self) -> None:
        self.known: dict[Hashable, Any] = {}
        self.calls: list[Operands] = []  # kept alive, so that no `id` in a key of `known` is used again

    def _once(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self.known:
            self.known[key] = make()
        return self.known[key]

    def _fetch(self, call: Operands, buffer_count: int) -> tuple[Fetched, Located]:
        """Reads the rows that a call names from its first `buffer_count` buffers."""
        group = call.group
        self.calls.append(call)
        key = id(call.ids), group.features, group.keying, group.keying and call.index
        located = self._once(key, lambda: self._locate(call))
        values = []
        for buffer_index, buffer in enumerate(call.buffers[:buffer_count]):
            read = self._once((key, buffer), functools.partial(self._read, call, located, buffer_index))
            values.append(self._as_written(buffer, read))
        return Fetched(group, (), values, call.counters, call.hyper, call.ids, call.weights), located

    def _fetch_learned(self, call: Operands) -> tuple[Fetched, Located]:
        return self._fetch(call, buffer_count=len(call.group.rows.learned))

    def _fetch_for_sums(self, call: Operands) -> tuple[Fetched, Located]:
        """Only max pooling needs the rows in order to share a bag's gradient out."""
        return self._fetch_learned(call) if call.group.has_max else self._fetch(call, buffer_count=0)

    def _sums(self, layout: Layout, calls: list[Operands], grads: Sequence[Tensor], squares: bool) -> list[Tensor]:
        return [
            result
            for call, spans in zip(calls, layout.spans, strict=True)
            for result in step.row_sums(*self._fetch_for_sums(call), grads[spans.grads], squares)
        ]

    def _locate(self, call: Operands) -> Located:
        raise NotImplementedError

    def _read(self, call: Operands, located: Located, buffer_index: int) -> Read:
        raise NotImplementedError

    def _as_written(self, buffer: Any, read: Read) -> Tensor:
        return read.values


def _tensors(buffers: Sequence[Any]) -> list[Tensor]:
    return [buffer.tensor for buffer in buffers]


def _on_tensors(call: Operands) -> Operands:
    return dataclasses.replace(call, buffers=_tensors(call.buffers))


def _without_faults(fields: Sequence[Tensor]) -> Located:
    """Returns located ids with no faults, because the kernels have reported any."""
    row, bag, feature, weight = fields
    return Located(row, bag, feature, weight, faults=row[:0])


def _saved(tensor: Tensor) -> Tensor:
    if is_batched(tensor):
        raise ValueError("A residual cannot leave a vmap.")
    return without_transforms(tensor)


class Saving(_StepRun):
    """The first run, which calls the kernels and saves residuals."""

    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.residuals = Residuals([], [[] for _ in range(inputs)])

    def _save(self, *indices: Tensor) -> list[Tensor]:
        self.residuals.indices.append(list(map(_saved, indices)))
        return self.residuals.indices[-1]

    def _locate(self, call: Operands) -> Located:
        if call.group.sharding or USED in call.group.rows.buffers:
            raise ValueError("The rows of a sharded or an evicting table do not stay in one place.")
        located = _without_faults(locate_in_graph(call))
        if call.group.keying:
            located = differentiable.with_found_rows(_on_tensors(call), located)
        return _without_faults(self._save(located.row, located.bag, located.feature, located.weight))

    def _read(self, call: Operands, located: Located, buffer_index: int) -> Read:
        plain = _on_tensors(call)
        if call.group.keying:
            plain = differentiable.with_temporary_rows(plain, located, plain.buffers)
        read = Read(located.row, _saved(step.stored(plain, buffer_index, located)))
        self.residuals.reads[call.buffers[buffer_index].source].append(read)  # type: ignore[attr-defined]
        return read

    def lookup(
        self, layout: Layout, buffers: Sequence[Any], operands: list[Tensor], counters: Tensor, bags: list[int]
    ) -> list[Tensor]:
        for call in split(layout, buffers, operands, counters):
            self._fetch_learned(call)
        return ops.lookup(encode(layout, revision()), _tensors(buffers), operands, counters, bags)

    def update(
        self,
        layout: Layout,
        buffers: Sequence[Any],
        operands: list[Tensor],
        counters: Tensor,
        grads: list[Tensor],
        where: Tensor | None,
    ) -> list[BufferVersion | Tensor]:
        calls = split(layout, buffers, operands, counters)
        before = [self._fetch_learned(call)[1] for call in calls]
        arguments = _tensors(buffers), operands, counters, grads, where
        if is_plain_eager():
            *tensors, counters = update_buffers.update(layout, *arguments)
        else:
            *tensors, counters = ops.update(encode(layout, revision()), *arguments)
        results = []
        for old, new, located in zip(calls, split(layout, tensors, operands, counters), before, strict=True):
            if new.group.keying:
                located = differentiable.with_found_rows(new, located)
            (leader,) = leaders(step.written_rows(new, located, where))
            _, rows = self._save(leader, torch.where(step.is_leader(leader), located.row, -1))
            results += [
                _after_write(buffer, Write(rows, None), tensor)
                for buffer, tensor in zip(old.buffers, new.buffers, strict=True)
            ]
        self._save(counters)
        return [*results, counters]

    def row_sums(
        self,
        layout: Layout,
        buffers: Sequence[Any],
        operands: list[Tensor],
        counters: Tensor,
        grads: list[Tensor],
        squares: bool,
    ) -> list[Tensor]:
        by_reference = self._sums(layout, split(layout, buffers, operands, counters), grads, squares)
        *by_kernels, counters = ops.row_sums(
            encode(layout, revision()), _tensors(buffers), operands, counters, grads, squares
        )
        self._save(counters)
        # The two ways put a row's sum at different positions, which matters unless the sums are only added up.
        return [*(by_kernels if squares else by_reference), counters]


def _after_write(buffer: Any, write: Write, tensor: Tensor | None) -> BufferVersion:
    return dataclasses.replace(buffer, tensor=tensor, writes=(*buffer.writes, write))


class Restoring(_StepRun):
    """The second run, which computes from the residuals alone."""

    def __init__(self, residuals: Residuals) -> None:
        super().__init__()
        self.indices = iter(residuals.indices)
        self.reads: list[Iterator[Read]] = list(map(iter, residuals.reads))

    def _locate(self, call: Operands) -> Located:
        return _without_faults(next(self.indices))

    def _read(self, call: Operands, located: Located, buffer_index: int) -> Read:
        return next(self.reads[call.buffers[buffer_index].source])  # type: ignore[attr-defined]

    def _as_written(self, buffer: Any, read: Read) -> Tensor:
        """Rows that this step has written have the values that were read, but their gradient goes to the write."""
        values = read.values
        for write in buffer.writes:
            rows, order = write.rows.sort()
            match = torch.searchsorted(rows, read.rows).clamp(max=rows.shape[0] - 1)
            is_written = (read.rows >= 0) & (rows[match] == read.rows)
            written = write.values.gather(0, order[match].unsqueeze(-1).expand_as(values))
            values = torch.where(is_written.unsqueeze(-1), read.values.detach() + (written - written.detach()), values)
        return values

    def lookup(
        self, layout: Layout, buffers: Sequence[Any], operands: list[Tensor], counters: Tensor, bags: list[int]
    ) -> list[Tensor]:
        calls = split(layout, buffers, operands, counters)
        return [step.lookup(*self._fetch_learned(call), count) for call, count in zip(calls, bags, strict=True)]

    def update(
        self,
        layout: Layout,
        buffers: Sequence[Any],
        operands: list[Tensor],
        counters: Tensor,
        grads: list[Tensor],
        where: Tensor | None,
    ) -> list[BufferVersion | Tensor]:
        calls = split(layout, buffers, operands, counters)
        before = [self._fetch_learned(call) for call in calls]
        results: list[BufferVersion] = []
        for call, (fetched, located), spans in zip(calls, before, layout.spans, strict=True):
            leader, rows = next(self.indices)
            new = step.updated_rows(fetched, located, leader, grads[spans.grads])
            for buffer, values, old in zip(call.buffers, new, fetched.buffers, strict=False):
                results.append(_after_write(buffer, Write(rows, values.expand_as(old)), None))
            results += [
                _after_write(buffer, Write(rows, None), None) for buffer in call.buffers[len(fetched.buffers) :]
            ]
        return [*results, *next(self.indices)]

    def row_sums(
        self,
        layout: Layout,
        buffers: Sequence[Any],
        operands: list[Tensor],
        counters: Tensor,
        grads: list[Tensor],
        squares: bool,
    ) -> list[Tensor]:
        return [*self._sums(layout, split(layout, buffers, operands, counters), grads, squares), *next(self.indices)]
