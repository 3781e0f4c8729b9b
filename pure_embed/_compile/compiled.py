"""A function with its graphs: those for prepacked ids, and those for arguments as they were given."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from .._tables.state import Embeddings
from .graphs import Graph, Graphs
from .prepacking import Prepacker, keeping_prepacked_in


class ReadyCall(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    graphs: Graphs
    graph: Graph | None  # unless none fits yet
    packer: Prepacker


class Compiled:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.plain = Graphs(function)
        self.prepacked = Graphs(keeping_prepacked_in(function))
        self.can_prepack = True  # until the function does something with its ids that only a plain dict can take

    def ready(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], states: Sequence[Embeddings], packs: bool = True
    ) -> ReadyCall:
        packer = Prepacker(states, packs and self.can_prepack)
        args = packer.packed(args)
        kwargs = kwargs and packer.packed(kwargs)
        graphs = self.prepacked if packer.made else self.plain
        return ReadyCall(args, kwargs, graphs, graphs.find(args, kwargs), packer)

    def run(self, call: ReadyCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`args` and `kwargs` are those that `call` was made from."""
        try:
            if call.graph is not None:
                return call.graph(*call.args, **call.kwargs)
            return self._compile_and_run(call, args, kwargs)
        finally:
            if call.packer.made:
                call.packer.expire()

    def _compile_and_run(self, call: ReadyCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            return call.graphs.compile_and_run(call.args, call.kwargs)
        except torch._dynamo.exc.TorchDynamoException as error:
            failure = error
        if call.graphs is self.prepacked:
            del failure
            result = self.run(self.ready(args, kwargs, call.packer.states, packs=False), args, kwargs)
            self.can_prepack = False
            return result
        # The compiler buries or rewords errors. As the function is pure, running it shows whether it was at fault.
        self.function(*args, **kwargs)
        raise failure
