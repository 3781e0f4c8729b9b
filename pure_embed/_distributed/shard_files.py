"""Writes and reads a sharded checkpoint's tables, as blocks of rows, each small enough to read at once."""

from __future__ import annotations

import collections
import functools
import io
import pickle
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from pure_embed_kernels.call.named_buffers import KEYS, BufferName

from .._checkpoint import safetensors_file
from .._checkpoint.replace_file import make_folder
from .._checkpoint.tensor_names import name_of
from .._tables.read_shards import Block, blocks_of
from .._tables.state import Embeddings

_PIECE_BYTES = 8 << 20


class Piece(NamedTuple):
    """A block of a buffer that is stored in a file."""

    block: Block  # of its table or, if that is keyed, of its shard
    read: Callable[[], Tensor]


Pieces: TypeAlias = dict[str, list[Piece]]  # by `stored_name`


def stored_name(state_index: int, table: str, buffer_name: BufferName, shard: int | None = None) -> str:
    """Names a buffer in the files. A keyed table is stored shard by shard, as its keys are in no order."""
    return name_of(state_index, "tables", table, *(() if shard is None else ("shards", shard)), *buffer_name)


def _file_of(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank}.safetensors"


def write_pieces(folder: Path, states: Sequence[Embeddings]) -> None:
    """Writes this rank's file. A tensor's name ends in the row and the column where it starts."""
    entries = {}
    for state_index, emb in enumerate(states):
        for name, block, view in _blocks_to_write(state_index, emb):
            rows = max(_PIECE_BYTES // (view.shape[1] * view.itemsize), 1)
            for start in range(0, len(view), rows):
                piece = view[start : start + rows]
                corner = name_of(block.rows.start + start, block.columns.start)
                entries[f"{name}/{corner}"] = safetensors_file.Entry(piece.dtype, tuple(piece.shape), [piece])
    make_folder(folder)
    safetensors_file.write(_file_of(folder, states[0]._spec.all_ranks.rank), entries, description=None, version=2)


def _blocks_to_write(state_index: int, emb: Embeddings) -> Iterator[tuple[str, Block, Tensor]]:
    """Yields the blocks that this rank writes. If several ranks hold a block, only the first writes it."""
    spec, rank = emb._spec, emb._spec.all_ranks.rank
    for table, views in emb._views().items():
        for buffer_name, view in views.items():
            if KEYS not in views:
                blocks = blocks_of(spec, table, buffer_name, view.shape[1])
                if blocks.index(blocks[rank]) == rank:
                    yield stored_name(state_index, table, buffer_name), blocks[rank], view
            elif rank == 0 or spec.placement(table) != "replicated":
                yield stored_name(state_index, table, buffer_name, shard=rank), _block_at((0, 0), view.shape), view


def _block_at(corner: Sequence[int], shape: Sequence[int]) -> Block:
    """Returns the block with this corner and shape. Format 1 has no axis for the columns where there is only one."""
    row, column, *_ = *corner, 0
    rows, columns, *_ = *shape, 1
    return Block(range(row, row + rows), range(column, column + columns))


def list_pieces(folder: Path, ranks: int) -> Pieces:
    found: Pieces = collections.defaultdict(list)
    for path in (_file_of(folder, rank) for rank in range(ranks)):
        safetensors_file.require_regular(path, "read from")
        with open(path, "rb") as opened:
            reader = safetensors_file.Reader(path, opened)
        for name in reader.header:
            buffer, row, column = name.rsplit("/", 2)
            block = _block_at((int(row), int(column)), reader.shape(name))
            found[buffer].append(Piece(block, functools.partial(_read, path, reader, name)))
    return found


def _read(path: Path, reader: safetensors_file.Reader, name: str) -> Tensor:
    """Opens the file again for each piece, because there may be more ranks than a process can have files open."""
    dtype, shape = reader.dtype_and_shape(name)
    try:
        with open(path, "rb") as reader.file:
            return reader.read_into(name, torch.empty(shape, dtype=dtype, device="cpu"))
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from None


class _Inert:
    """Stands for every class and function that a pickle names, so that loading it runs none of them."""

    def __init__(self, *arguments: object) -> None:
        self.arguments = arguments

    def __setstate__(self, fields: object) -> None:
        if isinstance(fields, dict):
            vars(self).update(fields)


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return tuple if (module, name) == ("torch", "Size") else _Inert


def list_pieces_of_format_1(folder: Path) -> Pieces:
    """Format 1 stored its tables through `torch.distributed.checkpoint`, with one piece for each shard."""
    found: Pieces = collections.defaultdict(list)
    try:
        metadata = _InertUnpickler(io.BytesIO((folder / ".metadata").read_bytes())).load()
        for index, stored in metadata.storage_data.items():
            (chunk,) = (each for each in metadata.state_dict_metadata[index.fqn].chunks if each.offsets == index.offset)
            block = _block_at(chunk.offsets, chunk.sizes)
            found[index.fqn].append(Piece(block, functools.partial(_read_format_1, folder, stored, block)))
    except (pickle.UnpicklingError, EOFError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(f"{folder / '.metadata'} is damaged: {type(error).__name__}: {error}") from None
    return found


def _read_format_1(folder: Path, stored: Any, block: Block) -> Tensor:
    path = folder / Path(stored.relative_path).name
    with open(path, "rb") as opened:
        opened.seek(stored.offset)
        archive = io.BytesIO(opened.read(stored.length))
    try:
        return torch.load(archive, map_location="cpu", weights_only=True).view(len(block.rows), len(block.columns))
    except (pickle.UnpicklingError, EOFError, RuntimeError) as error:
        raise ValueError(f"{path} is damaged: {type(error).__name__}: {error}") from None


def fill_from(pieces: Pieces, name: str, view: Tensor, block: Block) -> None:
    """Fills a view that holds this block of a plain table's buffer."""
    filled = 0
    for piece in pieces[name]:
        common = piece.block.within(block)
        if common.size:
            common.view(view, block).copy_(common.view(piece.read(), piece.block))
            filled += common.size
    if filled != block.size:
        raise ValueError(f"The checkpoint is damaged: it has {filled:,} of the {block.size:,} numbers of {name!r}.")


def shard_in_order(pieces: Pieces, name: str, rows: int) -> Iterator[Tensor]:
    """Yields the pieces of one buffer of a keyed table's shard, which must have `rows` rows in all."""
    ordered = sorted(pieces[name], key=lambda piece: piece.block.rows.start)
    if sum(len(piece.block.rows) for piece in ordered) != rows:
        raise ValueError(f"The checkpoint is damaged: {name!r} does not have its {rows:,} rows.")
    return (piece.read() for piece in ordered)
