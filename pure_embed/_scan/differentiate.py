"""Runs a `scan` under a derivative or a transform: as one node of autograd's graph in reverse mode, or unrolled."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from pure_embed_kernels.memory.allocation import duplicate
from pure_embed_kernels.private_torch import pytree
from pure_embed_kernels.private_torch.autograd import backward_keeps_graph
from pure_embed_kernels.private_torch.modes import is_in_function_mode
from pure_embed_kernels.private_torch.transforms import (
    is_in_forward_mode,
    is_tracked,
    is_transformed,
    transforms_in_force,
    without_transforms,
)

from .._base.errors import warn_if_large
from .._base.pytrees import PyTree
from .._base.torch_modes import cleans_up_after_errors
from .._compile.arguments import with_tensor_ids
from .._compile.backends import Compiler
from .._compile.eager_fallback import NotCompiled
from .._history.pickling import pinned_alias
from .._random.redirect_torch import DrawingFrom
from .._tables.allocate import free_host_memory
from .._tables.state import embeddings_in
from .batches import Slices
from .gradient_backward import Cotangent, ScanTape
from .gradient_forward import RecordingScan
from .loop import Step, unrolled
from .step_graph import CLOSES_OVER_A_VARIABLE, NotReversible, gradients, has_gradient

_MOST_DISAGREEMENT = 0.01  # far more than compiled and eager runs differ by through rounding


def differentiated(step: Step, state: PyTree, slices: Slices, compiler: Compiler) -> tuple[PyTree, PyTree]:
    try:
        _require_first_derivative(state, slices)
        return _Derivative(step, state, slices, compiler).results()
    except NotReversible as error:
        cause = str(error)
    except NotCompiled:
        cause = "it cannot be compiled. A scan without a derivative says why"
    return unrolled_if_it_fits(step, state, slices, cause)


def unrolled_if_it_fits(step: Step, state: PyTree, slices: Slices, cause: str) -> tuple[PyTree, PyTree]:
    """Unrolls the scan. Reverse mode keeps the tables of every step, so it first checks that they fit in memory."""
    if "Grad" in transforms_in_force() or _requires_grad(state, slices) or cause == CLOSES_OVER_A_VARIABLE:
        _require_memory_to_unroll(state, slices, cause)
    return unrolled(step, state, slices)


def _require_first_derivative(state: PyTree, slices: Slices) -> None:
    transforms = transforms_in_force()
    if is_in_forward_mode() or "Jvp" in transforms:
        raise NotReversible("the derivative is in forward mode")
    if set(transforms) - {"Grad"}:
        raise NotReversible("the scan is under vmap")
    if is_in_function_mode(DrawingFrom):
        raise NotReversible("the scan is inside pe.random.using")
    if len(transforms) > 1 or (transforms and _requires_grad(state, slices)):
        raise NotReversible("two derivatives are being taken. Does an argument of torch.func.grad require grad?")
    if any(emb._spec.ranks for emb in embeddings_in(state)):
        raise NotReversible("the state is sharded")


def _requires_grad(state: PyTree, slices: Slices) -> bool:
    """Whether plain autograd follows any of them, beneath all of `torch.func`."""
    leaves = *pytree.tree_leaves(state), *slices.leaves()
    return any(without_transforms(leaf).requires_grad for leaf in leaves if isinstance(leaf, Tensor))


def _require_memory_to_unroll(state: PyTree, slices: Slices, cause: str) -> None:
    buffers = [buffer for emb in embeddings_in(state) for buffer in emb._buffers if buffer.is_cpu]
    needed = slices.count * sum(buffer.numel() * buffer.itemsize for buffer in buffers)
    if needed > free_host_memory():
        raise MemoryError(
            f"The derivative of this scan would keep whole tables for each step, which is {needed / 2**30:,.1f} GiB. "
            f"The step cannot be differentiated by its rows, because {cause}. Or cut the tables down with pe.restrict."
        )


class _Derivative:
    """One differentiated scan.

    Its *leaves* are those of the first state and the batches. Its *results* are those of the last state and the
    outputs.
    """

    tape: ScanTape
    structure: pytree.TreeSpec  # that of the results
    last_state_leaf_count: int  # how many of the results are the last state's
    unattached: list[Any]  # the results, until autograd has been told of them
    made: list[int]  # the indices of the results that the steps have made, and that have a gradient

    def __init__(self, step: Step, state: PyTree, slices: Slices, compiler: Compiler) -> None:
        self.step = step
        self.compiler = compiler
        self.is_sliced = slices.structure is not None
        batches = (
            slices.batch_of(slices.items) if self.is_sliced else with_tensor_ids(slices.items, embeddings_in(state))
        )
        self.leaves, self.leaf_structure = pytree.tree_flatten((state, batches))
        self.state_leaf_count = len(pytree.tree_leaves(state))
        self.tracked = [
            index for index, leaf in enumerate(self.leaves) if isinstance(leaf, Tensor) and is_tracked([leaf])
        ]
        self.is_under_torch_func = bool(transforms_in_force())

    def results(self) -> tuple[PyTree, PyTree]:
        attached = _Forward.apply(self, *[self.leaves[index] for index in self.tracked])
        results, self.unattached = self.unattached, []
        for index, result in zip(self.made, attached, strict=True):
            results[index] = result
        return pytree.tree_unflatten(results, self.structure)

    def forward(self) -> tuple[Tensor, ...]:
        plain = [
            _plain_state_leaf(leaf) if index < self.state_leaf_count else _plain_batch_leaf(leaf)
            for index, leaf in enumerate(self.leaves)
        ]
        state, batches = pytree.tree_unflatten(plain, self.leaf_structure)
        slices = Slices(batches)
        with torch.enable_grad():
            scan = RecordingScan(self.step, state, slices, self._tracked_by_batch(slices), self.compiler)
            results, self.structure = pytree.tree_flatten(scan.run())
        self.tape, self.last_state_leaf_count = scan.tape, len(scan.leaves)
        given = dict(zip(map(id, plain), self.leaves, strict=True))
        self.unattached = [given.get(id(result), result) for result in results]
        self.made = [index for index, result in enumerate(results) if id(result) not in given and has_gradient(result)]
        # Autograd marks the tensors that it is given for good, so the first state could never take their memory back.
        return tuple(results[index].detach() for index in self.made)

    def _tracked_by_batch(self, slices: Slices) -> list[list[bool]]:
        tracked = set(self.tracked)
        flags = (index in tracked for index in range(self.state_leaf_count, len(self.leaves)))
        if self.is_sliced:
            return [list(flags)] * slices.count
        return [list(itertools.islice(flags, len(pytree.tree_leaves(batch)))) for batch in slices.items]

    def backward(self, cotangents: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
        """Takes a cotangent for each of `made`, and returns one for each of `tracked`."""
        by_index = dict(zip(self.made, cotangents, strict=True))
        result_cotangents = [by_index.get(index) for index in range(self.structure.num_leaves)]
        state_cotangents, batch_cotangents = self.tape.pull_back(
            result_cotangents[: self.last_state_leaf_count], result_cotangents[self.last_state_leaf_count :]
        )
        batch_leaf_cotangents = (
            zip(*batch_cotangents, strict=True) if self.is_sliced else itertools.chain.from_iterable(batch_cotangents)
        )
        leaf_cotangents = [*state_cotangents, *batch_leaf_cotangents]
        return tuple(_gradient(leaf_cotangents[index], self.leaves[index]) for index in self.tracked)

    def backward_by_unrolling(self, cotangents: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
        """Runs the steps again under autograd, so that the gradients can be differentiated in turn."""
        with torch.no_grad():
            compiled_gradients = _Backward.apply(self, *cotangents)
        leaves = [leaf.view_as(leaf) if index in self.tracked else leaf for index, leaf in enumerate(self.leaves)]
        state, batches = pytree.tree_unflatten(leaves, self.leaf_structure)
        _require_memory_to_unroll(state, Slices(batches), "its backward pass was asked to create a graph")
        results = pytree.tree_leaves(unrolled(self.step, state, Slices(batches)))
        pairs = [
            (results[index], each.to_dense())
            for index, each in zip(self.made, cotangents, strict=True)
            if each is not None
        ]
        found = tuple(gradients(pairs, [leaves[index] for index in self.tracked], create_graph=True))
        _require_same_gradients(found, compiled_gradients)
        return found


def _require_same_gradients(unrolled: Sequence[Tensor], compiled_gradients: Sequence[Tensor]) -> None:
    """Unrolling runs the step again, so it gives another gradient if anything that the step reads has changed."""
    for again, first in zip(unrolled, compiled_gradients, strict=True):
        if (again.detach() - first).norm() > _MOST_DISAGREEMENT * first.norm() + torch.finfo(first.dtype).eps:
            raise ValueError(
                "With create_graph=True the step of a scan runs again, and has given another gradient. Keep all that "
                "it reads, such as a module's mode, as it was in the run. Or take both derivatives with torch.func."
            )


def _plain_state_leaf(leaf: object) -> object:
    """A tensor that autograd or `torch.func` refers to must keep its memory, so the steps get a copy."""
    if not isinstance(leaf, Tensor) or not (leaf.requires_grad or is_transformed(leaf)):
        return leaf
    if not leaf.requires_grad:
        warn_if_large(leaf, "A scan copied a table, because it is an argument of the derivative. Close over the state.")
    return duplicate(pinned_alias(without_transforms(leaf)))


def _plain_batch_leaf(leaf: object) -> object:
    return without_transforms(leaf).detach() if isinstance(leaf, Tensor) else leaf


def _gradient(cotangent: Cotangent | tuple[Any, ...] | None, leaf: Tensor) -> Tensor:
    """Returns the dense gradient of a leaf. If `cotangent` is a tuple, it has the cotangent of each slice."""
    zeros = torch.zeros((), dtype=leaf.dtype, device=leaf.device).expand(leaf.shape)
    if isinstance(cotangent, tuple):
        return torch.stack([zeros[0] if each is None else each for each in cotangent])
    return zeros.clone() if cotangent is None else cotangent.to_dense().to(leaf.device, leaf.dtype)


class _Forward(torch.autograd.Function):
    @staticmethod
    def forward(derivative: _Derivative, *_tracked: Tensor) -> tuple[Tensor, ...]:
        return derivative.forward()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[object, ...], output: object) -> None:
        ctx.derivative = inputs[0]
        ctx.takes_sparse_gradients = True
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        derivative = ctx.derivative
        if derivative is None:
            raise RuntimeError("This scan has been differentiated already. To do it again, pass retain_graph=True.")
        # `torch.func` always asks for a graph, and a second derivative by it has been unrolled from the start.
        if torch.is_grad_enabled() and not derivative.is_under_torch_func:
            return None, *derivative.backward_by_unrolling(cotangents)
        found = _Backward.apply(derivative, *cotangents)
        if not backward_keeps_graph():
            ctx.derivative = None
        return None, *found


class _Backward(torch.autograd.Function):
    """The backward pass. It is an `autograd.Function` too, so that it gets plain tensors under `torch.func`."""

    @staticmethod
    def forward(derivative: _Derivative, *cotangents: Tensor | None) -> tuple[Tensor, ...]:
        plain = [None if each is None else without_transforms(each).detach() for each in cotangents]
        return cleans_up_after_errors(derivative.backward)(plain)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[object, ...], output: object) -> None:
        pass

    @staticmethod
    def vmap(
        info: Any, axes: tuple[int | None, ...], derivative: _Derivative, *cotangents: Any
    ) -> tuple[tuple[Tensor, ...], int]:
        def gradients_of_member(member: int) -> tuple[Tensor, ...]:
            member_cotangents = [
                each if axis is None else each.select(axis, member)
                for each, axis in zip(cotangents, axes[1:], strict=True)
            ]
            return _Backward.apply(derivative, *member_cotangents)

        by_member = [gradients_of_member(member) for member in range(info.batch_size)]
        return tuple(torch.stack(grads) for grads in zip(*by_member, strict=True)), 0

    @staticmethod
    def backward(ctx: object, *_: Tensor) -> NoReturn:
        raise ValueError(
            "The function that torch.func.vjp made of a scan cannot be differentiated in turn. Take both derivatives "
            "round the scan, on the state that pe.restrict gives."
        )
