"""Compiles a graph with Inductor."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

from torch.fx import Graph, GraphModule

from pure_embed_kernels.devices import BACK_ENDS
from pure_embed_kernels.private_torch.inductor import CustomGraphPass, compile_with_inductor
from pure_embed_kernels.sources import source_digest

from .._base.tracing import OPAQUE_NAMES
from .._tables.call_plan import revision
from . import inductor_lowering, merge_lookups


def compile_graph(module: GraphModule, examples: Sequence[object]) -> Callable[..., Sequence[object]]:
    inductor_lowering.register()
    # Beyond their arguments, our functions in a graph depend on our source alone: a spec's key covers its description,
    # and none calls a user's function.
    cacheable = dict.fromkeys(OPAQUE_NAMES, f"{revision()} {sorted(BACK_ENDS)}")
    return compile_with_inductor(module, examples, cacheable=cacheable, last_pass=JoinLookups())


class JoinLookups(CustomGraphPass):
    def __call__(self, graph: Graph) -> None:
        merge_lookups.join_lookups(graph)

    def uuid(self) -> str:
        return source_digest(Path(merge_lookups.__file__))
