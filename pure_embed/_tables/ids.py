"""The forms that users give ids in, and the checks of their types, shapes and devices. Kernels check their values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeGuard

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from pure_embed_kernels.call.header import MAX_IDS
from pure_embed_kernels.call.layout import FeatureLayout, Pooling
from pure_embed_kernels.torch_private import can_be_equal

from .._base.arrays import as_tensor, is_array, is_data_frame
from .._base.errors import described, listed
from .._base.tree import Movable, node

_INTEGERS = (torch.int64, torch.int32)


@node()
class Jagged(Movable):
    """Bags of any lengths: bag `b` is `values[offsets[b]:offsets[b + 1]]`.

    Args:
        values: `[n]` ids. Those past the last offset are padding, and are ignored.
        offsets: `[bags + 1]`, starting at 0.
        weights: `[n]` factors, one for each id's row.

    Example:
        >>> weights = {"t": torch.tensor([[1.0], [10.0]])}
        >>> emb = pe.init({"t": pe.Table(2, 1)}, {"f": pe.Feature("t")}, pe.sgd(), weights=weights)
        >>> bags = pe.Jagged(values=torch.tensor([0, 1, 1]), offsets=torch.tensor([0, 3, 3]))
        >>> pe.lookup(emb, {"f": bags})["f"].tolist()
        [[21.0], [0.0]]
    """

    values: Tensor
    offsets: Tensor
    weights: Tensor | None = None

    def __post_init__(self) -> None:
        if is_dynamo_compiling():
            return
        for name in ("values", "offsets", "weights"):
            if type(given := getattr(self, name)) is not Tensor:
                object.__setattr__(self, name, as_tensor(given, f"The {name} of a Jagged"))


@node(static=("names",))
class Columns(Movable):
    """The ids of many features in one tensor, taken wherever ids are. Kernels read it where it lies.

    It means `{name: ids[:, i] for i, name in enumerate(names)}`, at a cost that does not grow with the features.

    Args:
        names: The features, in the order of the second axis of `ids`.
        ids: `[bags, features]`, or `[bags, features, length]` for bags of several ids. Of a `DataFrame`, the
            columns with these names are taken.

    Example:
        >>> emb = pe.init({"t": pe.Table(9, 4)}, {"a": pe.Feature("t"), "b": pe.Feature("t")}, pe.sgd())
        >>> ids = pe.Columns(["a", "b"], torch.tensor([[0, 5], [1, 6], [2, 7]]))
        >>> pe.lookup(emb, ids, joined=True).shape
        torch.Size([3, 8])
    """

    names: Sequence[str]
    ids: Tensor

    def __post_init__(self) -> None:
        if isinstance(self.names, str):
            raise TypeError(f"Columns takes a list of feature names, not the one string {self.names!r}.")
        if type(self.names) is not tuple:
            object.__setattr__(self, "names", tuple(self.names))
        if not is_dynamo_compiling() and type(self.ids) is not Tensor:
            given = self.ids[list(self.names)] if is_data_frame(self.ids) else self.ids
            object.__setattr__(self, "ids", as_tensor(given, "The ids of Columns"))


@node(static=("_form", "_shapes", "_counts"))
class Packed(Movable):
    """Ids in the form that kernels read. `pack` makes them."""

    _form: str
    # Where the ids are the one matrix of `Columns`, the next two and `_weights` are empty.
    _shapes: tuple[tuple[int, ...], ...]  # of each entry's output, less its width; only one if all are alike
    _counts: tuple[tuple[int, int, bool], ...]  # each entry's values and offsets, and whether it has weights
    _ids: tuple[Tensor, ...]  # for each group
    _weights: tuple[Tensor, ...]


class KeyedJagged(Protocol):
    """What is read of TorchRec's `KeyedJaggedTensor`."""

    def keys(self) -> list[str]: ...
    def values(self) -> Tensor: ...
    def offsets(self) -> Tensor: ...
    def weights_or_none(self) -> Tensor | None: ...
    def stride(self) -> int: ...
    def offset_per_key(self) -> list[int]: ...
    def variable_stride_per_key(self) -> bool: ...
    def inverse_indices_or_none(self) -> tuple[list[str], Tensor] | None: ...
    def to_dict(self) -> Mapping[str, KeyedJagged]: ...


FeatureIds: TypeAlias = Tensor | Jagged
Ids: TypeAlias = Mapping[str, FeatureIds] | Columns | Packed | KeyedJagged
ONLY_TENSORS = frozenset((Tensor, Jagged))


def is_keyed_jagged(ids: object) -> TypeGuard[KeyedJagged]:
    """Whether `ids` is a `KeyedJaggedTensor`, without importing TorchRec."""
    return hasattr(type(ids), "length_per_key")


def with_tensors(ids: object) -> Any:
    """`ids` with tensors in place of the arrays of NumPy and pandas. A `DataFrame` has a feature in each column."""
    if is_data_frame(ids):
        if len(set(ids.columns)) < len(ids.columns):
            raise ValueError("Two columns of this DataFrame have one name. Give each a feature of its own.")
        ids = {name: ids[name] for name in ids.columns}
    if not isinstance(ids, Mapping) or ONLY_TENSORS.issuperset(map(type, ids.values())):
        return ids
    if not any(map(is_array, ids.values())):
        return ids
    return {name: as_tensor(each, f"The ids of feature {name!r}") for name, each in ids.items()}


def by_feature(ids: Ids) -> Mapping[str, FeatureIds]:
    if isinstance(ids, Mapping):
        return ids
    if isinstance(ids, Columns):
        check_columns(ids.names, ids.ids)
        return dict(zip(ids.names, ids.ids.unbind(1), strict=True))
    if not is_keyed_jagged(ids):
        raise TypeError(f"ids must be a dict from feature names to ids, or pe.Columns, not {described(ids)}.")
    return {name: Jagged(x.values(), x.offsets(), x.weights_or_none()) for name, x in ids.to_dict().items()}


class Bags(NamedTuple):
    """One feature's ids, whichever form they were given in."""

    values: Tensor
    offsets: Tensor | None
    weights: Tensor | None
    is_jagged: bool  # whether there should be offsets

    def output_shape(self, unpooled: bool) -> tuple[int, ...]:
        """Less the width."""
        if unpooled:
            return tuple(self.values.shape)
        return (self.values.shape[0] if self.offsets is None else self.offsets.shape[0] - 1,)


def check_bags(feature: FeatureLayout, bags: Bags, device: torch.device) -> None:
    name = feature.name
    owner = f"feature {name!r}"
    values = check_tensor(owner, "ids", bags.values, device)
    if not bags.is_jagged:
        if values.dim() not in (1, 2):
            raise ValueError(f"Feature {name!r} has ids of shape {list(values.shape)}, not [bags] or [bags, length].")
        return
    offsets = check_tensor(owner, "offsets", bags.offsets, device)
    if values.dim() != 1 or offsets.dim() != 1 or offsets.shape[0] == 0:
        raise ValueError(
            f"Feature {name!r} has jagged values of shape {list(values.shape)} and offsets of shape "
            f"{list(offsets.shape)}, not [ids] and [bags + 1]."
        )
    if bags.weights is None:
        return
    weights = check_tensor(owner, "weights", bags.weights, device)
    if weights.dim() != 1 or not can_be_equal(weights.shape[0], values.shape[0]):
        raise ValueError(f"Feature {name!r} has {values.shape[0]} ids, but weights of shape {list(weights.shape)}.")
    if feature.pooling is Pooling.MAX:
        raise ValueError(f"Feature {name!r} has weights, which max pooling cannot use.")


def check_tensor(owner: str, what: str, tensor: object, device: torch.device | None) -> Tensor:
    is_real = what == "weights"
    if not isinstance(tensor, Tensor) or not (tensor.is_floating_point() if is_real else tensor.dtype in _INTEGERS):
        expected = "a floating-point" if is_real else "an int32 or int64"
        has_text = isinstance(tensor, list | tuple) and any(isinstance(each, str | bytes) for each in tensor[:1])
        hint = " For a keyed table, pe.hash_keys makes keys of strings." if has_text else ""
        raise TypeError(f"The {what} of {owner} must be {expected} tensor, not {described(tensor)}.{hint}")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"The {what} of {owner} must be a dense tensor. Pass uneven bags as pe.Jagged.")
    if device is not None and tensor.device != device:
        raise ValueError(f"The {what} of {owner} are on {tensor.device}, but the tables are on {device}.")
    return tensor


def check_columns(names: Sequence[object], ids: object) -> None:
    matrix = check_tensor("Columns", "ids", ids, device=None)
    if matrix.dim() not in (2, 3) or matrix.shape[1] != len(names):
        raise ValueError(
            f"Columns of {listed(names) or 'no features'} need ids of shape [bags, {len(names)}] or "
            f"[bags, {len(names)}, length], not {list(matrix.shape)}."
        )


def check_matrix(names: Sequence[str], matrix: Tensor) -> None:
    check_columns(names, matrix)
    if names:
        check_count(names[0], matrix.numel(), "ids")
        check_count(names[0], matrix.shape[0] * len(names), "bags")


def check_count(feature: str, count: int, what: str) -> None:
    if isinstance(count, int) and count > MAX_IDS:  # in a trace it may be a symbol, which is checked when it runs
        raise ValueError(
            f"Feature {feature!r} and those on tables like its own have {count:,} {what}, "
            f"but a call takes at most {MAX_IDS:,}."
        )
