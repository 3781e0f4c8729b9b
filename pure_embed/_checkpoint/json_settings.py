"""Tables, features and optimizers as JSON, and back."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Mapping
from typing import Any

import torch

from pure_embed_kernels.call.key_index import Origin
from pure_embed_kernels.rules.builtin import globally_decayed

from .._dense.spec import NOT_TRAINED, DenseUsage
from .._optim.algorithm import BUILT_IN_RULES, Algorithm, Schedule, Serving, Slot, Usage
from .._optim.schedules import BuiltInSchedule
from .._optim.tensor_optimizers import TensorAlgorithm, TensorSlot
from .._tables.config import Table
from .safetensors_file import Json, JsonObject

_TABLE_FIELDS = ("rows", "dim", "padding_id", "max_norm", "scale_grad_by_freq", "stochastic_rounding", "bad_ids")
_FORMAT_2_FIELDS = ("keyed", "when_full", "admit", "track")
_PUBLIC_MODULES = ("pure_embed", "pure_embed.sparse")


class CannotLoad(ValueError):
    """Though the file is whole."""


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    if not isinstance(vars(torch).get(name), torch.dtype):
        raise ValueError(f"there is no dtype {name!r}")
    return vars(torch)[name]


def table_to_json(table: Table) -> JsonObject:
    names = _TABLE_FIELDS + _FORMAT_2_FIELDS * needs_format_2(table)
    return {"dtype": dtype_name(table.dtype), **{name: getattr(table, name) for name in names}}


def needs_format_2(table: Table) -> bool:
    return table.keyed or table.track


def table_from_json(data: JsonObject) -> Table:
    names = _TABLE_FIELDS + _FORMAT_2_FIELDS * ("keyed" in data)
    return Table(dtype=dtype_named(data["dtype"]), **{name: data[name] for name in names})


class Names:
    """Names the user's functions and classes, which a checkpoint cannot hold."""

    def __init__(self) -> None:
        self.wanted: dict[str, JsonObject] = {}
        self.things: dict[str, Any] = {}

    def of(self, thing: object, role: str) -> str:
        name = stem = getattr(thing, "__name__", type(thing).__name__)
        while self.things.setdefault(name, thing) != thing:
            name = f"{stem} {len(self.things)}"
        home = (
            [_public_module(thing.__module__, thing.__qualname__), thing.__qualname__]
            if isinstance(thing, type)
            else None
        )
        self.wanted.setdefault(name, {"role": role, "class": home})
        return name


def provided(wanted: JsonObject, given: Mapping[str, object], path: object) -> dict[str, Any]:
    """What `Names` named. A class may also come from a module that is loaded already; none is imported."""
    found = {name: given.get(name) or _loaded_class(each["class"]) for name, each in wanted.items()}
    if missing := [name for name, thing in found.items() if not callable(thing)]:
        needs = "; ".join(f"{name!r}, {wanted[name]['role']}" for name in missing)
        raise CannotLoad(f"{path} needs code that a file cannot hold: {needs}. Pass provide={{{missing[0]!r}: ...}}.")
    return found


def _public_module(module: str, name: str) -> str:
    """The library's classes may move between its private modules, which earlier releases named in their files."""
    if not module.startswith("pure_embed._"):
        return module
    return next((each for each in _PUBLIC_MODULES if name in sys.modules[each].__all__), module)


def _loaded_class(home: list[str] | None) -> type | None:
    found: Any = home and sys.modules.get(_public_module(*home))
    for part in home[1].split(".") if home else ():
        found = getattr(found, "__dict__", {}).get(part)
    is_data = isinstance(found, type) and (dataclasses.is_dataclass(found) or hasattr(found, "_fields"))
    return found if is_data else None


def algorithm_to_json(algorithm: Usage, names: Names, owner: str) -> JsonObject:
    if isinstance(algorithm, Serving):
        origin = algorithm.origin and {
            "dtype": dtype_name(algorithm.origin.dtype),
            "max_norm": algorithm.origin.max_norm,
        }
        optional = {"origin": origin, "has_source": algorithm.has_source}
        return {"name": "frozen", "bits": algorithm.bits} | {name: value for name, value in optional.items() if value}
    return {
        "name": algorithm.name,
        "rule": None
        if BUILT_IN_RULES.get(algorithm.name) is algorithm.rule
        else names.of(algorithm.rule, f"the row rule of {owner}"),
        "options": dict(algorithm.options),
        "hyperparameters": algorithm.hyper,
        "slots": algorithm.slots,
        "schedule": _schedule_to_json(algorithm.schedule, names, owner),
    }


def algorithm_from_json(data: JsonObject, things: Mapping[str, Any]) -> Usage:
    if "bits" in data:
        if data["bits"] not in (0, 2, 4, 8):
            raise ValueError(f"no table has {data['bits']!r} bits")
        origin = data.get("origin")
        return Serving(
            bits=data["bits"],
            origin=origin and Origin(dtype_named(origin["dtype"]), origin["max_norm"]),
            has_source="has_source" in data,
        )
    return Algorithm(
        data["name"],
        BUILT_IN_RULES[data["name"]] if data["rule"] is None else things[data["rule"]],
        tuple(data["options"].items()),
        tuple(data["hyperparameters"]),
        tuple(Slot(name, bool(wide)) for name, wide in data["slots"]),
        globally_decayed if data["options"].get("decay") == "global" else None,
        _schedule_from_json(data["schedule"], things),
    )


def _schedule_to_json(schedule: Schedule | None, names: Names, owner: str) -> object:
    if isinstance(schedule, BuiltInSchedule):
        return dataclasses.asdict(schedule)
    return None if schedule is None else names.of(schedule, f"the schedule of {owner}")


def _schedule_from_json(data: Json, things: Mapping[str, Any]) -> Schedule | None:
    if isinstance(data, dict):
        return BuiltInSchedule(**data)
    return None if data is None else things[data]


def dense_usage_to_json(usage: DenseUsage, names: Names) -> JsonObject:
    """Those that format 1 cannot hold have a `kind`."""
    owner = "the dense parameters"
    if usage == NOT_TRAINED:
        return {"kind": "not trained"}
    if not isinstance(usage, TensorAlgorithm):
        return algorithm_to_json(usage, names, owner)
    return {
        "kind": "whole tensor",
        "name": usage.name,
        "rule": names.of(usage.rule, f"the update function of {owner}"),
        "hyperparameters": usage.hyper,
        "slots": [(name, shape, dtype_name(dtype)) for name, shape, dtype in usage.slots],
        "schedule": _schedule_to_json(usage.schedule, names, owner),
    }


def dense_usage_from_json(data: JsonObject, things: Mapping[str, Any]) -> DenseUsage:
    if "kind" not in data:
        return algorithm_from_json(data, things)
    if data["kind"] == "not trained":
        return NOT_TRAINED
    return TensorAlgorithm(
        name=data["name"],
        rule=things[data["rule"]],
        hyper=tuple(data["hyperparameters"]),
        schedule=_schedule_from_json(data["schedule"], things),
        slots=tuple(TensorSlot(name, tuple(shape), dtype_named(dtype)) for name, shape, dtype in data["slots"]),
    )
