"""The static part of a dense state: the shape of its pytree, what trains each leaf, and which leaves share a buffer."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from pure_embed_kernels.operators import ops
from pure_embed_kernels.operators.dense import DenseKernel, DenseLayout
from pure_embed_kernels.private_torch import pytree
from pure_embed_kernels.private_torch.modes import is_compiling
from pure_embed_kernels.private_torch.transforms import is_tracked
from pure_embed_kernels.rules.program import Program

from .._base.interning import Interned, Registry
from .._base.pytrees import PyTree
from .._optim.algorithm import Algorithm, Serving, Slot, Usage, as_data, is_user_schedule, schedule_as_data, title_of
from .._optim.tensor_optimizers import TensorAlgorithm, TensorSlot
from .._optim.trace_rules import changeable_algorithms, programs, with_trace, without_trace
from .rounding import HALF_DTYPES, noise_key, with_rounding

_MAX_FUSED_LEAVES = 16
_KERNEL_DTYPES = (torch.float32, torch.float64, *HALF_DTYPES)
_EXACT_OPERATIONS = ("add", "sub", "mul", "neg")

DenseUsage: TypeAlias = Usage | TensorAlgorithm  # a leaf that is `Serving` does not train
# The usage of a frozen leaf in a state that trains. `freeze` counts `part` from 0, so its usages differ from this.
NOT_TRAINED = Serving(part=-1)


class Leaf(NamedTuple):
    path: str
    shape: tuple[int, ...]
    dtype: torch.dtype


class Role(NamedTuple):
    usage: int  # an index into the spec's usages
    source: int  # the first leaf that this one is tied to, or else itself. Only sources are stored

    def __repr__(self) -> str:
        """Exported programs name a spec by a digest of this text, so it keeps the name that the first field had."""
        return f"Role(mode={self.usage}, source={self.source})"


class Bucket(NamedTuple):
    """Leaves of one usage and dtype, end to end as `[rows, width]`. A complex number is two real ones."""

    usage: DenseUsage
    rule: Program | None
    dtype: torch.dtype
    width: int  # 1, unless the rule treats a leaf's last axis as a row
    leaves: tuple[int, ...]
    rows: tuple[int, ...]  # how many rows each leaf has
    buffer_indices: tuple[tuple[int, int], ...]  # where the state's buffers hold its parameters, then its slots
    hyper_indices: tuple[int, ...]  # where its rule's hyperparameters are among the state's
    grad_indices: tuple[int, ...]  # where its leaves are among those that train
    kernel: DenseKernel | None  # for the CPU, if there is one for this rule and dtype

    @property
    def columns(self) -> int:
        return 2 * self.width if self.dtype.is_complex else self.width

    @property
    def compute_dtype(self) -> torch.dtype:
        return self.dtype if is_integer(self.dtype) else torch.promote_types(self.dtype.to_real(), torch.float32)

    def buffers_in(self, buffers: Sequence[Sequence[Tensor]]) -> list[Tensor]:
        return [buffers[outer][inner] for outer, inner in self.buffer_indices]

    def slot_shape_and_dtype(self, slot: Slot | TensorSlot) -> tuple[tuple[int, ...], torch.dtype]:
        if isinstance(slot, TensorSlot):
            return slot.shape, slot.dtype
        return (sum(self.rows), self.columns if slot.wide else 1), self.compute_dtype


def is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex)


def is_rowwise(usage: DenseUsage) -> bool:
    if isinstance(usage, Serving):
        return usage.rowwise
    if isinstance(usage, TensorAlgorithm):
        return False
    rule = programs(usage).rule
    assert rule is not None
    return rule.reduces or not all(slot.wide for slot in usage.slots)


class DenseSpec(Interned):
    def __init__(
        self,
        structure: pytree.TreeSpec,
        leaves: tuple[Leaf, ...],
        usages: tuple[DenseUsage, ...],
        roles: tuple[Role, ...],
    ) -> None:
        self.structure = structure
        self.leaves = leaves
        self.usages = usages
        self.roles = roles
        self.hyper = tuple(dict.fromkeys(name for usage in usages for name in usage.hyper))
        self.slots = tuple(dict.fromkeys(slot.name for usage in usages for slot in usage.slots))
        self.schedules = {index: usage.schedule for index, usage in enumerate(usages) if usage.schedule}
        # The usages that have a schedule of the user's.
        self.user_schedules = tuple(index for index, schedule in self.schedules.items() if is_user_schedule(schedule))
        # Whether `freeze` made it.
        self.is_frozen = all(isinstance(usage, Serving) and usage != NOT_TRAINED for usage in usages)
        self.changeable_rules = changeable_algorithms(usages)
        sources = [index for index, role in enumerate(roles) if role.source == index]
        self.trained = tuple(index for index in sources if not isinstance(self.usage_of(index), Serving))
        self.fixed = tuple(index for index in sources if isinstance(self.usage_of(index), Serving))
        self._index_of_source = {source: index for index, source in enumerate((*self.trained, *self.fixed))}
        # For each leaf, where its source is in a list of those that train and then the rest.
        self.leaf_indices = tuple(self._index_of_source[role.source] for role in roles)

        rowwise = [is_rowwise(usage) for usage in usages]
        leaves_by_bucket: dict[tuple[int, torch.dtype, int], list[int]] = {}
        for index in sources:
            leaf, usage = leaves[index], roles[index].usage
            width = max(leaf.shape[-1], 1) if rowwise[usage] and leaf.shape else 1
            leaves_by_bucket.setdefault((usage, leaf.dtype, width), []).append(index)
        self.buffer_counts = [0] * (1 + len(self.slots))  # for the parameters, and for each name of a slot
        self.buckets = [
            self._bucket(usages[usage], dtype, width, indices)
            for (usage, dtype, width), indices in leaves_by_bucket.items()
        ]
        # For each leaf with a `TensorAlgorithm`, the indices of its bucket, of its usage and of its gradient.
        self.tensor_rules = tuple(
            (bucket_index, roles[bucket.leaves[0]].usage, bucket.grad_indices[0])
            for bucket_index, bucket in enumerate(self.buckets)
            if isinstance(bucket.usage, TensorAlgorithm)
        )

    def _bucket(self, usage: DenseUsage, dtype: torch.dtype, width: int, leaves: list[int]) -> Bucket:
        rule = programs(usage).rule if isinstance(usage, Algorithm) else None
        if isinstance(usage, Algorithm) and rule is not None:
            _check_storable(self.leaves[leaves[0]], usage, rule)
        buffer_indices = []
        # A state's buffers are nested. The outer index is 0 for parameters, and then counts the names of slots.
        for outer in (0, *(1 + self.slots.index(slot.name) for slot in usage.slots)):
            buffer_indices.append((outer, self.buffer_counts[outer]))
            self.buffer_counts[outer] += 1
        rows = tuple(math.prod(self.leaves[leaf].shape) // width for leaf in leaves)
        return Bucket(
            usage,
            rule,
            dtype,
            width,
            leaves=tuple(leaves),
            rows=rows,
            buffer_indices=tuple(buffer_indices),
            hyper_indices=tuple(self.hyper.index(name) for name in usage.hyper),
            grad_indices=tuple(self._index_of_source[leaf] for leaf in leaves),
            kernel=_kernel_for(usage, rule, dtype, width, tuple(leaves), rows),
        )

    def usage_of(self, leaf: int) -> DenseUsage:
        return self.usages[self.roles[leaf].usage]

    @functools.cached_property
    def names(self) -> tuple[str, ...] | None:
        """The keys of the parameters if they are a flat dict, as a module's are. Such a dict is quick to rebuild."""
        tree = self.index_tree()
        is_flat = type(tree) is dict and all(type(key) is str and type(value) is int for key, value in tree.items())
        return tuple(tree) if is_flat else None

    def index_tree(self) -> PyTree:
        """Returns the pytree of the parameters, with each leaf replaced by its index."""
        return pytree.tree_unflatten(range(len(self.leaves)), self.structure)

    def description(self) -> tuple[Any, ...]:
        """Returns the arguments with which `intern_dense` makes this spec, in any process."""
        usages = tuple(usage if isinstance(usage, TensorAlgorithm) else without_trace(usage) for usage in self.usages)
        return self.index_tree(), self.leaves, usages, self.roles

    def __reduce__(self) -> tuple[Any, ...]:
        return intern_dense, self.description()

    def arrange_buffers(self, by_bucket: Sequence[Sequence[Tensor]]) -> tuple[tuple[Tensor, ...], ...]:
        """Returns a state's buffers, from the parameters and slots of each bucket."""
        nested: list[list[Tensor]] = [[] for _ in self.buffer_counts]
        for bucket, buffers in zip(self.buckets, by_bucket, strict=True):
            for (outer, _), buffer in zip(bucket.buffer_indices, buffers, strict=True):
                nested[outer].append(buffer)
        return tuple(map(tuple, nested))

    def new_buffers(self, device: torch.device, members: tuple[int, ...] = ()) -> tuple[tuple[Tensor, ...], ...]:
        """Allocates a state's buffers, and leaves them uninitialized."""
        by_bucket = []
        for bucket in self.buckets:
            params = (sum(bucket.rows), bucket.columns), bucket.dtype.to_real()
            slots = [bucket.slot_shape_and_dtype(slot) for slot in bucket.usage.slots]
            by_bucket.append(
                [torch.empty((*members, *shape), dtype=dtype, device=device) for shape, dtype in (params, *slots)]
            )
        return self.arrange_buffers(by_bucket)

    def flatten(self, bucket: Bucket, tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        """Joins a tensor for each of the bucket's leaves into one new real tensor."""
        flat = [tensor.reshape(-1) for tensor in tensors]
        # For `cat`, the compiler would write a loop for each leaf, and fill memory that it has yet to fault in.
        is_many = is_compiling() and len(flat) > _MAX_FUSED_LEAVES and {x.dtype for x in flat} == {dtype}
        joined = ops.pack([], flat)[0] if is_many and not is_tracked(flat) else torch.cat(flat)
        if bucket.dtype.is_complex:
            joined = torch.view_as_real(joined.to(torch.promote_types(joined.dtype, bucket.dtype)).resolve_conj())
        return joined.to(dtype).view(sum(bucket.rows), bucket.columns)

    def unflatten(self, bucket: Bucket, buffer: Tensor, wide: bool = True) -> dict[int, Tensor]:
        """Returns a view for each of the bucket's leaves, by the leaf's index."""
        if wide and bucket.dtype.is_complex:
            buffer = torch.view_as_complex(buffer.unflatten(-1, (bucket.width, 2)))
        *members, _, columns = buffer.shape
        pieces = buffer.flatten(-2).split_with_sizes([rows * columns for rows in bucket.rows], -1)
        views = {}
        for leaf, piece in zip(bucket.leaves, pieces, strict=True):
            shape = self.leaves[leaf].shape
            if not wide and 0 not in shape:
                shape = shape[:-1]
            if len(shape) == 1:
                views[leaf] = piece
            elif shape:
                # torch parses separate sizes much more quickly than a tuple of them.
                views[leaf] = piece.view(*members, *shape)
            else:
                views[leaf] = piece.squeeze(-1)
        return views

    def params_in(self, buffers: Sequence[Tensor]) -> dict[int, Tensor]:
        """Returns a view of each leaf that is a source, by its index."""
        views: dict[int, Tensor] = {}
        for bucket, buffer in zip(self.buckets, buffers, strict=True):
            views |= self.unflatten(bucket, buffer)
        return views

    def slots_in(self, buffers: Sequence[Sequence[Tensor]]) -> dict[str, dict[int, Tensor]]:
        """Returns the views of each slot, by its name and then by the index of each source that has it."""
        views: dict[str, dict[int, Tensor]] = {name: {} for name in self.slots}
        for bucket in self.buckets:
            slots: Sequence[Slot | TensorSlot] = bucket.usage.slots
            for slot, buffer in zip(slots, bucket.buffers_in(buffers)[1:], strict=True):
                if isinstance(slot, TensorSlot):
                    views[slot.name][bucket.leaves[0]] = buffer
                else:
                    views[slot.name] |= self.unflatten(bucket, buffer, slot.wide)
        return views


def _kernel_for(
    usage: DenseUsage, rule: Program | None, dtype: torch.dtype, width: int, leaves: Sequence[int], rows: Sequence[int]
) -> DenseKernel | None:
    if not isinstance(usage, Algorithm) or rule is None or "max_gradient" in usage.hyper or dtype not in _KERNEL_DTYPES:
        return None
    layout = DenseLayout(
        rule=with_rounding(rule, dtype),
        dtype=str(dtype).removeprefix("torch."),
        width=width,
        wide=[slot.wide for slot in usage.slots],
        hyper_count=len(usage.hyper),
        leaves=leaves,
        rows=rows,
        noise_key=noise_key(leaves[0]),
    )
    return DenseKernel(layout)


def _check_storable(leaf: Leaf, algorithm: Algorithm, rule: Program) -> None:
    nodes = (*rule.prelude.nodes, *rule.body.nodes)
    exact = all(node.op in _EXACT_OPERATIONS if node.args else node.value % 1 == 0 for node in nodes)
    if leaf.dtype == torch.bool or (is_integer(leaf.dtype) and (not exact or algorithm.schedule)):
        raise TypeError(
            f"Parameter {leaf.path} is {leaf.dtype}, which cannot store what {title_of(algorithm)} computes."
        )


DENSE_SPECS: Registry[DenseSpec] = Registry()


def intern_dense(
    params_tree: PyTree, leaves: tuple[Leaf, ...], usages: tuple[DenseUsage, ...], roles: tuple[Role, ...] | None = None
) -> DenseSpec:
    """Returns the one spec for this description. `params_tree` is any pytree of the parameters' structure.

    Without `roles`, no leaves are tied, and all have the one usage. Only one source may have a `TensorAlgorithm`.
    """
    structure = pytree.tree_structure(params_tree)
    roles = roles or tuple(Role(usage=0, source=index) for index in range(len(leaves)))
    traced = tuple(usage if isinstance(usage, TensorAlgorithm) else with_trace(usage) for usage in usages)
    return DENSE_SPECS.intern(
        identity=(structure, leaves, traced, roles),
        data=(structure, leaves, [_as_data(usage) for usage in traced], roles, len(changeable_algorithms(traced))),
        make=lambda: DenseSpec(structure, leaves, traced, roles),
    )


def _as_data(usage: DenseUsage) -> object:
    if isinstance(usage, TensorAlgorithm):
        return usage.name, usage.hyper, usage.slots, schedule_as_data(usage.schedule)
    return as_data(usage)
