"""Runs a module's own `forward` on a state. Its embeddings become lookups, so that they cost only the touched rows."""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.func import functional_call
from torch.overrides import TorchFunctionMode

from pure_embed_kernels.torch_private import pytree, share_memory, without_transforms

from .._base.errors import described
from .._base.locking import Lock, under
from .._base.marks import is_exporting, opaque, static
from .._base.tree import PyTree
from .._tables.config import Feature, Table
from .._tables.ids import FeatureIds, Jagged
from .._tables.lookup import lookup, rows_of_table
from .._tables.spec import SPECS
from .._tables.state import Embeddings, Taped, is_keyed
from .._training.objective import LossTape
from .._training.state import TrainState

# For the length of a call, a module holds the state's tensors.
_locks: weakref.WeakKeyDictionary[nn.Module, Lock] = weakref.WeakKeyDictionary()


class Paths(NamedTuple):
    """Where the parts of a state belong in a module."""

    tables: dict[str, str]  # for each parameter that is a table, the name of that
    buffers: dict[str, str]  # for each buffer, its name in `extra`


class _Reading(NamedTuple):
    """How a call of torch reads a table. A call with other options than a feature has runs on the whole table."""

    table: str
    pooling: str | None
    padding_id: int | None
    max_norm: float | None


class Apply:
    """`apply(state, *args, **kwargs)`, as `split` describes it."""

    def __init__(
        self, module: nn.Module, paths: Paths, tables: Mapping[str, Table], features: Mapping[str, Feature]
    ) -> None:
        self.module = module
        self.paths = paths
        self.dtypes = {name: table.dtype for name, table in tables.items()}
        self.features: dict[tuple[Any, ...], str] = {}
        for name, feature in features.items():
            table = tables[feature.table]
            self.features.setdefault(
                tuple(_Reading(feature.table, feature.pooling, table.padding_id, table.max_norm)), name
            )
        self.lock = _locks.setdefault(module, threading.RLock())

    def __call__(self, state: TrainState, /, *args: Any, with_buffers: bool = False, **kwargs: Any) -> Any:
        if not isinstance(state, TrainState):
            raise TypeError(
                f"apply takes the TrainState that split made, and then the module's inputs, not {described(state)}."
            )
        emb = state.embeddings
        tape = emb._tape if isinstance(emb, Taped) else None
        # As in torch, a second call in one loss goes on from the buffers that the first has left.
        is_of_the_loss = isinstance(tape, LossTape) and state.extra is tape.handed_extra
        extra = cast(LossTape, tape).extra if is_of_the_loss else state.extra
        if is_dynamo_compiling():
            output, extra = self._run(state, extra, args, kwargs)
        else:
            output, extra = under([self.lock], self._run, state, extra, args, kwargs)
        if is_of_the_loss:
            cast(LossTape, tape).extra = extra
        return (output, extra) if with_buffers else output

    def _run(
        self, state: TrainState, extra: PyTree, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, PyTree]:
        mode = _LookingUp(state.embeddings, self.dtypes, self.features)
        # They are copies, as a module writes to its buffers.
        buffers = {name: extra[name].clone() for path, name in self.paths.buffers.items() if path == name}
        tensors = {} if state.dense is None else dict(state.dense.params)
        tensors.update({path: mode.weights[table] for path, table in self.paths.tables.items()})
        mode.parameters = dict(tensors)
        tensors.update({path: buffers[name] for path, name in self.paths.buffers.items()})
        with mode:
            output = functional_call(self.module, tensors, args, kwargs, tie_weights=False)
        return output, {**extra, **{name: tensors[name] for name in buffers}} if buffers else extra


@static
def _stand_in_shape(key: str, name: str, dtype: torch.dtype) -> tuple[int, int] | None:
    """Returns None if a view can be had of the whole table, as it is in the module."""
    spec = SPECS[key]
    spec.index(name)
    table, is_quantized = spec.tables[name], spec.group_of(name).layout.rows.bits
    has_view = not table.keyed and not is_quantized and table.dtype == dtype and spec.placement(name) == "replicated"
    return None if has_view else (table.rows, table.dim)


@static
def _require_whole(key: str, name: str) -> None:
    if SPECS[key].tables[name].keyed or SPECS[key].placement(name) != "replicated":
        raise ValueError(
            f"The module uses table {name!r} whole, as a tied head does. So it cannot be keyed or sharded."
        )


@opaque
def _refuse_write(target: Tensor, paths: list[str], parameters: list[Tensor]) -> None:
    """The parameters are views of the state, and several lie in one block of memory."""
    written = without_transforms(target)
    starts = {
        path: parameter.storage_offset()
        for path, parameter in zip(paths, map(without_transforms, parameters), strict=True)
        if share_memory(parameter, written) and parameter.storage_offset() <= written.storage_offset()
    }
    if starts:
        raise ValueError(
            f"The module writes to its parameter {max(starts, key=starts.__getitem__)!r} in forward, but a state "
            "cannot change. Compute the new values without writing, or set them between steps, as pe.with_rows does."
        )


_WRITERS = frozenset(
    [name for name in (*dir(Tensor), *dir(torch), *dir(nn.init)) if name.endswith("_") and not name.startswith("_")]
    + [f"__{name}__" for name in ("set", "setitem", "iadd", "isub", "imul", "itruediv", "ipow", "imod", "ifloordiv")]
) - {"requires_grad_", "detach_"}
_OF_THE_DESCRIPTION = ("size", "dim", "numel", "is_floating_point", "__len__", "__hash__")
_ATTRIBUTES = (Tensor.shape, Tensor.dtype, Tensor.device, Tensor.ndim, Tensor.requires_grad, Tensor.is_cuda)


class _LookingUp(TorchFunctionMode):
    """The module gets views as its weights. One that only `F.embedding` meets gets no gradient, and costs nothing."""

    def __init__(self, emb: Embeddings, dtypes: dict[str, torch.dtype], features: dict[tuple[Any, ...], str]) -> None:
        self.emb = emb
        self.features = features
        self.parameters: dict[str, Tensor] = {}  # by path
        self.weights: dict[str, Tensor] = {}
        self.tables: dict[Tensor, str] = {}
        self.stand_ins: dict[Tensor, str] = {}
        for name, dtype in dtypes.items():
            shape = _stand_in_shape(emb._key, name, dtype)
            if shape is None:
                self.weights[name] = emb.table(name)
            else:
                self.weights[name] = torch.full((), math.nan, dtype=dtype, device=emb.device).expand(shape)
                self.stand_ins[self.weights[name]] = name
            self.tables[self.weights[name]] = name

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        rows = None
        if func is F.embedding:
            rows = self._embedding(*args, **kwargs)
        elif func is F.embedding_bag:
            rows = self._embedding_bag(*args, **kwargs)
        if rows is not None:
            return rows
        if getattr(func, "__name__", "") in _WRITERS or "out" in kwargs:
            self._refuse_write(kwargs.get("out", args[0] if args else kwargs.get("tensor")))
        if self.stand_ins and not _asks_for_the_description(func):
            args, kwargs = pytree.tree_map_only(Tensor, self._whole, (args, kwargs))
        if func is Tensor.unflatten and is_dynamo_compiling():  # the tracer cannot follow the method's call of `super`
            return torch.unflatten(*args, **kwargs)
        return func(*args, **kwargs)

    def _refuse_write(self, target: object) -> None:
        if isinstance(target, Tensor):
            _refuse_write(target, list(self.parameters), list(self.parameters.values()))

    def _whole(self, tensor: Tensor) -> Tensor:
        if tensor not in self.stand_ins:
            return tensor
        _require_whole(self.emb._key, self.stand_ins[tensor])
        return self.emb.table(self.stand_ins[tensor]).to(tensor.dtype)

    def _feature(
        self, weight: Tensor, pooling: str | None, padding_idx: int | None, max_norm: float | None
    ) -> str | None:
        if weight not in self.tables:
            return None
        return self.features.get((self.tables[weight], pooling, padding_idx, max_norm))

    def _embedding(
        self,
        input: Tensor,
        weight: Tensor,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
    ) -> Tensor | None:
        feature = self._feature(weight, None, padding_idx, max_norm)
        if feature is None or scale_grad_by_freq:
            self._refuse_write(None if max_norm is None else weight)
            return None
        ids = input if input.dim() in (1, 2) else input.reshape(-1)
        rows = lookup(self.emb, {feature: ids}, dtype=weight.dtype)[feature]
        if padding_idx is not None:
            rows = torch.where((ids == padding_idx).unsqueeze(-1), self._padding_row(weight, padding_idx), rows)
        return rows if ids is input else rows.view(*input.shape, weight.shape[1])

    def _padding_row(self, weight: Tensor, padding_idx: int) -> Tensor:
        """A lookup gives zeros for it. torch gives the row, which a tied head may have trained."""
        emb = self.emb._tape.emb if isinstance(self.emb, Taped) else self.emb
        if is_keyed(emb._key, self.tables[weight]):
            return torch.zeros((), dtype=weight.dtype, device=emb.device)
        if weight not in self.stand_ins and is_exporting():
            return weight[padding_idx]
        return rows_of_table(emb, self.tables[weight], torch.full((1,), padding_idx, device=emb.device)).to(
            weight.dtype
        )

    def _embedding_bag(
        self,
        input: Tensor,
        weight: Tensor,
        offsets: Tensor | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        per_sample_weights: Tensor | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
    ) -> Tensor | None:
        feature = self._feature(weight, mode, padding_idx, max_norm)
        if feature is None or scale_grad_by_freq:
            self._refuse_write(None if max_norm is None else weight)
            return None
        bags = _as_bags(feature, input, offsets, per_sample_weights, include_last_offset)
        return lookup(self.emb, {feature: bags}, dtype=weight.dtype)[feature]


def _asks_for_the_description(func: Any) -> bool:
    return getattr(func, "__name__", "") in _OF_THE_DESCRIPTION or getattr(func, "__self__", None) in _ATTRIBUTES


def _as_bags(
    feature: str, ids: Tensor, offsets: Tensor | None, weights: Tensor | None, include_last_offset: bool
) -> FeatureIds:
    if ids.layout == torch.jagged:
        nested: Any = ids.contiguous()
        return Jagged(nested.values(), nested.offsets(), None if weights is None else weights.contiguous().values())
    if ids.dim() != (2 if offsets is None else 1):
        raise ValueError(f"Bag {feature!r} takes flat ids with offsets, or a matrix without, not {described(ids)}.")
    if weights is not None and weights.shape != ids.shape:
        raise ValueError(f"Bag {feature!r} has ids of shape {list(ids.shape)}, but weights of {list(weights.shape)}.")
    if offsets is not None:
        return Jagged(
            ids, offsets if include_last_offset else torch.cat([offsets, offsets.new_full((1,), ids.shape[0])]), weights
        )
    if weights is None:
        return ids
    return Jagged(ids.flatten(), torch.arange(ids.shape[0] + 1, device=ids.device) * ids.shape[1], weights.flatten())
