"""Draws docs/benchmark.png from the table of a step of docs/benchmark.md: python -m benchmarks.chart"""

import re
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

_COLUMNS = {"pure_embed, joined": 0, "pure_embed, by feature": 1, "FBGEMM": 2, "torch": 3}


def main() -> None:
    page = Path(__file__).parent.parent / "docs" / "benchmark.md"
    table = re.findall(r"^\| shape \| joined \| by feature \| FBGEMM .*?\n\n", page.read_text(), re.M | re.S)[0]
    rows = [[cell.strip() for cell in line.split("|")[1:6]] for line in table.strip().splitlines()[2:-1]]
    times = np.array([row[1:] for row in rows], dtype=float)
    _, axes = plt.subplots(figsize=(8, 3.2), layout="constrained")
    for place, (label, column) in enumerate(_COLUMNS.items()):
        bars = axes.bar(np.arange(len(rows)) + (place - 1.5) * 0.21, times[:, 2] / times[:, column], 0.21, label=label)
        axes.bar_label(bars, fmt="%.1f", fontsize=8)
    axes.set_xticks(range(len(rows)), [row[0] for row in rows])
    axes.set(ylabel="speed of a step, FBGEMM = 1")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, ncols=4, loc="lower center", bbox_to_anchor=(0.5, 1), fontsize=9)
    plt.savefig(page.with_suffix(".png"), dpi=110)


if __name__ == "__main__":
    main()
