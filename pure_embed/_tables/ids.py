"""The forms that users give ids in."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Protocol, TypeAlias, TypeGuard

from torch import Tensor

from .._base.errors import described
from .._base.tree import Movable, node
from .id_checks import check_columns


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


@node(static=("names",))
class Columns(Movable):
    """The ids of many features in one tensor, taken wherever ids are. Kernels read it where it lies.

    It means `{name: ids[:, i] for i, name in enumerate(names)}`, at a cost that does not grow with the features.

    Args:
        names: The features, in the order of the second axis of `ids`.
        ids: `[bags, features]`, or `[bags, features, length]` for bags of several ids.

    Example:
        >>> import torch, pure_embed as pe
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


def is_keyed_jagged(ids: object) -> TypeGuard[KeyedJagged]:
    """Whether `ids` is a `KeyedJaggedTensor`, without importing TorchRec."""
    return hasattr(type(ids), "length_per_key")


def by_feature(ids: Ids) -> Mapping[str, FeatureIds]:
    if isinstance(ids, Mapping):
        return ids
    if isinstance(ids, Columns):
        check_columns(ids.names, ids.ids)
        return dict(zip(ids.names, ids.ids.unbind(1), strict=True))
    if not is_keyed_jagged(ids):
        raise TypeError(f"ids must be a dict from feature names to ids, or pe.Columns, not {described(ids)}.")
    return {name: Jagged(x.values(), x.offsets(), x.weights_or_none()) for name, x in ids.to_dict().items()}
