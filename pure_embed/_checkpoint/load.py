"""Loads a checkpoint from its description. Nothing in a file is run or imported, and no size in it is trusted."""

from __future__ import annotations

import dataclasses
import os
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import torch
from torch import Tensor

from pure_embed_kernels.call.key_index import CAPACITY, MAX_CAPACITY
from pure_embed_kernels.call.named_buffers import KEYS
from pure_embed_kernels.memory.allocation import allocate
from pure_embed_kernels.private_torch import pytree

from .._base.nests import with_attributes
from .._base.overlapping_tensors import view_of
from .._base.torch_modes import never_in_inference_mode
from .._deltas.delta import RECORD_CLASSES
from .._dense.spec import DenseUsage, Leaf, Role, intern_dense
from .._dense.state import Dense
from .._tables.allocate import link_keys, new_buffers, unfilled_state
from .._tables.config import Feature, init_scale_of
from .._tables.extents import Occupancy
from .._tables.placement import Places, Where, checked_places, split_by_place
from .._tables.spec import TableGroup, intern
from .._tables.state import Embeddings
from .._training.train_state import TrainState
from . import json_settings, sparse_tensors, tensor_names
from .safetensors_file import Json, JsonObject, Reader, require_regular

_META = torch.device("meta")


@never_in_inference_mode
def load(
    path: str | os.PathLike[str],
    *,
    device: torch.device | str = "cpu",
    mmap: bool = False,
    provide: Mapping[str, object] | None = None,
    place: Where | None = None,
) -> Any:
    """What `save` wrote.

    Args:
        path: Of the file.
        device: Where the tensors are to lie.
        mmap: Map the tables from the file and do not read them, for serving. Processes then share their memory. What
            is mapped is not compared with its checksum.
        provide: Your own row rules, schedules and classes, under the names that the error asks for if one is missing.
        place: As for `init`. A checkpoint does not hold where its tables lay.

    Returns:
        The nest, with its states and tensors.

    Example:
        >>> pe.save({"epoch": 3}, "run.safetensors")
        >>> pe.load("run.safetensors")
        {'epoch': 3}
    """
    target = torch.empty(0, device=device).device
    if mmap and target.type != "cpu":
        raise ValueError(f"A file can be mapped only on the CPU, not on {target}.")
    require_regular(Path(path), "read from")
    with open(path, "rb") as file:
        reader = Reader(Path(path), file)
        places = checked_places(place, _table_names(reader), target)
        try:
            user_code = json_settings.provided(reader.description["code"], provide or {}, path)
            return _Builder(reader, target, mmap, user_code, places).build_all()
        except json_settings.CannotLoad as error:
            raise ValueError(*error.args) from None
        except torch.OutOfMemoryError:
            raise
        except (ValueError, LookupError, TypeError, AttributeError, RuntimeError, OverflowError) as error:
            also = ", or the code provided does not fit it" if provide else ""
            raise ValueError(f"{path} is damaged{also}: {type(error).__name__}: {error}") from error


def _table_names(reader: Reader) -> dict[str, None]:
    """Returns them in order, as the keys of a dict. A table's tensors are named `state/tables/table/...`."""
    paths = (name.split("/") for name in reader.header)
    return dict.fromkeys(unquote(path[2]) for path in paths if len(path) > 2 and path[1] == "tables")


class _Builder:
    """Builds the states, the other tensors and then the nest that a file describes."""

    def __init__(
        self, reader: Reader, device: torch.device, mmap: bool, user_code: Mapping[str, object], places: Places
    ) -> None:
        self.places = places
        self.reader, self.device, self.mmap, self.user_code = reader, device, mmap, user_code
        self.stored: dict[str, Tensor] = {}
        self.states: list[Embeddings | Dense] = []
        self.tensors: list[Tensor] = []

    def build_all(self) -> object:
        description = self.reader.description
        for index, state in enumerate(description["states"]):
            build_state = self._embeddings if "tables" in state else self._dense
            self.states.append(build_state(state, f"{index}/"))
        for view in description["tensors"]:
            dtype = json_settings.dtype_named(view["dtype"])
            self.tensors.append(
                view_of(self._stored(view["of"]), view["offset"], dtype, view["shape"], view["strides"])
            )
        return self.build(description["tree"])

    def build(self, node: Json) -> Any:
        if not isinstance(node, dict):
            return node
        ((tag, content),) = node.items()
        if tag == "state":
            return self.states[content]
        if tag == "tensor":
            return self.tensors[content]
        if tag in ("dict", "OrderedDict"):
            items = [(self.build(key), self.build(value)) for key, value in content]
            return dict(items) if tag == "dict" else OrderedDict(items)
        if tag == "sparse":
            return sparse_tensors.checked_sparse(**self.build(content)).to(self.device)
        if tag in RECORD_CLASSES:
            self.reader.verify_all()  # a delta's tensors are checked even if they are mapped
            return RECORD_CLASSES[tag](**self._fields(content))
        if tag == "record":
            return self._record(class_name=content[0], stored_fields=content[1])
        if tag == "complex":
            return complex(*content)
        return {"list": list, "tuple": tuple}[tag](map(self.build, content))

    def _fields(self, stored_fields: JsonObject) -> dict[str, object]:
        return {name: self.build(child) for name, child in stored_fields.items()}

    def _record(self, class_name: str | None, stored_fields: JsonObject) -> object:
        """Builds a dataclass or a named tuple."""
        cls: Any = TrainState if class_name is None else self.user_code[class_name]
        fields = self._fields(stored_fields)
        if not issubclass(cls, tuple):
            return _new_dataclass(cls, fields)
        named_tuple: Any = cls
        items = named_tuple._make([fields.pop(name) for name in named_tuple._fields])
        return with_attributes(items, fields)

    def _stored(self, name: str) -> Tensor:
        if name not in self.stored:
            dtype, shape = self.reader.dtype_and_shape(name)
            mapped = self.reader.map([name], torch.empty(shape, dtype=dtype, device=_META)) if self.mmap else None
            self.stored[name] = (
                self.reader.read_into(name, allocate(shape, dtype, self.device)) if mapped is None else mapped
            )
        return self.stored[name]

    def _fill(self, prefix: str, views: Mapping[str, Tensor]) -> None:
        self.stored |= {prefix + name: self.reader.read_into(prefix + name, view) for name, view in views.items()}

    def _embeddings(self, data: JsonObject, prefix: str) -> Embeddings:
        tables = {name: json_settings.table_from_json(each) for name, each in data["tables"].items()}
        usages = {
            name: json_settings.usage_from_json(each["optimizer"], self.user_code)
            for name, each in data["tables"].items()
        }
        features = {name: Feature(**each) for name, each in data["features"].items()}
        stack_shape = self.reader.shape(prefix + "step")
        # A file lacks the spare rows between keyed tables, so a mapped one cannot share its buffers.
        alone = {name: name for name, table in tables.items() if table.keyed and self.mmap and not stack_shape}
        spec = intern(tables, features, split_by_place(tables, usages, {**alone, **self.places}))
        # The file must really hold the tables before memory is set aside for them.
        occupied = {name: self._occupancy(prefix, name) for name in spec.key_counts_at}
        on_meta = unfilled_state(spec, _META, stack_shape, occupied=occupied)
        expected = tensor_names.buffer_tensors(on_meta, occupied)
        for views in expected:
            for name, view in views.items():
                self.reader.expect(prefix + name, view)
        names = [[prefix + name for name in views] for views in expected]
        buffers: list[Tensor] = []
        mapped: list[bool] = []
        for group in spec.groups:
            like = on_meta._buffers[group.buffers]
            maps = None if stack_shape else self._mapped(group, names[group.buffers], like)
            buffers += maps or new_buffers(spec, self.device, stack_shape, occupied, self.places, groups=[group])
            mapped += [maps is not None and buffer_name != KEYS for buffer_name in group.buffer_names]
        emb = unfilled_state(spec, self.device, stack_shape, tuple(buffers))
        self._fill(prefix, tensor_names.counter_and_hyper_tensors(emb))
        self._fill_first_values(prefix, emb)
        if emb._occupancies() != occupied:
            raise ValueError("a keyed table's key counts do not fit its keys")
        for views, is_mapped in zip(tensor_names.buffer_tensors(emb, occupied), mapped, strict=True):
            if not is_mapped:
                self._fill(prefix, views)
            self.stored |= {prefix + name: view for name, view in views.items()}
        link_keys(emb, occupied)
        return emb

    def _occupancy(self, prefix: str, table: str) -> Occupancy:
        name = prefix + tensor_names.name_of("tables", table, "census")  # the format's name for the key counts
        key_counts = self.reader.read_into(name, torch.empty(self.reader.shape(name), dtype=torch.int64, device="cpu"))
        capacity = int(key_counts[..., CAPACITY].max())
        stored = self.reader.shape(prefix + tensor_names.name_of("tables", table, *KEYS))[-1]
        if not stored <= capacity <= MAX_CAPACITY:
            raise ValueError(f"table {table!r} has {stored} keys in a capacity of {capacity}")
        return Occupancy(capacity, stored)

    def _mapped(self, group: TableGroup, names: list[list[str]], like: Sequence[Tensor]) -> list[Tensor] | None:
        """Returns a group's buffers as maps of the file, or None if they must be read."""
        if not self.mmap or group.layout.tables[0].name in self.places:
            return None
        if group.layout.keying and os.name != "posix":  # only POSIX can map a file over part of other memory
            return None
        if group.layout.keying:  # the last buffer is the key index, which is rebuilt in memory
            rows = [self.reader.map_with_zeros(name, each) for (name,), each in zip(names[:-1], like, strict=False)]
            return [*rows, torch.zeros_like(like[-1], device=self.device)]
        maps = [self.reader.map(*pair) for pair in zip(names, like, strict=True)]
        return None if any(each is None for each in maps) else maps  # type: ignore[return-value]

    def _fill_first_values(self, prefix: str, emb: Embeddings) -> None:
        """Version 0.1 did not store how a table's rows start, so for its files that takes the default."""
        views = tensor_names.first_value_tensors(emb)
        for table, (name, view) in zip(emb._spec.tables.values(), views.items(), strict=True):
            if prefix + name in self.reader.header:
                self.reader.read_into(prefix + name, view)
            else:
                view.copy_(view.new_tensor([init_scale_of(table), 0]))

    def _dense(self, data: JsonObject, prefix: str) -> Dense:
        structure = self.build(data["structure"])
        optimizers = data["optimizers"] if "optimizers" in data else [data["optimizer"]]
        usages = tuple(json_settings.dense_usage_from_json(each, self.user_code) for each in optimizers)
        roles = _checked_roles(data["roles"], usages) if "roles" in data else None
        named = zip(pytree.tree_leaves_with_path(structure), data["leaves"], strict=True)
        leaves = (
            Leaf(f"params{pytree.keystr(path)}", tuple(leaf["shape"]), json_settings.dtype_named(leaf["dtype"]))
            for (path, _), leaf in named
        )
        spec = intern_dense(structure, tuple(leaves), usages, roles)
        stack_shape = self.reader.shape(prefix + "step")
        hyper = []
        for name in spec.hyper:
            shape = self.reader.shape(prefix + tensor_names.name_of("hyper", name))
            is_complex = name in data["complex"]
            dtype = torch.complex128 if is_complex else torch.float64
            hyper.append(torch.empty(shape[:-1] if is_complex else shape, dtype=dtype, device=self.device))
        step = torch.empty(stack_shape, dtype=torch.int64, device=self.device)
        state = Dense(spec, spec.new_buffers(self.device, stack_shape), tuple(hyper), step)
        self._fill(prefix, tensor_names.dense_tensors(state))
        return state


def _checked_roles(data: Sequence[Sequence[int]], usages: Sequence[DenseUsage]) -> tuple[Role, ...]:
    roles = tuple(Role(*each) for each in data)
    for index, role in enumerate(roles):
        if not (0 <= role.usage < len(usages) and 0 <= role.source <= index and roles[role.source] == role):
            raise ValueError(f"dense leaf {index} has no optimizer, or is tied to no leaf")
    return roles


def _new_dataclass(cls: type, fields: dict[str, object]) -> object:
    """Makes an instance without running its `__init__`, which may compute, check or lack some fields."""
    # The `__new__` of a subclass of `TrainState` registers it as a pytree.
    record = cls.__new__(cls) if issubclass(cls, TrainState) else object.__new__(cls)
    # A file from before a field was added lacks it. A plain default is an attribute of the class already.
    factories = {field.name: field.default_factory for field in dataclasses.fields(cls)}
    defaults = {name: make() for name, make in factories.items() if name not in fields and callable(make)}
    return with_attributes(record, defaults | fields)
