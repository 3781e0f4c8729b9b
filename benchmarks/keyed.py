"""Keyed tables beside plain ones, and beside TorchRec's managed collisions in front of FBGEMM."""

from __future__ import annotations

import statistics
from typing import Any

import torch
from torch import Tensor

import pure_embed as pe
from pure_embed_kernels.call.key_index import INDEX_ROW
from pure_embed_kernels.call.row_format import USED

from .measuring import WARM_UP, interleaved, show
from .workloads import LARGE, SHAPES, Fbgemm, Joined, Workload

_ODD = 0x2545F4914F6CDD1D
_FILLED_AT_ONCE = 100_000
_EVICTIONS = 2  # of each table, while new keys are timed


def scattered(ids: Tensor) -> Tensor:
    """One to one, over all 64 bits."""
    keys = (ids + 1) * _ODD
    return (keys ^ ((keys >> 29) & (2**35 - 1))) * _ODD


class Keyed(Joined):
    """Its tables are full: each id of the workload has been stored under its key."""

    def __init__(self, work: Workload, **options: Any) -> None:
        super().__init__(work, keyed=True, **options)
        for name, table in self.state.tables.items():
            for ids in _unused_first(work, table.rows).split(_FILLED_AT_ONCE):
                self.state = pe.update(self.state, {name: scattered(ids)}, {name: torch.zeros(len(ids), table.dim)})
        self.use(scattered(work.flat))

    def use(self, keys: Tensor) -> None:
        self.columns = [pe.Columns(list(self.state.tables), each) for each in keys.transpose(1, 2)]


def _unused_first(work: Workload, rows: int) -> Tensor:
    ids = torch.randperm(rows)
    return ids[(ids <= work.flat.max()).int().argsort(stable=True)]


def with_new_keys(work: Workload) -> Tensor:
    """The workload's keys, with a tenth of each batch's distinct ones replaced by keys that never came before."""
    ids = work.flat.clone()
    unused = work.shape.rows
    for batch in ids.flatten(0, 1):
        distinct, places = batch.unique(return_inverse=True)
        replaced = torch.randperm(len(distinct))[: len(distinct) // 10]
        distinct[replaced] = unused + torch.arange(len(replaced))
        unused += len(replaced)
        batch.copy_(distinct[places])
    return scattered(ids)


class ManagedCollisions(Fbgemm):
    """It sorts its keys again every tenth step."""

    def __init__(self, work: Workload, like: pe.Embeddings) -> None:
        from torchrec.modules.mc_modules import LRU_EvictionPolicy, MCHManagedCollisionModule

        super().__init__(work, like)
        self.keys = scattered(work.flat) & (2**63 - 1)
        self.modules = [
            MCHManagedCollisionModule(table.rows, torch.device("cpu"), LRU_EvictionPolicy(), eviction_interval=10)
            for table in like.tables.values()
        ]

    def lookup(self, number: int) -> Tensor:
        from torchrec import JaggedTensor

        lengths = torch.full((self.work.shape.batch,), self.work.shape.length)
        rows = []
        for module, keys in zip(self.modules, self.keys[number], strict=True):
            rows.append(module({"ids": JaggedTensor(keys.flatten(), lengths=lengths)})["ids"].values())
        return self.tbe(torch.cat(rows), self.work.offsets)


def beside_plain(name: str) -> list[Any]:
    work = Workload(SHAPES[name]._replace(rounds=30))
    plain = Joined(work)
    contenders = {"plain": plain, "keyed": Keyed(work), "TorchRec": ManagedCollisions(work, plain.state)}
    times = interleaved(contenders, work.shape.rounds, average=statistics.mean)
    return [name, *times.values(), times["keyed"] / times["plain"], times["TorchRec"] / times["keyed"]]


def with_turnover(name: str) -> list[Any]:
    """The mean over enough steps to take in the evictions."""
    shape = SHAPES[name]
    # The keys that recur fill half the room, so that they are not the ones evicted.
    distinct = len((Workload(shape._replace(rounds=1)).flat[0, 0] // 2).unique())
    work = Workload(shape._replace(rounds=_EVICTIONS * (shape.rows // 16) // (distinct // 10)))
    work.flat //= 2
    keyed = Keyed(work, when_full="evict")
    keyed.use(with_new_keys(work))
    times = interleaved({"plain": Joined(work), "keyed": keyed}, work.shape.rounds, average=statistics.mean)
    evicted = int(keyed.state.key_counts("t0")["evicted"]) / (WARM_UP + work.shape.rounds)
    return [name, *times.values(), times["keyed"] / times["plain"], evicted / distinct]


def main() -> None:
    columns = ["shape", "plain", "keyed", "TorchRec", "keyed / plain", "TorchRec / keyed"]
    show("A step on stored keys, mean ms", columns, map(beside_plain, LARGE))
    columns = ["shape", "plain", "keyed", "keyed / plain", "evicted / distinct keys"]
    show("A step in which a tenth of the distinct keys are new, mean ms", columns, map(with_turnover, LARGE))
    print(f"\nThe index takes {INDEX_ROW.size} bytes a row, and {INDEX_ROW.size + USED.dtype.itemsize} with eviction.")
