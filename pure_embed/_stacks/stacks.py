"""Stacks states along a new first axis, for `torch.func.vmap`, and takes members out of a stack again."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from pure_embed_kernels.call.counters import SWEEP_MARK
from pure_embed_kernels.memory.allocation import allocate_beside, duplicate
from pure_embed_kernels.memory.placement import copy_rows, is_in_a_folder, place_of
from pure_embed_kernels.private_torch import pytree
from pure_embed_kernels.private_torch.modes import is_compiling
from pure_embed_kernels.private_torch.transforms import is_plain_eager, is_tracked

from .._base.errors import described
from .._base.from_arrays import as_tensor
from .._base.nests import instances_in
from .._base.numbers import whole_number
from .._base.pytrees import PyTree
from .._base.torch_modes import never_in_inference_mode
from .._dense.state import Dense
from .._history.pickling import pinned_alias
from .._tables.allocate import free_host_memory
from .._tables.state import Embeddings, embeddings_in, embeddings_of

State = TypeVar("State")
MAX_MEMBERS = 65_536


def states_in(nest: object) -> list[Embeddings | Dense]:
    return instances_in(nest, Embeddings, Dense)


def is_untraced(tensors: list[Tensor]) -> bool:
    """Returns whether no compiler, transform or derivative follows what is done to these tensors."""
    return not is_compiling() and is_plain_eager() and not is_tracked(tensors)


def refuse_sparse_leaves(state: object) -> None:
    """Raises for a state with a sparse tensor, because `vmap` has no rules for those."""
    if not any(_is_sparse(leaf) for leaf in pytree.tree_leaves(state)):
        return
    path = next(path for path, leaf in pytree.tree_leaves_with_path(state) if _is_sparse(leaf))
    raise TypeError(
        f"state{pytree.keystr(path)} is a sparse tensor, which a stack of states cannot hold. Keep the matrix as a "
        "plain attribute of the module, and not as a buffer or in `extra`. All members then share it."
    )


def _is_sparse(leaf: object) -> bool:
    return isinstance(leaf, Tensor) and leaf.layout not in (torch.strided, torch.jagged)


@never_in_inference_mode
def stack(states: Iterable[State]) -> State:
    """One state with a copy of each of `states` along a new first axis of every leaf. Each is then a *member* of it.

    Args:
        states: They may differ in weights, hyperparameters, seed, step and `extra`, but not in tables, features or
            kind of optimizer. Python numbers in them become tensors.

    Returns:
        A stack, for `torch.func.vmap`.

    Example:
        >>> tables, features = {"t": pe.Table(9, 4)}, {"f": pe.Feature("t")}
        >>> pe.stack([pe.init(tables, features, pe.sgd(), seed=seed) for seed in range(3)]).table("t").shape
        torch.Size([3, 9, 4])
    """
    given = list(states)
    for state in given:
        refuse_sparse_leaves(state)
        for emb in embeddings_in(state):
            embeddings_of(emb)  # This refuses the state that a loss is given.
    flattened = [pytree.tree_flatten(state) for state in given]
    whole_number("The number of states to stack", len(flattened), 1, MAX_MEMBERS)
    first_leaves, structure = flattened[0]
    for index, (_, other_structure) in enumerate(flattened):
        if other_structure != structure:
            raise ValueError(f"State {index} differs from state 0 in its tables, features, parameters or optimizer.")
    device = next((leaf.device for leaf in first_leaves if isinstance(leaf, Tensor)), torch.device("cpu"))
    columns = [
        _as_matching_tensors(column, device) for column in zip(*(leaves for leaves, _ in flattened), strict=True)
    ]
    if not all(is_untraced(column) for column in columns):
        return pytree.tree_unflatten([torch.stack(column) for column in columns], structure)
    require_memory([column[0] for column in columns], len(flattened))
    return pytree.tree_unflatten([_stacked(column) for column in columns], structure)


def _stacked(column: list[Tensor]) -> Tensor:
    """Stacks the tensors in the same kind of memory as the first of them."""
    first = column[0]
    result = allocate_beside(first, (len(column), *first.shape), first.dtype)
    if place_of(first) is None:
        return torch.stack(column, out=result)
    for target, leaf in zip(result, column, strict=True):
        copy_rows(target, pinned_alias(leaf))
    return result


def _as_matching_tensors(column: Sequence[Any], device: torch.device) -> list[Tensor]:
    """Takes the same leaf of each state, and returns those as tensors of one shape, dtype and device."""
    if all(isinstance(leaf, numbers.Number) for leaf in column):
        return list(torch.tensor(column, device=device).unbind())
    first = column[0]
    for index, leaf in enumerate(column):
        if not isinstance(leaf, Tensor):
            raise TypeError("stack takes a list of states, or of other pytrees of tensors.")
        if (leaf.shape, leaf.dtype, leaf.device) != (first.shape, first.dtype, first.device):
            raise ValueError(
                f"State {index} has {described(leaf)} on {leaf.device} where state 0 has {described(first)} "
                f"on {first.device}."
            )
    return list(column)


def require_memory(leaves_of_member: Sequence[Tensor], count: int) -> None:
    """Raises if the host lacks the memory for `count` copies of one member."""
    needed = count * sum(leaf.nbytes for leaf in leaves_of_member if leaf.is_cpu and not is_in_a_folder(leaf))
    if needed > free_host_memory():
        raise MemoryError(f"A stack of {count} of these states needs {needed / 2**30:,.1f} GiB of memory.")


def member_count(state: PyTree) -> int:
    sizes = [leaf.shape[0] if isinstance(leaf, Tensor) and leaf.dim() else None for leaf in pytree.tree_leaves(state)]
    is_ragged = not sizes or any(size is None or size != sizes[0] for size in sizes)
    if is_ragged or any(substate.step.dim() == 0 for substate in states_in(state)):
        raise ValueError("This is not a stack of states: its leaves have no first axis in common.")
    return sizes[0]  # type: ignore[return-value]


def unstack(state: State) -> list[State]:
    """A copy of each member of a stack.

    Args:
        state: From `stack` or `sweep`, or a later state.

    Returns:
        A list of states.

    Example:
        >>> pe.unstack({"w": torch.tensor([1, 2])})
        [{'w': tensor(1)}, {'w': tensor(2)}]
    """
    return [take(state, index) for index in range(member_count(state))]


@never_in_inference_mode
def take(stack: State, index: int | Tensor | Sequence[int]) -> State:
    """A copy of some members of a stack, in any order and as often as they are named.

    Args:
        stack: From `stack` or `sweep`, or a later state.
        index: One integer, or a list or tensor of them. Negative ones count from the end.

    Returns:
        For one integer, that member. Otherwise a stack.

    Example:
        >>> emb = pe.init({"t": pe.Table(9, 4)}, {"f": pe.Feature("t")}, pe.sgd())
        >>> population, losses = pe.sweep(emb, lr=[1, 2, 3]).state, torch.tensor([0.5, 0.9, 0.1])
        >>> pe.take(population, losses.argsort()[[0, 1, 0]]).hyper("t")["lr"].tolist()
        [3.0, 1.0, 3.0]
    """
    refuse_sparse_leaves(stack)
    count = member_count(stack)
    indices = index if isinstance(index, Tensor) else torch.as_tensor(as_tensor(index, "The members to take"))
    if indices.dtype not in (torch.int64, torch.int32) or indices.dim() > 1:
        raise TypeError(f"take needs an integer, or a flat list or tensor of them, not {described(indices)}.")
    if is_untraced(pytree.tree_leaves(stack)):
        taken = _copy_members(stack, indices.tolist(), count)
    else:
        taken = pytree.tree_map(lambda leaf: leaf[indices.reshape(-1)].view(*indices.shape, *leaf.shape[1:]), stack)
    return taken if indices.dim() else with_marks(taken, 0)


def _copy_members(state: State, index: int | list[int], count: int) -> State:
    for member in [index] if isinstance(index, int) else index:
        if not -count <= member < count:
            raise IndexError(f"There is no member {member} in a stack of {count}.")
    if isinstance(index, int):
        return pytree.tree_map(duplicate, member_view(state, index))
    return stack([member_view(state, member) for member in index])


def member_view(stack: State, index: int) -> State:
    return pytree.tree_map(lambda leaf: pinned_alias(leaf)[index], stack)


def member_views(stack: State) -> list[State]:
    return [member_view(stack, index) for index in range(member_count(stack))]


def for_each_member(change: Callable[[Embeddings], Embeddings], emb: Embeddings) -> Embeddings:
    """Returns `change(emb)` or, for a stack, the stack of what `change` makes of each member."""
    if emb._counters.dim() == 1:
        return change(emb)
    members = [for_each_member(change, member) for member in unstack(emb)]
    return with_marks(stack(members), emb._counters[..., SWEEP_MARK])


def with_marks(state: State, marks: Tensor | int) -> State:
    """Returns `state` with these sweep marks, which tell apart members whose hyperparameters and seed are equal."""

    def marked(node: object) -> object:
        if not isinstance(node, Embeddings):
            return node
        counters = node._counters.clone()
        counters[..., SWEEP_MARK] = marks
        return Embeddings(node._spec, node._buffers, node._hyper, counters)

    return pytree.tree_map(marked, state, is_leaf=lambda node: isinstance(node, Embeddings))
