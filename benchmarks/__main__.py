"""Runs each section in a process of its own, so that one's memory does not colour the next."""

import argparse
import importlib
import subprocess
import sys
import warnings

import torch
from llvmlite.binding import get_host_cpu_name

SECTIONS = (
    *("step", "eager", "beside_jax", "optimizers", "dense", "sweeps", "history", "scaling", "promises"),
    *("operations", "routes"),
    *("serving", "search", "dlrm", "modules", "backends", "tuning", "gradients", "bpr", "sequences", "checkpoints"),
    *("startup", "keyed", "deltas", "placement", "distributed", "gpu_counts", "gpu", "gpu_published"),
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(SECTIONS)}; by default all")
    chosen = parser.parse_args().sections or SECTIONS
    if unknown := set(chosen) - set(SECTIONS):
        parser.error(f"there is no section {unknown.pop()!r}")
    if len(chosen) == 1:
        from pure_embed import PerformanceWarning

        warnings.simplefilter("error", PerformanceWarning)  # a copied table would be a wrong figure
        importlib.import_module(f"benchmarks.{chosen[0]}").main()
        return
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, {get_host_cpu_name()}", flush=True)
    sys.exit(max(subprocess.run([sys.executable, "-m", "benchmarks", name]).returncode != 0 for name in chosen))


if __name__ == "__main__":
    main()
