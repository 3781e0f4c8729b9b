"""Runs one generator on seed after seed, as in `python tests/support/explore.py states --minutes 60`."""

import argparse
import contextlib
import importlib
import io
import itertools
import pathlib
import sys
import tempfile
import time
import traceback

import pytest

GENERATORS = ("states", "steps", "derivatives", "data", "graphs")


def passes(check, seed):
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()) as program:
        try:
            check(seed, pathlib.Path(folder))
            return True
        except (Exception, pytest.fail.Exception):
            print(f"Seed {seed} fails.\n{program.getvalue()}{traceback.format_exc()}", file=sys.stderr, flush=True)
            return False


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("generator", choices=GENERATORS)
    parser.add_argument("--minutes", type=float, default=0, help="with 0, only the first seed runs")
    parser.add_argument("--seed", type=int, default=0, help="the first")
    options = parser.parse_args()
    check = importlib.import_module(f"random_{options.generator}").check
    end, failures = time.monotonic() + 60 * options.minutes, 0
    for seed in itertools.count(options.seed):
        failures += not passes(check, seed)
        if time.monotonic() > end:
            break
    print(f"Of the seeds from {options.seed} to {seed}, {failures} failed.")
    return failures > 0


if __name__ == "__main__":
    sys.exit(main())
