"""The names under which earlier releases stored classes and functions.

`torch.save` and checkpoints name a class by its module. Each name here leads to what has taken its place.
"""

from __future__ import annotations

import sys
import types
from typing import Any

from pure_embed_kernels.rules import builtin

from ._base.errors import PerformanceWarning
from ._dense import state as dense_state
from ._dense.spec import Leaf
from ._optim.method import Method, Optimizer, Rule, Serving, Slot
from ._optim.schedule import BuiltInSchedule
from ._tables import state as table_state
from ._tables.config import Feature, Table
from ._tables.gradient import Gradient
from ._tables.ids import Jagged, Packed
from ._training.batch import Batch
from ._training.fit import Fit
from ._training.restrict import Restricted
from ._training.state import TrainState
from ._training.sweep import Sweep


class _OldMethod:
    """A `Method` was a named tuple, and one with no rule stood for `Serving`."""

    def __new__(cls, name: str, rule: Rule | None, options: Any, *rest: Any) -> Any:
        if rule is None:
            return Serving(**dict(options), part=rest[-1])
        return Method(name, rule, options, *rest)


_RULES = ("sgd", "adagrad", "rowwise_adagrad", "counter_adagrad", "cowclip_adagrad", "adam", "lars", "ftrl")
_MODULES: dict[str, dict[str, object]] = {
    "pure_embed._config": {"Feature": Feature, "Table": Table},
    "pure_embed._dense": {"Dense": dense_state.Dense, "_unpickle": dense_state._unpickle},
    "pure_embed._dense_spec": {"Leaf": Leaf},
    "pure_embed._embeddings": {"Embeddings": table_state.Embeddings, "_unpickle": table_state._unpickle},
    "pure_embed._fit": {"Fit": Fit},
    "pure_embed._ids": {"Jagged": Jagged, "Packed": Packed},
    "pure_embed._messages": {"PerformanceWarning": PerformanceWarning},
    "pure_embed._method": {"Method": _OldMethod, "Optimizer": Optimizer, "Slot": Slot},
    "pure_embed._restrict": {"Restricted": Restricted},
    "pure_embed._sparse": {"Gradient": Gradient},
    "pure_embed._sweep": {"Sweep": Sweep},
    "pure_embed._train": {"Batch": Batch, "TrainState": TrainState},
    "pure_embed.schedules": {"_BuiltIn": BuiltInSchedule},
    "pure_embed_kernels.reference.rules": {name: getattr(builtin, name) for name in (*_RULES, "globally_decayed")},
}


def install() -> None:
    """Importing a module looks in `sys.modules` first, so one that is put there needs no file."""
    for name, contents in _MODULES.items():
        module = sys.modules.setdefault(name, types.ModuleType(name))
        vars(module).update(contents)
