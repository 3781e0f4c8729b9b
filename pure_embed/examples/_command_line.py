"""The flags and the failures that the examples share."""

from __future__ import annotations

import argparse
import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import pure_embed as pe


def _device(name: str) -> torch.device:
    try:
        torch.zeros(1, device=name).tolist()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise argparse.ArgumentTypeError(f"cannot use {name!r}: {str(error).splitlines()[0]}") from None
    return torch.device(name)


def _writable(name: str) -> Path:
    if not Path(name).resolve().parent.is_dir():
        raise argparse.ArgumentTypeError(f"there is no folder {str(Path(name).parent)!r}")
    return Path(name)


def parser(description: str | None, file_help: str) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    result.add_argument("file", nargs="?", metavar="FILE", help=file_help)
    result.add_argument("--device", type=_device, default="cpu", help="such as cpu or cuda")
    result.add_argument("--save", type=_writable, metavar="PATH", help="write checkpoints here as training goes on")
    result.add_argument("--resume", type=Path, metavar="PATH", help="go on from this checkpoint")
    return result


@contextlib.contextmanager
def one_line_errors() -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError, MemoryError) as error:
        sys.exit(f"error: {error}")


def resumed(path: Path, example: str, device: torch.device) -> dict[str, Any]:
    saved = pe.load(path, device=device)
    if not isinstance(saved, dict) or saved.get("example") != example:
        raise ValueError(f"{path} was not saved by the {example} example.")
    return saved
