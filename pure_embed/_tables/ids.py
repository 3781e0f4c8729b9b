"""The forms that users give ids in, and their checks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from pure_embed_kernels.call.layout import FeatureLayout
from pure_embed_kernels.torch_private import assume

from .._base.errors import described
from .._base.marks import constant, is_exporting
from .._base.tree import Movable, node
from .plan import entries_of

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


@constant
def names_of(form: str) -> tuple[Any, ...]:
    return entries_of(form)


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
