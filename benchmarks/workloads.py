"""Shapes, batches, and the same step in each library."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import pure_embed as pe

from .measuring import WARM_UP

RATE = 0.05


class Shape(NamedTuple):
    tables: int
    rows: int
    dims: tuple[int, ...]  # taken in turn
    batch: int
    length: int  # ids in a bag
    zipf: float  # 0 for uniform ids
    rounds: int = 20

    def widths(self) -> dict[str, int]:
        return {f"t{i}": self.dims[i % len(self.dims)] for i in range(self.tables)}


SHAPES = {
    "skewed": Shape(8, 500_000, (64,), 2048, 20, 1.15),
    "uniform": Shape(8, 500_000, (64,), 2048, 20, 0),
    "criteo": Shape(26, 200_000, (16,), 2048, 1, 1.15, 60),
    "wide": Shape(4, 500_000, (128,), 1024, 50, 1.15),
    "tiny": Shape(2, 10_000, (32,), 256, 1, 1.15, 400),
    "500 tables": Shape(500, 1000, (8, 16, 32, 64), 64, 2, 1.15, 60),
}
LARGE = ("skewed", "uniform", "criteo", "wide")


@dataclasses.dataclass
class Workload:
    """Fresh ids for every round, and one gradient, in the form that each library takes."""

    shape: Shape
    device: str = "cpu"

    def __post_init__(self) -> None:
        tables, rows, _, batch, length, zipf, rounds = self.shape
        rng, size = np.random.default_rng(0), (WARM_UP + rounds, tables, batch, length)
        chance = np.arange(1, rows + 1) ** -float(zipf)
        # Ranks are scattered over the table, so that hot rows are not neighbours.
        self.flat = torch.from_numpy(rng.permutation(rows)[rng.choice(rows, size, p=chance / chance.sum())]).to(
            self.device
        )
        widths = self.shape.widths()
        self.ids = [dict(zip(widths, each, strict=True)) for each in self.flat]
        # The same memory that FBGEMM reads, as `[rounds, bags, features, length]`.
        self.all_columns = pe.Columns(list(widths), self.flat.transpose(1, 2))
        self.columns = [pe.Columns(list(widths), each) for each in self.all_columns.ids]
        self.offsets = torch.arange(tables * batch + 1, device=self.device) * length
        self.grad = torch.randn(batch, sum(widths.values()), generator=torch.Generator().manual_seed(0)).to(self.device)
        self.grads = {n: g.contiguous() for n, g in zip(widths, self.grad.split(list(widths.values()), 1), strict=True)}

    def state(self, optimizer: pe.Optimizer | None = None, folder: str | None = None, **options: Any) -> pe.Embeddings:
        tables = {name: pe.Table(self.shape.rows, dim, **options) for name, dim in self.shape.widths().items()}
        features = {name: pe.Feature(name) for name in tables}
        place = None if folder is None else dict.fromkeys(tables, folder)
        return pe.init(tables, features, optimizer or pe.rowwise_adagrad(RATE), device=self.device, place=place)


def step(emb: pe.Embeddings, ids: Any, grads: dict[str, Tensor]) -> tuple[dict[str, Tensor], pe.Embeddings]:
    return pe.lookup(emb, ids), pe.update(emb, ids, grads)


def joined_step(emb: pe.Embeddings, ids: pe.Columns, grad: Tensor) -> tuple[Tensor, pe.Embeddings]:
    return pe.lookup(emb, ids, joined=True), pe.update(emb, ids, grad)


class Joined:
    """The usual loop, with one tensor of ids and one of activations, as FBGEMM has them."""

    def __init__(self, work: Workload, state: pe.Embeddings | None = None, **options: Any) -> None:
        self.work = work
        self.state = state or work.state(**options)
        self.columns = work.columns
        self.compiled = pe.jit(joined_step)

    def __call__(self, number: int) -> None:
        self.pooled, self.state = self.compiled(self.state, self.columns[number], self.work.grad)

    def _scanned_step(self, emb: pe.Embeddings, ids: pe.Columns) -> tuple[pe.Embeddings, Tensor]:
        pooled, later = joined_step(emb, ids, self.work.grad)
        return later, pooled.sum()

    def scan(self, _number: int) -> None:
        """Over the ids of all rounds."""
        self.state, _ = pe.scan(self._scanned_step, self.state, self.work.all_columns)


class Ours:
    """The usual loop by feature, in which each step logs the rows that it changes."""

    def __init__(self, work: Workload, state: Any = None, compiled: Callable[..., Any] | None = None) -> None:
        self.work, self.state, self.compiled = work, state or work.state(), compiled or pe.jit(step)

    def __call__(self, number: int) -> None:
        self.pooled, self.state = self.compiled(self.state, self.work.ids[number % len(self.work.ids)], self.work.grads)


class Fbgemm:
    def __init__(self, work: Workload, like: pe.Embeddings) -> None:
        import fbgemm_gpu.split_table_batched_embeddings_ops_training as fb
        from fbgemm_gpu.split_embedding_configs import EmbOptimType

        logging.disable(logging.WARNING)
        place = (fb.EmbeddingLocation.HOST, fb.ComputeDevice.CPU)
        place = place if work.device == "cpu" else (fb.EmbeddingLocation.DEVICE, fb.ComputeDevice.CUDA)
        specs = [(table.rows, table.dim, *place) for table in like.tables.values()]
        self.work = work
        self.tbe = fb.SplitTableBatchedEmbeddingBagsCodegen(
            specs, optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD, learning_rate=RATE
        )
        for weights, name in zip(self.tbe.split_embedding_weights(), like.tables, strict=True):
            weights.copy_(like.table(name))

    def lookup(self, number: int) -> Tensor:
        return self.tbe(self.work.flat[number].view(-1), self.work.offsets)

    def __call__(self, number: int) -> None:
        self.pooled = self.lookup(number)
        self.pooled.backward(self.work.grad)


class Torch:
    """Sparse `EmbeddingBag` with `Adagrad`. torch has no row-wise one."""

    def __init__(self, work: Workload, like: pe.Embeddings) -> None:
        bag = torch.nn.EmbeddingBag.from_pretrained
        self.bags = {name: bag(like.table(name).clone(), freeze=False, mode="sum", sparse=True) for name in like.tables}
        self.work, self.optimizer = work, torch.optim.Adagrad([each.weight for each in self.bags.values()], RATE)
        torch.sparse.check_sparse_tensor_invariants.disable()
        torch.testing.assert_close(pe.lookup(like, work.ids[0]), self.lookup(0), atol=1e-4, rtol=1e-4)

    def lookup(self, number: int) -> dict[str, Tensor]:
        return {name: bag(self.work.ids[number][name]) for name, bag in self.bags.items()}

    def __call__(self, number: int) -> None:
        self.optimizer.zero_grad()
        torch.autograd.backward(list(self.lookup(number).values()), list(self.work.grads.values()))
        self.optimizer.step()


def assert_agreement(ours: Ours | Joined, theirs: Fbgemm) -> None:
    pooled = ours.pooled if isinstance(ours, Joined) else torch.cat(list(ours.pooled.values()), 1)
    torch.testing.assert_close(pooled, theirs.pooled.detach(), atol=2e-3, rtol=2e-3)
    for name, weights in zip(ours.state.tables, theirs.tbe.split_embedding_weights(), strict=True):
        torch.testing.assert_close(ours.state.table(name), weights, atol=2e-4, rtol=2e-4)
