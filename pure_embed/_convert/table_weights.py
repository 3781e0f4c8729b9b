"""Gives a module a table as the weight of an embedding, and turns torch's calls that take rows of it into lookups."""

from __future__ import annotations

import copy
import math
import weakref
from collections import UserDict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from pure_embed_kernels.private_torch.modules import PARAMETERS, as_parameter
from pure_embed_kernels.private_torch.transforms import as_constant
from pure_embed_kernels.reference.read_rows import row_source

from .._base.errors import described
from .._base.numbers import is_on_the_host
from .._base.tracing import is_exporting, opaque, static
from .._ids.containers import FeatureIds, Jagged
from .._lookup.lookup import lookup, rows_of_table
from .._purity.protection import Arguments, Keywords, Protected, Protection, unobserved
from .._purity.read_only_functions import GRADIENT_FUNCTIONS, BagCall, EmbeddingCall, TorchFunction
from .._tables.apply_schedules import scheduled
from .._tables.call_plan import NO_ROW
from .._tables.config import Table
from .._tables.spec import SPECS, without_max_norm
from .._tables.state import Embeddings, is_keyed
from .._training.lookup_tape import Tape

Options: TypeAlias = EmbeddingCall | BagCall | nn.Embedding | nn.EmbeddingBag  # all name their options alike
BagOptions: TypeAlias = BagCall | nn.EmbeddingBag
_INTEGERS = torch.int64, torch.int32


class ModuleTable(NamedTuple):
    """Describes an embedding's weight as the module has it."""

    name: str  # in the state
    table: Table
    features: Mapping[str | None, str]  # by pooling
    attributes: Mapping[str, object]  # those that the user has set on it


@static
def _storage_in_state(spec_key: str, name: str, dtype: torch.dtype) -> tuple[bool, bool, int, int]:
    """Returns whether the state has the table whole, whether a view of it can serve as the weight, and its shape."""
    spec = SPECS[spec_key]
    spec.index(name)  # raises for an unknown table
    table = spec.tables[name]
    is_whole = not table.keyed and spec.placement(name) == "replicated"
    group = spec.group_of(name)
    has_view = is_whole and not group.layout.rows.bits and not group.usage.read and table.dtype == dtype
    return is_whole, has_view, table.rows, table.dim


@static
def _has_global_decay(spec_key: str, name: str) -> bool:
    return SPECS[spec_key].group_of(name).usage.read is not None


@opaque
def _decayed(spec_key: str, name: str, buffers: list[Tensor], hyper: Sequence[Tensor], counters: Tensor) -> Tensor:
    """It uses torch's operators and not a lookup, because a compiler drops only those if their result goes unused."""
    spec = SPECS[spec_key]
    row_format = without_max_norm(spec, name)
    group, table = spec.index(name)
    return row_source(row_format, buffers[: len(row_format.buffers)], hyper[group][table], counters)(slice(None))


@opaque
def _with_values_of(stored: Tensor, decayed: Tensor) -> Tensor:
    """Returns `decayed`, whose gradient in a loss goes to the variable `stored`, as that of a lookup would."""
    return decayed.to(stored.dtype) + (stored - as_constant(stored))


class TableWeight(Protected):
    """A table as the weight of an embedding. Most calls never ask for the tensor, so it is made on demand.

    The tensor is a view of the table if the state holds that whole, in the module's dtype. Otherwise it is a stand-in
    that has no memory until it is read.
    """

    has_row_lookup = True
    is_made = False
    stand_in: Tensor | None = None

    def __init__(
        self, emb: Embeddings, tape: Tape | None, protection: Protection, module_table: ModuleTable, path: str
    ) -> None:
        self.emb = emb if tape is None else tape.emb
        self.tape = tape
        self.protection = protection
        self.name, self.table, self.features, self.attributes = module_table
        self.what, self.path = "parameter", path

    @property
    def tensor(self) -> Tensor:  # type: ignore[override]
        if not self.is_made:
            unobserved(self._make)
        return self.weights

    def _make(self) -> None:
        is_whole, has_view, *shape = _storage_in_state(self.emb._key, self.name, self.table.dtype)
        # The tracer hides some uses of a tensor from the mode, so it gets real values. It drops them if they go unused.
        if has_view or (is_whole and is_dynamo_compiling()):
            self.weights = self._whole()
        else:
            nan = torch.full((), math.nan, dtype=self.table.dtype, device=self.emb.device)
            self.weights = self.stand_in = nan.expand(*shape)
        self.is_made = True
        self.protection.add(self)

    def _whole(self) -> Tensor:
        has_decay = _has_global_decay(self.emb._key, self.name)
        with torch.enable_grad():
            if self.tape is None or self.table.frozen:
                weights = self._decayed_rows() if has_decay else self.emb.table(self.name)
            else:
                self.tape.require_loss_level()
                weights = self.tape.variable_of_table(self.name)
                weights = _with_values_of(weights, self._decayed_rows()) if has_decay else weights
            (parameter,) = as_parameters([weights.to(self.table.dtype)])
        return with_attributes(parameter, self.attributes)

    def _decayed_rows(self) -> Tensor:
        """Under global decay the stored rows lag behind the decay that is due."""
        hyper = scheduled(self.emb, updating=False)._hyper
        return _decayed(self.emb._key, self.name, self.emb._rows(self.name), hyper, self.emb._counters)

    def release(self) -> None:
        self.is_made = False
        vars(self).pop("weights", None)

    def is_written(self) -> bool:
        return self.is_made and super().is_written()

    def for_reading(self) -> Tensor:
        is_whole, _, _, _ = _storage_in_state(self.emb._key, self.name, self.table.dtype)
        if not is_whole:
            raise ValueError(
                f"The module uses table {self.name!r} whole, as a tied head does. So it cannot be keyed or sharded."
            )
        if self.tape is not None and torch.is_grad_enabled():
            self._require_trainable_whole()
        if self.tensor is self.stand_in:
            self.weights = self._whole()
            self.protection.add(self)  # The module now gets this tensor, whose rows must be looked up too.
        return super().for_reading()

    def _require_trainable_whole(self) -> None:
        if self.table.max_norm is not None and not self.table.frozen:
            raise ValueError(
                f"The module uses table {self.name!r} whole, so its max_norm would limit rows that no id names. Call "
                "the embedding for the rows that you need, or read its weight under torch.no_grad()."
            )
        if self.table.frozen and is_on_the_host(self.emb._counters) and not self.emb.frozen(self.name):
            raise ValueError(
                f"Table {self.name!r} trains in the state, but the module uses it whole and has it frozen. Call "
                "requires_grad_() on its weight, and take a new apply from pe.convert.functional."
            )

    def rows(self, function: TorchFunction, args: Arguments, kwargs: Keywords) -> Tensor | None:
        if function is F.embedding:
            call = EmbeddingCall(*args, **kwargs)
            return self.embedding(call.input, call) if call.weight is self.tensor else None
        if function is F.embedding_bag:
            bags = BagCall(*args, **kwargs)
            is_this_table = bags.weight is self.tensor
            return self.bags(bags.input, bags.offsets, bags.per_sample_weights, bags) if is_this_table else None
        if function in GRADIENT_FUNCTIONS:
            raise ValueError(
                f"The module asks for the gradient of table {self.name!r}, or hooks it, but that gradient is sparse "
                "and no tensor has it. Use that of the rows which the embedding returns."
            )
        if self.table.max_norm is not None or "out" in kwargs or not args or args[0] is not self.tensor:
            return None
        if function is Tensor.__getitem__:
            return self._indexed(args[1])
        if function in (torch.index_select, Tensor.index_select):
            return self._selected(*args[1:], **kwargs)
        return None

    def _selected(self, dim: int, index: Tensor) -> Tensor | None:
        return self._rows(index.reshape(-1)) if dim in (0, -2) and _are_ids(index) else None

    def _can_follow(self, options: Options) -> bool:
        if options.scale_grad_by_freq or options.max_norm != self.table.max_norm:
            return False
        return options.max_norm is None or options.norm_type == 2

    def embedding(self, ids: Tensor, options: Options) -> Tensor | None:
        """Does `F.embedding` as a lookup. Returns None for options that a lookup cannot follow."""
        if not self._can_follow(options):
            return None
        if options.padding_idx == self.table.padding_id:
            return self._rows(ids, trains_padding=False)
        rows = self._rows(ids)
        if options.padding_idx is None:
            return rows
        return torch.where((ids == options.padding_idx % self._row_count()).unsqueeze(-1), rows.detach(), rows)

    def bags(
        self, ids: Tensor | Jagged, offsets: Tensor | None, weights: Tensor | None, options: BagOptions
    ) -> Tensor | None:
        """Does `F.embedding_bag` as a lookup. Returns None for options that a lookup cannot follow."""
        has_same_padding = options.padding_idx == self.table.padding_id
        if not self._can_follow(options) or not has_same_padding or options.mode not in self.features:
            return None
        feature = self.features[options.mode]
        return self._look_up(feature, _as_bags(feature, ids, offsets, weights, options.include_last_offset))

    def _look_up(self, feature: str, ids: FeatureIds) -> Tensor:
        if self.tape is None or self._is_frozen_by_the_call():
            rows = lookup(self.emb, {feature: ids})[feature]
        else:
            rows = self.tape.rows_of_feature(feature, ids)
        return rows if rows.dtype == self.table.dtype else rows.to(self.table.dtype)

    def _is_frozen_by_the_call(self) -> bool:
        if not self.is_made or self.table.frozen or self.weights is self.stand_in:
            return False
        return not self.weights.requires_grad

    def _row_count(self) -> int:
        _, _, rows, _ = _storage_in_state(self.emb._key, self.name, self.table.dtype)
        return rows

    def _indexed(self, index: object) -> Tensor | None:
        """Does `weight[index]` as a lookup, if `index` is ids or one number, and then plain indices of columns."""
        first, *others = index if type(index) is tuple and index else (index,)
        if not all([each is None or each is Ellipsis or type(each) in (int, slice) for each in others]):  # noqa: C419
            return None
        if type(first) is int:
            first = torch.full((), first, device=self.emb.device)
        elif isinstance(first, np.ndarray) or (type(first) is list and all([type(each) is int for each in first])):  # noqa: C419
            first = torch.as_tensor(first)
        if not _are_ids(first):
            return None
        ids = first.to(self.emb.device)
        if not is_keyed(self.emb._key, self.name):
            ids = torch.where((ids < 0) & (ids >= -self._row_count()), ids + self._row_count(), ids)
        rows = self._rows(ids)
        return rows[(*[slice(None)] * ids.dim(), *others)] if others else rows

    def _rows(self, ids: Tensor, trains_padding: bool = True) -> Tensor:
        if None in self.features:
            feature, feature_ids = self.features[None], ids if ids.dim() in (1, 2) else ids.reshape(-1)
        else:  # a bag of one id is its row
            feature, feature_ids = next(iter(self.features.values())), ids.reshape(-1, 1)
        rows = self._look_up(feature, feature_ids)
        if feature_ids is not ids:
            rows = rows.view(*ids.shape, rows.shape[-1])
        if self.table.padding_id is None or is_keyed(self.emb._key, self.name):
            return rows
        return self._with_padding_row(rows, ids, trains_padding)

    def _with_padding_row(self, rows: Tensor, ids: Tensor, trains_padding: bool) -> Tensor:
        """Puts in the padding row. A lookup gives zeros for it, but torch gives the row, which a tied head trains."""
        assert self.table.padding_id is not None
        padding_row = min(self.table.padding_id, self._row_count() - 1)  # `restrict` puts it last
        if trains_padding and self.tape is not None and torch.is_grad_enabled():
            is_padding = ids == self.table.padding_id
            row = self.tape.rows_of_table(self.name, torch.where(is_padding.any(), padding_row, NO_ROW).reshape(1))
            return torch.where(is_padding.unsqueeze(-1), row[0].to(rows.dtype), rows)
        if is_exporting() and self.tensor is not self.stand_in:
            row = self.tensor[padding_row]
        else:
            row = rows_of_table(self.emb, self.name, torch.full((1,), padding_row, device=self.emb.device))[0]
        if is_on_the_host(row) and not row.requires_grad and not row.any():
            return rows
        return torch.where((ids == self.table.padding_id).unsqueeze(-1), row.to(rows.dtype), rows)


class WeightOnDemand(UserDict[str, Any]):
    """The dict of parameters of an embedding's copy. It also has `forward` methods that do not ask for the weight."""

    def __init__(self, parameters: dict[str, Any], module: nn.Module) -> None:
        """`parameters` has a `TableWeight` under "weight". `module` is the copy, whose class has torch's `forward`."""
        self.data = parameters
        self.weight = parameters["weight"]
        self.module = weakref.ref(module)

    def __getitem__(self, name: str) -> Tensor | None:
        if is_dynamo_compiling():  # the module has compiled one of its methods, whose graph must stop here
            return torch.compiler.disable(self.__getitem__)(name)
        value = self.data[name]
        return value.tensor if isinstance(value, TableWeight) else value

    def __setitem__(self, name: str, value: Tensor | None) -> None:
        """Keeps the `TableWeight` if given its tensor, which `functional_call` puts back when it has finished."""
        self.data[name] = self.weight if self.weight.is_made and value is self.weight.tensor else value

    def __deepcopy__(self, memo: dict[int, Any]) -> WeightOnDemand:
        other = memo[id(self)] = WeightOnDemand(self.data, memo[id(self.module())])
        other.data = {name: copy.deepcopy(each, memo) for name, each in self.items()}
        return other

    def embedding(self, input: Tensor) -> Tensor:
        if is_dynamo_compiling():
            return torch.compiler.disable(self.embedding)(input)
        module: Any = self.module()
        weight = self.data.get("weight")
        rows = None
        if type(weight) is TableWeight and isinstance(input, Tensor):
            rows = unobserved(weight.embedding, weight.protection.for_reading(input), module)
        return nn.Embedding.forward(module, input) if rows is None else rows

    def bags(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        if is_dynamo_compiling():
            return torch.compiler.disable(self.bags)(input, offsets, per_sample_weights)
        module: Any = self.module()
        weight = self.data.get("weight")
        inputs = input, offsets, per_sample_weights
        rows = None
        if type(weight) is TableWeight:
            rows = unobserved(weight.bags, *map(weight.protection.for_reading, inputs), module)
        return nn.EmbeddingBag.forward(module, *inputs) if rows is None else rows


def with_weight_on_demand(
    module: nn.Module, module_copy: nn.Module, parameters: dict[str, Tensor | TableWeight | None]
) -> dict[str, object] | None:
    """Returns attributes for the copy of an embedding, or None if the module overrides `forward`."""
    forward = module.__dict__.get("forward") or type(module).forward
    if forward is not nn.Embedding.forward and forward is not nn.EmbeddingBag.forward:
        return None
    on_demand = WeightOnDemand(parameters, module_copy)
    return {
        PARAMETERS: on_demand,
        "forward": on_demand.embedding if forward is nn.Embedding.forward else on_demand.bags,
    }


@opaque
def as_parameters(tensors: list[Tensor]) -> list[Tensor]:
    return list(map(as_parameter, tensors))


def with_attributes(parameter: Tensor, attributes: Mapping[str, object]) -> Tensor:
    parameter = _as_single_result(parameter) if attributes else parameter
    for name, value in attributes.items():
        setattr(parameter, name, value)
    return parameter


@opaque
def _as_single_result(tensor: Tensor) -> Tensor:
    """The tracer sets attributes only on a tensor that is the one result of a call."""
    return tensor


def _are_ids(index: object) -> bool:
    return isinstance(index, Tensor) and index.dtype in _INTEGERS


def _as_bags(
    feature: str, ids: Tensor | Jagged, offsets: Tensor | None, weights: Tensor | None, include_last_offset: bool
) -> FeatureIds:
    if isinstance(ids, Jagged):
        if offsets is not None or (weights is not None and ids.weights is not None):
            raise ValueError(f"Bag {feature!r} was given a Jagged, and offsets or weights beside those of the Jagged.")
        return ids if weights is None else Jagged(ids.values, ids.offsets, weights)
    if ids.layout == torch.jagged:
        nested: Any = ids.contiguous()
        return Jagged(nested.values(), nested.offsets(), None if weights is None else weights.contiguous().values())
    if ids.dim() != (2 if offsets is None else 1):
        raise ValueError(f"Bag {feature!r} takes flat ids with offsets, or a matrix without, not {described(ids)}.")
    if weights is not None and weights.shape != ids.shape:
        raise ValueError(f"Bag {feature!r} has ids of shape {list(ids.shape)}, but weights of {list(weights.shape)}.")
    if offsets is not None and not include_last_offset:
        offsets = torch.cat([offsets, offsets.new_full((1,), ids.shape[0])])
    if offsets is not None:
        return Jagged(ids, offsets, weights)
    if weights is None:
        return ids
    return Jagged(ids.flatten(), torch.arange(ids.shape[0] + 1, device=ids.device) * ids.shape[1], weights.flatten())
