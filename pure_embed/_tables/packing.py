"""Packs ids for the kernels, and takes them apart again."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from operator import attrgetter, eq
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from pure_embed_kernels import back_ends, ops
from pure_embed_kernels.call import layout as L
from pure_embed_kernels.torch_private import is_plain_eager

from .._base.marks import constant, making_leaves, opaque
from .ids import FeatureIds, Ids, Jagged, Packed, by_feature, check_ids, fields_of, shapes_of
from .plan import Entry, Part, plan, plan_of
from .prepacked import Prepacked
from .spec import SPECS

if TYPE_CHECKING:
    from .state import Embeddings

_form_of_tensor = attrgetter("shape", "dtype", "device", "layout")
_is_nested = attrgetter("is_nested")
_TEMPLATES_KEPT = 4  # for each set of features, as for training, evaluation and the last batch of each


def pack(emb: Embeddings, ids: Ids) -> Packed:
    """The same ids in the form that kernels read, which is taken wherever ids are.

    It saves packing twice, for `lookup` and for `update`, and can be done ahead in a data loader.
    """
    if isinstance(ids, Packed):
        return ids
    if isinstance(ids, Prepacked) and ids.key == emb._key:
        return ids.packed
    named = by_feature(ids)
    return pack_entries(emb, tuple(named), list(named.values()))


def pack_entries(emb: Embeddings, entries: tuple[Entry, ...], given: Sequence[FeatureIds]) -> Packed:
    if torch.compiler.is_compiling() or not is_plain_eager() or not _are_plain_tensors(given):
        return _pack_afresh(emb, entries, given)
    # Fixed-length bags come in the same shapes step after step, and then only their values are new.
    templates = _templates(emb._key, entries, emb._counters.device)
    for template in templates:
        if all(map(eq, map(_form_of_tensor, given), template.forms)):
            return template.filled(given)
    with making_leaves():
        first = _pack_afresh(emb, entries, given)
        templates[:] = _Template(first, plan(emb._key, entries).parts, given), *templates[: _TEMPLATES_KEPT - 1]
    return first


def _are_plain_tensors(given: Sequence[Any]) -> bool:
    return set(map(type, given)) == {Tensor} and not any(map(_is_nested, given))


@functools.lru_cache(maxsize=64)
def _templates(key: str, entries: tuple[Entry, ...], device: torch.device) -> list[_Template]:
    return []


class _Template:
    """Packs ids of the shapes and dtypes that `first` was made from."""

    def __init__(self, first: Packed, parts: Sequence[Part], given: Sequence[Any]) -> None:
        self.fields, self.weights, self.parts = (first._form, first._shapes, first._counts), first._weights, []
        self.forms = list(map(_form_of_tensor, given))
        for part, ids in zip(parts, first._ids, strict=True):
            header = ids[: (len(part.entries) + 1) * L.HEADER_WIDTH].clone()
            self.parts.append((header, part.entries, back_ends.joiner([header, *[given[i] for i in part.entries]])))

    def filled(self, given: Sequence[Any]) -> Packed:
        ids = [join([header, *map(given.__getitem__, order)]) for header, order, join in self.parts]
        return Packed(*self.fields, tuple(ids), self.weights)


def _pack_afresh(emb: Embeddings, entries: tuple[Entry, ...], given: Sequence[FeatureIds]) -> Packed:
    fields = [fields_of(ids) for ids in given]
    form, unpooled = _form(emb._key, entries)
    ids, weights = _pack(emb._key, form, emb._counters, fields)
    shapes, counts = [], []
    for (values, offsets, factors, _), keeps_rows in zip(fields, unpooled, strict=True):
        shapes.append(_output_shape(values, offsets, keeps_rows))
        counts.append((values.numel(), 0 if offsets is None else offsets.shape[0], factors is not None))
    # Sizes are inputs of a compiled step, and one is cheaper than many.
    if not torch.compiler.is_compiling() and not any(unpooled) and all(shape == shapes[0] for shape in shapes):
        shapes = shapes[:1]
    return Packed(form, tuple(shapes), tuple(counts), tuple(ids), tuple(weights))


def _output_shape(values: Tensor, offsets: Tensor | None, unpooled: bool) -> tuple[int, ...]:
    if unpooled:
        return tuple(values.shape)
    return (values.shape[0] if offsets is None else offsets.shape[0] - 1,)


@constant
def _form(key: str, entries: tuple[Entry, ...]) -> tuple[str, tuple[bool, ...]]:
    found = plan(key, entries)
    return found.form, tuple([feature.pooling is None for feature in found.features])


@opaque
def _pack(key: str, form: str, counters: Tensor, fields: Sequence[Any]) -> tuple[list[Tensor], list[Tensor]]:
    found, groups, device = plan_of(key, form), SPECS[key].groups, counters.device
    # A data loader's workers pack on the CPU, wherever the tables are.
    if not counters.is_cpu and all(getattr(each[0], "is_cpu", False) for each in fields):
        device = torch.device("cpu")
    for feature, (values, offsets, weights, jagged) in zip(found.features, fields, strict=True):
        check_ids(feature, values, offsets, weights, jagged, device)
    packed = [_pack_part(part, fields, groups[part.group].rows.compute_dtype) for part in found.parts]
    return [ids for ids, _ in packed], [weights for _, weights in packed]


def _pack_part(part: Part, fields: Sequence[Any], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    own = [fields[i] for i in part.entries]
    value_at = (len(own) + 1) * L.HEADER_WIDTH
    offset_at, weight_at, output_at = value_at + sum(values.numel() for values, *_ in own), 0, 0
    header, all_values, all_offsets, all_weights = [], [], [], []
    for (values, offsets, weights, _), feature in zip(own, part.features, strict=True):
        header += [value_at, offset_at, weight_at, output_at]
        value_at += values.numel()
        output_at += math.prod(_output_shape(values, offsets, feature.pooling is None))
        all_values.append(values if values.dim() == 1 else values.flatten())
        if offsets is not None:
            offset_at += offsets.shape[0]
            all_offsets.append(offsets)
        if weights is not None:
            weight_at += weights.shape[0]
            all_weights.append(weights.to(dtype))
    for count, what in ((offset_at, "ids and offsets"), (output_at, "bags")):
        if isinstance(count, int) and count > L.MAX_IDS:
            raise ValueError(
                f"Feature {part.features[0].name!r} and those on tables like its own have {count:,} {what}, "
                f"but a call takes at most {L.MAX_IDS:,}."
            )
    join = ops.join if is_plain_eager() else ops.pack
    ids = join([*header, value_at, offset_at, weight_at, output_at], all_values + all_offsets)[0]
    # The compiler treats the sizes 0 and 1 apart, so weights get two more.
    spare = torch.zeros(2 if all_weights else 0, dtype=dtype, device=ids.device)
    return ids, torch.cat([*all_weights, spare]) if all_weights else spare


def unpack(key: str, packed: Packed) -> list[Any]:
    """Ids that pack to `packed`, one for each entry."""
    fields = _unpack(key, packed._form, packed._shapes, packed._counts, packed._ids, packed._weights)
    return [Jagged(*each) if len(each) > 1 else each[0] for each in fields]


@opaque
def _unpack(
    key: str, form: str, shapes: Any, counts: Any, all_ids: Sequence[Tensor], all_weights: Sequence[Tensor]
) -> list[list[Tensor]]:
    found = plan_of(key, form)
    shapes, result = shapes_of(shapes, len(found.entries)), {}
    for part, ids, weights in zip(found.parts, all_ids, all_weights, strict=True):
        value_at, weight_at = (len(part.entries) + 1) * L.HEADER_WIDTH, 0
        offset_at = value_at + sum(counts[i][0] for i in part.entries)
        for i in part.entries:
            (count, offsets, weighted), shape = counts[i], shapes[i]
            values = ids.narrow(0, value_at, count)
            if offsets > 0:
                result[i] = [values, ids.narrow(0, offset_at, offsets)]
                result[i] += [weights.narrow(0, weight_at, count)] if weighted else []
            else:
                unpooled = found.features[i].pooling is None
                result[i] = [values.view(shape if unpooled else (shape[0], count // max(shape[0], 1)))]
            value_at, offset_at, weight_at = value_at + count, offset_at + offsets, weight_at + count * weighted
    return [result[i] for i in range(len(found.entries))]
