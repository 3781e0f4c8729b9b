"""Quantized lookups beside FBGEMM's inference TBE and torch's quantized embedding bags."""

from __future__ import annotations

from typing import Any

import torch
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_inference import (
    EmbeddingLocation,
    IntNBitTableBatchedEmbeddingBagsCodegen,
)

import pure_embed as pe

from .limit import Limit
from .measuring import interleaved, show
from .workloads import SHAPES, Workload

KINDS = {16: SparseType.FP16, 8: SparseType.INT8, 4: SparseType.INT4, 2: SparseType.INT2}


def inference_tbe(small: pe.Embeddings, bits: int) -> Any:
    specs = [(name, table.rows, table.dim, KINDS[bits], EmbeddingLocation.HOST) for name, table in small.tables.items()]
    tbe = IntNBitTableBatchedEmbeddingBagsCodegen(specs, device="cpu", output_dtype=SparseType.FP32)
    tbe.initialize_weights()
    for (codes, header), name in zip(tbe.split_embedding_weights(), small.tables, strict=True):
        stored = small.stored(name).view(torch.uint8)
        codes.copy_(stored[:, : codes.shape[1]])
        if bits < 16:  # its header is float16 at every size
            ours = stored[:, codes.shape[1] :].contiguous().view(torch.float32 if bits == 8 else torch.float16)
            header.copy_(ours.half().view(torch.uint8))
    return tbe


def measure(name: str, work: Workload, emb: pe.Embeddings, bits: int) -> list[Any]:
    small = pe.quantize(emb, bits)
    tbe, flat, offsets = inference_tbe(small, bits), work.flat.flatten(1).int(), work.offsets.int()
    tables, starts = {table: small.stored(table).clone() for table in small.tables}, work.offsets[: work.shape.batch]
    contenders = {
        "ours": lambda i: list(pe.lookup(small, work.ids[i]).values()),
        "fbgemm": lambda i: [tbe(flat[i], offsets)],
    }
    if bits < 16:
        bag = getattr(torch.ops.quantized, f"embedding_bag_{'byte' if bits == 8 else f'{bits}bit'}_rowwise_offsets")
        contenders["torch"] = lambda i: [bag(tables[table], ids.view(-1), starts) for table, ids in work.ids[i].items()]
    for run in contenders.values():
        torch.testing.assert_close(torch.cat(run(0), 1), torch.cat(contenders["ours"](0), 1), atol=0.01, rtol=0.01)
    limit = Limit(work, row_bytes=tables["t0"][0].nbytes)
    times = interleaved({**contenders, "limit": limit.read}, work.shape.rounds)
    ours = times["ours"]
    over_torch = times["torch"] / ours if "torch" in times else ""
    return [name, bits, ours, times["fbgemm"] / ours, times["limit"] / ours, over_torch]


def main() -> None:
    works = ((name, Workload(SHAPES[name])) for name in ("skewed", "uniform", "criteo", "wide"))
    rows = (measure(name, work, emb, bits) for name, work in works for emb in [work.state()] for bits in KINDS)
    show("A lookup for serving", ["shape", "bits", "ms", "vs FBGEMM", "share of the limit", "vs torch"], rows)
