"""The state as a loss gets it: with variables for what trains, containers of its own, and nothing to change."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pure_embed_kernels.private_torch import pytree
from pure_embed_kernels.private_torch.transforms import is_plain_eager

from .._base.pytrees import PyTree
from .._base.tracing import static
from .._dense.spec import DENSE_SPECS
from .._dense.state import Dense, assembled, trained_and_fixed
from .._purity.protection import CopiedViews, Private, Protected, Protection, copy_of, is_cheap_to_copy, new_protection
from .._random.redirect_torch import DrawingFrom
from .lookup_tape import Tape, variables
from .train_state import TrainState

_OWN_FIELDS = "embeddings", "dense", "extra"


@dataclass(frozen=True)
class WithExtra:
    result: Any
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
    def slots(self) -> dict[str, Any]:
        return self._tape.protection.protected_tree(self._tape.dense.slots, "slots")


class KeptValue(NamedTuple):
    """What a split module's `forward` has left in an attribute of its copy, where the loss cannot read it."""

    path: str
    value: Any


class LossTape(Tape):
    """Also has the rest of what a loss reads, and what it learns of the split modules that it calls."""

    dense: Any  # the state's, if it has one
    has_new_extra = False

    def __init__(self, state: TrainState, micro_batch: int, extra: PyTree, drawing: DrawingFrom) -> None:
        super().__init__(state.embeddings, new_protection(drawing))
        self.given = state
        self.dense = state.dense
        self.micro_batch = micro_batch
        self.extra = extra  # the latest, which each loss and each call of a split module may replace
        self.handed_extra = extra  # the containers that a loss has got
        self.as_handed = extra  # what they held then
        self.trained: list[Tensor] = []  # the variables
        self.parameters: list[Protected] = []  # what the loss holds for those, and then for the rest
        if state.dense is not None:
            self.trained, self.parameters = protected_parameters(self.protection, state.dense, variables)
        self.protection.used = {}
        self.aliases: dict[Hashable, Protected] = {}  # of the split modules' own tensors
        self.stale: dict[Hashable, Protected] = {}  # those of them that the loss must not read from the modules
        self.kept: list[KeptValue] = []
        self.cleanups: list[Callable[[], None]] = []

    def params(self) -> PyTree:
        return None if self.dense is None else assembled(self.dense, [each.tensor for each in self.parameters], ())

    def hand_out_extra(self) -> PyTree:
        if self.extra is None:
            return None
        self.as_handed = self.protection.protected_tree(self.extra, "extra")
        self.handed_extra = pytree.tree_map(_itself, self.as_handed)
        return self.handed_extra

    def train_state(self) -> TrainState:
        """Returns the state as a loss gets it."""
        dense = self.dense
        if dense is not None:
            dense = TapedDense(dense._spec, dense._buffers, dense._hyper, dense._step, self)
        if type(self.given) is TrainState:
            return TrainState(self.state(self.micro_batch), dense, self.hand_out_extra())
        names = [field.name for field in dataclasses.fields(self.given) if field.init and field.name not in _OWN_FIELDS]
        others = {name: self.protection.protected_tree(getattr(self.given, name), name) for name in names}
        return self.given.replace(
            embeddings=self.state(self.micro_batch), dense=dense, extra=self.hand_out_extra(), **others
        )

    def result_of(self, returned: object) -> object:
        """Takes what one loss has returned. A leaf that it passes on keeps what a split module has made of it."""
        if not isinstance(returned, WithExtra):
            return returned
        extra = _like(self.given.extra, returned.extra)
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
        for held in (self.cleanups, self.kept, self.aliases, self.stale, self.protection.protected):
            held.clear()
        self.protection.beneath = None


def protected_parameters(
    protection: Protection, dense: Dense, as_trained: Callable[[list[Tensor]], list[Tensor]]
) -> tuple[list[Tensor], list[Protected]]:
    """Returns `as_trained` of the parameters that train, and what code is to hold for those and then for the rest."""
    sources, paths = dense._buffers[0], _paths(dense._key)
    if not paths or not _are_copied_at_once(sources):
        trained, fixed = trained_and_fixed(dense)
        trained = as_trained(trained)
        pairs = zip(protection.handed_out(trained + fixed), paths, strict=True)
        parameters = [Protected(tensor, "parameter", path) for tensor, path in pairs]
        for each in parameters:
            protection.add(each)
        return trained, parameters
    copies = tuple(map(copy_of, sources))
    trained, fixed = trained_and_fixed(Dense(dense._spec, (copies,), dense._hyper, dense._step))
    trained = as_trained(trained)
    views = [Private(tensor, "parameter", path) for tensor, path in zip(trained + fixed, paths, strict=True)]
    protection.add(CopiedViews(views, copies, sources, "parameter"))
    return trained, [*views]


def _are_copied_at_once(buffers: Sequence[Tensor]) -> bool:
    if torch.compiler.is_compiling() or not is_plain_eager():
        return False
    return all(type(each) is Tensor and each.is_cpu and is_cheap_to_copy(each) for each in buffers)


@static
def _paths(key: str) -> tuple[str, ...]:
    """A leaf of a dict is named by its key alone, as a module names it."""
    spec = DENSE_SPECS[key]
    names = spec.names or [leaf.path for leaf in spec.leaves]
    return tuple([names[leaf] for leaf in (*spec.trained, *spec.fixed)])


def _itself(leaf: object) -> object:
    return leaf


def _newest(returned: object, handed: object, latest: object) -> object:
    if returned is handed:
        return latest
    return returned.clone() if isinstance(returned, Tensor) else returned  # as it may be a part of the batch


def _like(old: PyTree, new: PyTree) -> PyTree:
    if old is None:
        raise ValueError(
            "The loss returned a next extra, but the state has none. Start with TrainState(..., extra=...)."
        )
    structure = pytree.tree_structure(old)
    try:
        return pytree.tree_unflatten(structure.flatten_up_to(new), structure)
    except ValueError as error:
        raise ValueError(f"The next extra must have the structure of the state's. {error}") from None
