"""`top_k` beside torch's chunked `matmul` and `topk`, and beside faiss's flat index."""

from __future__ import annotations

import functools
import importlib.util
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import pure_embed as pe

from .measuring import interleaved, reset_peak, resident_mib, show

ROWS, DIM, QUERIES, K = 1_000_000, 64, 1024, 10
_CHUNKS = (4096, 32_768)  # rows; the quicker counts
_TABLES = (2_000, 64), (50_000, 32), (54_000, 64), (230_000, 128), (1_000_000, 64)


def chunked(table: Tensor, queries: Tensor, size: int) -> Tensor:
    found = [(queries @ chunk.T).topk(min(K, len(chunk))) for chunk in table.split(size)]
    ids = torch.cat([each.indices + number * size for number, each in enumerate(found)], 1)
    return ids.gather(1, torch.cat([each.values for each in found], 1).topk(K).indices)


def with_faiss(table: Tensor, queries: Tensor) -> Callable[[], Tensor]:
    import faiss

    index = faiss.IndexFlatIP(DIM)
    index.add(table.clone().numpy())
    return lambda: torch.from_numpy(index.search(queries.numpy(), K)[1])


def one_query(rows: int, dim: int) -> list[object]:
    import faiss

    emb = pe.freeze(pe.init({"t": pe.Table(rows, dim)}, {"f": pe.Feature("t")}, pe.sgd()))
    small, table, query = pe.quantize(emb, 8), emb.table("t").clone(), torch.randn(1, dim)
    flat = faiss.IndexFlatIP(dim)
    in_8_bits = faiss.IndexScalarQuantizer(dim, faiss.ScalarQuantizer.QT_8bit, faiss.METRIC_INNER_PRODUCT)
    for index in (flat, in_8_bits):
        index.train(table[:10_000].numpy())
        index.add(table.numpy())
    searches: list[Callable[[int], object]] = [
        lambda _: pe.retrieval.top_k(emb, "t", query, K),
        lambda _: pe.retrieval.top_k(small, "t", query, K),
        lambda _: (query @ table.T).topk(K),
        lambda _: flat.search(query.numpy(), K),
        lambda _: in_8_bits.search(query.numpy(), K),
    ]
    # A server has one index, which stays in the caches, so these do not take turns.
    ours, ours_small, plain, theirs, theirs_small = (1e3 * interleaved({0: each}, rounds=40)[0] for each in searches)
    speeds = plain / ours, theirs / ours, theirs_small / ours_small
    return [f"{rows:,}", dim, ours, ours_small, *speeds]


def main() -> None:
    if importlib.util.find_spec("faiss") is not None:
        columns = ["rows", "width", "µs", "in 8 bits", "vs torch", "vs faiss, flat", "in 8 bits, vs faiss's"]
        show("The best 10 for one query", columns, itertools.starmap(one_query, _TABLES))
    emb = pe.freeze(pe.init({"t": pe.Table(ROWS, DIM)}, {"f": pe.Feature("t")}, pe.sgd()))
    small, table, queries = pe.quantize(emb, 8), emb.table("t"), torch.randn(QUERIES, DIM)
    searches: dict[str, Callable[[], Tensor]] = {
        "pure_embed": lambda: pe.retrieval.top_k(emb, "t", queries, K)[1],
        "pure_embed, 8 bits": lambda: pe.retrieval.top_k(small, "t", queries, K)[1],
        **{f"torch, chunks of {size:,}": functools.partial(chunked, table, queries, size) for size in _CHUNKS},
    }
    if importlib.util.find_spec("faiss") is not None:
        searches["faiss, flat"] = with_faiss(table, queries)
    facts: dict[str, Any] = {}
    for name, search in searches.items():
        start = reset_peak()
        facts[name] = search(), resident_mib(peak=True) - start
    times = interleaved({name: lambda _, run=run: run() for name, run in searches.items()}, rounds=3, warm_up=0)
    torch_time = min(time for name, time in times.items() if name.startswith("torch"))
    want = facts[f"torch, chunks of {_CHUNKS[0]:,}"][0]
    rows = [
        [name, times[name] / 1e3, torch_time / times[name], memory, f"{(ids == want).float().mean():.1%}"]
        for name, (ids, memory) in facts.items()
    ]
    show(
        "The best 10 of 1,000,000 rows by 64, for 1,024 queries", ["", "s", "speed", "MiB more", "ids as torch's"], rows
    )
