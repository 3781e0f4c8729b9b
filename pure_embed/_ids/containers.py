"""The containers that users give ids in, with checks of their types, shapes and devices. Kernels check the values."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeGuard, cast

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from pure_embed_kernels.call.header import MAX_IDS
from pure_embed_kernels.call.layout import Pooling
from pure_embed_kernels.private_torch.operators import can_be_equal

from .._base.errors import described, listed, unknown
from .._base.from_arrays import (
    as_bags,
    as_tensor,
    check_tensor,
    column_names,
    is_array,
    is_data_frame,
    is_sparse_matrix,
    list_or_array_as_tensor,
)
from .._base.pytrees import Movable, node

Selection: TypeAlias = int | slice | Tensor | np.ndarray | Sequence[int]


def selected(selection: object, count: int, device: torch.device) -> int | slice | Tensor:
    """Returns an index from 0, a slice with both ends and no step, or a flat tensor of such indices."""
    if isinstance(selection, slice):
        indices = range(count)[selection]
        if indices.step == 1:
            return slice(indices.start, max(indices.start, indices.stop))
        return torch.tensor(indices, dtype=torch.int64, device=device)
    if isinstance(selection, numbers.Integral):
        selection = torch.tensor(int(selection))
    index = list_or_array_as_tensor(list(selection) if isinstance(selection, range) else selection, "The indices")
    if not isinstance(index, Tensor) or index.is_floating_point() or index.is_complex() or index.dim() > 1:
        raise TypeError(f"Examples are picked by a number, a slice, or flat indices or flags, not {described(index)}.")
    if index.dtype == torch.bool:
        if index.shape != (count,):
            raise IndexError(f"There are {count:,} examples, but {index.numel():,} flags to pick them by.")
        return index.nonzero()[:, 0].to(device)
    index = index.long()
    outside = index[(index < -count) | (index >= count)]
    if len(outside):
        raise IndexError(f"There is no example {int(outside[0])} among {count:,}.")
    index = torch.where(index < 0, index + count, index)
    return index.to(device) if index.dim() else int(index)


@node()
class Jagged(Movable):
    """Bags of any lengths: bag `b` is `values[offsets[b]:offsets[b + 1]]`.

    It has a `len`, and `bags[10:20]` or `bags[indices]` gives some of its bags.

    Args:
        values: `[n]` ids. Those past the last offset are padding, and are ignored. Or, without offsets, a column of
            lists, or a SciPy sparse matrix, whose rows are the bags and whose entries are the weights.
        offsets: `[bags + 1]`, starting at 0.
        weights: `[n]` factors, one for each id's row. For a column of lists, another such column.

    Example:
        >>> weights = {"t": torch.tensor([[1.0], [10.0]])}
        >>> emb = pe.init({"t": pe.Table(2, 1)}, {"f": pe.Feature("t")}, pe.sgd(), weights=weights)
        >>> bags = pe.Jagged(values=torch.tensor([0, 1, 1]), offsets=torch.tensor([0, 3, 3]))
        >>> pe.lookup(emb, {"f": bags})["f"].tolist()
        [[21.0], [0.0]]
    """

    values: Tensor
    offsets: Tensor = None  # type: ignore[assignment]
    weights: Tensor | None = None

    __iter__ = None  # or Python would take it apart wherever it expects a sequence

    def __post_init__(self) -> None:
        if is_dynamo_compiling() or (
            type(self.values) is Tensor and type(self.offsets) is Tensor and self.weights is None
        ):
            return
        fields = _from_rows(self.values, self.weights) if self.offsets is None else None
        given = fields or (self.values, self.offsets, self.weights)
        for name, field in zip(("values", "offsets", "weights"), given, strict=True):
            object.__setattr__(self, name, list_or_array_as_tensor(field, f"The {name} of a Jagged"))

    def __len__(self) -> int:
        return self.offsets.shape[-1] - 1

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, selection: Selection) -> Jagged:
        """One index gives a `Jagged` of one bag. It waits for the device, to learn the number of ids."""
        if self.offsets.dim() != 1:
            raise ValueError("This Jagged has an axis of members or steps. Take one of those with a tree_map first.")
        chosen = selected(selection, len(self), self.offsets.device)
        if isinstance(chosen, Tensor):
            return bags_at(self, chosen)
        if isinstance(chosen, int):
            chosen = slice(chosen, chosen + 1)
        offsets = self.offsets[chosen.start : chosen.stop + 1]
        span = slice(*offsets[[0, -1]].tolist())
        return Jagged(self.values[span], offsets - offsets[0], None if self.weights is None else self.weights[span])


def bags_at(bags: Jagged, indices: Tensor) -> Jagged:
    """Returns the bags with these indices, which must be in range."""
    starts = bags.offsets[indices]
    lengths = bags.offsets[indices + 1] - starts
    offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    shifts = (starts - offsets[:-1]).repeat_interleave(lengths)
    positions = shifts + torch.arange(len(shifts), device=shifts.device)
    return Jagged(bags.values[positions], offsets, None if bags.weights is None else bags.weights[positions])


def _from_rows(rows: object, weights: object) -> tuple[object, Tensor, object] | None:
    """Returns the fields of a `Jagged`, if `rows` is a sparse matrix or a column of lists."""
    if is_sparse_matrix(rows):
        if weights is not None or rows.ndim != 2:
            raise ValueError("A sparse matrix of ids must have two axes, and brings its own weights.")
        return _from_sparse_matrix(rows)
    lists = as_bags(rows)
    if lists is None:
        return None
    if weights is None:
        return lists.elements, lists.offsets, None
    weight_lists = as_bags(weights)
    if weight_lists is None or not torch.equal(weight_lists.offsets, lists.offsets):
        raise ValueError(
            "The weights for a column of lists must be another such column, with lists of the same lengths."
        )
    factors = list_or_array_as_tensor(weight_lists.elements, "The weights of a Jagged")
    return lists.elements, lists.offsets, factors if factors.is_floating_point() else factors.float()


def _from_sparse_matrix(given: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns a `Jagged`'s fields. Equal matrices give equal bags, whatever order, repeats and zeros they store."""
    matrix = given.tocsr(copy=True)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    entries = matrix.data if matrix.data.dtype.kind == "f" else matrix.data.astype(np.float32)
    # Weights of 1 change nothing, and max pooling takes none.
    factors = None if (entries == 1).all() else as_tensor(entries, "The entries of a sparse matrix")
    return as_tensor(matrix.indices, "Its columns"), as_tensor(matrix.indptr, "Its offsets"), factors


@node(static=("names",))
class Columns(Movable):
    """The ids of many features in one tensor, taken wherever ids are. Kernels read it where it lies.

    It means `{name: ids[:, i] for i, name in enumerate(names)}`, at a cost that does not grow with the features.

    Args:
        names: The features, in the order of the second axis of `ids`.
        ids: `[bags, features]`, or `[bags, features, length]` for bags of several ids. Of a data frame, the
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
            object.__setattr__(self, "ids", _as_matrix(self.names, self.ids))


def _as_matrix(names: Sequence[str], given: object) -> object:
    if not is_data_frame(given):
        return list_or_array_as_tensor(given, "The ids of Columns")
    if missing := [name for name in names if name not in column_names(given)]:
        raise unknown("column", missing[0], map(str, column_names(given)), " in this frame")
    columns = [list_or_array_as_tensor(given[name], f"The ids of feature {name!r}") for name in names]
    return torch.stack(columns, 1) if columns else torch.empty(len(given), 0, dtype=torch.int64)


@node(static=("_form", "_shapes", "_counts"))
class Packed(Movable):
    """Ids as kernels read them. `pack` makes them."""

    # Checkpoints hold the names of these fields. If the ids are the one matrix of `Columns`, then `_shapes`, `_counts`
    # and `_weights` are empty.
    _form: str  # the plan key, which is the `key` of their `CallPlan`
    _shapes: tuple[tuple[int, ...], ...]  # each entry's output shape less its width, or only one if all are alike
    _counts: tuple[tuple[int, int, bool], ...]  # each entry's numbers of values and offsets, and whether it has weights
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
    """Returns whether `ids` is a `KeyedJaggedTensor`, without importing TorchRec."""
    return hasattr(type(ids), "length_per_key")


def with_tensors(ids: object) -> Any:
    """Returns `ids` with tensors in place of arrays and lists. A data frame has a feature in each column."""
    if is_data_frame(ids):
        names = column_names(ids)
        if len(set(names)) < len(names):
            raise ValueError("Two columns of this DataFrame have one name. Give each a feature of its own.")
        ids = {name: ids[name] for name in names}
    if not isinstance(ids, Mapping) or ONLY_TENSORS.issuperset(map(type, ids.values())):
        return ids
    if not any(map(_needs_converting, ids.values())):
        return ids
    return {name: as_feature_ids(feature_ids, f"The ids of feature {name!r}") for name, feature_ids in ids.items()}


def _needs_converting(given: object) -> bool:
    return is_array(given) or is_sparse_matrix(given) or type(given) is list or _is_nested(given)


def _is_nested(given: object) -> TypeGuard[Tensor]:
    return isinstance(given, Tensor) and given.layout == torch.jagged


def as_feature_ids(given: object, what: str) -> Any:
    if _is_nested(given):
        without_gaps: Any = given.contiguous()
        return Jagged(without_gaps.values(), without_gaps.offsets())
    fields = _from_rows(given, weights=None)
    if fields is None:
        return list_or_array_as_tensor(given, what)
    values, offsets, weights = fields
    return Jagged(list_or_array_as_tensor(values, what), offsets, cast(Tensor | None, weights))


def by_feature(ids: Ids) -> Mapping[str, FeatureIds]:
    if isinstance(ids, Mapping):
        return ids
    if isinstance(ids, Columns):
        check_columns(ids.names, ids.ids)
        return dict(zip(ids.names, ids.ids.unbind(1), strict=True))
    if not is_keyed_jagged(ids):
        raise TypeError(f"ids must be a dict from feature names to ids, or pe.Columns, not {described(ids)}.")
    return {
        name: Jagged(jagged.values(), jagged.offsets(), jagged.weights_or_none())
        for name, jagged in ids.to_dict().items()
    }


class Bags(NamedTuple):
    """One feature's ids, whichever container they were given in."""

    values: Tensor
    offsets: Tensor | None
    weights: Tensor | None
    is_jagged: bool  # whether there should be offsets

    def output_shape(self, unpooled: bool) -> tuple[int, ...]:
        """Returns the shape of the feature's activation, without its last axis."""
        if unpooled:
            return tuple(self.values.shape)
        return (self.values.shape[0] if self.offsets is None else self.offsets.shape[0] - 1,)


def check_bags(name: str, pooling: Pooling, bags: Bags, device: torch.device) -> None:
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
    if pooling is Pooling.MAX:
        raise ValueError(f"Feature {name!r} has weights, which max pooling cannot use.")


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
