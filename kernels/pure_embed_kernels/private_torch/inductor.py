"""Inductor's settings, and the graph that it is lowering. Importing this imports Inductor."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
from torch._inductor import config, ir, list_options
from torch._inductor.compile_fx import compile_fx
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.lowering import register_lowering
from torch._inductor.scheduler import SchedulerNode
from torch._inductor.virtualized import V
from torch.fx import GraphModule, Node

__all__ = ["CustomGraphPass"]

T = TypeVar("T")
Lowered: TypeAlias = ir.TensorBox  # a tensor of the graph that is being lowered


def compile_with_inductor(
    module: GraphModule, examples: Sequence[Any], *, cacheable: Mapping[str, str], last_pass: CustomGraphPass
) -> Callable[..., Sequence[object]]:
    """Compiles a graph. `cacheable` gives a key for the code of each function that would stop the disk cache."""
    wanted = {
        # The guards have checked the sizes, and our operators keep the alignment that their fakes promise.
        "size_asserts": False,
        "alignment_asserts": False,
        "fallback_random": True,  # so that a draw outside a loss gives the numbers that it gives eagerly
        "unsafe_marked_cacheable_functions": config.unsafe_marked_cacheable_functions | dict(cacheable),
    }
    known: dict[str, object] = {name: value for name, value in wanted.items() if name in list_options()}
    if config.post_grad_custom_post_pass is None:
        known["post_grad_custom_post_pass"] = last_pass
    return compile_fx(module, examples, config_patches=known)  # type: ignore[return-value]


def set_lowering(operator: Callable[..., object], lower: Callable[..., list[Lowered]]) -> None:
    register_lowering(operator, type_promotion_kind=None)(lower)


def current_node() -> Node:
    return V.graph.current_node


def whole_program() -> GraphModule | None:
    """Returns the module that is being lowered, or None if it is not the whole program.

    The inputs and outputs of a subgraph, as under `torch.cond`, may be its parent's buffers.
    """
    graph = V.graph
    is_whole = graph.is_inference and not graph.is_backward and not graph.cpp_wrapper and not hasattr(graph, "parent")
    return graph.module if is_whole else None  # type: ignore[return-value]


def kept_with_graph(name: str, default: T) -> T:
    """Returns a value that lives as long as the graph that is being lowered."""
    return vars(V.graph).setdefault(f"pure_embed_{name}", default)


def graph_input(name: str, default: Lowered) -> Lowered:
    return V.graph.graph_inputs.get(name, default)  # type: ignore[return-value]


def never_reuse(tensors: Sequence[Lowered]) -> None:
    V.graph.never_reuse_buffers.update(tensor.get_name() for tensor in tensors)


class ScheduledCall(NamedTuple):
    name: str | None  # a later call waits for it by this name. A call without results has none
    outputs: list[Lowered]


def schedule_call(operator: Any, python_name: str, arguments: Sequence[object], after: Sequence[str]) -> ScheduledCall:
    """Has the generated Python call `python_name` in place of `operator`, once the calls in `after` have run."""
    outputs: Any = ir.FallbackKernel.create(operator, *arguments)
    if not outputs:
        return ScheduledCall(None, [])
    kernel = outputs[0].inputs[0]
    if not V.graph.cpp_wrapper:
        kernel.python_kernel_name = python_name
    V.graph.additional_buffer_deps[kernel.get_operation_name()].update(after)
    _check_order(kernel, after)
    return ScheduledCall(kernel.get_name(), [ir.TensorBox.create(output) for output in outputs])


def _check_order(kernel: Any, earlier: Sequence[str]) -> None:
    """Has compiling fail if the scheduler ignores the order, as a `scan` would read rows that it has written over."""
    too_late: set[str] = kept_with_graph("too_late", set())
    write_code = kernel.codegen

    def write_code_in_order(wrapper: object) -> None:
        if kernel.get_name() in too_late:
            raise RuntimeError("This version of Inductor does not keep the order of lookups and updates.")
        too_late.update(earlier)
        write_code(wrapper)

    kernel.codegen = write_code_in_order


def keep_reads_after_scatters() -> None:
    """Before torch 2.14, a CPU loop that was reshaped for a fusion could be moved ahead of a scatter that it reads.

    The derivative of an update is full of scatters, and came out wrong.
    """
    if torch.__version__ >= "2.14":
        return
    recompute = SchedulerNode.recompute_size_and_body

    @functools.wraps(recompute)
    def with_renames(node: SchedulerNode, *args: Any, **kwargs: Any) -> None:
        recompute(node, *args, **kwargs)
        node.set_read_writes(node.read_writes.rename(node.mutation_renames))

    SchedulerNode.recompute_size_and_body = with_renames  # type: ignore[method-assign, assignment]
