"""Memory for tables that the device cannot hold: the host's, pinned for a GPU to reach, or a mapped file in a folder.

Such a table is *placed*. That is a fact of its memory, so it is kept on the storage, and not in the spec.
"""

from __future__ import annotations

import ctypes
import functools
import math
import mmap
import os
import sys
import tempfile
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from ..private_torch.tensors import has_storage

PLACE = "pure_embed_place"  # an attribute of a storage, or of a tensor that stands for one
folders_used: set[Path] = set()  # by this process. While it is empty, no call need look for missing pages
_LONGEST_REQUEST = 128 << 10  # bytes. The system may cut a longer request to read ahead short
_STRETCH_BYTES = 8 << 20
_REGISTERED_FROM = 256 << 20  # bytes
_PORTABLE_AND_MAPPED = 3  # the flags of cudaHostRegister
# Linux refuses a private map that is larger than its memory, unless it need not reserve swap for it.
PRIVATE_MAP = getattr(mmap, "MAP_PRIVATE", 0) | (0x4000 if sys.platform == "linux" else 0)
_MAP_FIXED = 0x10  # on Linux and macOS. Python does not name it


@functools.cache
def system() -> ctypes.CDLL:
    """Returns the C library, with the signatures of its calls for mapped memory."""
    library = ctypes.CDLL(None, use_errno=True)
    library.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    library.mincore.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p
    library.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64
    library.mmap.restype = ctypes.c_void_p
    return library


@dataclass(frozen=True)
class Place:
    """A kind of memory outside the device's: the host's, or a folder."""

    folder: Path | None  # None for the host's memory
    device: torch.device  # whose kernels use it
    process: int = field(default_factory=os.getpid, compare=False)

    def __str__(self) -> str:
        return "the host's memory" if self.folder is None else f"the folder {self.folder}"

    def require_same_process(self, what: str = "A table") -> None:
        """Raises in a forked process. It maps the same memory, so it would see and overwrite its parent's steps."""
        if self.process != os.getpid():
            raise RuntimeError(
                f"{what} lies in {self}, where the process that this one was forked from may be changing it. "
                "Load a checkpoint in this process."
            )

    def allocate(self, shape: Sequence[int], dtype: torch.dtype, *, written_in_order: bool = False) -> Tensor:
        """Returns a new tensor in this memory. In a folder it is zeros, and otherwise unfilled."""
        if not math.prod(shape):
            tensor = torch.empty(tuple(shape), dtype=dtype, device="cpu")
        elif self.folder is None:
            tensor = _pinned(shape, dtype, self.device)
        else:
            self.require_same_process()
            folders_used.add(self.folder)
            storage = _scratch_file(self.folder, math.prod(shape) * dtype.itemsize)
            if not written_in_order:
                # Reading ahead would have the system cache the file in large pieces, and write all of one back for
                # each changed row, which can take 30 times as long as the step.
                system().madvise(storage.data_ptr(), storage.nbytes(), mmap.MADV_RANDOM)
            tensor = torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, tuple(shape))  # type: ignore[call-overload]
        setattr(tensor.untyped_storage(), PLACE, self)
        return tensor


def _pinned(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns host memory that a GPU can reach.

    torch rounds its pinned memory up to a power of two and keeps it, so a large table is mapped and registered here.
    """
    size = math.prod(shape) * dtype.itemsize
    if size < _REGISTERED_FROM:
        tensor = torch.empty(tuple(shape), dtype=dtype, device="cpu", pin_memory=True)
        # torch would hand the memory out again at once, while a kernel may still be writing to it.
        weakref.finalize(tensor.untyped_storage(), torch.cuda.synchronize, device).atexit = False
        return tensor
    # A fork copies every pinned page of a private map at once, so each worker of a loader would get the whole table.
    memory = mmap.mmap(-1, size, mmap.MAP_SHARED)
    tensor = torch.frombuffer(memory, dtype=dtype).view(tuple(shape))
    runtime = torch.cuda.cudart()
    with torch.cuda.device(device):
        torch.cuda.check_error(int(runtime.cudaHostRegister(tensor.data_ptr(), size, _PORTABLE_AND_MAPPED)))

    def release(address: int, _still_mapped: mmap.mmap) -> None:
        torch.cuda.synchronize(device)  # a kernel may still be writing to it
        runtime.cudaHostUnregister(address)

    weakref.finalize(tensor.untyped_storage(), release, tensor.data_ptr(), memory).atexit = False
    return tensor.data


def _scratch_file(folder: Path, size: int) -> torch.UntypedStorage:
    """Maps a new file in `folder`. It has no name, so it goes with its last mapping, however the process ends.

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


def map_over(pages: Tensor, descriptor: int, offset: int) -> None:
    """Replaces some whole pages of a map by a private map of a file."""
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, PRIVATE_MAP | _MAP_FIXED
    if (
        len(pages)
        and system().mmap(pages.data_ptr(), len(pages), access, flags, descriptor, offset) != pages.data_ptr()
    ):
        raise OSError(ctypes.get_errno(), f"The file cannot be mapped: {os.strerror(ctypes.get_errno())}")


def place_of(tensor: Tensor) -> Place | None:
    if type(tensor) is Tensor and has_storage(tensor):
        place = Tensor.untyped_storage(tensor).__dict__.get(PLACE)
        if place is not None:
            return place
    return tensor.__dict__.get(PLACE)


def before_host_access(tensors: Iterable[Tensor]) -> None:
    """Makes it safe for the host to touch tables, whose memory a GPU or a parent process may share."""
    for place in {id(place): place for place in map(place_of, tensors) if place}.values():
        place.require_same_process()
        if place.folder is None:
            torch.cuda.synchronize(place.device)


def ask_for_pages(start: int, end: int) -> None:
    """Has the system start reading the pages between two addresses."""
    for address in range(start & -mmap.PAGESIZE, end, _LONGEST_REQUEST):
        system().madvise(address, min(_LONGEST_REQUEST, end - address), mmap.MADV_WILLNEED)


def is_in_a_folder(tensor: Tensor) -> bool:
    place = place_of(tensor)
    return place is not None and place.folder is not None and tensor.numel() > 0


def read_ahead(view: Tensor) -> Tensor:
    """Returns `view`, which is about to be read whole. In a folder, its pages are first asked for all at once."""
    if is_in_a_folder(view):
        last = sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
        ask_for_pages(view.data_ptr(), view.data_ptr() + (last + 1) * view.itemsize)
    return view


def copy_rows(target: Tensor, source: Tensor) -> None:
    """Does `target.copy_(source)`. A source in a folder is read a stretch at a time."""
    before_host_access([source])
    if not is_in_a_folder(source):
        target.copy_(source)
        return
    if target.dim() > 2:
        for member_target, member_source in zip(target, source.expand(target.shape), strict=True):
            copy_rows(member_target, member_source)
        return
    rows = max(_STRETCH_BYTES // source[0].nbytes, 1)
    for target_stretch, source_stretch in zip(target.split(rows), source.split(rows), strict=True):
        target_stretch.copy_(read_ahead(source_stretch))


def rows_at(buffer: Tensor, rows: Tensor) -> Tensor:
    """Returns `buffer[rows]`, on the device of `rows`. Moving `rows` from a GPU waits for its kernels."""
    if is_in_a_folder(buffer) and len(rows) and rows.max() - rows.min() < 2 * len(rows):
        read_ahead(buffer[rows.min() : rows.max() + 1])
    return buffer.index_select(-2, rows.to(buffer.device)).to(rows.device)


def set_rows(buffer: Tensor, rows: Tensor, values: Tensor) -> None:
    buffer.index_copy_(0, rows.to(buffer.device), values.to(buffer.device, buffer.dtype))
