"""The Python bytecodes of one warm step. Unlike a time, a count does not depend on the load of the machine."""

from __future__ import annotations

import importlib.util
import itertools
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

import pure_embed as pe

from .measuring import WARM_UP, show
from .workloads import SHAPES, Workload

_SCANNED = 100
_NEW_KEYS = 3  # of each feature's 256


class Case(NamedTuple):
    step: Callable[[Any, Any], Any]
    state: object
    batches: Iterator[object]
    steps: int = 1  # in each call


def descend(emb: pe.Embeddings, ids: pe.Columns) -> pe.Embeddings:
    return pe.update(emb, ids, pe.lookup(emb, ids, joined=True) - 0.5)


def squared_error(_params: None, rows: dict[str, Tensor], rating: Tensor) -> Tensor:
    return ((rows["t0"] * rows["t1"]).sum(-1) - rating).square().mean()


class Factorization(torch.nn.Module):
    def __init__(self, rows: int, dim: int) -> None:
        super().__init__()
        self.users, self.items = torch.nn.Embedding(rows, dim), torch.nn.Embedding(rows, dim)

    def forward(self, user: Tensor, item: Tensor) -> Tensor:
        return (self.users(user) * self.items(item)).sum(-1)


def split_module(device: str, batch: pe.Batch) -> Case:
    state, apply = pe.convert.split(
        Factorization(SHAPES["tiny"].rows, SHAPES["tiny"].dims[0]).to(device), pe.rowwise_adagrad()
    )

    def loss_fn(state: pe.TrainState, batch: Any) -> Tensor:
        return (apply(state, batch.ids["t0"], batch.ids["t1"]) - batch.inputs).square().mean()

    step = pe.jit(pe.make_step(loss_fn, takes_state=True))
    return Case(lambda *both: step(*both)[0], state, itertools.repeat(batch))


def with_new_keys(ids: pe.Columns) -> Iterator[pe.Columns]:
    for first in itertools.count(1 << 40, _NEW_KEYS):
        keys = ids.ids.clone()
        keys[:_NEW_KEYS] = torch.arange(first, first + _NEW_KEYS, device=keys.device)[:, None]
        yield pe.Columns(ids.names, keys)


def cases(device: str) -> Iterator[tuple[str, Case]]:
    work = Workload(SHAPES["tiny"], device)
    columns = pe.Columns(work.columns[0].names, work.columns[0].ids[..., 0].contiguous())
    ids = {name: work.flat[:_SCANNED, number, :, 0].contiguous() for number, name in enumerate(columns.names)}
    batches = pe.Batch(ids, torch.ones(_SCANNED, work.shape.batch, device=device))
    batch = pe.Batch({name: each[0] for name, each in ids.items()}, batches.inputs[0])
    train = pe.make_step(squared_error)
    compiled, mapped = pe.jit(train), torch.func.vmap(descend, in_dims=(0, None))
    again = itertools.repeat
    yield "compiled, joined", Case(pe.jit(descend), work.state(), again(columns))
    yield "compiled `make_step`", Case(lambda *both: compiled(*both)[0], pe.TrainState(work.state()), again(batch))
    yield "compiled, a split module", split_module(device, batch)
    yield "compiled, a stack of 8", Case(pe.jit(mapped), pe.stack([work.state()] * 8), again(columns))
    yield "compiled, stored keys", Case(pe.jit(descend), work.state(keyed=True), again(columns))
    yield "compiled, 1% new keys", Case(pe.jit(descend), work.state(keyed=True), with_new_keys(columns))
    yield "eager, joined", Case(descend, work.state(), again(columns))
    scanned = Case(lambda *both: pe.scan(train, *both)[0], pe.TrainState(work.state()), again(batches), _SCANNED)
    yield "each step of a `scan`", scanned


def bytecodes(case: Case) -> int:
    state = case.state
    for batch in itertools.islice(case.batches, WARM_UP):
        state = case.step(state, batch)
    count = 0

    def trace(frame: FrameType, event: str, _argument: object) -> Any:
        nonlocal count
        if "gpu_sim" in frame.f_code.co_filename:  # which stands for the driver
            return None
        frame.f_trace_opcodes = True
        count += event == "opcode"
        return trace

    batch = next(case.batches)
    sys.settrace(trace)
    try:
        case.step(state, batch)
    finally:
        sys.settrace(None)
    return count // case.steps


def main() -> None:
    is_simulated = importlib.util.find_spec("gpu_sim") is not None
    device = "cuda" if is_simulated or torch.cuda.is_available() else "cpu"
    rows = ([name, f"{bytecodes(case):,}"] for name, case in cases(device))
    show(f"Bytecodes of one warm step on `tiny`, on {device}", ["step", "bytecodes"], rows)
