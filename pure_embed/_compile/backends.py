"""Chooses what compiles a traced graph: the library's compiler on the CPU, and Inductor anywhere else."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias, get_args

from torch import Tensor
from torch.fx import GraphModule

from pure_embed_kernels.private_torch import pytree

Backend: TypeAlias = Literal["auto", "inductor"]
CompiledFunction: TypeAlias = Callable[..., Sequence[object]]  # from a graph's inputs to its outputs
Compiler: TypeAlias = Callable[[GraphModule, Sequence[object]], CompiledFunction]


def compiler_named(backend: Backend) -> Compiler:
    if backend not in get_args(Backend):
        raise ValueError(f"backend must be 'auto' or 'inductor', not {backend!r}.")
    return by_device if backend == "auto" else by_inductor


# Each compiler takes up to seconds to import, so it is imported only for its first graph.
def by_inductor(module: GraphModule, examples: Sequence[object]) -> CompiledFunction:
    from .inductor_backend import compile_graph

    return compile_graph(module, examples)


def by_device(module: GraphModule, examples: Sequence[object]) -> CompiledFunction:
    values = pytree.tree_leaves([node.meta.get("example_value") for node in module.graph.nodes])
    if not all(value.is_cpu for value in values if isinstance(value, Tensor)):
        return by_inductor(module, examples)
    from .cpu_backend import compile_graph

    return compile_graph(module, examples)
