"""Saves a checkpoint: describes a nest in JSON, gathers its tensors, and writes both to one file."""

from __future__ import annotations

import bisect
import os
from collections import OrderedDict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pure_embed_kernels.gpu_errors import raise_reported
from pure_embed_kernels.private_torch import pytree

from .._base.errors import described
from .._base.nests import attributes_of, check_depth, fields_and_attributes, is_plain_dataclass
from .._base.overlapping_tensors import compacted, extent, regions
from .._base.torch_modes import without_gradients
from .._deltas.delta import FORMAT_OF_RECORD
from .._dense.state import Dense
from .._history.pickling import pinned_alias
from .._tables.config import Feature
from .._tables.state import Embeddings, embeddings_of
from .._training.train_state import TrainState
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
    views = writer.describe_tensors()
    description = {"tree": tree, "states": writer.states, "tensors": views, "code": writer.names.wanted}
    safetensors_file.write(Path(path), writer.entries, description, writer.format)
    # Saving has waited for the device, so its errors have arrived. The file is complete even if this raises.
    raise_reported(wait=False)


class _Writer:
    def __init__(self) -> None:
        self.names = json_settings.CodeNames()
        self.entries: dict[str, safetensors_file.Entry] = {}
        self.states: list[JsonObject] = []
        self.tensors: list[Tensor] = []  # those outside any state
        self.state_tensors: dict[str, Tensor] = {}  # by their names in the file
        self.format = 1  # the oldest format that can hold all that has been described
        self.seen: dict[int, Json] = {}  # by `id`, so that each state and tensor is stored once

    def describe(self, value: Any, path: str, depth: int) -> Json:
        check_depth(path, depth)

        def children(items: Iterable[tuple[object, object]], template: str) -> list[Json]:
            return [self.describe(child, path + template.format(key), depth + 1) for key, child in items]

        if isinstance(value, Tensor | Embeddings | Dense):
            if id(value) not in self.seen:
                if isinstance(value, Tensor):
                    self.seen[id(value)] = self._add_tensor(value, path, depth)
                else:
                    self.seen[id(value)] = self._add_state(value, path, depth)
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
            fields = fields_and_attributes(value)
            return {type(value).__name__: dict(zip(fields, children(fields.items(), ".{}"), strict=True))}
        is_dataclass = is_plain_dataclass(type(value))
        if is_dataclass or (isinstance(value, tuple) and hasattr(value, "_fields")):
            fields = fields_and_attributes(value) if is_dataclass else value._asdict() | attributes_of(value)
            if type(value) is TrainState and value.extra is None:
                del fields["extra"]
            class_name = None if type(value) is TrainState else self.names.of(type(value), f"the class of {path}")
            return {"record": [class_name, dict(zip(fields, children(fields.items(), ".{}"), strict=True))]}
        raise TypeError(f"{path} is {described(value)}, which a checkpoint cannot hold.")

    def _add_tensor(self, tensor: Tensor, path: str, depth: int) -> Json:
        is_sparse = tensor.layout in sparse_tensors.LAYOUTS.values()
        has_known_layout = is_sparse or tensor.layout == torch.strided
        if not has_known_layout or tensor.is_nested or tensor.is_quantized or tensor.is_meta:
            raise TypeError(f"{path} is not a plain dense or sparse tensor, which is all that a checkpoint holds.")
        if is_sparse:
            self.format = max(self.format, 4)
            return {"sparse": self.describe(sparse_tensors.fields_of_sparse(tensor, path), path, depth + 1)}
        self.tensors.append(pinned_alias(tensor).resolve_conj().resolve_neg())
        return {"tensor": len(self.tensors) - 1}

    def _add_state(self, value: Embeddings | Dense, path: str, depth: int) -> Json:
        state = pytree.tree_map(pinned_alias, embeddings_of(value) if isinstance(value, Embeddings) else value)
        if isinstance(state, Embeddings):
            description = self._embeddings(state)
            tensors = tensor_names.counter_and_hyper_tensors(state)
            tensors |= tensor_names.first_value_tensors(state)
            tensors |= tensor_names.in_file_order(state)
        else:
            description = self._dense(state, path, depth)
            tensors = tensor_names.dense_tensors(state)
        index = len(self.states)
        for name, tensor in tensors.items():
            if tensor.dtype not in safetensors_file.DTYPE_NAMES:
                raise TypeError(f"{path} has a leaf of {tensor.dtype}, which a checkpoint cannot hold.")
            self.state_tensors[f"{index}/{name}"] = tensor
            self.entries[f"{index}/{name}"] = safetensors_file.Entry(tensor.dtype, tuple(tensor.shape), [tensor])
        self.states.append(description)
        return {"state": index}

    def _embeddings(self, emb: Embeddings) -> JsonObject:
        spec = emb._spec
        spec.require_whole("saved by pe.save, but by pe.distributed.save")
        if any(map(json_settings.needs_format_2, spec.tables.values())):
            self.format = max(self.format, 2)
        optimizers = {
            name: json_settings.usage_to_json(usage, self.names, f"table {name!r}")
            for name, usage in spec.usages.items()
        }
        return {
            "tables": {
                name: json_settings.table_to_json(table) | {"optimizer": optimizers[name]}
                for name, table in spec.tables.items()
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
            "structure": self.describe(spec.index_tree(), f"{path}.params", depth + 1),
            "leaves": [{"shape": leaf.shape, "dtype": json_settings.dtype_name(leaf.dtype)} for leaf in spec.leaves],
            "complex": [name for name, value in zip(spec.hyper, state._hyper, strict=True) if value.is_complex()],
        }
        optimizers = [json_settings.dense_usage_to_json(usage, self.names) for usage in spec.usages]
        has_ties = any(role.source != index for index, role in enumerate(spec.roles))
        if len(optimizers) == 1 and not has_ties and "kind" not in optimizers[0]:
            return description | {"optimizer": optimizers[0]}
        self.format = max(self.format, 2)
        return description | {"optimizers": optimizers, "roles": spec.roles}

    def describe_tensors(self) -> list[JsonObject]:
        """Describes each tensor outside the states as a view of one that is stored.

        That is a state's tensor if it lies in one, or else raw bytes, which it shares with the tensors it overlaps.
        """
        copies = compacted(self.tensors, self.state_tensors.values())
        self.tensors = [copies.get(id(tensor), tensor) for tensor in self.tensors]
        locations = self._locations_in_states()
        for index, region in enumerate(regions(tensor for tensor in self.tensors if id(tensor) not in locations)):
            size = region.end - region.start
            padding = torch.zeros(-size % 16, dtype=torch.uint8, device=region.tensors[0].device)
            name = f"bytes/{index}"
            pieces = [*region.pieces(), padding]
            self.entries[name] = safetensors_file.Entry(torch.uint8, (size + len(padding),), pieces)
            locations |= {id(tensor): (name, tensor.data_ptr() - region.start) for tensor in region.tensors}
        views: list[JsonObject] = []
        for tensor in self.tensors:
            name, offset = locations[id(tensor)]
            dtype = json_settings.dtype_name(tensor.dtype)
            views.append(
                {"of": name, "offset": offset, "dtype": dtype, "shape": tensor.shape, "strides": tensor.stride()}
            )
        return views

    def _locations_in_states(self) -> dict[int, tuple[str, int]]:
        """For each tensor that lies in a state's tensor, returns by `id` that one's name and the offset in bytes."""
        bases = sorted(
            (str(tensor.device), *extent(tensor), name)
            for name, tensor in self.state_tensors.items()
            if tensor.numel() and tensor.is_contiguous()
        )
        locations = {}
        for tensor in self.tensors:
            start, end = extent(tensor)
            index = bisect.bisect(bases, (str(tensor.device), start + 1)) - 1  # the last that starts no later
            if tensor.numel() and index >= 0:
                base_device, base_start, base_end, name = bases[index]
                if base_device == str(tensor.device) and end <= base_end:
                    locations[id(tensor)] = name, start - base_start
        return locations
