"""The static part of a dense state: the shape of its pytree, what trains each leaf, and which leaves share a buffer."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from pure_embed_kernels import ops
from pure_embed_kernels.dense import DenseKernel, DenseLayout
from pure_embed_kernels.rules.program import Program
from pure_embed_kernels.torch_private import is_tracked, pytree

from .._base.interning import Interned, Registry
from .._base.tree import PyTree
from .._optim.method import Method, Mode, Serving, Slot, as_data, is_users, schedule_as_data, title_of
from .._optim.tracing import changeable, programs, with_trace, without_trace
from .._optim.whole import TensorMethod, TensorSlot
from .rounding import HALF_DTYPES, noise_key, with_rounding

_FUSED_LEAVES = 16
_KERNEL_DTYPES = (torch.float32, torch.float64, *HALF_DTYPES)
_EXACT_OPERATIONS = ("add", "sub", "mul", "neg")

DenseMode: TypeAlias = Mode | TensorMethod  # a leaf that is `Serving` does not train
NOT_TRAINED = Serving(part=-1)  # of a frozen leaf in a state that trains. `freeze` numbers its parts from 0


class Leaf(NamedTuple):
    path: str
    shape: tuple[int, ...]
    dtype: torch.dtype


class Role(NamedTuple):
    mode: int  # which of the spec's
    source: int  # the first leaf that this one is tied to, or else itself. Only sources are stored


class Bucket(NamedTuple):
    """Leaves of one mode and dtype, end to end as `[rows, width]`. A complex number is two real ones."""

    mode: DenseMode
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


def is_rowwise(mode: DenseMode) -> bool:
    if isinstance(mode, Serving):
        return mode.rowwise
    if isinstance(mode, TensorMethod):
        return False
    rule = programs(mode).rule
    assert rule is not None
    return rule.reduces or not all(slot.wide for slot in mode.slots)


class DenseSpec(Interned):
    def __init__(
        self,
        structure: pytree.TreeSpec,
        leaves: tuple[Leaf, ...],
        modes: tuple[DenseMode, ...],
        roles: tuple[Role, ...],
    ) -> None:
        self.structure = structure
        self.leaves = leaves
        self.modes = modes
        self.roles = roles
        self.hyper = tuple(dict.fromkeys(name for mode in modes for name in mode.hyper))
        self.slots = tuple(dict.fromkeys(slot.name for mode in modes for slot in mode.slots))
        self.schedules = {index: mode.schedule for index, mode in enumerate(modes) if mode.schedule}
        # The modes that have a schedule of the user's.
        self.own_schedules = tuple(index for index, schedule in self.schedules.items() if is_users(schedule))
        # Whether `freeze` made it.
        self.is_frozen = all(isinstance(mode, Serving) and mode != NOT_TRAINED for mode in modes)
        self.changeable_rules = changeable(modes)
        sources = [index for index, role in enumerate(roles) if role.source == index]
        self.trained = tuple(index for index in sources if not isinstance(self.mode_of(index), Serving))
        self.fixed = tuple(index for index in sources if isinstance(self.mode_of(index), Serving))
        self._listed_at = {source: place for place, source in enumerate((*self.trained, *self.fixed))}
        # For each leaf, where its source is in a list of those that train and then the rest.
        self.leaf_places = tuple(self._listed_at[role.source] for role in roles)

        rowwise = [is_rowwise(mode) for mode in modes]
        alike: dict[tuple[int, torch.dtype, int], list[int]] = {}
        for index in sources:
            leaf, mode = leaves[index], roles[index].mode
            width = max(leaf.shape[-1], 1) if rowwise[mode] and leaf.shape else 1
            alike.setdefault((mode, leaf.dtype, width), []).append(index)
        self.buffer_counts = [0] * (1 + len(self.slots))  # for the parameters, and for each name of a slot
        self.buckets = [self._bucket(modes[mode], dtype, width, own) for (mode, dtype, width), own in alike.items()]
        # For each leaf that a rule takes whole: its bucket, its mode, and its place among those that train.
        self.whole_rules = tuple(
            (number, roles[bucket.leaves[0]].mode, bucket.grad_places[0])
            for number, bucket in enumerate(self.buckets)
            if isinstance(bucket.mode, TensorMethod)
        )

    def _bucket(self, mode: DenseMode, dtype: torch.dtype, width: int, own: list[int]) -> Bucket:
        rule = programs(mode).rule if isinstance(mode, Method) else None
        if isinstance(mode, Method) and rule is not None:
            _check_storable(self.leaves[own[0]], mode, rule)
        places = []
        for kind in (0, *(1 + self.slots.index(slot.name) for slot in mode.slots)):
            places.append((kind, self.buffer_counts[kind]))
            self.buffer_counts[kind] += 1
        rows = tuple(math.prod(self.leaves[i].shape) // width for i in own)
        return Bucket(
            mode,
            rule,
            dtype,
            width,
            leaves=tuple(own),
            rows=rows,
            places=tuple(places),
            hyper_places=tuple(map(self.hyper.index, mode.hyper)),
            grad_places=tuple(self._listed_at[leaf] for leaf in own),
            kernel=_kernel_for(mode, rule, dtype, width, tuple(own), rows),
        )

    def mode_of(self, leaf: int) -> DenseMode:
        return self.modes[self.roles[leaf].mode]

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
        modes = tuple(mode if isinstance(mode, TensorMethod) else without_trace(mode) for mode in self.modes)
        return self.skeleton(), self.leaves, modes, self.roles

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
            slots = map(bucket.slot_form, bucket.mode.slots)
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
            slots: Sequence[Slot | TensorSlot] = bucket.mode.slots
            for slot, buffer in zip(slots, bucket.buffers_in(buffers)[1:], strict=True):
                if isinstance(slot, TensorSlot):
                    found[slot.name][bucket.leaves[0]] = buffer
                else:
                    found[slot.name] |= self.unflatten(bucket, buffer, slot.wide)
        return found


def _kernel_for(
    mode: DenseMode, rule: Program | None, dtype: torch.dtype, width: int, leaves: Sequence[int], rows: Sequence[int]
) -> DenseKernel | None:
    if not isinstance(mode, Method) or rule is None or "max_gradient" in mode.hyper or dtype not in _KERNEL_DTYPES:
        return None
    layout = DenseLayout(
        rule=with_rounding(rule, dtype),
        dtype=str(dtype).removeprefix("torch."),
        width=width,
        wide=[slot.wide for slot in mode.slots],
        hyper_count=len(mode.hyper),
        leaves=leaves,
        rows=rows,
        noise_key=noise_key(leaves[0]),
    )
    return DenseKernel(layout)


def _check_storable(leaf: Leaf, method: Method, rule: Program) -> None:
    nodes = (*rule.prelude.nodes, *rule.body.nodes)
    exact = all(node.op in _EXACT_OPERATIONS if node.args else node.value % 1 == 0 for node in nodes)
    if leaf.dtype == torch.bool or (is_integer(leaf.dtype) and (not exact or method.schedule)):
        raise TypeError(f"Parameter {leaf.path} is {leaf.dtype}, which cannot store what {title_of(method)} computes.")


DENSE_SPECS: Registry[DenseSpec] = Registry()


def intern_dense(
    skeleton: PyTree, leaves: tuple[Leaf, ...], modes: tuple[DenseMode, ...], roles: tuple[Role, ...] | None = None
) -> DenseSpec:
    """The one spec for this description. `skeleton` is any pytree of the parameters' structure.

    Without `roles`, no leaves are tied, and the one mode is for all. A `TensorMethod` must be the mode of one source.
    """
    structure = pytree.tree_structure(skeleton)
    chosen = roles or tuple(Role(mode=0, source=index) for index in range(len(leaves)))
    traced = tuple(mode if isinstance(mode, TensorMethod) else with_trace(mode) for mode in modes)
    return DENSE_SPECS.intern(
        identity=(structure, leaves, traced, chosen),
        data=(structure, leaves, list(map(_as_data, traced)), chosen, len(changeable(traced))),
        make=lambda: DenseSpec(structure, leaves, traced, chosen),
    )


def _as_data(mode: DenseMode) -> object:
    if isinstance(mode, TensorMethod):
        return mode.name, mode.hyper, mode.slots, schedule_as_data(mode.schedule)
    return as_data(mode)
