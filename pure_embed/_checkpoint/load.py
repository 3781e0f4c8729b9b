"""Rebuilds a nest from its description. Nothing in a file is run or imported, and no size in it is trusted."""

from __future__ import annotations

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

from .._base.overlapping_tensors import view_of
from .._base.torch_modes import making_leaves
from .._deltas.delta import OWN_RECORDS
from .._dense.spec import DenseUsage, Leaf, Role, intern_dense
from .._dense.state import Dense
from .._tables.allocate import blank, link_keys, new_buffers
from .._tables.config import Feature, init_scale_of
from .._tables.extents import Occupancy
from .._tables.placement import Places, Where, checked_places, kept_apart
from .._tables.spec import TableGroup, intern
from .._tables.state import Embeddings
from .._training.train_state import TrainState
from .._trees.nests import new_record, with_attributes
from . import json_settings, sparse_tensors, tensor_names
from .safetensors_file import Json, JsonObject, Reader, require_regular

_META = torch.device("meta")


@making_leaves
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
            things = json_settings.provided(reader.description["code"], provide or {}, path)
            return _Builder(reader, target, mmap, things, places).build_all()
        except json_settings.CannotLoad as error:
            raise ValueError(*error.args) from None
        except torch.OutOfMemoryError:
            raise
        except (ValueError, LookupError, TypeError, AttributeError, RuntimeError, OverflowError) as error:
            also = ", or the code provided does not fit it" if provide else ""
            raise ValueError(f"{path} is damaged{also}: {type(error).__name__}: {error}") from error


def _table_names(reader: Reader) -> dict[str, None]:
    steps = (name.split("/") for name in reader.header)
    return dict.fromkeys(unquote(each[2]) for each in steps if each[1:2] == ["tables"] and len(each) > 2)


class _Builder:
    def __init__(
        self, reader: Reader, device: torch.device, mmap: bool, things: Mapping[str, object], places: Places
    ) -> None:
        self.places = places
        self.reader, self.device, self.mmap, self.things = reader, device, mmap, things
        self.stored: dict[str, Tensor] = {}
        self.states: list[Any] = []
        self.tensors: list[Tensor] = []

    def build_all(self) -> Any:
        description = self.reader.description
        for number, state in enumerate(description["states"]):
            self.states.append((self._embeddings if "tables" in state else self._dense)(state, f"{number}/"))
        for view in description["tensors"]:
            dtype = json_settings.dtype_named(view["dtype"])
            self.tensors.append(
                view_of(self._stored(view["of"]), view["offset"], dtype, view["shape"], view["strides"])
            )
        return self.build(description["tree"])

    def build(self, node: Json) -> Any:
        if not isinstance(node, dict):
            return node
        ((kind, content),) = node.items()
        if kind in ("state", "tensor"):
            return (self.states if kind == "state" else self.tensors)[content]
        if kind in ("dict", "OrderedDict"):
            return (dict if kind == "dict" else OrderedDict)((self.build(k), self.build(v)) for k, v in content)
        if kind == "sparse":
            return sparse_tensors.checked_sparse(**self.build(content)).to(self.device)
        if kind in OWN_RECORDS:
            self.reader.verify_all()  # mapped tensors too
            return OWN_RECORDS[kind](**{name: self.build(child) for name, child in content.items()})
        if kind == "record":
            cls: Any = TrainState if content[0] is None else self.things[content[0]]
            fields = {name: self.build(child) for name, child in content[1].items()}
            if not issubclass(cls, tuple):
                return new_record(cls, fields)
            named_tuple: Any = cls
            items = named_tuple._make([fields.pop(name) for name in named_tuple._fields])
            return with_attributes(items, fields)
        return (
            complex(*content) if kind == "complex" else {"list": list, "tuple": tuple}[kind](map(self.build, content))
        )

    def _stored(self, name: str) -> Tensor:
        if name not in self.stored:
            dtype, shape = self.reader.form(name)
            mapped = self.reader.map([name], torch.empty(shape, dtype=dtype, device=_META)) if self.mmap else None
            self.stored[name] = (
                self.reader.read_into(name, allocate(shape, dtype, self.device)) if mapped is None else mapped
            )
        return self.stored[name]

    def _fill(self, prefix: str, views: Mapping[str, Tensor]) -> None:
        self.stored |= {prefix + name: self.reader.read_into(prefix + name, view) for name, view in views.items()}

    def _embeddings(self, data: JsonObject, prefix: str) -> Embeddings:
        tables = {name: json_settings.table_from_json(each) for name, each in data["tables"].items()}
        algorithms = {
            name: json_settings.algorithm_from_json(each["optimizer"], self.things)
            for name, each in data["tables"].items()
        }
        features = {name: Feature(**each) for name, each in data["features"].items()}
        members = self.reader.form(prefix + "step")[1]
        # A file lacks the spare rows between keyed tables, so each that is mapped gets buffers of its own.
        alone = {name: name for name, table in tables.items() if table.keyed and self.mmap and not members}
        spec = intern(tables, features, kept_apart(tables, algorithms, {**alone, **self.places}))
        # The file must really hold the tables before memory is set aside for them.
        occupied = {name: self._occupancy(prefix, name) for name in spec.key_counts_at}
        outline = blank(spec, _META, members, occupied=occupied)
        expected = tensor_names.buffer_parts(outline, occupied)
        for name, view in (item for views in expected for item in views.items()):
            self.reader.expect(prefix + name, view)
        names = [[prefix + name for name in views] for views in expected]
        buffers: list[Tensor] = []
        mapped: list[bool] = []
        for group in spec.groups:
            maps = None if members else self._mapped(group, names[group.buffers], outline._buffers[group.buffers])
            buffers += maps or new_buffers(spec, self.device, members, occupied, self.places, groups=[group])
            mapped += [maps is not None and kind != KEYS for kind in group.buffer_names]
        emb = blank(spec, self.device, members, tuple(buffers))
        self._fill(prefix, tensor_names.small_parts(emb))
        self._fill_first_values(prefix, emb)
        if emb._occupancies() != occupied:
            raise ValueError("a keyed table's key counts do not fit its keys")
        for views, is_mapped in zip(tensor_names.buffer_parts(emb, occupied), mapped, strict=True):
            if not is_mapped:
                self._fill(prefix, views)
            self.stored |= {prefix + name: view for name, view in views.items()}
        link_keys(emb, occupied)
        return emb

    def _occupancy(self, prefix: str, table: str) -> Occupancy:
        name = prefix + tensor_names.name_of("tables", table, "census")
        key_counts = self.reader.read_into(
            name, torch.empty(self.reader.form(name)[1], dtype=torch.int64, device="cpu")
        )
        capacity, stored = (
            int(key_counts[..., CAPACITY].max()),
            self.reader.form(prefix + tensor_names.name_of("tables", table, *KEYS))[1][-1],
        )
        if not stored <= capacity <= MAX_CAPACITY:
            raise ValueError(f"table {table!r} has {stored} keys in a capacity of {capacity}")
        return Occupancy(capacity, stored)

    def _mapped(self, group: TableGroup, names: list[list[str]], like: Sequence[Tensor]) -> list[Tensor] | None:
        if not self.mmap or group.layout.tables[0].name in self.places:
            return None
        if group.layout.keying and os.name != "posix":  # where no file can be mapped over a part of other memory
            return None
        if group.layout.keying:  # whose index is made anew, in memory
            rows = [self.reader.map_with_zeros(name, each) for (name,), each in zip(names[:-1], like, strict=False)]
            return [*rows, torch.zeros_like(like[-1], device=self.device)]
        maps = [self.reader.map(*pair) for pair in zip(names, like, strict=True)]
        return None if any(each is None for each in maps) else maps  # type: ignore[return-value]

    def _fill_first_values(self, prefix: str, emb: Embeddings) -> None:
        for table, (name, view) in zip(
            emb._spec.tables.values(), tensor_names.first_value_parts(emb).items(), strict=True
        ):
            if prefix + name in self.reader.header:
                self.reader.read_into(prefix + name, view)
            else:
                view.copy_(view.new_tensor([init_scale_of(table), 0]))

    def _dense(self, data: JsonObject, prefix: str) -> Dense:
        skeleton = self.build(data["structure"])
        optimizers = data["optimizers"] if "optimizers" in data else [data["optimizer"]]
        usages = tuple(json_settings.dense_usage_from_json(each, self.things) for each in optimizers)
        roles = _checked_roles(data["roles"], usages) if "roles" in data else None
        named = zip(pytree.tree_leaves_with_path(skeleton), data["leaves"], strict=True)
        leaves = (
            Leaf(f"params{pytree.keystr(p)}", tuple(x["shape"]), json_settings.dtype_named(x["dtype"]))
            for (p, _), x in named
        )
        spec = intern_dense(skeleton, tuple(leaves), usages, roles)
        members = self.reader.form(prefix + "step")[1]
        hyper = []
        for name in spec.hyper:
            shape, is_complex = (
                self.reader.form(prefix + tensor_names.name_of("hyper", name))[1],
                name in data["complex"],
            )
            dtype = torch.complex128 if is_complex else torch.float64
            hyper.append(torch.empty(shape[:-1] if is_complex else shape, dtype=dtype, device=self.device))
        step = torch.empty(members, dtype=torch.int64, device=self.device)
        state = Dense(spec, spec.new_buffers(self.device, members), tuple(hyper), step)
        self._fill(prefix, tensor_names.dense_parts(state))
        return state


def _checked_roles(data: Sequence[Sequence[int]], usages: Sequence[DenseUsage]) -> tuple[Role, ...]:
    roles = tuple(Role(*each) for each in data)
    for index, role in enumerate(roles):
        if not (0 <= role.usage < len(usages) and 0 <= role.source <= index and roles[role.source] == role):
            raise ValueError(f"dense leaf {index} has no optimizer, or is tied to no leaf")
    return roles
