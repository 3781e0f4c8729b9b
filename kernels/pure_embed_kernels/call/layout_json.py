"""A layout as JSON, which is how an operator's schema takes it.

So a compiled graph is complete in itself, and its cache key covers the rule. Exported programs hold this text, so
every format that a release wrote must keep parsing.
"""

from __future__ import annotations

import functools
import json
from typing import Any

import torch

from ..rules.program import Program
from ..sources import KERNELS, source_digest
from .key_index import Keying, Origin, UnseenKeys
from .layout import FeatureLayout, Group, Layout, Pooling, Ranks, Sharding, Spread, TableLayout, kept_with_group
from .row_format import BufferFormat, RowFormat


def encode(layout: Layout, revision: str) -> str:
    """Returns the text of a layout. `revision` is not read back: it keeps apart graphs that other code compiled."""
    groups = [_encode_group(group) for group in layout.groups]
    return json.dumps({"revision": revision, "groups": groups}, separators=(",", ":"))


@kept_with_group
def text_of(group: Group) -> str:
    """Returns the text of a layout with only this group."""
    return encode(Layout((group,)), revision=source_digest(KERNELS))


def _encode_group(group: Group) -> dict[str, object]:
    rows, sharding = group.rows, group.sharding
    return {
        "dim": rows.dim,
        "buffers": [(name, _dtype_name(dtype), wide) for name, dtype, wide in rows.buffers],
        "bits": rows.bits,
        "read": rows.read,
        "rule": rows.rule,
        "hyper_count": group.hyper_count,
        "tables": group.tables,
        "features": [(name, table, pooling.label, *rest) for name, table, pooling, *rest in group.features],
        "sharding": sharding and _encode_sharding(sharding),
        "matrix_features": group.matrix_features,
        "joined_width": group.joined_width,
        "counts_repeats": group.counts_repeats,
        "keying": group.keying and _encode_keying(group.keying),
    }


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _encode_sharding(sharding: Sharding) -> list[object]:
    exchange_dtype = [] if sharding.exchange_dtype is None else [_dtype_name(sharding.exchange_dtype)]
    return [*sharding.ranks, sharding.spread.value, sharding.owners, *exchange_dtype]


def _encode_keying(keying: Keying) -> list[object]:
    origin = keying.origin and (_dtype_name(keying.origin.dtype), keying.origin.max_norm)
    return [keying.counts_at, keying.admit, keying.trains, origin, keying.unseen_keys.value]


@functools.lru_cache(maxsize=1024)
def parse(text: str) -> Layout:
    data = json.loads(text)
    groups = data["groups"] if isinstance(data, dict) else [_upgraded(*group) for group in data[1:]]
    return Layout(tuple(_parse_group(group) for group in groups))


def _parse_group(data: dict[str, Any]) -> Group:
    rows = RowFormat(
        dim=data["dim"],
        buffers=tuple(BufferFormat(name, getattr(torch, dtype), wide) for name, dtype, wide in data["buffers"]),
        bits=data["bits"],
        read=data["read"] and Program.from_json(data["read"]),
        rule=data["rule"] and Program.from_json(data["rule"]),
    )
    features = [FeatureLayout(name, table, Pooling.named(how), *rest) for name, table, how, *rest in data["features"]]
    return Group(
        rows=rows,
        hyper_count=data["hyper_count"],
        tables=tuple(TableLayout(*table) for table in data["tables"]),
        features=tuple(features),
        sharding=data["sharding"] and _parse_sharding(*data["sharding"]),
        matrix_features=data["matrix_features"],
        joined_width=data["joined_width"],
        counts_repeats=data["counts_repeats"],
        keying=data["keying"] and _parse_keying(*data["keying"]),
    )


def _parse_keying(
    key_counts: list[int], admit: list[float], trains: bool, origin: list[Any] | None, unseen_keys: str
) -> Keying:
    source = None if origin is None else Origin(getattr(torch, origin[0]), origin[1])
    return Keying(tuple(key_counts), tuple(admit), trains, source, UnseenKeys(unseen_keys))


def _parse_sharding(
    process_group: str, rank: int, ranks: int, spread: str, owners: list[int | None], dtype: str | None = None
) -> Sharding:
    return Sharding(
        Ranks(process_group, rank, ranks), Spread(spread), tuple(owners), getattr(torch, dtype) if dtype else None
    )


def _upgraded(
    rows: list[Any], hyper_count: int, tables: object, features: object, sharding: object
) -> dict[str, object]:
    """Converts a group from the first format, in which buffers had no names and a dtype could be "8-bit"."""
    dim, dtype, wide, read, rule = rows
    bits = int(dtype.removesuffix("-bit")) if dtype.endswith("-bit") else 0
    slot_dtype = "float64" if dtype == "float64" else "float32"
    slots = [(f"slot {number}", slot_dtype, is_wide) for number, is_wide in enumerate(wide[1:])]
    return {
        "dim": dim,
        "buffers": [("weights", "uint8" if bits else dtype, True), *slots],
        "bits": bits,
        "read": read,
        "rule": rule,
        "hyper_count": hyper_count,
        "tables": tables,
        "features": features,
        "sharding": sharding,
        "matrix_features": 0,
        "joined_width": 0,
        "counts_repeats": bool(rule and Program.from_json(rule).uses("count")),
        "keying": None,
    }
