"""Converts tables and optimizers to JSON and back, and names the user's code that they refer to."""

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
_OTHER_STORED_CLASSES = "pure_embed.pickles"  # which imports every class that can be part of a stored value


class CannotLoad(ValueError):
    """The file is undamaged, but needs code that has not been provided."""


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    if not isinstance(vars(torch).get(name), torch.dtype):
        raise ValueError(f"there is no dtype {name!r}")
    return vars(torch)[name]


def table_to_json(table: Table) -> JsonObject:
    names = _TABLE_FIELDS + _FORMAT_2_FIELDS if needs_format_2(table) else _TABLE_FIELDS
    return {"dtype": dtype_name(table.dtype), **{name: getattr(table, name) for name in names}}


def needs_format_2(table: Table) -> bool:
    return table.keyed or table.track


def table_from_json(data: JsonObject) -> Table:
    names = _TABLE_FIELDS + _FORMAT_2_FIELDS if "keyed" in data else _TABLE_FIELDS
    return Table(dtype=dtype_named(data["dtype"]), **{name: data[name] for name in names})


class CodeNames:
    """Names the user's functions and classes, which a checkpoint cannot hold."""

    def __init__(self) -> None:
        self.wanted: dict[str, JsonObject] = {}
        self.user_code: dict[str, object] = {}

    def of(self, code: object, role: str) -> str:
        """Returns a name that no other function or class in this checkpoint has."""
        name = stem = getattr(code, "__name__", type(code).__name__)
        while self.user_code.setdefault(name, code) != code:
            name = f"{stem} {len(self.user_code)}"
        class_path = None
        if isinstance(code, type):
            class_path = [_public_module(code.__module__, code.__qualname__), code.__qualname__]
        self.wanted.setdefault(name, {"role": role, "class": class_path})
        return name


def provided(wanted: JsonObject, given: Mapping[str, object], path: object) -> dict[str, Any]:
    """Returns the code that `CodeNames` named. A class may also come from a loaded module, but none is imported."""
    found = {name: given.get(name) or _loaded_class(each["class"]) for name, each in wanted.items()}
    if missing := [name for name, code in found.items() if not callable(code)]:
        needs = "; ".join(f"{name!r}, {wanted[name]['role']}" for name in missing)
        raise CannotLoad(f"{path} needs code that a file cannot hold: {needs}. Pass provide={{{missing[0]!r}: ...}}.")
    return found


def _public_module(module: str, name: str) -> str:
    """Returns the public module of a library class. Earlier releases stored its private one, which may change."""
    if not module.startswith("pure_embed._"):
        return module
    public = (each for each in _PUBLIC_MODULES if name in sys.modules[each].__all__)
    return next(public, _OTHER_STORED_CLASSES if name in vars(sys.modules[_OTHER_STORED_CLASSES]) else module)


def _loaded_class(class_path: list[str] | None) -> type | None:
    """Finds a dataclass or a named tuple by its module and qualified name, if that module is loaded."""
    if not class_path:
        return None
    module, qualified_name = class_path
    found: object = sys.modules.get(_public_module(module, qualified_name))
    for name in qualified_name.split("."):
        found = getattr(found, "__dict__", {}).get(name)
    if isinstance(found, type) and (dataclasses.is_dataclass(found) or hasattr(found, "_fields")):
        return found
    return None


def usage_to_json(usage: Usage, names: CodeNames, owner: str) -> JsonObject:
    if isinstance(usage, Serving):
        origin = usage.origin and {
            "dtype": dtype_name(usage.origin.dtype),
            "max_norm": usage.origin.max_norm,
        }
        optional = {"origin": origin, "has_source": usage.has_source}
        return {"name": "frozen", "bits": usage.bits} | {name: value for name, value in optional.items() if value}
    is_built_in = BUILT_IN_RULES.get(usage.name) is usage.rule
    return {
        "name": usage.name,
        "rule": None if is_built_in else names.of(usage.rule, f"the row rule of {owner}"),
        "options": dict(usage.options),
        "hyperparameters": usage.hyper,
        "slots": usage.slots,
        "schedule": _schedule_to_json(usage.schedule, names, owner),
    }


def usage_from_json(data: JsonObject, user_code: Mapping[str, Any]) -> Usage:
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
        BUILT_IN_RULES[data["name"]] if data["rule"] is None else user_code[data["rule"]],
        tuple(data["options"].items()),
        tuple(data["hyperparameters"]),
        tuple(Slot(name, bool(wide)) for name, wide in data["slots"]),
        globally_decayed if data["options"].get("decay") == "global" else None,
        _schedule_from_json(data["schedule"], user_code),
    )


def _schedule_to_json(schedule: Schedule | None, names: CodeNames, owner: str) -> object:
    if isinstance(schedule, BuiltInSchedule):
        return dataclasses.asdict(schedule)
    return None if schedule is None else names.of(schedule, f"the schedule of {owner}")


def _schedule_from_json(data: Json, user_code: Mapping[str, Any]) -> Schedule | None:
    if isinstance(data, dict):
        return BuiltInSchedule(**data)
    return None if data is None else user_code[data]


def dense_usage_to_json(usage: DenseUsage, names: CodeNames) -> JsonObject:
    """A usage that format 1 cannot hold gets the key "kind"."""
    owner = "the dense parameters"
    if usage == NOT_TRAINED:
        return {"kind": "not trained"}
    if not isinstance(usage, TensorAlgorithm):
        return usage_to_json(usage, names, owner)
    return {
        "kind": "whole tensor",
        "name": usage.name,
        "rule": names.of(usage.rule, f"the update function of {owner}"),
        "hyperparameters": usage.hyper,
        "slots": [(name, shape, dtype_name(dtype)) for name, shape, dtype in usage.slots],
        "schedule": _schedule_to_json(usage.schedule, names, owner),
    }


def dense_usage_from_json(data: JsonObject, user_code: Mapping[str, Any]) -> DenseUsage:
    if "kind" not in data:
        return usage_from_json(data, user_code)
    if data["kind"] == "not trained":
        return NOT_TRAINED
    return TensorAlgorithm(
        name=data["name"],
        rule=user_code[data["rule"]],
        hyper=tuple(data["hyperparameters"]),
        schedule=_schedule_from_json(data["schedule"], user_code),
        slots=tuple(TensorSlot(name, tuple(shape), dtype_named(dtype)) for name, shape, dtype in data["slots"]),
    )
