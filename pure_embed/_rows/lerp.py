"""Averages the weights of two states."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor

from pure_embed_kernels import noise
from pure_embed_kernels.call.named_buffers import WEIGHTS
from pure_embed_kernels.memory.allocation import allocate_beside
from pure_embed_kernels.memory.placement import place_of, read_ahead
from pure_embed_kernels.private_torch.transforms import is_plain_eager, is_tracked
from pure_embed_kernels.reference.quantized import dequantize, quantize

from .._base.errors import described
from .._base.numbers import as_number, traceable
from .._base.torch_modes import never_in_inference_mode
from .._base.tracing import opaque
from .._dense.rounding import HALF_DTYPES, rounded_at_random
from .._dense.state import Dense, require_dense
from .._history.pickling import pinned_alias
from .._tables.allocate import stretches
from .._tables.spec import SPECS, Spec, TableGroup
from .._tables.state import Embeddings, embeddings_in, embeddings_of
from .._tables.write_rows import stamps_beside
from .._training.train_state import TrainState

State = TypeVar("State", bound=Embeddings | Dense | TrainState)
_Noise: TypeAlias = Callable[[Tensor], Tensor]  # takes row indices, and gives a number for each element
_SALT = noise.salt("the rounding of lerp")


def lerp(a: State, b: State, weight: float | Tensor) -> State:
    """A state with the weights `a + weight * (b - a)`. All else is `b`'s: slots, counters, hyperparameters and `extra`.

    It reads every row, so it costs O(table). Half precision rounds as in a step, so a slow average still moves.

    Args:
        a: A state, such as the average so far.
        b: One with the same tables, parameters and kinds of optimizer.
        weight: 0 gives the weights of `a`, and 1 those of `b`. For stacks, it may have a value for each member.

    Returns:
        A new state.

    Example:
        >>> a, b = (pe.dense.init(torch.tensor(value), pe.sgd()) for value in (0.0, 8.0))
        >>> pe.lerp(a, b, 0.25).params
        tensor(2.)
    """
    for emb in embeddings_in((a, b)):
        embeddings_of(emb)  # This refuses the state that a loss is given.
    if type(a) is not type(b) or not isinstance(b, (Embeddings, Dense, TrainState)):
        raise TypeError(f"lerp takes two states of one kind, not {described(a)} and {described(b)}.")
    return _lerp_states(a, b, traceable(weight))


def _lerp_states(a: Any, b: Any, weight: object) -> Any:
    if isinstance(b, TrainState):
        _require_alike((a.dense is None) == (b.dense is None))
        dense = None if b.dense is None else _lerp_states(a.dense, b.dense, weight)
        return b.replace(embeddings=_lerp_states(a.embeddings, b.embeddings, weight), dense=dense)
    if isinstance(b, Dense):
        require_dense(a)
        require_dense(b)
    _require_alike(a._key == b._key and a.step.shape == b.step.shape and a.step.device == b.step.device)
    if isinstance(b, Dense):
        params = _parameters_between(a._buffers[0], b._buffers[0], weight, b._step)
        return Dense(b._spec, (tuple(params), *b._buffers[1:]), b._hyper, b._step)
    buffers = _tables_between(b._key, a._buffers, b._buffers, weight, b.step)
    return Embeddings(b._spec, tuple(buffers), b._hyper, b._counters)


def _require_alike(condition: bool) -> None:
    if not condition:
        raise ValueError("These states differ in their tables, features, parameters, optimizer, members or device.")


@opaque
@never_in_inference_mode
def _tables_between(key: str, a: Sequence[Tensor], b: Sequence[Tensor], weight: object, step: Tensor) -> list[Tensor]:
    buffers = list(b)
    for group in SPECS[key].groups:
        name, weights_index = group.layout.tables[0].name, group.position(WEIGHTS)
        if group.usage.read:
            raise ValueError(f"Table {name!r} has global decay, which its stored rows lag behind. Freeze both first.")
        if group.layout.keying:
            raise ValueError(f"Table {name!r} is keyed, and two states need not have the same keys. See pe.with_rows.")
        row_format = group.layout.rows
        tables = [SPECS[key].tables[table.name] for table in group.layout.tables]
        is_stochastic = row_format.stored_dtype in HALF_DTYPES and any(table.stochastic_rounding for table in tables)
        rounding = _noise_of_tables(SPECS[key], group, step) if is_stochastic else None
        blend = _Blend(_weight_as_tensor(weight, step), row_format.bits, rounding)
        buffers[weights_index] = blend.of_buffers(a[weights_index], b[weights_index])
        for buffer_name, stamps in stamps_beside(group, buffers[weights_index], step).items():
            buffers[group.position(buffer_name)] = stamps.clone(memory_format=torch.contiguous_format)
    return buffers


@opaque
@never_in_inference_mode
def _parameters_between(a: Sequence[Tensor], b: Sequence[Tensor], weight: object, step: Tensor) -> list[Tensor]:
    share = _weight_as_tensor(weight, step)
    results = []
    for bucket, (start, end) in enumerate(zip(a, b, strict=True)):
        rounding = _noise_of_parameters(bucket, end.shape[-1], step) if end.dtype in HALF_DTYPES else None
        results.append(_Blend(share, bits=0, noise=rounding).of_buffers(start, end) if end.is_floating_point() else end)
    return results


def _weight_as_tensor(weight: object, step: Tensor) -> Tensor:
    return as_number(weight, "The weight of lerp", step.device, members=tuple(step.shape))[..., None, None]


def _noise_of_tables(spec: Spec, group: TableGroup, step: Tensor) -> _Noise:
    """Returns the rounding noise. A row's depends only on its table and id, so sharding does not change the result."""
    tables = group.layout.held.tables
    columns = spec.span(tables[0].name)[1]
    origins = [(table.first_row, table.first_id, _SALT ^ table.salt) for table in tables]
    first_rows, first_ids, salts = torch.tensor(origins, device=step.device).T.contiguous()

    def of_rows(rows: Tensor) -> Tensor:
        table = torch.searchsorted(first_rows, rows, right=True) - 1
        ids = rows - first_rows[table] + first_ids[table]
        return noise.row_noise(noise.absorb(salts[table], step[..., None]), ids, columns, torch.float32)

    return of_rows


def _noise_of_parameters(bucket: int, width: int, step: Tensor) -> _Noise:
    key = noise.absorb(_SALT ^ noise.salt(str(bucket)), step)[..., None]
    return lambda rows: noise.row_noise(key, rows, range(width), torch.float32)


class _Blend(NamedTuple):
    """Interpolates between two buffers, and rounds the result to their format."""

    share: Tensor
    bits: int  # of a quantized row's elements, or 0
    noise: _Noise | None  # None if the result is rounded to nearest

    def of_buffers(self, start: Tensor, end: Tensor) -> Tensor:
        needs_stretches = self.bits or self.noise is not None or place_of(end)
        if not is_plain_eager() or is_tracked([start, end, self.share]) or not needs_stretches:
            return self.of_rows(start, end, first_row=0)
        start, end = pinned_alias(start), pinned_alias(end)
        result = allocate_beside(end, end.shape, end.dtype)
        for rows in stretches(0, end.shape[-2], end.shape[-1], end.device):
            pair = read_ahead(start[..., rows, :]), read_ahead(end[..., rows, :])
            result[..., rows, :] = self.of_rows(*pair, first_row=rows.start)
        return result

    def of_rows(self, start: Tensor, end: Tensor, first_row: int) -> Tensor:
        if self.bits:
            return quantize(self._exact(dequantize(start, self.bits), dequantize(end, self.bits)), self.bits)
        exact = self._exact(start, end)
        if self.noise is None:
            return exact.to(end.dtype)
        rows = torch.arange(first_row, first_row + exact.shape[-2], device=exact.device)
        return rounded_at_random(exact, end.dtype, self.noise(rows))

    def _exact(self, start: Tensor, end: Tensor) -> Tensor:
        dtype, device = torch.promote_types(end.dtype, torch.float32), self.share.device
        return torch.lerp(start.to(device, dtype), end.to(device, dtype), self.share.to(dtype))
