"""Runs a `Program` in torch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from .. import collectives
from ..call.layout import ColumnShard
from ..collectives import Ranks
from ..private_torch.transforms import is_tracked, is_transformed
from ..rules.program import REDUCTIONS, Code, Node, Program, evaluate


def _sqrt(x: Tensor) -> Tensor:
    """Returns the root, with slope 0 at 0. The true slope is infinite, so an untouched accumulator would give NaN."""
    zero = x == 0
    return torch.where(zero, 0, torch.where(zero, 1, x).sqrt())


def _binade(x: Tensor) -> Tensor:
    """Returns the largest power of two up to |x|, or 0 below the normal range.

    It does not mask the bits, because torch 2.11 cannot `vmap` a view of them.
    """
    size = x.detach().abs()
    power = size / (2 * size.frexp().mantissa)
    return torch.where(size < torch.finfo(size.dtype).tiny, 0, torch.where(size.isfinite(), power, torch.inf))


def _floor_of_rounding(x: Tensor) -> Tensor:
    """Returns the floor, with slope 1. Stochastic rounding has no bias, so a derivative passes straight through."""
    constant = x.detach()
    return constant.floor() + torch.where(constant.isfinite(), x - constant, 0)


@functools.lru_cache(maxsize=256)
def _with_rounding_marked(code: Code) -> Code:
    """Marks each `floor` of a stochastic rounding. Only those depend on a `binade`."""
    nodes: list[Node] = []
    of_rounding: set[int] = set()
    for number, node in enumerate(code.nodes):
        if node.op == "binade" or not of_rounding.isdisjoint(node.args):
            of_rounding.add(number)
        nodes.append(node._replace(op="floor_of_rounding") if node.op == "floor" and number in of_rounding else node)
    return Code(tuple(nodes), code.outputs)


def _comparison(compare: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda a, b: compare(a, b).to(a.dtype)


PRIMITIVES: dict[str, Callable[..., Tensor]] = {
    **{op: getattr(torch, op) for op in ("add", "sub", "mul", "div", "pow", "neg", "abs", "exp", "log", "floor")},
    "maximum": torch.maximum,
    "minimum": torch.minimum,
    **{op: _comparison(getattr(torch, op)) for op in ("lt", "le", "eq", "ne")},
    "sqrt": _sqrt,
    "binade": _binade,
    "floor_of_rounding": _floor_of_rounding,
    "where": lambda condition, a, b: torch.where(condition != 0, a, b),
    "sum": lambda x: x.sum(-1, keepdim=True),
    "amax": lambda x: x.amax(-1, keepdim=True),
}


def run_prelude(program: Program, hyper: Tensor, step: Tensor) -> list[Tensor]:
    """Returns the uniforms, each `[tables]`, from `[tables, hyperparameters]`."""

    def read(node: Node) -> Tensor:
        if node.op == "hyper":
            return hyper[:, int(node.value)]
        return step.to(hyper.dtype) if node.op == "step" else torch.full_like(step, node.value, dtype=hyper.dtype)

    return [uniform.expand(hyper.shape[0]) for uniform in evaluate(program.prelude, read, PRIMITIVES)]


def run_body(
    program: Program,
    uniforms: Sequence[Tensor],
    buffers: Sequence[Tensor],
    inputs: Mapping[str, Tensor],
    column_shard: ColumnShard | None = None,
) -> list[Tensor]:
    """Returns the outputs for rows of `buffers`. `inputs` holds the gradient, count and noise, if they are read."""
    rows = buffers[0]

    def read(node: Node) -> Tensor:
        if node.op == "constant":
            return torch.full((), node.value, dtype=rows.dtype, device=rows.device)
        if node.op == "width":
            width = column_shard.dim if column_shard else rows.shape[-1]
            return torch.full((), width, dtype=rows.dtype, device=rows.device)
        if node.op in ("uniform", "buffer"):
            return (uniforms if node.op == "uniform" else buffers)[int(node.value)]
        return inputs[node.op]

    body = _with_rounding_marked(program.body) if program.uses("binade") else program.body
    if column_shard is None:
        return evaluate(body, read, PRIMITIVES)
    across_ranks = {op: functools.partial(_reduce_across, column_shard.ranks, op) for op in REDUCTIONS}
    return evaluate(body, read, PRIMITIVES | across_ranks)


def _reduce_across(ranks: Ranks, op: str, columns: Tensor) -> Tensor:
    local = PRIMITIVES[op](columns)
    # Ranks must choose alike, so the choice may not depend on a mode that only one is in, as in a graph's first run.
    if not is_transformed(local) and not is_tracked([local]):
        return collectives.all_reduce(local, "sum" if op == "sum" else "max", ranks.process_group)
    return PRIMITIVES[op](collectives.from_each_rank(local, ranks).squeeze(-1).movedim(0, -1))
