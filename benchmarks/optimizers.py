"""The step for each optimizer and dtype, beside the float32 row-wise Adagrad one."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

import pure_embed as pe

from .measuring import interleaved, show
from .workloads import RATE, SHAPES, Ours, Workload, step

DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


def restated(rows: Any, grad: Any, slots: Any, hyper: Any) -> Any:
    total = slots["total"] + grad.square().mean(dim=-1, keepdim=True)
    return rows - hyper["lr"] / (total.sqrt() + hyper["eps"]) * grad, {"total": total}


OPTIMIZERS = {
    "rowwise_adagrad": pe.rowwise_adagrad(RATE),
    "the same as a user's rule": pe.row_optimizer(restated, RATE, row_slots=["total"], eps=1e-8),
    "with global decay": pe.rowwise_adagrad(RATE, weight_decay=0.01, decay="global"),
    "counter_adagrad": pe.counter_adagrad(RATE, half_life=100),
    "cowclip_adagrad": pe.cowclip_adagrad(RATE, norm_coefficient=1),
    "sgd with momentum": pe.sgd(1e-4, momentum=0.9),
    **{name: getattr(pe, name)(RATE) for name in ("sgd", "adagrad", "adam", "partial_rowwise_adam", "lamb")},
    **{name: getattr(pe, name)(RATE) for name in ("partial_rowwise_lamb", "lars", "ftrl")},
}


def clipped(emb: pe.Embeddings, ids: Any, grads: Any) -> Any:
    grad = pe.sparse.gradient(emb, ids, grads)
    return pe.lookup(emb, ids), pe.sparse.update(emb, grad / pe.sparse.norm(emb, grad).clamp(min=1))


def rows(work: Workload) -> Iterator[list[Any]]:
    base, compiled = Ours(work), pe.jit(step)
    for name, optimizer in OPTIMIZERS.items():
        runs = {dtype: Ours(work, work.state(optimizer, dtype=dtype), compiled) for dtype in DTYPES}
        times = interleaved({"base": base, **runs}, work.shape.rounds)
        yield [name, *(times[dtype] for dtype in DTYPES), times[torch.float32] / times["base"]]
    times = interleaved({"base": base, "clipped": Ours(work, None, pe.jit(clipped))}, work.shape.rounds)
    yield ["rowwise_adagrad, clipped by norm", times["clipped"], "", "", "", times["clipped"] / times["base"]]


def main() -> None:
    columns = ["optimizer", *(str(dtype).removeprefix("torch.") for dtype in DTYPES), "float32 over rowwise_adagrad"]
    show(
        "Whole step on two of the tables of `skewed`, ms", columns, rows(Workload(SHAPES["skewed"]._replace(tables=2)))
    )
