"""`Batch`, which a step takes beside the state: slicing it, concatenating it, and collating it in a `DataLoader`."""

from __future__ import annotations

import array
import collections
import copy
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils.data import default_collate

from pure_embed_kernels.private_torch import pytree
from pure_embed_kernels.private_torch.data_loader import collate_with

from .._base.errors import described, listed
from .._base.from_arrays import (
    as_tensor,
    column_names,
    holds_numbers,
    is_array,
    is_data_frame,
    is_sparse_matrix,
    library_of,
)
from .._base.pytrees import Movable, PyTree, node
from .._ids.containers import Columns, FeatureIds, Ids, Jagged, Selection, selected, with_tensors


@node(takes_axes=True)
class Batch(Movable):
    """The ids for `lookup`, and any pytree of other inputs for the loss.

    A dataset may give one for each example, which a `DataLoader` then joins. Lists of ids of unlike lengths become a
    `Jagged`. Or one batch holds all the data, and `batch[10:20]` or `batch[indices]` gives some of its examples.

    Args:
        ids: As for `lookup`.
        inputs: The third argument of the loss. NumPy arrays and pandas `Series` of numbers in it become tensors.

    Example:
        >>> examples = [pe.Batch({"user": 3, "seen": [1, 2]}, 0.5), pe.Batch({"user": 4, "seen": [7]}, 1.0)]
        >>> batch = next(iter(torch.utils.data.DataLoader(examples, batch_size=2)))
        >>> batch.ids["user"].tolist(), batch.ids["seen"].offsets.tolist()
        ([3, 4], [0, 2, 3])
    """

    ids: Ids
    inputs: PyTree = None

    __iter__ = None  # Otherwise `fit` would iterate over one batch as if it were many.

    def __post_init__(self) -> None:
        if not is_dynamo_compiling():
            ids = with_tensors(self.ids)
            object.__setattr__(self, "ids", dict(ids) if type(ids) is dict else ids)
            object.__setattr__(self, "inputs", _as_inputs(self.inputs))

    def __len__(self) -> int:
        counts = {path: _example_count(leaf) for path, leaf in self._leaves_with_examples().items()}
        first = next(iter(counts), "")
        for path, count in counts.items():
            if count != counts[first]:
                raise ValueError(f"In this batch, {first} has {counts[first]:,} examples, but {path} has {count:,}.")
        return counts.get(first, 0)

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, selection: Selection) -> Batch:
        """Returns some of the examples.

        A list of Python values has one value for each example. Any other Python value, and a tensor of no axes, is
        shared by all examples and stays as it is.
        """
        chosen = selected(selection, len(self), torch.device("cpu"))
        return pytree.tree_map(lambda leaf: _selected_examples(leaf, chosen), self, is_leaf=_is_batch_leaf)

    @staticmethod
    def concatenate(batches: Iterable[Batch]) -> Batch:
        """One batch with the examples of all, in order. Bags of unlike lengths become a `Jagged`.

        Args:
            batches: At least one. They have the same features and inputs, and agree in what is for all examples.

        Returns:
            A `Batch`.

        Example:
            >>> files = [pe.Batch({"seen": [[1, 2]]}, [0.5]), pe.Batch({"seen": [[], [7]]}, [1.0, 0.0])]
            >>> data = pe.Batch.concatenate(files)
            >>> data.ids["seen"].offsets.tolist(), data.inputs
            ([0, 2, 2, 3], [0.5, 1.0, 0.0])
        """
        given = [batches] if isinstance(batches, Batch) else list(batches)
        if not given:
            raise ValueError("Batch.concatenate needs at least one batch.")
        for batch in given:
            if not isinstance(batch, Batch):
                raise TypeError(f"Batch.concatenate takes batches, not {described(batch)}.")
        # An empty batch is left out, because its dtypes and bag lengths are arbitrary.
        nonempty = [index for index, batch in enumerate(given) if len(batch)] or [0]
        leaves_of_batch = {index: _leaves_by_path(given[index]) for index in nonempty}
        first = nonempty[0]
        for index, leaves in leaves_of_batch.items():
            if unshared := leaves.keys() ^ leaves_of_batch[first].keys():
                raise ValueError(f"Of batches {first} and {index}, only one has {min(unshared)}.")
            if getattr(given[index].ids, "names", None) != getattr(given[first].ids, "names", None):
                raise ValueError("The Columns of all batches must have the same names, in the same order.")
        joined = [
            _concatenated(path, [leaves[path] for leaves in leaves_of_batch.values()])
            for path in leaves_of_batch[first]
        ]
        return pytree.tree_unflatten(joined, pytree.tree_structure(given[first], is_leaf=_is_batch_leaf))

    def _leaves_with_examples(self) -> dict[str, Any]:
        if not isinstance(self.ids, Mapping | Columns):
            raise TypeError(
                f"A batch has a length and can be sliced if its ids are a dict or Columns, not {described(self.ids)}."
            )
        return {path: leaf for path, leaf in _leaves_by_path(self).items() if _has_examples(leaf)}


def _leaves_by_path(batch: Batch) -> dict[str, Any]:
    leaves = pytree.tree_leaves_with_path(batch, is_leaf=_is_batch_leaf)
    return {pytree.keystr(path).lstrip("."): leaf for path, leaf in leaves}


def _as_inputs(given: PyTree) -> PyTree:
    """Returns the inputs in new containers, as the caller may fill the same ones again for the next batch.

    This runs for every batch, so it handles the usual containers itself, which is quicker than `pytree.tree_map`.
    """
    cls = type(given)
    if cls is Tensor:
        return given
    if cls is dict:
        return {key: _as_inputs(value) for key, value in given.items()}
    if cls is tuple:
        return tuple(map(_as_inputs, given))
    if cls in (list, range, array.array, collections.deque):
        return list(map(_as_inputs, given))
    if not isinstance(given, dict) and not pytree.tree_any(_is_foreign, given):
        return given
    return pytree.tree_map_only(_is_foreign, _copied, given)


def _is_foreign(leaf: object) -> bool:
    """Returns whether this is an array or a sparse matrix of a library other than torch."""
    return is_array(leaf) or is_sparse_matrix(leaf)


def _copied(leaf: object) -> object:
    return as_tensor(leaf, "A batch's inputs") if holds_numbers(leaf) else copy.deepcopy(leaf)


def _is_batch_leaf(value: object) -> bool:
    """Returns whether a batch treats this node as one leaf, although it is a pytree."""
    return isinstance(value, Jagged) or _is_a_list_of_values(value)


def _is_a_list_of_values(value: object) -> bool:
    if type(value) is not list or not value:
        return False
    return all(leaf is None or np.isscalar(leaf) for leaf in pytree.tree_leaves(value))


def _has_examples(leaf: object) -> bool:
    return (
        _is_batch_leaf(leaf)
        or is_array(leaf)
        or is_sparse_matrix(leaf)
        or (isinstance(leaf, Tensor) and leaf.dim() > 0)
    )


def _example_count(leaf: Any) -> int:
    return leaf.shape[0] if is_sparse_matrix(leaf) else len(leaf)


def _selected_examples(leaf: Any, chosen: int | slice | Tensor) -> object:
    if not _has_examples(leaf):
        return leaf
    if isinstance(leaf, Tensor | Jagged):
        return leaf[chosen]
    if isinstance(leaf, list):
        return [leaf[index] for index in chosen.tolist()] if isinstance(chosen, Tensor) else leaf[chosen]
    indices = chosen.numpy() if isinstance(chosen, Tensor) else chosen
    if is_sparse_matrix(leaf):
        return leaf.tocsr()[indices]
    if is_data_frame(leaf) and library_of(leaf) == "pandas":
        return leaf.iloc[indices]
    return np.asarray(leaf)[indices]  # It holds text or the like, so it did not become a tensor.


def _concatenated(path: str, leaves: Sequence[Any]) -> object:
    """Concatenates the leaves that several batches have at `path`."""
    first = leaves[0]
    if not any(map(_has_examples, leaves)):
        return _common_value(path, leaves)
    is_of_a_feature = path.startswith("ids[") and all(isinstance(leaf, Tensor | Jagged) for leaf in leaves)
    if is_of_a_feature and len({leaf.shape[1:] if isinstance(leaf, Tensor) else None for leaf in leaves}) > 1:
        return _concatenated(path, [_as_jagged(path, leaf) for leaf in leaves])
    for leaf in leaves:
        if _type_and_row_shape(leaf) != _type_and_row_shape(first):
            raise ValueError(f"One batch has {described(first)} as {path}, but another has {described(leaf)}.")
    if isinstance(first, Tensor) and first.layout not in (torch.strided, torch.sparse_coo):
        raise TypeError(f"torch cannot join the batches' {path}, which is {first.layout}. Use COO, or SciPy's CSR.")
    if isinstance(first, Tensor):
        return torch.cat(list(leaves))
    if isinstance(first, Jagged):
        return _collate_jagged(leaves)
    if isinstance(first, list):
        return [value for leaf in leaves for value in leaf]
    if is_sparse_matrix(first):
        return sys.modules["scipy.sparse"].vstack(leaves, format="csr")
    if is_data_frame(first) and library_of(first) == "pandas":
        return sys.modules["pandas"].concat(leaves)
    return np.concatenate([np.asarray(leaf) for leaf in leaves])


def _type_and_row_shape(leaf: Any) -> object:
    """Returns a value that is equal for leaves that can be concatenated without a change to any element."""
    if not _has_examples(leaf):
        return None
    if isinstance(leaf, Tensor):
        return Tensor, leaf.shape[1:], leaf.is_floating_point(), leaf.device, leaf.layout
    if isinstance(leaf, Jagged | list):
        return type(leaf)
    return is_sparse_matrix(leaf), column_names(leaf) if is_data_frame(leaf) else np.shape(leaf)[1:]


def _common_value(path: str, values: Sequence[Any]) -> object:
    first = values[0]
    for value in values:
        are_both_nan = value != value and first != first
        if not (value is first or value == first or are_both_nan):
            raise ValueError(
                f"The batches' {path} is for all examples, but is {first!r} in one and {value!r} in another."
            )
    return first


def _as_jagged(path: str, bags: FeatureIds) -> Jagged:
    if isinstance(bags, Jagged):
        return bags
    if bags.dim() not in (1, 2):
        raise ValueError(f"A batch's {path} has the shape {list(bags.shape)}, not [bags] or [bags, length].")
    length = bags.shape[1] if bags.dim() > 1 else 1
    return Jagged(bags.flatten(), torch.arange(len(bags) + 1, device=bags.device) * length)


def _collate(examples: Sequence[Batch], **_: object) -> Batch:
    inputs = [example.inputs for example in examples]
    ids = _collate_ids([example.ids for example in examples])
    return Batch(ids, None if all(each is None for each in inputs) else default_collate(inputs))


def _collate_ids(examples: Sequence[Any]) -> Ids:
    first = examples[0]
    if isinstance(first, Columns):
        return _collate_columns(examples)
    if not isinstance(first, Mapping):
        raise TypeError(f"Examples can be joined if their ids are dicts or Columns, not {described(first)}.")
    for example in examples:
        if example.keys() != first.keys():
            raise ValueError(f"One example has the features {listed(first)}, and another {listed(example)}.")
    return {name: _collate_feature(name, [example[name] for example in examples]) for name in first}


def _collate_columns(examples: Sequence[Columns], **_: object) -> Columns:
    if any(example.names != examples[0].names for example in examples):
        raise ValueError("The Columns of all examples must have the same names, in the same order.")
    return Columns(examples[0].names, torch.stack([example.ids for example in examples]))


def _collate_feature(name: str, examples: Sequence[Any]) -> FeatureIds:
    if isinstance(examples[0], Jagged):
        return _collate_jagged(examples)
    # torch would make a float tensor of an empty list.
    bags = [torch.as_tensor(ids, dtype=torch.int64 if _is_empty_list(ids) else None) for ids in examples]
    if all(bag.shape == bags[0].shape for bag in bags):
        return torch.stack(bags)
    if any(bag.dim() != 1 for bag in bags):
        raise ValueError(f"Feature {name!r} has ids of unlike shapes in its examples, which must then all be flat.")
    return Jagged(torch.cat(bags), _starts([len(bag) for bag in bags], like=bags[0]))


def _is_empty_list(value: object) -> bool:
    return isinstance(value, list | tuple) and not value


def _starts(lengths: Sequence[int], like: Tensor) -> Tensor:
    return torch.tensor([0, *lengths], device=like.device).cumsum(0)


def _collate_jagged(examples: Sequence[Jagged], **_: object) -> Jagged:
    """Returns one `Jagged` with the bags of all examples, in order."""
    id_counts = [int(example.offsets[-1]) for example in examples]
    # Joining would hide these faults from the lookup, so they are checked here.
    for example, count in zip(examples, id_counts, strict=True):
        if example.offsets[0] != 0 or not 0 <= count <= len(example.values):
            raise ValueError("A Jagged has bad offsets: they must start at 0, and not pass the end of its ids.")
        if example.weights is not None and example.weights.shape != example.values.shape:
            raise ValueError(f"A Jagged has {len(example.values)} ids, but {len(example.weights)} weights.")
    starts = _starts(id_counts, like=examples[0].offsets)
    offsets = [example.offsets[:-1] + start for example, start in zip(examples, starts, strict=False)]
    values = [example.values[:count] for example, count in zip(examples, id_counts, strict=True)]
    weights = _collate_weights(examples, id_counts)
    return Jagged(torch.cat(values), torch.cat([*offsets, starts[-1:]]), weights)


def _collate_weights(examples: Sequence[Jagged], counts: Sequence[int]) -> Tensor | None:
    """Joins the per-id weights. An example without any, such as a sparse row of ones, has weights of 1."""
    like = next((example.weights for example in examples if example.weights is not None), None)
    if like is None:
        return None
    pairs = zip(examples, counts, strict=True)
    return torch.cat(
        [like.new_ones(count) if example.weights is None else example.weights[:count] for example, count in pairs]
    )


collate_with(Batch, _collate)
collate_with(Columns, _collate_columns)
collate_with(Jagged, _collate_jagged)
