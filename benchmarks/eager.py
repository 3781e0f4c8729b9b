"""Matrix factorization without a compiler, as a notebook first runs it, beside the same model in torch."""

from __future__ import annotations

import torch
from torch import Tensor

import pure_embed as pe

from .measuring import interleaved, show
from .workloads import SHAPES, Torch, Workload


def squared_error(_params: None, rows: dict[str, Tensor], rating: Tensor) -> Tensor:
    return ((rows["t0"] * rows["t1"]).sum(-1) - rating).square().mean()


def main() -> None:
    work = Workload(SHAPES["tiny"])
    rating = torch.ones(work.shape.batch)
    batches = [pe.Batch(ids, rating) for ids in work.ids]
    state, step = pe.TrainState(work.state()), pe.make_step(squared_error)
    plain = Torch(work, state.embeddings)

    def ours(number: int) -> None:
        nonlocal state
        state, _ = step(state, batches[number])

    def theirs(number: int) -> None:
        plain.optimizer.zero_grad()
        squared_error(None, plain.lookup(number), rating).backward()
        plain.optimizer.step()

    times = interleaved({"pure_embed": ours, "torch": theirs}, work.shape.rounds)
    show(
        "An eager `make_step` on `tiny`, ms",
        [*times, "ratio"],
        [[*times.values(), times["torch"] / times["pure_embed"]]],
    )
