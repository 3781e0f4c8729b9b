"""Timing, memory and the printing of tables."""

from __future__ import annotations

import re
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

WARM_UP = 4
RATINGS = Path(__file__).parent.parent.parent / "shared" / "data" / "ml-latest-small" / "ratings.csv"


def interleaved(
    contenders: Mapping[Any, Any],
    rounds: int,
    wait: Callable[[], None] = lambda: None,
    warm_up: int = WARM_UP,
    average: Callable[[list[float]], float] = statistics.median,
) -> dict[Any, float]:
    """Each contender's time in ms. They take turns, each given the round's number, after a few unmeasured."""
    times: dict[Any, list[float]] = {name: [] for name in contenders}
    for number in range(warm_up + rounds):
        for name, run in contenders.items():
            wait()
            start = time.perf_counter()
            run(number)
            wait()
            times[name].append(1e3 * (time.perf_counter() - start))
    return {name: average(each[warm_up:]) for name, each in times.items()}


def resident_mib(peak: bool = False) -> float:
    found = re.findall(rf"{'VmHWM' if peak else 'VmRSS'}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(found[0]) / 1024


def reset_peak() -> float:
    """Returns the memory in use now."""
    Path("/proc/self/clear_refs").write_text("5")
    return resident_mib()


def show(title: str, columns: Iterable[str], rows: Iterable[Iterable[Any]]) -> None:
    """A Markdown table, printed as its rows arrive."""

    def line(cells: Iterable[Any]) -> None:
        texts = [(f"{x:,.0f}" if x >= 100 else f"{x:#.3g}") if isinstance(x, float) else str(x) for x in cells]
        print("| " + " | ".join(texts) + " |", flush=True)

    print(f"\n{title}\n")
    line(names := list(columns))
    line(["---"] * len(names))
    for row in rows:
        line(row)
