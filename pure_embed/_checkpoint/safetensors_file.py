"""Streams tensors to and from a safetensors file.

The safetensors library only checks the files that are read. To write, it would hold a second copy of a table that is
strided or on a GPU, and to read, it maps the file and copies from that. So this module moves the bytes, a chunk at a
time.
"""

from __future__ import annotations

import ctypes
import itertools
import json
import math
import mmap
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeAlias

import safetensors
import torch
from torch import Tensor
from zlib_ng.zlib_ng import crc32  # the same numbers as zlib's, over ten times as fast

from pure_embed_kernels.memory.placement import PRIVATE_MAP, map_over, read_ahead
from pure_embed_kernels.private_torch.tensors import holds_its_values

from .._base.overlapping_tensors import view_of
from .replace_file import replace

Json: TypeAlias = Any  # what `json.loads` gives
JsonObject: TypeAlias = dict[str, Json]

_NEWEST_FORMAT = 4
_CHECKSUMS = "pure_embed_checksums"
_DESCRIPTION = "description"  # names the tensor that holds a description too long for the header
_CHUNK_BYTES = 8 << 20
_ALIGNMENT = 64
_COPY_ON_WRITE = {"flags": PRIVATE_MAP} if os.name == "posix" else {"access": mmap.ACCESS_COPY}
_MAX_HEADER_BYTES = 100_000_000  # the limit of safetensors
_MAX_DESCRIPTION_BYTES = 2_000_000_000
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "BOOL": torch.bool,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
}
DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


class Entry(NamedTuple):
    """A tensor to be written."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    pieces: Iterable[Tensor]  # its elements, in order

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def _chunks(tensor: Tensor) -> Iterator[Tensor]:
    """Yields views that cover the tensor in order. A large table of a stack is split into its contiguous members."""
    if tensor.is_contiguous():
        if tensor.numel():
            yield from tensor.view(-1).split(_CHUNK_BYTES // tensor.itemsize)
    elif tensor.dim() > 1 and tensor.nbytes > _CHUNK_BYTES:
        for piece in tensor:
            yield from _chunks(piece)
    else:
        yield tensor


def write(path: Path, entries: dict[str, Entry], description: Json, version: int) -> None:
    """Writes beside `path` and renames, so that `path` is at every moment the old file or the whole new one."""
    text = json.dumps(description)
    if len(text) > _MAX_DESCRIPTION_BYTES:
        raise ValueError(f"The Python values to save take {len(text):,} bytes, over {_MAX_DESCRIPTION_BYTES:,}.")
    metadata = {"pure_embed_format": str(version), "pure_embed": text}
    directory = _directory(entries)
    size = len(_header(metadata, directory, [0] * len(directory)))
    if size > _MAX_HEADER_BYTES:
        padded = torch.frombuffer(bytearray(text + " " * (-len(text) % 16), "ascii"), dtype=torch.uint8)
        entries = entries | {_DESCRIPTION: Entry(torch.uint8, (len(padded),), [padded])}
        metadata = {"pure_embed_format": str(max(version, 4)), "pure_embed": "null"}
        directory = _directory(entries)
        size = len(_header(metadata, directory, [0] * len(directory)))
    if size > _MAX_HEADER_BYTES:
        raise ValueError(f"The names of the tensors to save take {size:,} bytes, over {_MAX_HEADER_BYTES:,}.")

    def fill(file: BinaryIO) -> None:
        file.seek(size)
        checksums = [_write_entry(file, entries[name]) for name in directory]
        file.seek(0)
        file.write(_header(metadata, directory, checksums))

    require_regular(path, "saved to")
    try:
        replace(path.resolve(), fill)
    except OSError as error:
        raise OSError(
            error.errno, f"Saving failed, and any earlier checkpoint is intact: {error.strerror}", str(path)
        ) from error


def _directory(entries: dict[str, Entry]) -> JsonObject:
    """Returns each tensor's entry in the header, in the order of the file.

    The widest elements come first, which aligns every tensor without gaps. Otherwise the order stays as it is.
    """
    directory = {}
    end = 0
    for name, entry in sorted(entries.items(), key=lambda item: -_alignment(item[1])):
        offsets = [end, end + entry.size]
        end += entry.size
        directory[name] = {"dtype": DTYPE_NAMES[entry.dtype], "shape": entry.shape, "data_offsets": offsets}
    return directory


def _header(metadata: dict[str, str], directory: JsonObject, checksums: list[int]) -> bytes:
    """Returns the header. Its length does not depend on the checksums, so it can be written last."""
    listed = " ".join(f"{each:08x}" for each in (_header_checksum(metadata, directory), *checksums))
    text = json.dumps({"__metadata__": metadata | {_CHECKSUMS: listed}, **directory}, separators=(",", ":")).encode()
    text += b" " * (-(len(text) + 8) % _ALIGNMENT)
    return len(text).to_bytes(8, "little") + text


def _header_checksum(metadata: dict[str, str], directory: JsonObject) -> int:
    return crc32(json.dumps([metadata, directory], separators=(",", ":"), sort_keys=True).encode())


def _write_entry(file: BinaryIO, entry: Entry) -> int:
    """Writes a tensor, and returns its checksum."""
    checksum = 0
    for chunk in (chunk for piece in entry.pieces for chunk in _chunks(piece)):
        # With a copy, the checksum is of what is written, even if another thread is changing the tensor.
        copy = torch.empty(chunk.shape, dtype=chunk.dtype, device="cpu").copy_(read_ahead(chunk))
        contents = _memory_of(copy)
        checksum = crc32(contents, checksum)
        file.write(contents)
    return checksum


def require_regular(path: Path, action: str) -> None:
    """Renaming would replace a pipe or a device by a file, and reading one could wait for ever."""
    if os.path.exists(path) and not path.is_file() and not path.is_dir():
        raise OSError(f"A checkpoint cannot be {action} {path}, which is a pipe, a socket or a device, and not a file.")


def _memory_of(tensor: Tensor) -> ctypes.Array[ctypes.c_char]:
    """Returns the bytes of a contiguous CPU tensor. After `.numpy()`, no update could ever take over that memory."""
    memory: Any = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    memory.owner = tensor
    return memory


def _alignment(entry: Entry) -> int:
    """Raw bytes may be viewed as any dtype, and are padded to allow it."""
    return 16 if entry.dtype == torch.uint8 and len(entry.shape) == 1 else entry.dtype.itemsize


class Reader:
    """Reads or maps the tensors of an open file, and compares what it reads with the checksums."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.file = file
        self.mapped: Tensor | None = None
        size = os.fstat(file.fileno()).st_size
        length = int.from_bytes(file.read(8), "little")
        text = file.read(min(length, _MAX_HEADER_BYTES))
        if size > 8 and not (text.startswith(b"{") and length <= _MAX_HEADER_BYTES):
            raise ValueError(f"{path} is not a pure_embed checkpoint: it is not a safetensors file.")
        if size <= 8 or len(text) < length:
            raise ValueError(f"{path} is truncated: its {size:,} bytes end inside the header.")
        try:
            self.header = json.loads(text)
            self.start = 8 + length
            metadata = self.header.pop("__metadata__", None) or {}
            needed = self.start + max((each["data_offsets"][1] for each in self.header.values()), default=0)
            if size >= needed:
                safetensors.safe_open(path, "numpy")
            version = int(metadata.get("pure_embed_format", 0))
            self.description: Json = json.loads(metadata["pure_embed"]) if 1 <= version <= _NEWEST_FORMAT else None
        except (
            ValueError,
            LookupError,
            TypeError,
            AttributeError,
            RecursionError,
            safetensors.SafetensorError,
        ) as error:
            raise ValueError(
                f"{path} is damaged, or not a pure_embed checkpoint: its header is bad ({error})."
            ) from None
        if version < 1:
            raise ValueError(f"{path} is not a pure_embed checkpoint: it is a safetensors file from another program.")
        if version > _NEWEST_FORMAT:
            raise ValueError(
                f"{path} has format {version}, newer than the {_NEWEST_FORMAT} that this pure_embed reads. Upgrade."
            )
        if size < needed:
            raise ValueError(f"{path} is truncated: it has {size:,} of its {needed:,} bytes.")
        self.unverified = self._checksums(path, metadata)  # by tensor
        if version >= 4 and _DESCRIPTION in self.header:
            self.description = self._long_description(path)

    def _long_description(self, path: Path) -> Json:
        try:
            text = self.read_into(_DESCRIPTION, torch.empty(self.shape(_DESCRIPTION), dtype=torch.uint8, device="cpu"))
            return json.loads(text.numpy().tobytes())
        except (ValueError, KeyError, RecursionError) as error:
            raise ValueError(f"{path} is damaged: {error}") from None

    def _checksums(self, path: Path, metadata: dict[str, str]) -> dict[str, str]:
        """Checks the header, and returns the checksum of each tensor. Version 0.1 wrote none, and no other metadata."""
        listed = metadata.pop(_CHECKSUMS, None)
        if listed is None and len(metadata) == 2 and metadata["pure_embed_format"] == "1":
            return {}
        of_header, *of_tensors = str(listed).split(" ")
        if of_header != f"{_header_checksum(metadata, self.header):08x}" or len(of_tensors) != len(self.header):
            raise ValueError(f"{path} is damaged: its header does not match its checksum.")
        return dict(zip(self.header, of_tensors, strict=True))

    def _verify(self, name: str, checksum: int) -> None:
        if name in self.unverified and self.unverified.pop(name) != f"{checksum:08x}":
            raise ValueError(f"tensor {name!r} does not match its checksum")

    def verify_all(self) -> None:
        for name in list(self.unverified):
            start, end = self.header[name]["data_offsets"]
            self.file.seek(self.start + start)
            checksum = 0
            for done in range(start, end, _CHUNK_BYTES):
                checksum = crc32(self.file.read(min(_CHUNK_BYTES, end - done)), checksum)
            self._verify(name, checksum)

    def dtype_and_shape(self, name: str) -> tuple[torch.dtype, tuple[int, ...]]:
        return _DTYPES[self.header[name]["dtype"]], tuple(self.header[name]["shape"])

    def shape(self, name: str) -> tuple[int, ...]:
        _, shape = self.dtype_and_shape(name)
        return shape

    def expect(self, name: str, like: Tensor) -> None:
        if self.dtype_and_shape(name) != (like.dtype, like.shape):
            raise ValueError(f"tensor {name!r} is {self.dtype_and_shape(name)}, not {like.dtype} {list(like.shape)}")

    def read_into(self, name: str, out: Tensor) -> Tensor:
        self.expect(name, out)
        self.file.seek(self.start + self.header[name]["data_offsets"][0])
        checksum = 0
        for chunk in _chunks(out):
            is_in_place = holds_its_values(chunk) and chunk.is_contiguous()
            target = chunk if is_in_place else torch.empty(chunk.shape, dtype=chunk.dtype, device="cpu")
            contents = _memory_of(target)
            if self.file.readinto(contents) != chunk.nbytes:  # type: ignore[attr-defined]
                raise ValueError(f"it ends inside tensor {name!r}")
            checksum = crc32(contents, checksum)
            if not is_in_place:
                chunk.copy_(target)
        self._verify(name, checksum)
        return out

    def map(self, names: list[str], like: Tensor) -> Tensor | None:
        """Maps the named tensors privately, as one tensor like `like`. Returns None unless they lie end to end."""
        spans = [self.header[name]["data_offsets"] for name in names]
        if any(before[1] != after[0] for before, after in itertools.pairwise(spans)):
            return None
        if self.mapped is None:
            self.mapped = torch.frombuffer(mmap.mmap(self.file.fileno(), 0, **_COPY_ON_WRITE), dtype=torch.uint8)
        return view_of(self.mapped, self.start + spans[0][0], like.dtype, like.shape, like.stride())

    def map_with_zeros(self, name: str, like: Tensor) -> Tensor:
        """Returns a tensor like `like`, which starts with the named one in a private map and goes on with zeros."""
        first, end = (self.start + offset for offset in self.header[name]["data_offsets"])
        skipped = first % mmap.PAGESIZE
        memory = torch.frombuffer(mmap.mmap(-1, skipped + like.nbytes + 1, PRIVATE_MAP), dtype=torch.uint8)
        # The last page also holds what follows in the file, so that page is read and not mapped.
        mapped_bytes = (skipped + end - first) // mmap.PAGESIZE * mmap.PAGESIZE
        map_over(memory[:mapped_bytes], self.file.fileno(), first - skipped)
        self.file.seek(first - skipped + mapped_bytes)
        self.file.readinto(memory[mapped_bytes : skipped + end - first].numpy())  # type: ignore[attr-defined]
        return view_of(memory, skipped, like.dtype, like.shape, like.stride())
