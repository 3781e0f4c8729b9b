"""The names under which pickles, such as those of `torch.save`, hold this library's classes and functions.

A pickle names only this module, and a key of `_STORED`. So this module is public and stays where it is, and anything
else may move or be renamed. Older pickles name private modules that are gone, which `_OLD_MODULES` stands in for.
"""

from __future__ import annotations

import copyreg
import pickle
import sys
import types
from collections.abc import Callable
from typing import Any, cast

from pure_embed_kernels.call.key_index import Origin
from pure_embed_kernels.rules import builtin

from ._base.errors import PerformanceWarning
from ._deltas.delta import CheckedChange, Delta, ShardChange, StateChange, TableChange, Unstacked
from ._dense import state as dense_state
from ._dense.spec import DenseSpec, Leaf, Role, intern_dense
from ._distributed.planner import Plan
from ._ids.containers import Columns, Jagged, Packed
from ._lookup.sparse_gradient import Gradient
from ._optim.algorithm import BUILT_IN_RULES, Algorithm, Optimizer, Rule, Serving, Slot
from ._optim.schedules import BuiltInSchedule
from ._optim.tensor_optimizers import TensorAlgorithm, TensorOptimizer, TensorSlot
from ._rows.restrict import Restricted
from ._sweeps.sweep import Sweep
from ._sweeps.tune import Evaluation, Tuning
from ._tables import state as table_state
from ._tables.config import Feature, Table
from ._tables.spec import Spec, intern
from ._training.batch import Batch
from ._training.fit import Fit
from ._training.micro_batches import MicroBatches
from ._training.train_state import TrainState
from ._training.value_and_grad import Gradients

_RULES = {rule.__name__: rule for rule in (*BUILT_IN_RULES.values(), builtin.globally_decayed)}
_STORED: dict[str, Any] = {
    **_RULES,
    "Batch": Batch,
    "BuiltInSchedule": BuiltInSchedule,
    "CheckedChange": CheckedChange,
    "Columns": Columns,
    "Delta": Delta,
    "DenseSpec": intern_dense,
    "Dense": dense_state._unpickle,
    "Embeddings": table_state._unpickle,
    "Feature": Feature,
    "Fit": Fit,
    "Gradient": Gradient,
    "Gradients": Gradients,
    "Jagged": Jagged,
    "Leaf": Leaf,
    "Method": Algorithm,
    "MicroBatches": MicroBatches,
    "Optimizer": Optimizer,
    "Origin": Origin,
    "Packed": Packed,
    "Plan": Plan,
    "Restricted": Restricted,
    "Role": Role,
    "Serving": Serving,
    "ShardChange": ShardChange,
    "Slot": Slot,
    "Spec": intern,
    "StateChange": StateChange,
    "Sweep": Sweep,
    "Table": Table,
    "TableChange": TableChange,
    "TensorMethod": TensorAlgorithm,
    "TensorOptimizer": TensorOptimizer,
    "TensorSlot": TensorSlot,
    "TrainState": TrainState,
    "Tuning": Tuning,
    "Evaluation": Evaluation,
    "Unstacked": Unstacked,
}
_STORED_NAMES = {id(stored): name for name, stored in _STORED.items()}


def restore(name: str, *arguments: object) -> object:
    """Makes an instance, whose fields the pickle sets afterwards, or calls a function."""
    maker = _STORED[name]
    return maker.__new__(maker, *arguments) if isinstance(maker, type) else maker(*arguments)


def restore_method(fields: dict[str, Any]) -> Algorithm:
    """Makes an `Algorithm`, which was once called a method. Pickles hold this function's name, so it cannot change."""
    built_in = {name: _STORED[fields[name]] for name in ("rule", "read") if isinstance(fields[name], str)}
    return Algorithm(**fields | built_in)


def _reduce(value: object) -> tuple[Any, ...]:
    """Returns pickle's usual recipe for a value, with its class or function replaced by a key of `_STORED`."""
    make, arguments, *rest = cast(tuple[Any, ...], value.__reduce_ex__(pickle.DEFAULT_PROTOCOL))
    if id(make) not in _STORED_NAMES:  # it is Python's own function, which takes the class first
        make, *arguments = arguments
    return restore, (_STORED_NAMES[id(make)], *arguments), *rest


def _reduce_algorithm(algorithm: Algorithm) -> tuple[Callable[..., Algorithm], tuple[dict[str, object]]]:
    """Pickle has no hook for functions, so the built-in rules are replaced by their names here."""
    functions = {"rule": algorithm.rule, "read": algorithm.read}
    built_in = {field: _STORED_NAMES[id(rule)] for field, rule in functions.items() if id(rule) in _STORED_NAMES}
    return restore_method, (vars(algorithm) | built_in,)


class _OldAlgorithm:
    """Reads old pickles, in which an `Algorithm` was a named tuple, and one with no rule stood for `Serving`."""

    def __new__(cls, name: str, rule: Rule | None, options: Any, *rest: Any) -> Any:
        if rule is None:
            return Serving(**dict(options), part=rest[-1])
        return Algorithm(name, rule, options, *rest)


_OLD_MODULES: dict[str, dict[str, object]] = {
    "pure_embed._config": {"Feature": Feature, "Table": Table},
    "pure_embed._dense": {"Dense": dense_state.Dense, "_unpickle": dense_state._unpickle},
    "pure_embed._dense_spec": {"Leaf": Leaf},
    "pure_embed._embeddings": {"Embeddings": table_state.Embeddings, "_unpickle": table_state._unpickle},
    "pure_embed._fit": {"Fit": Fit},
    "pure_embed._ids": {"Jagged": Jagged, "Packed": Packed},
    "pure_embed._messages": {"PerformanceWarning": PerformanceWarning},
    "pure_embed._method": {"Method": _OldAlgorithm, "Optimizer": Optimizer, "Slot": Slot},
    "pure_embed._optim.method": {"Method": Algorithm, "Optimizer": Optimizer, "Serving": Serving, "Slot": Slot},
    "pure_embed._optim.schedule": {"BuiltInSchedule": BuiltInSchedule},
    "pure_embed._optim.whole": {
        "TensorMethod": TensorAlgorithm,
        "TensorOptimizer": TensorOptimizer,
        "TensorSlot": TensorSlot,
    },
    "pure_embed._pickles": {"restore": restore, "restore_method": restore_method},
    "pure_embed._restrict": {"Restricted": Restricted},
    "pure_embed._sharded.planner": {"Plan": Plan},
    "pure_embed._sparse": {"Gradient": Gradient},
    "pure_embed._storage.delta": {"Delta": Delta, "StateChange": StateChange, "TableChange": TableChange},
    "pure_embed._sweep": {"Sweep": Sweep},
    "pure_embed._tables.gradient": {"Gradient": Gradient},
    "pure_embed._tables.ids": {"Columns": Columns, "Jagged": Jagged, "Packed": Packed},
    "pure_embed._train": {"Batch": Batch, "TrainState": TrainState},
    "pure_embed._training.restrict": {"Restricted": Restricted},
    "pure_embed._training.state": {"TrainState": TrainState},
    "pure_embed._training.sweep": {"Sweep": Sweep},
    "pure_embed.schedules": {"_BuiltIn": BuiltInSchedule},
    "pure_embed_kernels.call.keying": {"Origin": Origin},
    "pure_embed_kernels.reference.rules": dict(_RULES),
}


def _set_fields_of_optimizer(optimizer: object, stored: dict[str, object]) -> None:
    """Older pickles hold the field `_algorithm` under the name `_method`."""
    vars(optimizer).update({"_algorithm" if name == "_method" else name: value for name, value in stored.items()})


def install() -> None:
    """Has pickle write the stored names, and lets it import the modules that older pickles name."""
    PerformanceWarning.__module__ = "pure_embed"  # a class is pickled by its module, and this one is public
    classes = [stored for stored in _STORED.values() if isinstance(stored, type)]
    for cls in (*classes, table_state.Embeddings, dense_state.Dense, Spec, DenseSpec):
        copyreg.pickle(cls, _reduce_algorithm if cls is Algorithm else _reduce)
    for optimizer in (Optimizer, TensorOptimizer):
        optimizer.__setstate__ = _set_fields_of_optimizer  # type: ignore[union-attr]
    # Importing a module looks in `sys.modules` first, so one that is put there needs no file.
    for name, contents in _OLD_MODULES.items():
        module = sys.modules.setdefault(name, types.ModuleType(name))
        vars(module).update(contents)
