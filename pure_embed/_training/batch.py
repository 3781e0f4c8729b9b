"""What a step takes beside the state, and how a `DataLoader` joins single examples into one."""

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
from pure_embed_kernels.private_torch.modules import collate_with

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

    __iter__ = None  # or `fit` would take one batch for many

    def __post_init__(self) -> None:
        if not is_dynamo_compiling():
            ids = with_tensors(self.ids)
            object.__setattr__(self, "ids", dict(ids) if type(ids) is dict else ids)
            object.__setattr__(self, "inputs", _as_inputs(self.inputs))

    def __len__(self) -> int:
        counts = {path: _count(part) for path, part in self._parts().items()}
        first = next(iter(counts), "")
        for path, count in counts.items():
            if count != counts[first]:
                raise ValueError(f"In this batch, {first} has {counts[first]:,} examples, but {path} has {count:,}.")
        return counts.get(first, 0)

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, selection: Selection) -> Batch:
        """A list of Python values has one for each example. Other such values, and tensors of no axes, are for all."""
        chosen = selected(selection, len(self), torch.device("cpu"))
        return pytree.tree_map(lambda part: _picked(part, chosen), self, is_leaf=_is_whole)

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
        for each in given:
            if not isinstance(each, Batch):
                raise TypeError(f"Batch.concatenate takes batches, not {described(each)}.")
        # Without examples, a part has no dtype or length of bag to go by.
        numbered = {number: each for number, each in enumerate(given) if len(each)} or {0: given[0]}
        found = {number: _leaves_by_path(each) for number, each in numbered.items()}
        first = next(iter(numbered))
        for number, leaves in found.items():
            if unshared := leaves.keys() ^ found[first].keys():
                raise ValueError(f"Of batches {first} and {number}, only one has {min(unshared)}.")
            if getattr(given[number].ids, "names", None) != getattr(given[first].ids, "names", None):
                raise ValueError("The Columns of all batches must have the same names, in the same order.")
        joined = [_end_to_end(path, [leaves[path] for leaves in found.values()]) for path in found[first]]
        return pytree.tree_unflatten(joined, pytree.tree_structure(given[first], is_leaf=_is_whole))

    def _parts(self) -> dict[str, Any]:
        if not isinstance(self.ids, Mapping | Columns):
            raise TypeError(
                f"A batch has a length and can be sliced if its ids are a dict or Columns, not {described(self.ids)}."
            )
        return {path: part for path, part in _leaves_by_path(self).items() if _has_examples(part)}


def _leaves_by_path(batch: Batch) -> dict[str, Any]:
    found = pytree.tree_leaves_with_path(batch, is_leaf=_is_whole)
    return {pytree.keystr(path).lstrip("."): part for path, part in found}


def _as_inputs(given: Any) -> PyTree:
    """Returns them in new lists and dicts, as the caller may fill the same ones again for the next batch."""
    kind = type(given)
    if kind is Tensor:
        return given
    if kind is dict:
        return {key: _as_inputs(value) for key, value in given.items()}
    if kind is tuple:
        return tuple(map(_as_inputs, given))
    if kind in (list, range, array.array, collections.deque):
        return list(map(_as_inputs, given))
    if not isinstance(given, dict) and not pytree.tree_any(_is_foreign, given):
        return given
    return pytree.tree_map_only(_is_foreign, _copied, given)


def _is_foreign(part: object) -> bool:
    return is_array(part) or is_sparse_matrix(part)


def _copied(part: object) -> object:
    return as_tensor(part, "A batch's inputs") if holds_numbers(part) else copy.deepcopy(part)


def _is_whole(part: object) -> bool:
    return isinstance(part, Jagged) or _is_a_list_of_values(part)


def _is_a_list_of_values(part: object) -> bool:
    if type(part) is not list or not part:
        return False
    return all(leaf is None or np.isscalar(leaf) for leaf in pytree.tree_leaves(part))


def _has_examples(part: object) -> bool:
    return _is_whole(part) or is_array(part) or is_sparse_matrix(part) or (isinstance(part, Tensor) and part.dim() > 0)


def _count(part: Any) -> int:
    return part.shape[0] if is_sparse_matrix(part) else len(part)


def _picked(part: Any, chosen: int | slice | Tensor) -> object:
    if not _has_examples(part):
        return part
    if isinstance(part, Tensor | Jagged):
        return part[chosen]
    if isinstance(part, list):
        return [part[place] for place in chosen.tolist()] if isinstance(chosen, Tensor) else part[chosen]
    places = chosen.numpy() if isinstance(chosen, Tensor) else chosen
    if is_sparse_matrix(part):
        return part.tocsr()[places]
    if is_data_frame(part) and library_of(part) == "pandas":
        return part.iloc[places]
    return np.asarray(part)[places]  # it is of text or the like, which is no tensor


def _end_to_end(path: str, parts: Sequence[Any]) -> object:
    first = parts[0]
    if not any(map(_has_examples, parts)):
        return _common_value(path, parts)
    is_of_a_feature = path.startswith("ids[") and all(isinstance(part, Tensor | Jagged) for part in parts)
    if is_of_a_feature and len({part.shape[1:] if isinstance(part, Tensor) else None for part in parts}) > 1:
        return _end_to_end(path, [_as_jagged(path, part) for part in parts])
    for part in parts:
        if _form_of(part) != _form_of(first):
            raise ValueError(f"One batch has {described(first)} as {path}, but another has {described(part)}.")
    if isinstance(first, Tensor) and first.layout not in (torch.strided, torch.sparse_coo):
        raise TypeError(f"torch cannot join the batches' {path}, which is {first.layout}. Use COO, or SciPy's CSR.")
    if isinstance(first, Tensor):
        return torch.cat(list(parts))
    if isinstance(first, Jagged):
        return _collate_jagged(parts)
    if isinstance(first, list):
        return [value for part in parts for value in part]
    if is_sparse_matrix(first):
        return sys.modules["scipy.sparse"].vstack(parts, format="csr")
    if is_data_frame(first) and library_of(first) == "pandas":
        return sys.modules["pandas"].concat(parts)
    return np.concatenate(list(map(np.asarray, parts)))


def _form_of(part: Any) -> object:
    """Parts of one form can be joined without a change to any value."""
    if not _has_examples(part):
        return None
    if isinstance(part, Tensor):
        return Tensor, part.shape[1:], part.is_floating_point(), part.device, part.layout
    if isinstance(part, Jagged | list):
        return type(part)
    return is_sparse_matrix(part), column_names(part) if is_data_frame(part) else np.shape(part)[1:]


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
    # An empty tuple would otherwise be of floats.
    bags = [torch.as_tensor(each, dtype=torch.int64 if _is_empty_list(each) else None) for each in examples]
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
    """The bags of one example after those of another."""
    used = [int(example.offsets[-1]) for example in examples]
    for example, count in zip(examples, used, strict=True):  # as joining would hide these faults from the lookup
        if example.offsets[0] != 0 or not 0 <= count <= len(example.values):
            raise ValueError("A Jagged has bad offsets: they must start at 0, and not pass the end of its ids.")
        if example.weights is not None and example.weights.shape != example.values.shape:
            raise ValueError(f"A Jagged has {len(example.values)} ids, but {len(example.weights)} weights.")
    starts = _starts(used, like=examples[0].offsets)
    offsets = [example.offsets[:-1] + start for example, start in zip(examples, starts, strict=False)]
    values = [example.values[:count] for example, count in zip(examples, used, strict=True)]
    weights = _collate_weights(examples, used)
    return Jagged(torch.cat(values), torch.cat([*offsets, starts[-1:]]), weights)


def _collate_weights(examples: Sequence[Jagged], counts: Sequence[int]) -> Tensor | None:
    """An example without weights, such as a sparse row of ones, has weights of 1."""
    like = next((each.weights for each in examples if each.weights is not None), None)
    if like is None:
        return None
    pairs = zip(examples, counts, strict=True)
    return torch.cat([like.new_ones(count) if each.weights is None else each.weights[:count] for each, count in pairs])


collate_with(Batch, _collate)
collate_with(Columns, _collate_columns)
collate_with(Jagged, _collate_jagged)
