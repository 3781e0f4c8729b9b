"""What a call assigns to the attributes of a module copy is dropped with it. This raises where that matters."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from typing import TypeAlias

import numpy as np
from torch import Tensor

from pure_embed_kernels.private_torch import pytree

from .._purity.protection import Protected
from .._training.loss_tape import KeptValue, LossTape
from .module_attributes import PLAIN_VALUES, Assignment

AssignedValues: TypeAlias = dict[str, list[object]]  # by the path of the attribute
USE_A_BUFFER = "A call depends on no earlier one, so to carry a value from call to call, make it a buffer."


def attribute_of(path: str) -> str:
    """Returns the path of an attribute, given the path of an item in it."""
    return path.partition("[")[0]


def replaces_a_python_value(change: Assignment) -> bool:
    """Whether one Python value has replaced another, as when a counter or a flag changes."""
    _, old, new = change
    if old is None or new is None:
        return False
    return type(old) in (set, np.ndarray) or (type(old) in PLAIN_VALUES and type(new) in PLAIN_VALUES)


def record_kept_value(tape: LossTape, change: Assignment, can_read_the_copy: bool) -> None:
    """Records a dropped value on the tape, so that a loss can be refused if it looks for that on the module."""
    path, old, new = change
    if type(old) in (int, float) and isinstance(new, Tensor) and not (can_read_the_copy and new.requires_grad):
        raise ValueError(
            f"The module puts a tensor in its attribute {path!r}, where the module itself keeps {old!r}. To add it to "
            f"the loss, read it in a function that you pass to apply as method=. {USE_A_BUFFER}"
        )
    if not can_read_the_copy:
        tape.kept += [KeptValue(path, leaf) for leaf in pytree.tree_leaves(new)]


class Unreadable(Protected):
    """An attribute that is on the meta device, or that an earlier call of the original module has computed."""

    def for_reading(self) -> Tensor:
        if self.tensor.is_meta:
            raise ValueError(
                f"The module's attribute {self.path!r} is on the meta device, and no state has its values. Make it a "
                "buffer, or give it a device."
            )
        raise outdated_attribute_error(str(self.path))


def outdated_attribute_error(path: str) -> ValueError:
    return ValueError(
        f"The module's attribute {path!r} was computed from its own weights before this call, so it does not follow "
        "the state. Reset it on the module."
    )


def refuse_running_values(first: AssignedValues, second: AssignedValues, read: Collection[Hashable]) -> None:
    """Compares what two calls in a row have assigned. `read` has the `id` of each tensor that the second has read."""
    for path, values in first.items():
        later = second.get(path, [])
        for old, new in zip(values, later, strict=False):
            has_counted = type(old) in PLAIN_VALUES and type(new) is type(old) and old != new
            if has_counted or (id(old) in read and (new is not old or len(later) != len(values))):
                raise ValueError(f"The module keeps a running value in its attribute {path!r}. {USE_A_BUFFER}")
