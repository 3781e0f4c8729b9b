"""Builds the state that a loss gets: with variables for what trains, new containers, and tensors it cannot change."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from pure_embed_kernels.private_torch import pytree
from pure_embed_kernels.private_torch.modes import is_compiling
from pure_embed_kernels.private_torch.transforms import is_plain_eager

from .._base.pytrees import PyTree
from .._base.tracing import static
from .._dense.spec import DENSE_SPECS
from .._dense.state import Dense, assembled, trained_and_fixed
from .._purity.protection import CopiedViews, Private, Protected, Protection, copy_of, is_cheap_to_copy, new_protection
from .._random.redirect_torch import DrawingFrom
from .lookup_tape import Tape, variables
from .train_state import TrainState

_BASE_FIELDS = "embeddings", "dense", "extra"


@dataclass(frozen=True)
class WithExtra:
    result: object
    extra: PyTree


def with_extra(result: object, extra: PyTree) -> WithExtra:
    """What a loss returns in order to change the state's `extra`.

    Args:
        result: What the loss would return otherwise.
        extra: The next state's. It has the structure, shapes and dtypes of the one that the loss was given.

    Returns:
        A value that only `make_step` and `value_and_grad` read.

    Example:
        >>> def loss_fn(params, rows, inputs, extra):
        ...     return pe.with_extra(rows["f"].sum() / extra, 0.5 * extra)
        >>> emb = pe.init({"t": pe.Table(9, 4)}, {"f": pe.Feature("t")}, pe.sgd())
        >>> state = pe.TrainState(emb, extra=torch.tensor(8.0))
        >>> pe.make_step(loss_fn)(state, pe.Batch({"f": torch.tensor([1])}))[0].extra
        tensor(4.)
    """
    return WithExtra(result, extra)


@dataclass(frozen=True, eq=False, repr=False)
class TapedDense(Dense):
    """What a loss gets in place of a `Dense`."""

    _tape: LossTape

    @property
    def params(self) -> PyTree:
        return self._tape.params()

    @property
    def slots(self) -> dict[str, PyTree]:
        return self._tape.protection.protected_tree(self._tape.dense.slots, "slots")


class KeptValue(NamedTuple):
    """What a split module's `forward` has left in an attribute of its copy, where the loss cannot read it."""

    path: str
    value: Any


class LossTape(Tape):
    """A `Tape` that also holds the loss's dense parameters and `extra`, and what its split modules have done."""

    dense: Any  # the state's `Dense`, or None
    has_new_extra = False

    def __init__(self, state: TrainState, micro_batch: int, extra: PyTree, drawing: DrawingFrom) -> None:
        super().__init__(state.embeddings, new_protection(drawing))
        self.given = state
        self.dense = state.dense
        self.micro_batch = micro_batch
        self.extra = extra  # the latest, which each loss and each call of a split module may replace
        self.handed_extra = extra  # the containers that the loss was given, which it may change
        self.as_handed = extra  # what those held when it got them
        self.trained: list[Tensor] = []  # a variable for each dense parameter that trains
        self.parameters: list[Protected] = []  # what the loss gets for those, and then for the frozen ones
        if state.dense is not None:
            self.trained, self.parameters = protected_parameters(self.protection, state.dense, variables)
        self.protection.used = {}
        self.aliases: dict[Hashable, Protected] = {}  # what stands in for each tensor of a split module
        self.stale: dict[Hashable, Protected] = {}  # the aliases that the loss must not read from the module
        self.kept: list[KeptValue] = []
        self.cleanups: list[Callable[[], None]] = []

    def params(self) -> PyTree:
        return (
            None
            if self.dense is None
            else assembled(self.dense, [parameter.tensor for parameter in self.parameters], ())
        )

    def hand_out_extra(self) -> PyTree:
        if self.extra is None:
            return None
        self.as_handed = self.protection.protected_tree(self.extra, "extra")
        self.handed_extra = pytree.tree_map(_identity, self.as_handed)
        return self.handed_extra

    def train_state(self) -> TrainState:
        """Returns the state as a loss gets it."""
        dense = self.dense
        if dense is not None:
            dense = TapedDense(dense._spec, dense._buffers, dense._hyper, dense._step, self)
        if type(self.given) is TrainState:
            return TrainState(self.state(self.micro_batch), dense, self.hand_out_extra())
        names = [
            field.name for field in dataclasses.fields(self.given) if field.init and field.name not in _BASE_FIELDS
        ]
        others = {name: self.protection.protected_tree(getattr(self.given, name), name) for name in names}
        return self.given.replace(
            embeddings=self.state(self.micro_batch), dense=dense, extra=self.hand_out_extra(), **others
        )

    def result_of(self, returned: object) -> object:
        """Returns a loss's result, and takes the next `extra` if it came with one.

        Where the loss passes a leaf on unchanged, any new value that a split module has given that leaf is kept.
        """
        if not isinstance(returned, WithExtra):
            return returned
        extra = _in_structure_of(self.given.extra, returned.extra)
        self.replace_extra(pytree.tree_map(_newest, extra, self.as_handed, self.extra))
        return returned.result

    def replace_extra(self, extra: PyTree) -> None:
        self.extra = extra
        self.has_new_extra = True

    def close(self) -> None:
        """Drops all that refers back to the tape. A cycle would keep views of the tables, which a step then copies."""
        self.is_open = False
        for cleanup in self.cleanups:
            cleanup()
        for container in (self.cleanups, self.kept, self.aliases, self.stale, self.protection.protected):
            container.clear()
        self.protection.beneath = None


def protected_parameters(
    protection: Protection, dense: Dense, as_trained: Callable[[list[Tensor]], list[Tensor]]
) -> tuple[list[Tensor], list[Protected]]:
    """Returns `as_trained` of the trained parameters, and the protected tensors for those and then the frozen ones."""
    sources, paths = dense._buffers[0], _paths(dense._key)
    if not paths or not _are_copied_at_once(sources):
        trained, fixed = trained_and_fixed(dense)
        trained = as_trained(trained)
        pairs = zip(protection.handed_out(trained + fixed), paths, strict=True)
        parameters = [Protected(tensor, "parameter", path) for tensor, path in pairs]
        for parameter in parameters:
            protection.add(parameter)
        return trained, parameters
    copies = tuple(map(copy_of, sources))
    trained, fixed = trained_and_fixed(Dense(dense._spec, (copies,), dense._hyper, dense._step))
    trained = as_trained(trained)
    views = [Private(tensor, "parameter", path) for tensor, path in zip(trained + fixed, paths, strict=True)]
    protection.add(CopiedViews(views, copies, sources, "parameter"))
    return trained, [*views]


def _are_copied_at_once(buffers: Sequence[Tensor]) -> bool:
    if is_compiling() or not is_plain_eager():
        return False
    return all(type(buffer) is Tensor and buffer.is_cpu and is_cheap_to_copy(buffer) for buffer in buffers)


@static
def _paths(key: str) -> tuple[str, ...]:
    """Returns the parameters' names for messages. A leaf of a dict is named by its key alone, as in a module."""
    spec = DENSE_SPECS[key]
    names = spec.names or [leaf.path for leaf in spec.leaves]
    return tuple([names[leaf] for leaf in (*spec.trained, *spec.fixed)])


def _identity(leaf: object) -> object:
    return leaf


def _newest(returned: object, handed: object, latest: object) -> object:
    if returned is handed:
        return latest
    return returned.clone() if isinstance(returned, Tensor) else returned  # It may share memory with the batch.


def _in_structure_of(old: PyTree, new: PyTree) -> PyTree:
    """Returns `new` in the containers of `old`, and raises if their structures differ."""
    if old is None:
        raise ValueError(
            "The loss returned a next extra, but the state has none. Start with TrainState(..., extra=...)."
        )
    structure = pytree.tree_structure(old)
    try:
        return pytree.tree_unflatten(structure.flatten_up_to(new), structure)
    except ValueError as error:
        raise ValueError(f"The next extra must have the structure of the state's. {error}") from None
