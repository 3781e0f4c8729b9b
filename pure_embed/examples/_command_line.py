"""The flags, error handling, progress bar and start-up of ranks that the examples share."""

from __future__ import annotations

import argparse
import contextlib
import datetime
import io
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from tqdm import tqdm

import pure_embed as pe

_RANK_TIMEOUT = datetime.timedelta(minutes=5)  # how long to wait for a rank that does not answer


def _device(name: str) -> torch.device:
    """Parses --device. Under torchrun, "cuda" means this rank's GPU."""
    try:
        device = torch.device(name)
        if device.type == "cuda" and "LOCAL_RANK" in os.environ:
            device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
            torch.cuda.set_device(device)
        torch.zeros(1, device=device).tolist()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise argparse.ArgumentTypeError(f"cannot use {name!r}: {str(error).splitlines()[0]}") from None
    return device


def _writable(name: str) -> Path:
    if not Path(name).resolve().parent.is_dir():
        raise argparse.ArgumentTypeError(f"there is no folder {str(Path(name).parent)!r}")
    return Path(name)


def parser(description: str | None, file_help: str, roles: Sequence[str]) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    result.add_argument("file", nargs="?", metavar="FILE", help=file_help)
    for role in roles:
        result.add_argument(f"--{role}", metavar="COLUMN", help=f"the name or number of the {role} column")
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


class Progress(tqdm):
    """A bar that says why it stands still until its first update."""

    def __init__(self, **options: object) -> None:
        super().__init__(postfix="compiling the first step", **options)

    def update(self, n: float = 1) -> None:
        if not self.disable and self.postfix:
            self.set_postfix_str("", refresh=False)
        super().update(n)


def resumed(path: Path, example: str, device: torch.device, mesh: DeviceMesh | None = None) -> dict[str, Any]:
    sharded = path.is_dir() or mesh is not None
    saved = pe.distributed.load(path, mesh=mesh, device=device) if sharded else pe.load(path, device=device)
    if not isinstance(saved, dict) or saved.get("example") != example:
        raise ValueError(f"{path} was not saved by the {example} example.")
    return saved


@contextlib.contextmanager
def ranks(options: argparse.Namespace) -> Iterator[DeviceMesh | None]:
    """Yields a mesh of all ranks under torchrun, and lets only the first print. Otherwise it yields None."""
    if "LOCAL_RANK" not in os.environ:
        yield None
        return
    dist.init_process_group("nccl" if options.device.type == "cuda" else "gloo", timeout=_RANK_TIMEOUT)
    mesh = dist.init_device_mesh(options.device.type, (dist.get_world_size(),))
    with contextlib.redirect_stdout(io.StringIO() if dist.get_rank() else sys.stdout):
        yield mesh
    dist.destroy_process_group()
