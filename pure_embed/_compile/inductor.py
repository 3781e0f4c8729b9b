"""Compiles a graph with Inductor."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch._inductor import config, list_options
from torch._inductor.compile_fx import compile_fx
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.fx import Graph, GraphModule

from pure_embed_kernels.back_ends import BACK_ENDS
from pure_embed_kernels.sources import source_digest

from .._base.marks import OPAQUE_NAMES
from .._history import lowering
from .._tables.plan import revision
from . import joining


def compile_graph(module: GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
    lowering.register()
    return compile_fx(module, examples, config_patches=_options())  # type: ignore[return-value]


class JoinLookups(CustomGraphPass):
    def __call__(self, graph: Graph) -> None:
        joining.join_lookups(graph)

    def uuid(self) -> str:
        return source_digest(Path(joining.__file__))


def _options() -> dict[str, Any]:
    # torch's disk cache would stop at our functions in a graph. Beyond their arguments they depend on our source
    # alone: a spec's key covers its description, and none calls a user's function.
    wanted = {
        # The guards have checked the sizes, and our operators keep the alignment that their fakes promise.
        "size_asserts": False,
        "alignment_asserts": False,
        "fallback_random": True,  # so that a draw outside a loss gives the numbers that it gives eagerly
        "unsafe_marked_cacheable_functions": config.unsafe_marked_cacheable_functions
        | dict.fromkeys(OPAQUE_NAMES, f"{revision()} {sorted(BACK_ENDS)}"),
    }
    known: dict[str, Any] = {name: value for name, value in wanted.items() if name in list_options()}
    if config.post_grad_custom_post_pass is None:
        known["post_grad_custom_post_pass"] = JoinLookups()
    return known
