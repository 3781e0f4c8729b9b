"""Two ranks on gloo, beside TorchRec's `DistributedModelParallel` with the same tables and plan."""

from __future__ import annotations

import functools
import os
import statistics
import subprocess
import sys
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.utils._python_dispatch import TorchDispatchMode

import pure_embed as pe
from pure_embed_kernels import collectives

from .measuring import interleaved, show
from .workloads import RATE, SHAPES, Joined, Ours, Workload

RANKS = 2
# A rank remembers the ids that it has lately sent. So our second form takes those of a distant round.
_OTHER_IDS = 10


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

    @functools.cache
    def gradient(names: tuple[str, ...]) -> torch.Tensor:
        return torch.cat([work.grads[name] for name in names], 1)

    def run(number: int) -> dict[str, torch.Tensor]:
        pooled = model(batches[number]).wait()
        pooled.values().backward(gradient(tuple(pooled.keys())))
        return pooled.to_dict()

    return run


class Message(NamedTuple):
    sent: list[int]  # bytes, by rank
    received: list[int]


def messages_of(run: Callable[[int], object], number: int) -> list[Message]:
    """Every all-to-all of one step, whichever way it reaches torch."""
    found = []

    def note(outgoing: torch.Tensor, sent: Any, received: Any) -> None:
        equal = [len(outgoing) // RANKS] * RANKS
        size = outgoing.nbytes // max(len(outgoing), 1)
        found.append(Message([size * each for each in sent or equal], [size * each for each in received or equal]))

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if operator.name() == "c10d::alltoall_base_":
                note(args[1], sent=args[4], received=args[3])
            if operator.name() == "_c10d_functional::all_to_all_single":
                note(args[0], sent=args[2], received=args[1])
            return operator(*args, **(kwargs or {}))

    with Watch():
        run(number)
    return found


def megabytes(messages: list[Message]) -> float:
    return sum(sum(each.sent) - each.sent[dist.get_rank()] for each in messages) / 1e6


class BareCollectives:
    def __init__(self, messages: list[Message]) -> None:
        self.messages = messages
        self.memory = torch.zeros(2, max(sum(each.sent + each.received) for each in messages), dtype=torch.uint8)

    def __call__(self, _number: int) -> None:
        for sent, received in self.messages:
            dist.all_to_all_single(self.memory[0, : sum(received)], self.memory[1, : sum(sent)], received, sent)


def our_messages(run: Joined) -> list[Message]:
    """A dispatch mode would send our step down another path, so the two functions that communicate are watched."""
    found = []
    plain, started = collectives.all_to_all, collectives.start_all_to_all

    def all_to_all(outgoing: torch.Tensor, sent: list[int], received: list[int], group: str) -> torch.Tensor:
        found.append(Message(*([each * outgoing.itemsize for each in sizes] for sizes in (sent, received))))
        return plain(outgoing, sent, received, group)

    def start_all_to_all(
        arrived: torch.Tensor, outgoing: torch.Tensor, sent: list[int], received: list[int], group: str
    ) -> Any:
        found.append(Message(sent, received))
        return started(arrived, outgoing, sent, received, group)

    with mock.patch.multiple(collectives, all_to_all=all_to_all, start_all_to_all=start_all_to_all):
        run(-1)
    return found


def measure(name: str, mesh: Any) -> list[Any]:
    work = Workload(SHAPES[name])
    work.flat.copy_(work.flat.roll(dist.get_rank(), 0))  # each rank has its own ids
    tables = {table: pe.Table(work.shape.rows, dim) for table, dim in work.shape.widths().items()}
    setting = (tables, {table: pe.Feature(table) for table in tables}, pe.rowwise_adagrad(RATE))
    plan = pe.distributed.plan(*setting, ranks=RANKS)
    ours, last = Ours(work, pe.distributed.init(*setting, plan=plan, mesh=mesh)), {}
    theirs = torchrec_step(work, ours.state, plan)
    joined = Joined(work, pe.distributed.init(*setting, plan=plan, mesh=mesh))
    mine, their_messages = our_messages(joined), messages_of(theirs, -1)
    # Our two forms never follow each other, or the second would find our code in the cache.
    contenders = {
        "joined": joined,
        "theirs": lambda number: last.update(theirs(number)),
        "by feature": lambda number: ours(number + _OTHER_IDS),
        "bare": BareCollectives(mine),
    }
    times = interleaved(contenders, work.shape.rounds, dist.barrier)
    torch.testing.assert_close(joined.pooled, torch.cat([last[name] for name in tables], 1), atol=2e-3, rtol=2e-3)
    speeds = times["theirs"] / times["joined"], times["theirs"] / times["by feature"]
    return [name, *times.values(), *speeds, megabytes(mine), megabytes(their_messages)]


def main() -> None:
    if "RANK" not in os.environ:
        launcher = ["-m", "torch.distributed.run", "--nproc-per-node", str(RANKS), "--master-addr", "127.0.0.1"]
        subprocess.run([sys.executable, *launcher, "-m", "benchmarks", "distributed"], check=True)
        return
    mesh = init_device_mesh("cpu", (RANKS,))
    rows = [measure(name, mesh) for name in ("skewed", "uniform", "criteo", "wide")]
    if dist.get_rank() == 0:
        timed = "joined", "TorchRec", "by feature", "bare collectives"
        columns = ["shape", *timed, "speed joined", "speed by feature", "MB that we send", "MB that TorchRec sends"]
        speeds = [statistics.geometric_mean(row[column] for row in rows) for column in (5, 6)]
        mean = ["geometric mean", *[""] * len(timed), *speeds, "", ""]
        show("A step on 2 ranks of one thread, ms", columns, [*rows, mean])
    dist.destroy_process_group()
