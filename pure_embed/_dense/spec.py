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
from pure_embed_kernels.private_torch.transforms import is_tracked
from pure_embed_kernels.rules.program import Program

from .._base.interning import Interned, Registry
from .._base.pytrees import PyTree
from .._optim.algorithm import Algorithm, Serving, Slot, Usage, as_data, is_users, schedule_as_data, title_of
from .._optim.tensor_optimizers import TensorAlgorithm, TensorSlot
from .._optim.trace_rules import changeable, programs, with_trace, without_trace
from .rounding import HALF_DTYPES, noise_key, with_rounding

_FUSED_LEAVES = 16
_KERNEL_DTYPES = (torch.float32, torch.float64, *HALF_DTYPES)
_EXACT_OPERATIONS = ("add", "sub", "mul", "neg")

DenseUsage: TypeAlias = Usage | TensorAlgorithm  # a leaf that is `Serving` does not train
NOT_TRAINED = Serving(part=-1)  # of a frozen leaf in a state that trains. `freeze` numbers its parts from 0


class Leaf(NamedTuple):
    path: str
    shape: tuple[int, ...]
    dtype: torch.dtype


class Role(NamedTuple):
    usage: int  # which of the spec's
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
    rows: tuple[int, ...]  # of each leaf
    places: tuple[tuple[int, int], ...]  # of its parameters and then its slots, in the state's buffers
    hyper_places: tuple[int, ...]  # of its rule's hyperparameters, among the state's
    grad_places: tuple[int, ...]  # of its leaves, among those that train
    kernel: DenseKernel | None  # for the CPU, if there is one for this rule and dtype

    @property
    def columns(self) -> int:
        return 2 * self.width if self.dtype.is_complex else self.width

    @property
    def compute_dtype(self) -> torch.dtype:
        return self.dtype if is_integer(self.dtype) else torch.promote_types(self.dtype.to_real(), torch.float32)

    def buffers_in(self, buffers: Sequence[Sequence[Tensor]]) -> list[Tensor]:
        return [buffers[kind][index] for kind, index in self.places]

    def slot_form(self, slot: Slot | TensorSlot) -> tuple[tuple[int, ...], torch.dtype]:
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
        self.user_schedules = tuple(index for index, schedule in self.schedules.items() if is_users(schedule))
        # Whether `freeze` made it.
        self.is_frozen = all(isinstance(usage, Serving) and usage != NOT_TRAINED for usage in usages)
        self.changeable_rules = changeable(usages)
        sources = [index for index, role in enumerate(roles) if role.source == index]
        self.trained = tuple(index for index in sources if not isinstance(self.usage_of(index), Serving))
        self.fixed = tuple(index for index in sources if isinstance(self.usage_of(index), Serving))
        self._listed_at = {source: place for place, source in enumerate((*self.trained, *self.fixed))}
        # For each leaf, where its source is in a list of those that train and then the rest.
        self.leaf_places = tuple(self._listed_at[role.source] for role in roles)

        rowwise = [is_rowwise(usage) for usage in usages]
        alike: dict[tuple[int, torch.dtype, int], list[int]] = {}
        for index in sources:
            leaf, usage = leaves[index], roles[index].usage
            width = max(leaf.shape[-1], 1) if rowwise[usage] and leaf.shape else 1
            alike.setdefault((usage, leaf.dtype, width), []).append(index)
        self.buffer_counts = [0] * (1 + len(self.slots))  # for the parameters, and for each name of a slot
        self.buckets = [self._bucket(usages[usage], dtype, width, own) for (usage, dtype, width), own in alike.items()]
        # For each leaf that a rule takes whole: its bucket, its usage, and its place among those that train.
        self.whole_rules = tuple(
            (number, roles[bucket.leaves[0]].usage, bucket.grad_places[0])
            for number, bucket in enumerate(self.buckets)
            if isinstance(bucket.usage, TensorAlgorithm)
        )

    def _bucket(self, usage: DenseUsage, dtype: torch.dtype, width: int, own: list[int]) -> Bucket:
        rule = programs(usage).rule if isinstance(usage, Algorithm) else None
        if isinstance(usage, Algorithm) and rule is not None:
            _check_storable(self.leaves[own[0]], usage, rule)
        places = []
        for kind in (0, *(1 + self.slots.index(slot.name) for slot in usage.slots)):
            places.append((kind, self.buffer_counts[kind]))
            self.buffer_counts[kind] += 1
        rows = tuple(math.prod(self.leaves[i].shape) // width for i in own)
        return Bucket(
            usage,
            rule,
            dtype,
            width,
            leaves=tuple(own),
            rows=rows,
            places=tuple(places),
            hyper_places=tuple(map(self.hyper.index, usage.hyper)),
            grad_places=tuple(self._listed_at[leaf] for leaf in own),
            kernel=_kernel_for(usage, rule, dtype, width, tuple(own), rows),
        )

    def usage_of(self, leaf: int) -> DenseUsage:
        return self.usages[self.roles[leaf].usage]

    @functools.cached_property
    def names(self) -> tuple[str, ...] | None:
        """The keys of the parameters if they are a flat dict, as a module's are. That is quick to build."""
        skeleton = self.skeleton()
        is_flat = type(skeleton) is dict and all(type(k) is str and type(v) is int for k, v in skeleton.items())
        return tuple(skeleton) if is_flat else None

    def skeleton(self) -> PyTree:
        """The pytree of the parameters, with each leaf's number in its place."""
        return pytree.tree_unflatten(range(len(self.leaves)), self.structure)

    def description(self) -> tuple[Any, ...]:
        """What `intern_dense` takes to make this spec, in any process."""
        usages = tuple(usage if isinstance(usage, TensorAlgorithm) else without_trace(usage) for usage in self.usages)
        return self.skeleton(), self.leaves, usages, self.roles

    def __reduce__(self) -> tuple[Any, ...]:
        return intern_dense, self.description()

    def arranged(self, by_bucket: Sequence[Sequence[Tensor]]) -> tuple[tuple[Tensor, ...], ...]:
        """A state's buffers, from the parameters and slots of each bucket."""
        kinds: list[list[Tensor]] = [[] for _ in self.buffer_counts]
        for bucket, buffers in zip(self.buckets, by_bucket, strict=True):
            for (kind, _), buffer in zip(bucket.places, buffers, strict=True):
                kinds[kind].append(buffer)
        return tuple(map(tuple, kinds))

    def new_buffers(self, device: torch.device, members: tuple[int, ...] = ()) -> tuple[tuple[Tensor, ...], ...]:
        """Unfilled."""
        by_bucket = []
        for bucket in self.buckets:
            forms = [((sum(bucket.rows), bucket.columns), bucket.dtype.to_real())]
            slots = map(bucket.slot_form, bucket.usage.slots)
            by_bucket.append([torch.empty((*members, *s), dtype=dtype, device=device) for s, dtype in (*forms, *slots)])
        return self.arranged(by_bucket)

    def flatten(self, bucket: Bucket, own: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        """A tensor for each of the bucket's leaves, as one new real tensor."""
        flat = [tensor.reshape(-1) for tensor in own]
        # The compiler would write a loop for each leaf, and fill memory that it has yet to fault in.
        is_many = torch.compiler.is_compiling() and len(flat) > _FUSED_LEAVES and {x.dtype for x in flat} == {dtype}
        joined = ops.pack([], flat)[0] if is_many and not is_tracked(flat) else torch.cat(flat)
        if bucket.dtype.is_complex:
            joined = torch.view_as_real(joined.to(torch.promote_types(joined.dtype, bucket.dtype)).resolve_conj())
        return joined.to(dtype).view(sum(bucket.rows), bucket.columns)

    def unflatten(self, bucket: Bucket, buffer: Tensor, wide: bool = True) -> dict[int, Tensor]:
        """A view for each of the bucket's leaves, by number."""
        if wide and bucket.dtype.is_complex:
            buffer = torch.view_as_complex(buffer.unflatten(-1, (bucket.width, 2)))
        *members, _, columns = buffer.shape
        pieces = buffer.flatten(-2).split_with_sizes([rows * columns for rows in bucket.rows], -1)
        found = {}
        for leaf, piece in zip(bucket.leaves, pieces, strict=True):
            shape = self.leaves[leaf].shape
            if not wide and 0 not in shape:
                shape = shape[:-1]
            if len(shape) == 1:
                found[leaf] = piece
            elif shape:
                # torch parses separate sizes much more quickly than a tuple of them.
                found[leaf] = piece.view(*members, *shape)
            else:
                found[leaf] = piece.squeeze(-1)
        return found

    def params_in(self, buffers: Sequence[Tensor]) -> dict[int, Tensor]:
        """A view of each leaf that is a source, by number."""
        found: dict[int, Tensor] = {}
        for bucket, buffer in zip(self.buckets, buffers, strict=True):
            found |= self.unflatten(bucket, buffer)
        return found

    def slots_in(self, buffers: Sequence[Sequence[Tensor]]) -> dict[str, dict[int, Tensor]]:
        """For each name of a slot, a view for each source that has it."""
        found: dict[str, dict[int, Tensor]] = {name: {} for name in self.slots}
        for bucket in self.buckets:
            slots: Sequence[Slot | TensorSlot] = bucket.usage.slots
            for slot, buffer in zip(slots, bucket.buffers_in(buffers)[1:], strict=True):
                if isinstance(slot, TensorSlot):
                    found[slot.name][bucket.leaves[0]] = buffer
                else:
                    found[slot.name] |= self.unflatten(bucket, buffer, slot.wide)
        return found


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
    skeleton: PyTree, leaves: tuple[Leaf, ...], usages: tuple[DenseUsage, ...], roles: tuple[Role, ...] | None = None
) -> DenseSpec:
    """The one spec for this description. `skeleton` is any pytree of the parameters' structure.

    Without `roles`, no leaves are tied, and all have the one usage. Only one source may have a `TensorAlgorithm`.
    """
    structure = pytree.tree_structure(skeleton)
    chosen = roles or tuple(Role(usage=0, source=index) for index in range(len(leaves)))
    traced = tuple(usage if isinstance(usage, TensorAlgorithm) else with_trace(usage) for usage in usages)
    return DENSE_SPECS.intern(
        identity=(structure, leaves, traced, chosen),
        data=(structure, leaves, list(map(_as_data, traced)), chosen, len(changeable(traced))),
        make=lambda: DenseSpec(structure, leaves, traced, chosen),
    )


def _as_data(usage: DenseUsage) -> object:
    if isinstance(usage, TensorAlgorithm):
        return usage.name, usage.hyper, usage.slots, schedule_as_data(usage.schedule)
    return as_data(usage)
