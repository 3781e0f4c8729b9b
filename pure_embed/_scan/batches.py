"""Takes a `scan`'s batches apart, and puts its outputs together."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pure_embed_kernels.memory.allocation import allocate
from pure_embed_kernels.private_torch import pytree
from pure_embed_kernels.private_torch.operators import copy_each

from .._base.errors import described
from .._base.pytrees import PyTree
from .._training.batch import Batch


class Slices:
    """The batches of a scan: the items of a list or of a tuple of `Batch`, or the slices of a pytree."""

    def __init__(self, batches: PyTree) -> None:
        self.structure: pytree.TreeSpec | None = None
        if isinstance(batches, list) or (type(batches) is tuple and all(type(each) is Batch for each in batches)):
            self.items = list(batches)
            self.count = len(batches)
        else:
            self.items, self.structure = pytree.tree_flatten(batches)
            self.count = _common_length(self.items)

    def leaves(self) -> list[object]:
        return pytree.tree_leaves(self.items) if self.structure is None else self.items

    def first_list_item(self) -> PyTree:
        """Returns the first batch of a list. Slices are new tensors, so only an item of a list can hold a state."""
        return self.items[0] if self.structure is None else None

    def step_input(self, step: int) -> PyTree:
        """Returns a step's batch as the compiled step takes it: an item of the list, or else the leaves of a slice."""
        if self.structure is None:
            return self.items[step]
        return tuple(None if leaf is None else leaf[step] for leaf in self.items)

    def step_inputs(self, start: int = 0) -> Sequence[PyTree]:
        """Returns `step_input` for each step from `start` on, and is quicker than calling that for each."""
        if self.structure is None:
            return self.items[start:]
        columns = [[None] * (self.count - start) if leaf is None else leaf[start:].unbind() for leaf in self.items]
        return list(zip(*columns, strict=True))

    def batches_in(self, steps: slice) -> PyTree:
        """Returns the batches of these steps, as a list or a pytree, whichever the scan was given."""
        if self.structure is None:
            return self.items[steps]
        return pytree.tree_unflatten([None if leaf is None else leaf[steps] for leaf in self.items], self.structure)

    def batch_of(self, step_input: PyTree) -> PyTree:
        return step_input if self.structure is None else pytree.tree_unflatten(step_input, self.structure)

    def batches(self) -> list[PyTree]:
        return [self.batch_of(step_input) for step_input in self.step_inputs()]


def _common_length(leaves: Sequence[object]) -> int:
    tensors = [leaf for leaf in leaves if leaf is not None]
    lengths = []
    for leaf in tensors:
        if not isinstance(leaf, Tensor) or not leaf.dim():
            raise TypeError(
                f"scan takes an iterable of batches, or a pytree of tensors with a first axis, not {described(leaf)}."
            )
        lengths.append(leaf.shape[0])
    for length in lengths:
        if length != lengths[0]:
            raise ValueError(
                f"The tensors of scan's batches must have a first axis in common, but have {lengths[0]} and {length}. "
                "Pass batches of unlike sizes as a list."
            )
    if not lengths:
        raise TypeError("scan takes an iterable of batches, or a pytree of tensors, but got no tensor.")
    return lengths[0]


def stack_outputs(outputs: Sequence[object]) -> PyTree:
    """Stacks the steps' outputs with torch's operations, which a trace or a transform can follow."""

    def stack(*column: object) -> Tensor | None:
        present = [torch.as_tensor(each) for each in column if each is not None]
        if 0 < len(present) < len(column):
            raise ValueError("Some steps of a scan gave None where others gave a value, so they cannot be stacked.")
        return torch.stack(present) if present else None

    return pytree.tree_map(stack, *outputs)


def joined_outputs(outputs: Sequence[PyTree], steps: Sequence[int]) -> PyTree:
    """Concatenates the stacked outputs of consecutive scans. `steps` has the number of steps in each."""
    if len(outputs) < 2:
        return outputs[0] if outputs else None

    def join(*stacks: Tensor | None) -> Tensor | None:
        firsts = [None if stack is None else stack[0] for stack in stacks]
        shapes_and_dtypes = [None if each is None else (each.shape, each.dtype) for each in firsts]
        for number, shape_and_dtype in enumerate(shapes_and_dtypes):
            if shape_and_dtype != shapes_and_dtypes[0]:
                raise _unlike_outputs(sum(steps[:number]), firsts[number], firsts[0])
        return None if stacks[0] is None else torch.cat(stacks)  # type: ignore[arg-type]

    return pytree.tree_map(join, *outputs)


def _unlike_outputs(step: int, leaf: object, first: Tensor | None) -> ValueError:
    return ValueError(
        f"Step {step} of a scan gave {described(leaf)} where the first gave {described(first)}, "
        "so they cannot be stacked. Return what does not depend on the size of a batch, such as its loss."
    )


class Outputs:
    """Stacks the outputs. Each is copied at once, as the next step may write over its memory or use that again."""

    def __init__(self, steps: int) -> None:
        self.steps = steps
        self.done = 0
        self.structure: pytree.TreeSpec | None = None
        self.stacks: list[Tensor | None] = []
        self.is_in_first_order = True  # whether every step has given its leaves in one order
        self.are_tensors = False
        self.shapes: list[torch.Size] = []

    def add(self, output: object, leaves: list[Any]) -> None:
        if self.structure is None:
            self.structure = pytree.tree_structure(output)
            self.stacks = [None if leaf is None else self._new_stack(_as_tensor(leaf)) for leaf in leaves]
            self.are_tensors = bool(leaves) and all(type(leaf) is Tensor for leaf in leaves)
            if self.are_tensors:
                self.shapes = [leaf.shape for leaf in leaves]
        for leaf, stack in zip(self.in_first_order(output, leaves), self.stacks, strict=True):
            if (leaf is None) != (stack is None):
                raise _unlike_outputs(self.done, leaf, None if stack is None else stack[0])
            if stack is not None:
                self._store(leaf if type(leaf) is Tensor else _as_tensor(leaf), stack[self.done])
        self.done += 1

    def in_first_order(self, output: object, leaves: list[object]) -> list[object]:
        """Returns the leaves in the order of the first step's, as two dicts may have the same keys in another order."""
        if self.structure is None or pytree.tree_structure(output) == self.structure:
            return leaves
        self.are_tensors = self.is_in_first_order = False  # so that the same graph's next outputs are put in order too
        try:
            return self.structure.flatten_up_to(output)
        except ValueError as error:
            raise ValueError(f"Step {self.done} of a scan gave other outputs than the first. {error}") from None

    def add_alike(self, output: object, leaves: list[Tensor]) -> None:
        """A quicker `add`, for the graph of an earlier step, if `are_tensors`. A size may still depend on values."""
        if list(map(Tensor.size, leaves)) != self.shapes:
            return self.add(output, leaves)
        copy_each(self.by_step[self.done], leaves)
        self.done += 1

    @functools.cached_property
    def by_step(self) -> list[tuple[Tensor, ...]]:
        return list(zip(*(stack.unbind() for stack in self.stacks if stack is not None), strict=True))

    def _new_stack(self, like: Tensor) -> Tensor:
        return allocate((self.steps, *like.shape), like.dtype, like.device)

    def _store(self, leaf: Tensor, target: Tensor) -> None:
        if leaf.shape != target.shape or leaf.dtype != target.dtype:
            raise _unlike_outputs(self.done, leaf, target)
        target.copy_(leaf)

    def stacked(self) -> PyTree:
        assert self.structure is not None
        return pytree.tree_unflatten(self.stacks, self.structure)


def _as_tensor(leaf: object) -> Tensor:
    if not isinstance(leaf, Tensor | int | float | complex):
        raise TypeError(f"The outputs of a scan must be tensors, numbers or None, not {described(leaf)}.")
    return torch.as_tensor(leaf)
