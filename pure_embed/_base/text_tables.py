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


class Sheet(NamedTuple):
    title: str
    columns: tuple[str, ...] = ()
    rows: list[tuple[str, ...]] = []  # noqa: RUF012


def is_readable(state: object) -> bool:
    """Not so while tracing, or after a tree_map has put other things in place of the leaves."""
    leaves = pytree.tree_leaves(state)
    return is_plain_eager() and bool(leaves) and all(isinstance(x, Tensor) and not x.is_meta for x in leaves)


def value_range(tensor: Tensor) -> str:
    """One number, or the range of a stack's."""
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


def state_title(kind: str, step: Tensor, buffers: object) -> str:
    stacked = f", a stack of {' by '.join(map(str, step.shape))}" if step.dim() else ""
    held = sum(buffer.numel() * buffer.element_size() for buffer in pytree.tree_leaves(buffers))
    return f"{kind} at step {value_range(step)}{stacked}, {byte_size(held)} on {step.device}"


def printable(name: str) -> str:
    return name if name.isprintable() else ascii(name)


def with_rest(rows: list[tuple[str, ...]], total: int) -> list[tuple[str, ...]]:
    return rows if total == len(rows) else [*rows, (f"and {total - len(rows):,} more", *[""] * (len(rows[0]) - 1))]


def as_text(sheets: list[Sheet]) -> str:
    lines = []
    for title, columns, rows in sheets:
        widths = [max(map(len, column)) for column in zip(columns, *rows, strict=True)]
        table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in (columns, *rows)] if rows else []
        lines += [title, *("  " + line for line in table)]
    return "\n".join(lines)


def as_html(sheets: list[Sheet]) -> str:
    def row(cells: tuple[str, ...], tag: str) -> str:
        return "<tr>" + "".join(f'<{tag} style="text-align:left">{html.escape(x)}</{tag}>' for x in cells) + "</tr>"

    parts = []
    for title, columns, rows in sheets:
        parts.append(f"<p><b>{html.escape(title)}</b></p>")
        if rows:
            body = "".join(row(each, "td") for each in rows)
            parts.append(f"<table><thead>{row(columns, 'th')}</thead><tbody>{body}</tbody></table>")
    # The classes keep a notebook from setting a name between dollar signs as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


class Displayed:
    """Prints as its `_sheets`, in a notebook too. Those read no weights, so they rebuild no snapshot."""

    def _sheets(self) -> list[Sheet]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return as_text(self._sheets())

    def _repr_html_(self) -> str:
        return as_html(self._sheets())


def describe_leaves(title: str, tree: object) -> Sheet:
    """Any pytree. Only tensors of one number, or of one for each member, show their values."""
    found = pytree.tree_leaves_with_path(tree)
    rows: list[tuple[str, ...]] = [
        (printable(title + pytree.keystr(path)), _describe_leaf(leaf)) for path, leaf in found[:ROWS_SHOWN]
    ]
    return Sheet(title, ("leaf", "value"), with_rest(rows, len(found)) if rows else [])


def _describe_leaf(leaf: object) -> str:
    if not isinstance(leaf, Tensor):
        return printable(reprlib.repr(leaf))
    form = f"{str(leaf.dtype).removeprefix('torch.')} {list(leaf.shape)}"
    if leaf.layout != torch.strided:
        return f"{form}, {str(leaf.layout).removeprefix('torch.')}"
    return f"{value_range(leaf)}, {form}" if leaf.dim() <= 1 and is_readable(leaf) else form
