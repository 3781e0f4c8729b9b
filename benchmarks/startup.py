"""The wait for first results, and a whole session in a notebook beside the same in torch and in JAX.

Set `BESIDE` to the folder of another checkout, and its waits are timed too. The processes of all sides take turns.
"""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import TypeAlias

import numpy as np

from pure_embed.examples.data import load_ratings

from .measuring import RATINGS, show
from .plain_jax import is_installed

_CHECKOUT = Path(__file__).parent.parent
_ROUNDS = int(os.environ.get("ROUNDS", "3"))
Seconds: TypeAlias = dict[str, float]


def _run(script: str, *arguments: str, checkout: Path, caches: str) -> Seconds:
    env = os.environ | dict.fromkeys(("NUMBA_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR"), caches)
    env["PYTHONPATH"] = os.pathsep.join(map(str, (checkout, checkout / "kernels")))
    # With `-P`, this folder's modules cannot hide those of the same names elsewhere.
    command = [sys.executable, "-P", str(Path(__file__).with_name(script)), *arguments]
    return json.loads(subprocess.check_output(command, env=env))


def waits(checkout: Path) -> Seconds:
    found: Seconds = {}
    for processes in (["steps", "restart"], ["tune"], ["gradient"]):
        with tempfile.TemporaryDirectory() as caches:
            for process in processes:
                found |= _run("first_results.py", process, checkout=checkout, caches=caches)
    return found


def session(library: str) -> Seconds:
    user, film, rating = load_ratings(RATINGS if RATINGS.exists() else None)
    with tempfile.TemporaryDirectory() as folder:
        np.savez(Path(folder) / "ratings.npz", user, film, rating - rating.mean())
        run = partial(_run, "notebook.py", library, checkout=_CHECKOUT, caches=folder)
        cells = run("before", folder) | run("after", folder)
    return cells | {"in all": sum(cells.values())}


def _in_turns(sides: Mapping[str, Callable[[], Seconds]]) -> dict[str, list[float]]:
    """Returns for each result the median seconds of every side."""
    rounds = [[measure() for measure in sides.values()] for _ in range(_ROUNDS)]
    by_side = list(zip(*rounds, strict=True))
    return {name: [statistics.median(each[name] for each in side) for side in by_side] for name in rounds[0][0]}


def main() -> None:
    checkouts = {"seconds": partial(waits, _CHECKOUT)}
    if "BESIDE" in os.environ:
        checkouts["the other checkout"] = partial(waits, Path(os.environ["BESIDE"]).resolve())
    found = _in_turns(checkouts)
    rows = ([name, ours, *others, *(other / ours for other in others)] for name, (ours, *others) in found.items())
    show("The wait", ["result", *checkouts, *["times as quick"] * (len(checkouts) - 1)], rows)

    libraries = ["pure_embed", "torch", *(["JAX"] if is_installed() else [])]
    found = _in_turns({library: partial(session, library) for library in libraries})
    show("A notebook with empty caches, seconds", ["cell", *libraries], ([name, *each] for name, each in found.items()))
