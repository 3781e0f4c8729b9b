"""Describes a nest in JSON, and gathers its tensors."""

from __future__ import annotations

import bisect
import os
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pure_embed_kernels.gpu_errors import raise_reported
from pure_embed_kernels.private_torch import pytree

from .._base.errors import described
from .._base.overlapping_tensors import compacted, extent, regions
from .._base.torch_modes import without_gradients
from .._deltas.delta import FORMAT_OF_RECORD
from .._dense.state import Dense
from .._history.pickling import held_still
from .._tables.config import Feature
from .._tables.state import Embeddings, embeddings_of
from .._training.train_state import TrainState
from .._trees.nests import attributes_of, check_depth, fields_of, is_record
from . import json_settings, safetensors_file, sparse_tensors, tensor_names
from .safetensors_file import Json, JsonObject


@without_gradients
def save(state: object, path: str | os.PathLike[str]) -> None:
    """Writes a checkpoint, atomically: whatever happens, `path` is the earlier file or the whole new one.

    Args:
        state: A state, or any nest of tuples, lists, dicts and dataclasses that holds states, dense or sparse
            tensors, numbers, strings and None. Tensors that share memory do so again after `load`.
        path: Of the file. One that is there already keeps its permissions.

    Returns:
        None.

    Example:
        >>> emb = pe.init({"t": pe.Table(9, 4)}, {"f": pe.Feature("t")}, pe.sgd(0.1))
        >>> pe.save({"state": emb, "epoch": 3}, "model.safetensors")
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"save takes the state and then a path, not {described(path)}.")
    writer = _Writer()
    tree = writer.describe(state, "state", 0)
    views = writer.place_tensors()
    description = {"tree": tree, "states": writer.states, "tensors": views, "code": writer.names.wanted}
    safetensors_file.write(Path(path), writer.entries, description, writer.format)
    raise_reported(wait=False)  # saving has waited for the device. The file is whole, whatever that has reported


class _Writer:
    def __init__(self) -> None:
        self.names = json_settings.Names()
        self.entries: dict[str, safetensors_file.Entry] = {}
        self.states: list[Any] = []
        self.tensors: list[Tensor] = []  # those outside any state
        self.owners: dict[str, Tensor] = {}  # parts of states, which those may be views of
        self.format = 1  # the oldest that can hold all so far
        self.seen: dict[int, Any] = {}

    def describe(self, value: Any, path: str, depth: int) -> Json:
        check_depth(path, depth)

        def children(items: Any, form: str) -> list[Json]:
            return [self.describe(child, path + form.format(key), depth + 1) for key, child in items]

        if isinstance(value, Tensor | Embeddings | Dense):
            if id(value) not in self.seen:
                self.seen[id(value)] = self._add(value, path, depth)
            return self.seen[id(value)]
        if isinstance(value, np.number | np.bool_):
            value = value.item()
        if value is None or type(value) in (bool, int, float, str):
            return value
        if type(value) is complex:
            return {"complex": [value.real, value.imag]}
        if type(value) in (list, tuple):
            return {type(value).__name__: children(enumerate(value), "[{}]")}
        if type(value) in (dict, OrderedDict):
            keys = children(enumerate(value), "'s key {}")
            return {type(value).__name__: list(zip(keys, children(value.items(), "[{!r}]"), strict=True))}
        if type(value) in FORMAT_OF_RECORD:
            self.format = max(self.format, FORMAT_OF_RECORD[type(value)])
            fields = fields_of(value)
            return {type(value).__name__: dict(zip(fields, children(fields.items(), ".{}"), strict=True))}
        if is_record(value) or (isinstance(value, tuple) and hasattr(value, "_fields")):
            fields = fields_of(value) if is_record(value) else value._asdict() | attributes_of(value)
            if type(value) is TrainState and value.extra is None:
                del fields["extra"]
            kind = None if type(value) is TrainState else self.names.of(type(value), f"the class of {path}")
            return {"record": [kind, dict(zip(fields, children(fields.items(), ".{}"), strict=True))]}
        raise TypeError(f"{path} is {described(value)}, which a checkpoint cannot hold.")

    def _add(self, value: Tensor | Embeddings | Dense, path: str, depth: int) -> Json:
        if isinstance(value, Tensor):
            is_sparse = value.layout in sparse_tensors.LAYOUTS.values()
            if (
                (value.layout != torch.strided and not is_sparse)
                or value.is_nested
                or value.is_quantized
                or value.is_meta
            ):
                raise TypeError(f"{path} is not a plain dense or sparse tensor, which is all that a checkpoint holds.")
            if is_sparse:
                self.format = max(self.format, 4)
                return {"sparse": self.describe(sparse_tensors.fields_of_sparse(value, path), path, depth + 1)}
            self.tensors.append(held_still(value).resolve_conj().resolve_neg())
            return {"tensor": len(self.tensors) - 1}
        state = pytree.tree_map(held_still, embeddings_of(value) if isinstance(value, Embeddings) else value)
        if isinstance(state, Embeddings):
            description, found = (
                self._embeddings(state),
                tensor_names.small_parts(state) | tensor_names.first_value_parts(state),
            )
            found |= tensor_names.in_file_order(state)
        else:
            description, found = self._dense(state, path, depth), tensor_names.dense_parts(state)
        for name, tensor in found.items():
            if tensor.dtype not in safetensors_file.DTYPE_NAMES:
                raise TypeError(f"{path} has a leaf of {tensor.dtype}, which a checkpoint cannot hold.")
            self.owners[f"{len(self.states)}/{name}"] = tensor
            self.entries[f"{len(self.states)}/{name}"] = safetensors_file.Entry(
                tensor.dtype, tuple(tensor.shape), [tensor]
            )
        self.states.append(description)
        return {"state": len(self.states) - 1}

    def _embeddings(self, emb: Embeddings) -> JsonObject:
        spec = emb._spec
        spec.require_whole("saved by pe.save, but by pe.distributed.save")
        if any(map(json_settings.needs_format_2, spec.tables.values())):
            self.format = max(self.format, 2)
        optimizers = {
            name: json_settings.algorithm_to_json(m, self.names, f"table {name!r}") for name, m in spec.usages.items()
        }
        return {
            "tables": {
                name: json_settings.table_to_json(t) | {"optimizer": optimizers[name]}
                for name, t in spec.tables.items()
            },
            "features": {name: self._feature(each) for name, each in spec.features.items()},
        }

    def _feature(self, feature: Feature) -> JsonObject:
        description: JsonObject = {"table": feature.table, "pooling": feature.pooling}
        if feature.ignore_weights:
            self.format = max(self.format, 2)
            description["ignore_weights"] = True
        if not feature.include_last_offset:
            self.format = max(self.format, 3)
            description["include_last_offset"] = False
        return description

    def _dense(self, state: Dense, path: str, depth: int) -> JsonObject:
        spec = state._spec
        description: JsonObject = {
            "structure": self.describe(spec.skeleton(), f"{path}.params", depth + 1),
            "leaves": [{"shape": leaf.shape, "dtype": json_settings.dtype_name(leaf.dtype)} for leaf in spec.leaves],
            "complex": [name for name, value in zip(spec.hyper, state._hyper, strict=True) if value.is_complex()],
        }
        optimizers = [json_settings.dense_usage_to_json(usage, self.names) for usage in spec.usages]
        has_ties = any(role.source != index for index, role in enumerate(spec.roles))
        if len(optimizers) == 1 and not has_ties and "kind" not in optimizers[0]:
            return description | {"optimizer": optimizers[0]}
        self.format = max(self.format, 2)
        return description | {"optimizers": optimizers, "roles": spec.roles}

    def place_tensors(self) -> list[JsonObject]:
        """Each tensor as a view: of a part of a state, or of bytes stored for it and those that it overlaps."""
        copies = compacted(self.tensors, self.owners.values())
        self.tensors = [copies.get(id(tensor), tensor) for tensor in self.tensors]
        owners = sorted(
            (str(x.device), *extent(x), name) for name, x in self.owners.items() if x.numel() and x.is_contiguous()
        )
        places: dict[int, tuple[str, int]] = {}
        for tensor in self.tensors:
            start, end = extent(tensor)
            at = bisect.bisect(owners, (str(tensor.device), start + 1)) - 1
            if tensor.numel() and at >= 0 and owners[at][0] == str(tensor.device) and end <= owners[at][2]:
                places[id(tensor)] = owners[at][3], start - owners[at][1]
        for number, region in enumerate(regions(x for x in self.tensors if id(x) not in places)):
            size, first = region.end - region.start, region.tensors[0]
            padding = torch.zeros(-size % 16, dtype=torch.uint8, device=first.device)
            name = f"bytes/{number}"
            self.entries[name] = safetensors_file.Entry(
                torch.uint8, (size + len(padding),), [*region.pieces(), padding]
            )
            places |= {id(tensor): (name, tensor.data_ptr() - region.start) for tensor in region.tensors}
        forms = [
            {"dtype": json_settings.dtype_name(x.dtype), "shape": x.shape, "strides": x.stride()} for x in self.tensors
        ]
        return [
            {"of": places[id(x)][0], "offset": places[id(x)][1], **form}
            for x, form in zip(self.tensors, forms, strict=True)
        ]
