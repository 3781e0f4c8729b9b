"""Runs scenarios of `on_ranks.py` in real processes, over gloo on loopback."""

import hashlib
import json
import uuid
from concurrent.futures import ThreadPoolExecutor

from filelock import FileLock

from helpers import SUPPORT, run_python


def outcomes_on_ranks(folder, ranks, scenarios, survivors=None, interpret="1"):
    """By scenario, "passed" or what went wrong. They run once for a folder, however many tests and workers ask."""
    kept = folder / hashlib.sha256(repr((ranks, scenarios)).encode()).hexdigest()
    with FileLock(f"{kept}.lock"):
        if not kept.exists():
            outcomes = {}
            while len(outcomes) < len(scenarios):
                outcomes |= _until_one_fails(folder, ranks, scenarios[len(outcomes) :], survivors, interpret)
            kept.write_text(json.dumps(outcomes))
    return json.loads(kept.read_text())


def _until_one_fails(folder, ranks, scenarios, survivors, interpret):
    """After a failure the ranks are out of step, so they stop."""
    environment = {
        "STORE": f"file://{folder}/store-{uuid.uuid4()}",
        "WORLD_SIZE": str(ranks),
        "GLOO_SOCKET_IFNAME": "lo",
        "TRITON_INTERPRET": interpret,
    }

    def start(rank):
        return run_python(SUPPORT / "on_ranks.py", folder, *scenarios, timeout=900, RANK=str(rank), **environment)

    with ThreadPoolExecutor(ranks) as pool:
        runs = list(pool.map(start, range(ranks)))[:survivors]
    reports = [dict(map(json.loads, run.stdout.splitlines())) for run in runs]
    outcomes = {}
    for name in scenarios:
        texts = [report.get(name, f"stopped early: {run.stderr}") for report, run in zip(reports, runs, strict=True)]
        outcomes[name] = "\n".join(f"rank {r}: {text}" for r, text in enumerate(texts) if text != "passed") or "passed"
        if outcomes[name] != "passed":
            break
    return outcomes
