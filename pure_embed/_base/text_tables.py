"""Titled tables of text, printed plain or as HTML."""

from __future__ import annotations

import html
import reprlib
from typing import NamedTuple

import torch
from torch import Tensor

from pure_embed_kernels.private_torch import pytree
from pure_embed_kernels.private_torch.transforms import is_plain_eager

ROWS_SHOWN = 30


class TextTable(NamedTuple):
    title: str
    columns: tuple[str, ...] = ()
    rows: list[tuple[str, ...]] = []  # noqa: RUF012


def is_readable(state: object) -> bool:
    """Whether a state's values can be shown: not while tracing, nor after a tree_map has replaced its tensors."""
    leaves = pytree.tree_leaves(state)
    return is_plain_eager() and bool(leaves) and all(isinstance(leaf, Tensor) and not leaf.is_meta for leaf in leaves)


def value_range(tensor: Tensor) -> str:
    """Formats one number, or the range of the numbers in a stack."""
    values = tensor.detach().flatten().tolist()
    if tensor.is_complex() or not values:
        return ", ".join(dict.fromkeys(f"{value:g}" for value in values))
    low, high = (f"{value:,}" if isinstance(value, int) else f"{value:g}" for value in (min(values), max(values)))
    return low if low == high else f"{low} to {high}"


def byte_size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} TiB"


def state_title(class_name: str, step: Tensor, buffers: object) -> str:
    stacked = f", a stack of {' by '.join(map(str, step.shape))}" if step.dim() else ""
    total_bytes = sum(buffer.numel() * buffer.element_size() for buffer in pytree.tree_leaves(buffers))
    return f"{class_name} at step {value_range(step)}{stacked}, {byte_size(total_bytes)} on {step.device}"


def printable(name: str) -> str:
    return name if name.isprintable() else ascii(name)


def with_omitted_count(rows: list[tuple[str, ...]], total: int) -> list[tuple[str, ...]]:
    """Adds a row that says how many of the `total` rows are not shown."""
    if total == len(rows):
        return rows
    empty_cells = [""] * (len(rows[0]) - 1)
    return [*rows, (f"and {total - len(rows):,} more", *empty_cells)]


def as_text(tables: list[TextTable]) -> str:
    lines = []
    for title, columns, rows in tables:
        widths = [max(map(len, column)) for column in zip(columns, *rows, strict=True)]
        aligned = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in (columns, *rows)] if rows else []
        lines += [title, *("  " + line for line in aligned)]
    return "\n".join(lines)


def as_html(tables: list[TextTable]) -> str:
    def html_row(cells: tuple[str, ...], tag: str) -> str:
        tagged = [f'<{tag} style="text-align:left">{html.escape(cell)}</{tag}>' for cell in cells]
        return f"<tr>{''.join(tagged)}</tr>"

    pieces = []
    for title, columns, rows in tables:
        pieces.append(f"<p><b>{html.escape(title)}</b></p>")
        if rows:
            body = "".join(html_row(row, "td") for row in rows)
            pieces.append(f"<table><thead>{html_row(columns, 'th')}</thead><tbody>{body}</tbody></table>")
    # The classes keep a notebook from setting a name between dollar signs as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(pieces)}</div>'


class Displayed:
    """Prints as tables of text, in a notebook too. They show no weights, so printing rebuilds no snapshot."""

    def _text_tables(self) -> list[TextTable]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return as_text(self._text_tables())

    def _repr_html_(self) -> str:
        return as_html(self._text_tables())


def describe_leaves(title: str, tree: object) -> TextTable:
    """Lists the leaves of any pytree. Only tensors of one number, or of one for each member, show their values."""
    found = pytree.tree_leaves_with_path(tree)
    rows: list[tuple[str, ...]] = [
        (printable(title + pytree.keystr(path)), _describe_leaf(leaf)) for path, leaf in found[:ROWS_SHOWN]
    ]
    return TextTable(title, ("leaf", "value"), with_omitted_count(rows, len(found)) if rows else [])


def _describe_leaf(leaf: object) -> str:
    if not isinstance(leaf, Tensor):
        return printable(reprlib.repr(leaf))
    dtype_and_shape = f"{str(leaf.dtype).removeprefix('torch.')} {list(leaf.shape)}"
    if leaf.layout != torch.strided:
        return f"{dtype_and_shape}, {str(leaf.layout).removeprefix('torch.')}"
    return f"{value_range(leaf)}, {dtype_and_shape}" if leaf.dim() <= 1 and is_readable(leaf) else dtype_and_shape
