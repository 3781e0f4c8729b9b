"""Describes the tables of a state for its `repr` and for notebooks."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from pure_embed_kernels.call.counters import STEP
from pure_embed_kernels.call.key_index import KEY_COUNTS_WIDTH
from pure_embed_kernels.call.row_format import INIT_SCALE

from .._base.text_tables import (
    ROWS_SHOWN,
    TextTable,
    is_readable,
    printable,
    state_title,
    value_range,
    with_omitted_count,
)
from .._optim.algorithm import title_of
from .spec import Spec

_FEATURES_SHOWN = 4
_COLUMNS = ("table", "rows", "dim", "dtype", "features", "optimizer", "hyperparameters")


def describe_tables(spec: Spec, buffers: Sequence[Tensor], hyper: Sequence[Tensor], counters: Tensor) -> TextTable:
    if not is_readable((buffers, hyper, counters)) or not counters.dim() or hyper[0].dim() < 2:
        return TextTable(f"Embeddings of {len(spec.tables)} tables")
    rows = [_describe_table(spec, name, hyper, counters) for name in list(spec.tables)[:ROWS_SHOWN]]
    title = state_title("Embeddings", counters[..., STEP], buffers)
    if spec.ranks:
        title += f", rank {spec.ranks.rank} of {spec.ranks.size}"
    return TextTable(title, _COLUMNS, with_omitted_count(rows, len(spec.tables)))


def _describe_table(spec: Spec, name: str, hyper: Sequence[Tensor], counters: Tensor) -> tuple[str, ...]:
    table, usage, index = spec.tables[name], spec.usages[name], spec.index(name)
    bits = spec.group_of(name).layout.rows.bits
    features = [printable(feature_name) for feature_name, feature in spec.features.items() if feature.table == name]
    if len(features) > _FEATURES_SHOWN:
        features[_FEATURES_SHOWN:] = ["..."]
    frozen, *values = hyper[index.group][..., index.table, :INIT_SCALE].unbind(-1)
    return (
        printable(name),
        _describe_keys(counters[..., spec.key_counts_at[name] :]) if table.keyed else f"{table.rows:,}",
        str(table.dim),
        f"{bits}-bit" if bits else str(table.dtype).removeprefix("torch."),
        ", ".join(features),
        title_of(usage) + (" (frozen)" if values and frozen.any() else ""),
        ", ".join(f"{hyper_name}={value_range(value)}" for hyper_name, value in zip(usage.hyper, values, strict=True)),
    )


def _describe_keys(key_counts: Tensor) -> str:
    """Describes how full a keyed table is. For a stack, each count is the greatest of any member."""
    capacity, stored, evicted, refused = (
        key_counts[..., :KEY_COUNTS_WIDTH].reshape(-1, KEY_COUNTS_WIDTH).amax(0).tolist()
    )
    losses = [f", {count:,} {what}" for what, count in (("evicted", evicted), ("refused", refused)) if count]
    return f"{stored:,} keys of {capacity:,}" + "".join(losses)
