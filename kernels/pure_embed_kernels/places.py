"""Memory for tables that the device cannot hold: the host's, pinned for a GPU to reach, or a mapped file in a folder.

Such a table is *placed*. That is a fact of its memory, so it is kept on the storage, and no part of a description.
"""

from __future__ import annotations

import math
import os
import tempfile
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from .torch_private import has_storage

PLACE = "pure_embed_place"  # an attribute of a storage, or of a tensor that stands for one


@dataclass(frozen=True)
class Place:
    folder: Path | None  # None for the host's memory
    device: torch.device  # whose kernels use it
    process: int = field(default_factory=os.getpid, compare=False)

    def __str__(self) -> str:
        return "the host's memory" if self.folder is None else f"the folder {self.folder}"

    def allocate(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """In a folder it is zeros, and otherwise unfilled."""
        if not math.prod(shape):
            tensor = torch.empty(tuple(shape), dtype=dtype, device="cpu")
        elif self.folder is None:
            tensor = torch.empty(tuple(shape), dtype=dtype, device="cpu", pin_memory=True)
            # torch would hand the memory out again at once, while a kernel may still be writing to it.
            weakref.finalize(tensor.untyped_storage(), torch.cuda.synchronize, self.device).atexit = False
        else:
            storage = _scratch_file(self.folder, math.prod(shape) * dtype.itemsize)
            tensor = torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, tuple(shape))  # type: ignore[call-overload]
        setattr(tensor.untyped_storage(), PLACE, self)
        return tensor


def _scratch_file(folder: Path, size: int) -> torch.UntypedStorage:
    """It has no name, so it goes with its last mapping, however the process ends.

    Its blocks are reserved now, as a write to a mapping that finds the disk full kills the process.
    """
    try:
        with tempfile.TemporaryFile(dir=folder, prefix=".pure_embed.") as file:
            os.posix_fallocate(file.fileno(), 0, size)
            # Unlike Python's, torch's mapping holds no descriptor, of which a process has few.
            return torch.UntypedStorage.from_file(f"/proc/self/fd/{file.fileno()}", shared=True, nbytes=size)  # type: ignore[return-value]
    except OSError as error:
        raise OSError(
            error.errno,
            f"{size:,} bytes for tables or their history cannot be set aside: {error.strerror}. "
            "No state has changed. Free some space, or drop old states",
            str(folder),
        ) from error


def place_of(tensor: Tensor) -> Place | None:
    if type(tensor) is Tensor and has_storage(tensor):
        place = Tensor.untyped_storage(tensor).__dict__.get(PLACE)
        if place is not None:
            return place
    return tensor.__dict__.get(PLACE)


def refusal_to_copy(what: str, place: Place, reason: str) -> RuntimeError:
    return RuntimeError(f"{what} lies in {place}, so it is never copied, and this would have to: {reason}.")


def wait_for_kernels(tensors: Iterable[Tensor]) -> None:
    """Before the host touches memory that it shares with a GPU."""
    for device in {place.device for place in map(place_of, tensors) if place and place.folder is None}:
        torch.cuda.synchronize(device)


def rows_at(buffer: Tensor, rows: Tensor) -> Tensor:
    """`buffer[rows]`, on the device of `rows`. Moving those from a GPU waits for its kernels."""
    return buffer.index_select(-2, rows.to(buffer.device)).to(rows.device)


def set_rows(buffer: Tensor, rows: Tensor, values: Tensor) -> None:
    buffer.index_copy_(0, rows.to(buffer.device), values.to(buffer.device, buffer.dtype))
