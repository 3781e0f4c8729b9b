"""A traced step, as a pair of functions: one that runs it and saves residuals, and one that pulls cotangents back."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.nn.attention import SDPBackend, sdpa_kernel

from pure_embed_kernels.private_torch import pytree
from pure_embed_kernels.private_torch.modes import TorchDispatchMode
from pure_embed_kernels.private_torch.operators import Operator, named_arguments
from pure_embed_kernels.private_torch.tensors import version
from pure_embed_kernels.private_torch.tracer import applies_an_autograd_function
from pure_embed_kernels.private_torch.transforms import leaving_no_level

from .._base.derivative_ends import collecting_conditions
from .._compile.backends import Compiler
from .._compile.graph_cache import Graphs
from .saved_rows import BufferVersion, Read, Residuals, Restoring, Saving

# The cotangent of an input or an output. That of a buffer is a list, with a tensor for each read or write.
GraphCotangent: TypeAlias = Tensor | list[Tensor] | None


CLOSES_OVER_A_VARIABLE = "it closes over a tensor that requires grad. Put that in the state's extra"


class NotReversible(Exception):
    """The step must be unrolled. The message is the cause."""


class Saved(NamedTuple):
    """What a run leaves for `pull_back`."""

    residuals: Residuals
    written: list[list[Tensor]]  # for each output, the rows of each write to it
    conditions: list[Tensor]  # the `where` of each update that has one


def has_gradient(value: object) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


class _RefusingDraws(TorchDispatchMode):
    def __torch_dispatch__(
        self, operation: Operator, types: object, args: Sequence[object] = (), kwargs: dict[str, object] | None = None
    ) -> object:
        is_random = torch.Tag.nondeterministic_seeded in getattr(operation, "tags", ())
        if is_random and not _draws_nothing(operation, args, kwargs):
            raise NotReversible("it draws from torch's own generator, and would not draw the same again")
        return operation(*args, **(kwargs or {}))


def _draws_nothing(operation: Operator, args: Sequence[object], kwargs: dict[str, object] | None) -> bool:
    """Whether it is attention without dropout, which torch marks as random although it draws nothing."""
    return "attention" in operation.__name__ and not named_arguments(operation, args, kwargs or {}).get("dropout_p")


class StepGraph:
    """The tracer has made each tensor that the step reads an input of `graph`, also those that it closes over.

    Stand-ins take the place of the inputs in `buffers`. If the step does more with one than a stand-in allows, such as
    using a table whole, `buffers` is empty, and tables are differentiated like any other tensor.
    """

    def __init__(
        self,
        graph: GraphModule,
        inputs: Sequence[object],
        buffers: Collection[int],
        compiler: Compiler,
    ) -> None:
        if applies_an_autograd_function(graph):
            raise NotReversible("it uses an autograd.Function, whose traced backward pass has no derivative")
        self.graph = graph
        self.buffers = frozenset(buffers)
        self.sources: dict[int, int] = {}  # for each output that is a buffer, the input that it was
        try:
            self._try_on_fakes(inputs)
        except (TypeError, AttributeError, ValueError, RuntimeError):  # a stand-in was taken for a tensor
            self.buffers = frozenset()
            self._try_on_fakes(inputs)
        self.compiled_advance = _compiled(self.advance, compiler)
        self.compiled_run = _compiled(self.run, compiler)
        self.compiled_pull_back = _compiled(self.pull_back, compiler)

    def _try_on_fakes(self, inputs: Sequence[object]) -> None:
        from pure_embed_kernels.private_torch.symbolic import new_fake_mode  # importing it takes 0.3 s

        mode = new_fake_mode()
        fakes = [mode.from_tensor(each) if isinstance(each, Tensor) else each for each in inputs]
        tensors = [each for each in fakes if isinstance(each, Tensor)]
        versions = list(map(version, tensors))
        with mode, _RefusingDraws():
            outputs = self._outputs(Saving(len(fakes)), fakes)
        if versions != list(map(version, tensors)):
            raise NotReversible("it modifies a tensor in place, and would do so again")
        self.sources = {index: each.source for index, each in enumerate(outputs) if isinstance(each, BufferVersion)}

    def _outputs(self, run: Saving | Restoring, inputs: Sequence[Any]) -> Sequence[Any]:
        given = [
            BufferVersion(run, index, each) if index in self.buffers else each for index, each in enumerate(inputs)
        ]
        # A step has a backward pass in it, and only the math back end of attention has a second derivative.
        with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH):
            return leaving_no_level(lambda: self.graph(*given))

    def advance(self, inputs: Sequence[object]) -> tuple[list[object], int]:
        """Does `run` without returning the residuals, so that the compiler leaves out the work for them."""
        outputs, _, size = self.run(inputs)
        return outputs, size

    def run(self, inputs: Sequence[object]) -> tuple[list[object], Saved, int]:
        """Returns the graph's outputs, what is saved for `pull_back`, and the size of that in bytes."""
        saving = Saving(len(inputs))
        with collecting_conditions() as conditions:
            outputs = list(self._outputs(saving, inputs))
        written: list[list[Tensor]] = [[] for _ in outputs]
        for index in self.sources:
            written[index] = [write.rows for write in outputs[index].writes]
            outputs[index] = outputs[index].tensor
        saved = Saved(saving.residuals, written, conditions)
        distinct = {id(tensor): tensor for tensor in pytree.tree_leaves(saved)}
        return outputs, saved, sum(tensor.numel() * tensor.itemsize for tensor in distinct.values())

    def pull_back(
        self,
        inputs: Sequence[Any],
        is_wanted: Sequence[bool],
        residuals: Residuals,
        cotangents: Sequence[GraphCotangent],
    ) -> list[GraphCotangent]:
        """Takes the cotangents of the outputs, and returns those of the inputs. It needs no buffer among `inputs`."""
        variables = [
            _variable(each) if wanted and index not in self.buffers else each
            for index, (each, wanted) in enumerate(zip(inputs, is_wanted, strict=True))
        ]
        reads = [
            [Read(rows, _variable(_widened(values)) if wanted else values) for rows, values in input_reads]
            for input_reads, wanted in zip(residuals.reads, is_wanted, strict=True)
        ]
        outputs = self._outputs(Restoring(Residuals(residuals.indices, reads)), variables)
        pairs: list[tuple[Tensor, Tensor]] = []
        for output, cotangent in zip(outputs, cotangents, strict=True):
            if isinstance(cotangent, list):
                pairs += zip([write.values for write in output.writes], cotangent, strict=True)
            elif cotangent is not None:
                pairs.append((output, cotangent))
        by_input = {
            index: [read.values for read in reads[index]] if index in self.buffers else [variables[index]]
            for index, wanted in enumerate(is_wanted)
            if wanted
        }
        grads = iter(gradients(pairs, [tensor for tensors in by_input.values() for tensor in tensors]))
        input_cotangents: list[GraphCotangent] = [None] * len(inputs)
        for index, tensors in by_input.items():
            input_cotangents[index] = [next(grads) for _ in tensors] if index in self.buffers else next(grads)
        return input_cotangents


def _variable(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_()


def _widened(values: Tensor) -> Tensor:
    """Returns at least float32, because a cotangent in half precision would soon underflow."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def gradients(
    pairs: list[tuple[Tensor, Tensor]], variables: list[Tensor], create_graph: bool = False
) -> Sequence[Tensor]:
    """Returns the gradient of each variable, with zeros for an unused one. Each pair is an output and its cotangent."""
    pairs = [(output, cotangent) for output, cotangent in pairs if output.requires_grad]
    if not pairs or not variables:
        return list(map(torch.zeros_like, variables))
    outputs, cotangents = zip(*pairs, strict=True)
    grads = torch.autograd.grad(outputs, variables, cotangents, create_graph=create_graph, allow_unused=True)
    return [
        torch.zeros_like(each) if grad is None else grad.contiguous()
        for grad, each in zip(grads, variables, strict=True)
    ]


def _compiled(method: Callable[..., object], compiler: Compiler) -> Graphs:
    """Compiles a method as one opaque call. The tracer must not read it, because it works by side effects."""

    def opaque(*arguments: object) -> object:
        return method(*arguments)

    torch.compiler.allow_in_graph(opaque)
    return Graphs(lambda *arguments: opaque(*arguments), compiler)
