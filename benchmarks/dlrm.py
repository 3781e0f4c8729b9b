"""The whole step of the DLRM example, beside the same model on FBGEMM and torch.optim."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F

import pure_embed as pe
from pure_embed.examples import _dlrm

from .measuring import interleaved, show
from .workloads import RATE, SHAPES, Fbgemm, Workload


def measure(batch: int, length: int) -> list[Any]:
    work = Workload(SHAPES["criteo"]._replace(batch=batch, length=length))
    numbers, clicks = torch.rand(batch, 13), (torch.rand(batch) < 0.25).float()
    params: dict[str, torch.Tensor] = {
        name: torch.nn.Parameter(each) for name, each in _dlrm.new_params(13, 26, 0.25).items()
    }
    state = [pe.TrainState(work.state(pe.rowwise_adagrad(RATE)), pe.dense.init(params, pe.adam(1e-3)))]
    step, losses = pe.jit(pe.make_step(_dlrm.loss_fn, joined=True)), {}
    tables, optimizer = (
        Fbgemm(work, state[0].embeddings),
        torch.optim.AdamW(params.values(), 1e-3, weight_decay=0, fused=True),
    )

    def ours(number: int) -> None:
        state[0], losses["ours", number] = step(state[0], pe.Batch(work.columns[number], (numbers, clicks)))

    def loss_fn(pooled: torch.Tensor) -> torch.Tensor:
        logits = _dlrm.logits(params, pooled, numbers)
        return F.binary_cross_entropy_with_logits(logits, clicks)

    def theirs(number: int) -> None:
        optimizer.zero_grad()
        losses["theirs", number] = loss = loss_fn(tables.lookup(number))
        loss.backward()
        optimizer.step()

    times = interleaved({"ours": ours, "theirs": theirs}, work.shape.rounds)
    torch.testing.assert_close(losses["ours", 5], losses["theirs", 5].detach(), atol=1e-3, rtol=1e-3)
    return [batch, length, *times.values(), times["theirs"] / times["ours"]]


def main() -> None:
    rows = (measure(*case) for case in ((256, 1), (2048, 1), (2048, 10)))
    show("A DLRM step, ms", ["batch", "ids in a bag", "pure_embed", "on FBGEMM", "ratio"], rows)
