"""A row rule as data, so that one definition serves torch, LLVM and Triton."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

REDUCTIONS = ("sum", "amax")


class Node(NamedTuple):
    """One value. Truth values are the numbers 0 and 1.

    Nodes without `args` are inputs: `constant` (the number `value`), `hyper`, `uniform` and `buffer` (the one
    numbered `value`), `step`, `width`, `grad`, `count` (the row's hits) and `noise` (uniform in [0, 1)).
    """

    op: str
    args: tuple[int, ...]  # earlier nodes
    value: float
    wide: bool  # one number for each column, not one for the row


class Code(NamedTuple):
    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]

    def needed_for(self, number: int, known: Container[int]) -> list[int]:
        """Returns the nodes that must be computed, in this order, to get node `number` from those that are `known`."""
        needed = {number}
        for earlier in range(number, -1, -1):
            if earlier in needed and earlier not in known:
                needed.update(self.nodes[earlier].args)
        return sorted(index for index in needed if index not in known)

    def is_branch(self, node: Node) -> bool:
        """Whether `node` chooses one number for a row, and chooses the same way for all the rows of a table."""
        return node.op == "where" and not node.wide and self.nodes[node.args[0]].op == "uniform"

    def always_needed(self) -> set[int]:
        """Returns the nodes that the outputs need even if the condition of every branch is false."""
        needed = set(self.outputs)
        for number, node in reversed(list(enumerate(self.nodes))):
            if number not in needed:
                continue
            if self.is_branch(node):
                condition, _, if_false = node.args
                needed.update((condition, if_false))
            else:
                needed.update(node.args)
        return needed


class Program(NamedTuple):
    """`prelude` runs once for each table, in float64; its outputs are the `uniform` inputs of `body`."""

    prelude: Code
    body: Code

    @staticmethod
    def from_json(data: list[Any]) -> Program:
        codes = []
        for stored_nodes, outputs in data:
            nodes = tuple(Node(op, tuple(args), value, wide) for op, args, value, wide in stored_nodes)
            codes.append(Code(nodes, tuple(outputs)))
        return Program(*codes)

    @property
    def reduces(self) -> bool:
        """Whether an element's result depends on the rest of its row."""
        return any(self.uses(op) for op in REDUCTIONS)

    def uses(self, op: str) -> bool:
        return any(node.op == op for node in self.body.nodes)


def evaluate(code: Code, read: Callable[[Node], T], primitives: Mapping[str, Callable[..., T]]) -> list[T]:
    """Runs `code`, taking inputs from `read`."""
    values: list[T] = []
    for node in code.nodes:
        values.append(primitives[node.op](*(values[i] for i in node.args)) if node.args else read(node))
    return [values[i] for i in code.outputs]
