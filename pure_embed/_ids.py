"""The forms that ids take, and packing them for the kernels."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from torch import Tensor

from pure_embed_kernels import layout as L
from pure_embed_kernels import ops
from pure_embed_kernels.layout import FeatureLayout
from pure_embed_kernels.memory import joined_flat
from pure_embed_kernels.private import assume, is_plain_eager

from ._messages import described
from ._plan import Entry, Part, entries_of, plan, plan_of
from ._prepacked import Prepacked
from ._spec import SPECS
from ._tracing import constant, is_exporting, making_leaves, opaque
from ._tree import Movable, node

if TYPE_CHECKING:
    from ._embeddings import Embeddings

_INTEGERS = (torch.int64, torch.int32)


@node()
class Jagged(Movable):
    """Bags of any lengths: bag `b` is `values[offsets[b]:offsets[b + 1]]`.

    Args:
        values: `[n]` ids. Those past the last offset are padding, and are ignored.
        offsets: `[bags + 1]`, starting at 0.
        weights: `[n]` factors, one for each id's row.
    """

    values: Tensor
    offsets: Tensor
    weights: Tensor | None = None


@node(static=("_form", "_shapes", "_counts"))
class Packed(Movable):
    """Ids in the form that kernels read. `pack` makes them."""

    _form: str
    _shapes: tuple[tuple[int, ...], ...]  # of each entry's output, less its width; only one if all are alike
    _counts: tuple[tuple[int, int, bool], ...]  # each entry's values and offsets, and whether it has weights
    _ids: tuple[Tensor, ...]
    _weights: tuple[Tensor, ...]


FeatureIds: TypeAlias = Tensor | Jagged
Ids: TypeAlias = Mapping[str, FeatureIds] | Packed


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


def is_keyed_jagged(ids: Any) -> bool:
    """Whether `ids` is a `KeyedJaggedTensor`, without importing TorchRec."""
    return hasattr(type(ids), "length_per_key")


def by_feature(ids: Any) -> Mapping[str, FeatureIds]:
    if isinstance(ids, Mapping):
        return ids
    if not is_keyed_jagged(ids):
        raise TypeError(f"ids must be a dict from feature names to ids, not {described(ids)}.")
    if ids.inverse_indices_or_none() is not None:
        raise ValueError("This KeyedJaggedTensor has inverse indices. Pass it without, and index the result by them.")
    return {name: Jagged(x.values(), x.offsets(), x.weights_or_none()) for name, x in ids.to_dict().items()}


def fields_of(ids: Any) -> tuple[Any, Any, Any, bool]:
    """The values, offsets and weights, and whether there should be offsets."""
    if isinstance(ids, Jagged):
        return (
            ids.values,
            _of_any_size(ids.offsets) if is_exporting() else ids.offsets,
            ids.weights,
            True,
        )
    if isinstance(ids, Tensor) and ids.layout == torch.jagged:
        whole: Any = ids.contiguous()
        return whole.values(), whole.offsets(), None, True
    return ids, None, None, False


def _of_any_size(offsets: Tensor) -> Tensor:
    """Hides the number of bags from `torch.export`, whose program would otherwise refuse a batch of one."""
    bags: Any = torch.ones_like(offsets, dtype=torch.int64).sum().sub(1).item()
    assume(bags >= 0)
    return offsets[torch.arange(bags + 1, device=offsets.device)]


def pack_entries(emb: Embeddings, entries: tuple[Entry, ...], given: Sequence[FeatureIds]) -> Packed:
    if torch.compiler.is_compiling() or not is_plain_eager() or set(map(type, given)) != {Tensor}:
        return _pack_afresh(emb, entries, given)
    # Fixed-length bags come in the same shapes step after step, and then only their values are new.
    tensors: Sequence[Any] = given
    forms = tuple([x.is_nested or (x.shape, x.dtype, x.device, x.layout) for x in tensors])
    known = _known_forms(emb._key, entries, emb._counters.device, forms)
    if not known:
        with making_leaves():
            first = _pack_afresh(emb, entries, given)
        parts = zip(plan(emb._key, entries).parts, first._ids, strict=True)
        headers = [
            (ids[: (len(part.entries) + 1) * L.HEADER_WIDTH].clone(), part.entries, len(ids)) for part, ids in parts
        ]
        known[:] = first._form, first._shapes, first._counts, headers, first._weights
        return first
    form, shapes, counts, headers, weights = known
    ids = tuple(
        [joined_flat([header, *[tensors[i] for i in order]], count, torch.int64) for header, order, count in headers]
    )
    return Packed(form, shapes, counts, ids, weights)


@functools.lru_cache(maxsize=64)
def _known_forms(*signature: Any) -> list[Any]:
    return []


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


@constant
def names_of(form: str) -> tuple[Any, ...]:
    return entries_of(form)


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
    if isinstance(offset_at, int) and offset_at > L.MAX_IDS:
        raise ValueError(
            f"Feature {part.features[0].name!r} and those on tables like its own have {offset_at:,} ids and offsets, "
            f"but a call takes at most {L.MAX_IDS:,}."
        )
    join = ops.join if is_plain_eager() else ops.pack
    ids = join([*header, value_at, offset_at, weight_at, output_at], all_values + all_offsets)[0]
    # The compiler treats the sizes 0 and 1 apart, so weights get two more.
    spare = torch.zeros(2 if all_weights else 0, dtype=dtype, device=ids.device)
    return ids, torch.cat([*all_weights, spare]) if all_weights else spare


def check_ids(
    feature: FeatureLayout, values: Any, offsets: Any, weights: Any, jagged: bool, device: torch.device
) -> None:
    name = feature.name
    _check_tensor(name, "ids", values, device)
    if not jagged:
        if values.dim() not in (1, 2):
            raise ValueError(f"Feature {name!r} has ids of shape {list(values.shape)}, not [bags] or [bags, length].")
        return
    _check_tensor(name, "offsets", offsets, device)
    if values.dim() != 1 or offsets.dim() != 1 or offsets.shape[0] == 0:
        raise ValueError(
            f"Feature {name!r} has jagged values of shape {list(values.shape)} and offsets of shape "
            f"{list(offsets.shape)}, not [ids] and [bags + 1]."
        )
    if weights is not None:
        _check_tensor(name, "weights", weights, device)
        if weights.shape != values.shape:
            raise ValueError(f"Feature {name!r} has {values.shape[0]} ids, but weights of shape {list(weights.shape)}.")
        if feature.pooling == "max":
            raise ValueError(f"Feature {name!r} has weights, which max pooling cannot use.")


def _check_tensor(feature: str, what: str, tensor: Any, device: torch.device) -> None:
    real = what == "weights"
    if not isinstance(tensor, Tensor) or not (tensor.is_floating_point() if real else tensor.dtype in _INTEGERS):
        expected = "a floating-point" if real else "an int32 or int64"
        raise TypeError(f"The {what} of feature {feature!r} must be {expected} tensor, not {described(tensor)}.")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"The {what} of feature {feature!r} must be a dense tensor. Pass uneven bags as pe.Jagged.")
    if tensor.device != device:
        raise ValueError(f"The {what} of feature {feature!r} are on {tensor.device}, but the tables are on {device}.")


def shapes_of(shapes: Sequence[Sequence[int]], entries: int) -> Sequence[Sequence[int]]:
    """Each entry's, from `Packed._shapes`."""
    return shapes if len(shapes) == entries else [shapes[0]] * entries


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
