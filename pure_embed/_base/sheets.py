"""States as a readable table, in text and in HTML. It reads no weights, so it rebuilds no snapshot."""

from __future__ import annotations

import html
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from pure_embed_kernels.call import layout as L
from pure_embed_kernels.torch_private import is_plain_eager, pytree

from .._dense.spec import DENSE_SPECS
from .._tables.spec import SPECS

if TYPE_CHECKING:
    from .._dense.state import Dense
    from .._tables.state import Embeddings
    from .._training.step import TrainState

_ROWS_SHOWN = 30
_NAMES_SHOWN = 4


class Sheet(NamedTuple):
    title: str
    columns: tuple[str, ...] = ()
    rows: list[tuple[str, ...]] = []  # noqa: RUF012


def _is_readable(state: Any) -> bool:
    """Not so while tracing, or after a tree_map has put other things in place of the leaves."""
    leaves = pytree.tree_leaves(state)
    return is_plain_eager() and bool(leaves) and all(isinstance(x, Tensor) and not x.is_meta for x in leaves)


def _values(tensor: Tensor) -> str:
    """One number, or the range of a stack's."""
    values = tensor.detach().flatten().tolist()
    if tensor.is_complex() or not values:
        return ", ".join(dict.fromkeys(f"{value:g}" for value in values))
    low, high = (f"{value:,}" if isinstance(value, int) else f"{value:g}" for value in (min(values), max(values)))
    return low if low == high else f"{low} to {high}"


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} TiB"


def _title(kind: str, step: Tensor, buffers: Any) -> str:
    stacked = f", a stack of {' by '.join(map(str, step.shape))}" if step.dim() else ""
    held = sum(buffer.numel() * buffer.element_size() for buffer in pytree.tree_leaves(buffers))
    return f"{kind} at step {_values(step)}{stacked}, {size(held)} on {step.device}"


def printable(name: str) -> str:
    return name if name.isprintable() else ascii(name)


def _optimizer(method: Any) -> str:
    options = [value for name, value in method.options if isinstance(value, str) and value != "decoupled"]
    return " ".join([method.name, *(f"({each})" for each in options), *(["(scheduled)"] if method.schedule else [])])


def _with_rest(rows: list[tuple[str, ...]], total: int) -> list[tuple[str, ...]]:
    return rows if total == len(rows) else [*rows, (f"and {total - len(rows):,} more", *[""] * (len(rows[0]) - 1))]


def of_embeddings(emb: Embeddings) -> list[Sheet]:
    spec = SPECS[emb._key]
    rows: list[tuple[str, ...]] = []
    if not _is_readable(emb) or not emb._counters.dim() or emb._hyper[0].dim() < 2:
        return [Sheet(f"Embeddings of {len(spec.tables)} tables")]
    for name, table in list(spec.tables.items())[:_ROWS_SHOWN]:
        features = [printable(each) for each, feature in spec.features.items() if feature.table == name]
        hyper = [f"{each}={_values(value)}" for each, value in emb.hyper(name).items()]
        rows.append(
            (
                *(printable(name), f"{table.rows:,}", str(table.dim), spec.groups[spec.places[name].group].rows.dtype),
                ", ".join(features[:_NAMES_SHOWN] + ["..."] * (len(features) > _NAMES_SHOWN)),
                _optimizer(spec.methods[name]) + (" (frozen)" if hyper and emb.frozen(name).any() else ""),
                ", ".join(hyper),
            )
        )
    columns = ("table", "rows", "dim", "dtype", "features", "optimizer", "hyperparameters")
    title = _title("Embeddings", emb._counters[..., L.STEP], emb._buffers)
    title += f", rank {spec.placed.rank} of {spec.placed.ranks}" if spec.placed else ""
    return [Sheet(title, columns, _with_rest(rows, len(spec.tables)))]


def of_dense(state: Dense) -> list[Sheet]:
    spec = DENSE_SPECS[state._key]
    if not _is_readable(state):
        return [Sheet(f"Dense of {len(spec.leaves)} tensors")]
    hyper = ", ".join(f"{name}={_values(value)}" for name, value in zip(spec.method.hyper, state._hyper, strict=True))
    title = f"{_title('Dense', state._step, state._buffers)}: {_optimizer(spec.method)}, {hyper}"
    rows: list[tuple[str, ...]] = [
        (printable(leaf.path), str(list(leaf.shape)), str(leaf.dtype).removeprefix("torch."))
        for leaf in spec.leaves[:_ROWS_SHOWN]
    ]
    return [Sheet(title, ("parameter", "shape", "dtype"), _with_rest(rows, len(spec.leaves)))]


def of_train_state(state: TrainState) -> list[Sheet]:
    sheets = [Sheet("TrainState")]
    for part, describe in ((state.embeddings, of_embeddings), (state.dense, of_dense)):
        if part is not None:
            sheets += describe(part) if hasattr(part, "_key") else [Sheet(repr(part))]  # type: ignore[arg-type]
    return sheets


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
