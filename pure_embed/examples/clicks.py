"""Trains DLRM on a click log in one pass, and tests on its last 20%: python -m pure_embed.examples.clicks [FILE]"""

import argparse
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

import pure_embed as pe

from . import _click_log, _command_line, _dlrm
from ._click_log import Log, Rows

TABLE_ROWS, MIN_ROWS, SAVE_EVERY, AUC_BINS = 100_000, 100, 1000, 1 << 16
FIRST_CAPACITY = 4096  # of a keyed table, which grows from there


def new_model(
    log: Log, first: Rows, device: torch.device, mesh: DeviceMesh | None, keyed: bool = False
) -> pe.TrainState:
    table = pe.Table(FIRST_CAPACITY if keyed else TABLE_ROWS, _dlrm.DIM, init_scale=0.02, keyed=keyed)
    tables = dict.fromkeys(log.categories, table)
    description = tables, {name: pe.Feature(name) for name in tables}, pe.rowwise_adagrad(0.02)
    if mesh is None:
        emb = pe.init(*description, device=device)
    else:
        plan = pe.distributed.plan(*description, ranks=mesh.size())
        emb = pe.distributed.init(*description, plan=plan, mesh=mesh, device=device)
    click_rate = float((first.clicks.sum() + 1) / (len(first.clicks) + 2))
    params = _dlrm.new_params(first.numbers.shape[1], len(tables), click_rate)
    dense = pe.dense.init(params, pe.adam(0.002)).to(device)
    return pe.TrainState(emb, dense, extra=_dlrm.new_scaling(first.numbers.to(device)))


def is_keyed(state: pe.TrainState) -> bool:
    return any(table.keyed for table in state.embeddings.tables.values())


def as_batch(log: Log, rows: Rows, device: torch.device, keyed: bool) -> pe.Batch:
    ids = pe.Columns(log.categories, (rows.hashes if keyed else rows.hashes % TABLE_ROWS).to(device))
    return pe.Batch(ids, (rows.numbers.to(device), rows.clicks.to(device)))


def train(
    log: Log, stop: int, digest: str, options: argparse.Namespace, mesh: DeviceMesh | None
) -> tuple[pe.TrainState, float]:
    """Returns the model after training on the first `stop` rows, and their click rate."""
    first = next(log.batches(0, min(stop, 10_000), 10_000))
    run: dict[str, Any] = {"example": "clicks", "digest": digest, "rows": 0, "clicks": 0.0}
    if options.resume:
        saved = _command_line.resumed(options.resume, "clicks", options.device, mesh)
        state = saved.pop("state")
        saved_numbers = state.dense.params["bottom0.weight"].shape[1]
        if list(state.embeddings.tables) != log.categories or saved_numbers != first.numbers.shape[1]:
            raise ValueError(f"{options.resume} was trained on a log with other columns.")
        if is_keyed(state) != options.keyed:
            raise ValueError(f"{options.resume} was trained {'without' if options.keyed else 'with'} --keyed.")
        run = saved if saved["digest"] == digest else run  # on another log, training starts at its first row
    else:
        state = new_model(log, first, options.device, mesh, options.keyed)
    # A short log needs small batches, to get enough steps out of one pass.
    size = 2 ** min(max(int(math.log2(stop / 500)), 4), 11)
    step = pe.jit(pe.make_step(_dlrm.loss_fn, joined=True))
    rank, ranks = (0, 1) if mesh is None else (mesh.get_local_rank(), mesh.size())
    save = pe.distributed.save if ranks > 1 or (options.save and options.save.is_dir()) else pe.save
    with _command_line.Progress(initial=run["rows"], total=stop, unit="rows", desc="training", disable=rank > 0) as bar:
        for number, rows in enumerate(log.batches(run["rows"], stop, size), 1):
            local_rows = Rows(*(column.tensor_split(ranks)[rank] for column in rows))
            state, _ = step(state, as_batch(log, local_rows, options.device, options.keyed))
            run |= {"rows": run["rows"] + len(rows.clicks), "clicks": run["clicks"] + float(rows.clicks.sum())}
            bar.update(len(rows.clicks))
            if options.save and number % SAVE_EVERY == 0:
                save(run | {"state": state}, options.save)
    pe.check(state)
    if options.save:
        save(run | {"state": state}, options.save)
    return state, (run["clicks"] + 0.5) / (stop + 1)


def area_under_curve(counts: Tensor) -> float:
    """Returns the AUC from `[2, bins]` counts of the rows without a click and with one, by rising score."""
    misses, clicks = counts.double()
    return float((clicks * (misses.cumsum(0) - misses / 2)).sum() / (misses.sum() * clicks.sum()))


def test(log: Log, start: int, stop: int, state: pe.TrainState, base_rate: float) -> None:
    counts, loss = torch.zeros(2 * AUC_BINS, dtype=torch.int64), 0.0
    assert state.dense is not None
    for rows in log.batches(start, stop, 8192):
        batch = as_batch(log, rows, state.embeddings.device, is_keyed(state))
        pooled = pe.lookup(state.embeddings, batch.ids, joined=True)
        logits = _dlrm.logits(state.dense.params, pooled, batch.inputs[0], state.extra).cpu()
        loss += float(F.binary_cross_entropy_with_logits(logits, rows.clicks, reduction="sum"))
        bins = ((logits.clamp(-16, 16) + 16) / 32 * (AUC_BINS - 1)).long()
        counts += (bins + AUC_BINS * rows.clicks.long()).bincount(minlength=2 * AUC_BINS)
    rate = int(counts[AUC_BINS:].sum()) / (stop - start)
    print(f"AUC {area_under_curve(counts.view(2, -1)):.4f}")
    print(f"base-rate log loss {-rate * math.log(base_rate) - (1 - rate) * math.log(1 - base_rate):.4f}")
    print(f"test log loss {loss / (stop - start):.4f}")


def chosen_log(options: argparse.Namespace) -> Log:
    if options.file is None:
        return _click_log.synthetic()
    return _click_log.read(
        options.file, options.label, as_numbers=options.numbers, as_categories=options.categories, say=print
    )


def main(arguments: list[str] | None = None) -> None:
    file_help = "Criteo's format or a CSV with a header, plain or .gz; else a synthetic log"
    parser = _command_line.parser(__doc__, file_help, roles=("label",))
    for flag, what in (("--numbers", "numbers"), ("--categories", "categories")):
        parser.add_argument(
            flag, metavar="COLUMN", action="append", default=[], help=f"a column of {what}; may be repeated"
        )
    parser.add_argument("--keyed", action="store_true", help="give each value a row of its own, in tables that grow")
    options = parser.parse_args(arguments)
    with _command_line.one_line_errors(), _command_line.ranks(options) as mesh:
        log = chosen_log(options)
        count, digest = log.survey()
        if count < MIN_ROWS:
            raise ValueError(f"{options.file}: {count} rows are too few to train and test on. It takes {MIN_ROWS}.")
        print(f"{count:,} rows from {options.file or 'a seeded synthetic log, as no FILE was given'}")
        split = int(0.8 * count)
        state, base_rate = train(log, split, digest, options, mesh)
        test(log, split, count, state, base_rate)


if __name__ == "__main__":
    main()
