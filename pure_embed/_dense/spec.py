"""The static part of a dense state: the shape of its pytree, and which leaves share a flat buffer."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pure_embed_kernels import ops
from pure_embed_kernels.torch_private import is_tracked, pytree

from .._base.interning import interned
from .._optim.method import Mode, Serving, programs, title_of

_FUSED_LEAVES = 16
_EXACT_OPERATIONS = ("add", "sub", "mul", "neg")


class Leaf(NamedTuple):
    path: str
    shape: tuple[int, ...]
    dtype: torch.dtype


class Bucket(NamedTuple):
    """Leaves of one dtype, end to end as `[rows, width]`. A complex number is two real ones."""

    dtype: torch.dtype
    width: int  # 1, unless the rule treats a leaf's last axis as a row
    leaves: tuple[int, ...]
    rows: tuple[int, ...]  # of each leaf

    @property
    def columns(self) -> int:
        return 2 * self.width if self.dtype.is_complex else self.width

    @property
    def compute_dtype(self) -> torch.dtype:
        return self.dtype if is_integer(self.dtype) else torch.promote_types(self.dtype.to_real(), torch.float32)


def is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex)


class DenseSpec:
    def __init__(self, key: str, structure: pytree.TreeSpec, leaves: tuple[Leaf, ...], mode: Mode) -> None:
        self.key = key
        self.structure = structure
        self.leaves = leaves
        self.mode = mode
        self.rule = rule = programs(mode)[1]
        reduces = mode.rowwise if isinstance(mode, Serving) else rule is not None and rule.reduces
        self.is_rowwise = rowwise = reduces or not all(slot.wide for slot in mode.slots)
        members: dict[tuple[torch.dtype, int], list[int]] = {}
        for index, leaf in enumerate(leaves):
            self._check_storable(leaf)
            members.setdefault((leaf.dtype, max(leaf.shape[-1], 1) if rowwise and leaf.shape else 1), []).append(index)
        self.buckets = [
            Bucket(dtype, width, tuple(own), tuple(math.prod(leaves[i].shape) // width for i in own))
            for (dtype, width), own in members.items()
        ]

    def _check_storable(self, leaf: Leaf) -> None:
        if self.rule is None:
            return
        nodes = (*self.rule.prelude.nodes, *self.rule.body.nodes)
        exact = all(node.op in _EXACT_OPERATIONS if node.args else node.value % 1 == 0 for node in nodes)
        if leaf.dtype == torch.bool or (is_integer(leaf.dtype) and (not exact or self.mode.schedule)):
            raise TypeError(
                f"Parameter {leaf.path} is {leaf.dtype}, which cannot store what {title_of(self.mode)} computes."
            )

    def skeleton(self) -> Any:
        """The pytree of the parameters, with each leaf's number in its place."""
        return pytree.tree_unflatten(range(len(self.leaves)), self.structure)

    def new_buffers(self, device: torch.device, members: tuple[int, ...] = ()) -> tuple[tuple[Tensor, ...], ...]:
        """Unfilled: those of the parameters, and then those of each slot."""

        def new(bucket: Bucket, wide: bool, dtype: torch.dtype) -> Tensor:
            return torch.empty((*members, sum(bucket.rows), bucket.columns if wide else 1), dtype=dtype, device=device)

        slots = (tuple(new(each, slot.wide, each.compute_dtype) for each in self.buckets) for slot in self.mode.slots)
        return tuple(new(bucket, True, bucket.dtype.to_real()) for bucket in self.buckets), *slots

    def flatten(self, bucket: Bucket, leaves: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        """The bucket's share of `leaves`, as one new real tensor."""
        flat = [leaves[i].reshape(-1) for i in bucket.leaves]
        # The compiler would write a loop for each leaf, and fill memory that it has yet to fault in.
        is_many = torch.compiler.is_compiling() and len(flat) > _FUSED_LEAVES and {x.dtype for x in flat} == {dtype}
        joined = ops.pack([], flat)[0] if is_many and not is_tracked(flat) else torch.cat(flat)
        if bucket.dtype.is_complex:
            joined = torch.view_as_real(joined.to(torch.promote_types(joined.dtype, bucket.dtype)).resolve_conj())
        return joined.to(dtype).view(sum(bucket.rows), bucket.columns)

    def unflatten(self, buffers: Sequence[Tensor], wide: bool = True) -> list[Tensor]:
        """A view for each leaf, from one buffer of each bucket."""
        found = {}
        for bucket, buffer in zip(self.buckets, buffers, strict=True):
            members = buffer.shape[:-2]
            if wide and bucket.dtype.is_complex:
                buffer = torch.view_as_complex(buffer.unflatten(-1, (bucket.width, 2)))
            for i, piece in zip(bucket.leaves, buffer.split_with_sizes(bucket.rows, -2), strict=True):
                shape = self.leaves[i].shape
                found[i] = piece.view((*members, *(shape if wide or 0 in shape else shape[:-1])))
        return [found[i] for i in range(len(self.leaves))]


DENSE_SPECS: dict[str, DenseSpec] = {}


def intern_dense(skeleton: Any, leaves: tuple[Leaf, ...], mode: Mode) -> DenseSpec:
    """The one spec for this description. `skeleton` is any pytree of the parameters' structure."""
    structure = pytree.tree_structure(skeleton)
    return interned(DENSE_SPECS, (structure, leaves, mode), lambda key: DenseSpec(key, structure, leaves, mode))
