"""Two ranks on gloo, beside TorchRec's `DistributedModelParallel` with the same tables and plan."""

from __future__ import annotations

import os
import subprocess
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import pure_embed as pe
from pure_embed_kernels import collectives

from .measuring import interleaved, show
from .workloads import RATE, SHAPES, Ours, Workload

RANKS = 2


def torchrec_step(work: Workload, emb: pe.Embeddings, plan: pe.distributed.Plan) -> Any:
    import torchrec
    from torch.distributed.optim import _apply_optimizer_in_backward
    from torchrec.distributed import DistributedModelParallel, sharding_plan
    from torchrec.distributed.types import ShardingPlan
    from torchrec.optim import RowWiseAdagrad

    configs = [torchrec.EmbeddingBagConfig(t.rows, t.dim, name, feature_names=[name]) for name, t in emb.tables.items()]
    bags = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
    _apply_optimizer_in_backward(RowWiseAdagrad, bags.parameters(), {"lr": RATE, "eps": 1e-8})
    chosen = {n: sharding_plan.table_wise(rank=rank) for n, rank in plan.placements.items()}
    placed = sharding_plan.construct_module_sharding_plan(
        bags, chosen, local_size=RANKS, world_size=RANKS, device_type="cpu"
    )
    model = DistributedModelParallel(bags, device=torch.device("cpu"), plan=ShardingPlan({"": placed}))
    for name, weights in model.state_dict().items():
        for shard in weights.local_shards():
            shard.tensor.copy_(emb.table(name.split(".")[-2]))
    lengths = work.offsets.diff()
    batches = [torchrec.KeyedJaggedTensor(list(emb.tables), each.view(-1), lengths=lengths) for each in work.flat]
    torchrec.distributed.comm_ops.set_gradient_division(False)

    def run(number: int) -> dict[str, torch.Tensor]:
        pooled = model(batches[number]).wait()
        pooled.values().backward(torch.cat([work.grads[name] for name in pooled.keys()], 1))  # noqa: SIM118
        return pooled.to_dict()

    return run


def bytes_sent(run: Ours) -> int:
    real, sent = collectives.all_to_all, []

    def counting(outgoing: torch.Tensor, sizes: Any, *others: Any) -> torch.Tensor:
        sent.append((sum(sizes) - sizes[dist.get_rank()]) * outgoing.itemsize)
        return real(outgoing, sizes, *others)

    collectives.all_to_all = counting  # type: ignore[assignment]
    run(0)
    collectives.all_to_all = real
    return sum(sent)


def measure(name: str, mesh: Any) -> list[Any]:
    work = Workload(SHAPES[name])
    work.flat.copy_(work.flat.roll(dist.get_rank(), 0))  # each rank has its own ids
    tables = {table: pe.Table(work.shape.rows, dim) for table, dim in work.shape.widths().items()}
    setting = (tables, {table: pe.Feature(table) for table in tables}, pe.rowwise_adagrad(RATE))
    plan = pe.distributed.plan(*setting, ranks=RANKS)
    ours, last = Ours(work, pe.distributed.init(*setting, plan=plan, mesh=mesh)), {}
    theirs = torchrec_step(work, ours.state, plan)
    times = interleaved({"ours": ours, "theirs": lambda i: last.update(theirs(i))}, work.shape.rounds, dist.barrier)
    torch.testing.assert_close(ours.pooled, last, atol=2e-3, rtol=2e-3)
    return [name, *times.values(), times["theirs"] / times["ours"], bytes_sent(ours) / 1e6]


def main() -> None:
    if "RANK" not in os.environ:
        launcher = ["-m", "torch.distributed.run", "--nproc-per-node", str(RANKS), "--master-addr", "127.0.0.1"]
        subprocess.run([sys.executable, *launcher, "-m", "benchmarks", "distributed"], check=True)
        return
    mesh = init_device_mesh("cpu", (RANKS,))
    rows = [measure(name, mesh) for name in ("skewed", "uniform", "criteo", "wide")]
    if dist.get_rank() == 0:
        show(
            "A step on 2 ranks of one thread, ms",
            ["shape", "pure_embed", "TorchRec", "ratio", "MB sent by a rank"],
            rows,
        )
    dist.destroy_process_group()
