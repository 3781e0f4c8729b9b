"""The gradient of a whole state as a value: `value_and_grad` takes it, and `apply_gradients` steps by it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor

from pure_embed_kernels.private_torch import pytree
from pure_embed_kernels.private_torch.modes import is_compiling

from .._base.derivative_ends import detached_unless
from .._base.errors import described
from .._base.pytrees import PyTree, node
from .._base.torch_modes import cleans_up_after_errors
from .._base.tracing import opaque
from .._dense.state import gradients_by_leaf
from .._dense.update import summed_over_ties, update_trained
from .._lookup import sparse_gradient as sparse
from .._lookup.sparse_gradient import Gradient
from .._tables.state import Embeddings, embeddings_of
from . import across_ranks
from .differentiate_loss import Differentiator, Objective, is_sharded
from .loss_tape import LossTape
from .train_state import TrainState, with_skip_counted

State = TypeVar("State", bound=TrainState | Embeddings)
Examples: TypeAlias = str | Callable[..., int | Tensor] | None


@node()
class Gradients:
    """What `value_and_grad` gives: a pytree. Gradients add and subtract, and multiply or divide by a number.

    Attributes:
        embeddings: A `sparse.Gradient`.
        dense: A pytree like the dense parameters, if the state has any. Of tied leaves, the first has the gradient.
        extra: The next `extra`, if the loss has changed it. A sum has that of its last term.

    Example:
        >>> emb = pe.init({"t": pe.Table(9, 4)}, {"f": pe.Feature("t")}, pe.sgd(0.1))
        >>> _, grads = pe.value_and_grad(lambda emb: pe.lookup(emb, {"f": torch.tensor([3])})["f"].sum())(emb)
        >>> float(pe.sparse.norm(emb, (grads + grads).embeddings))
        4.0
    """

    embeddings: Gradient
    dense: PyTree = None
    extra: PyTree = None

    def __add__(self, other: Gradients) -> Gradients:
        if not isinstance(other, Gradients):
            return NotImplemented
        dense = None if self.dense is None else added(self.dense, other.dense)
        return Gradients(self.embeddings + other.embeddings, dense, self.extra if other.extra is None else other.extra)

    def __radd__(self, other: int) -> Gradients:
        """Lets `sum` add gradients, as that starts from 0."""
        return self if isinstance(other, int) and other == 0 else NotImplemented

    def __sub__(self, other: Gradients) -> Gradients:
        return self + other * -1

    def __neg__(self) -> Gradients:
        return self * -1

    def __mul__(self, factor: float | Tensor) -> Gradients:
        embeddings = self.embeddings * factor
        return Gradients(embeddings, None if self.dense is None else scaled(self.dense, factor), self.extra)

    def __rmul__(self, factor: float | Tensor) -> Gradients:
        return self * factor

    def __truediv__(self, divisor: float | Tensor) -> Gradients:
        return self * (1 / divisor)

    @classmethod
    def __torch_function__(
        cls, function: object, types: object, args: Sequence[object] = (), kwargs: object = None
    ) -> Gradients:
        return sparse.scaled_by_operator(cls, function, args)


def _widened(grad: Tensor) -> Tensor:
    """Converts to at least float32. In half precision, sums lose small terms and unscaling underflows again."""
    return grad.to(torch.promote_types(grad.dtype, torch.float32))


def added(first: PyTree, second: PyTree) -> PyTree:
    return pytree.tree_map(lambda left, right: _widened(left) + right, first, second)


def scaled(dense: PyTree, factor: float | Tensor) -> PyTree:
    return pytree.tree_map(lambda grad: _widened(grad) * factor, dense)


def value_and_grad(
    function: Callable[..., object], *, has_aux: bool = False, examples: Examples = None
) -> Callable[..., tuple[Any, Gradients]]:
    """The function `(state, *args) -> (loss, gradients)`, for a loss that looks rows up wherever it likes.

    The gradient costs the rows that were looked up. Only a table that the loss uses whole, through `table`, costs all
    its rows. The loss runs in `pe.random.using` of the state's key.

    Args:
        function: `function(state, *args)` gives one number, or that in `with_extra`. The state is a `TrainState` or
            an `Embeddings`. Ids and per-id weights may be computed, and the weights are differentiated too.
        has_aux: `function` returns `(loss, aux)`, and the result is `((loss, aux), gradients)`.
        examples: For a sharded state, as in `make_step`. A function gets `args`.

    Returns:
        That function. For a sharded state, its results are means over all ranks' examples.

    Example:
        >>> def loss(emb, ids):
        ...     first = pe.lookup(emb, {"f": ids})["f"]
        ...     return pe.lookup(emb, {"f": first.argmax(-1)})["f"].square().sum()  # ids that follow from rows
        >>> emb = pe.init({"t": pe.Table(9, 4)}, {"f": pe.Feature("t")}, pe.sgd(0.1))
        >>> before, grads = pe.value_and_grad(loss)(emb, torch.tensor([7]))
        >>> bool(loss(pe.apply_gradients(emb, grads), torch.tensor([7])) < before)
        True
    """
    if not callable(function):
        raise TypeError(f"value_and_grad takes a function, not {function!r}.")
    differentiator = Differentiator([function], has_aux, scale=None)

    @cleans_up_after_errors
    def differentiated(state: TrainState | Embeddings, *args: object, **kwargs: object) -> tuple[Any, Gradients]:
        train_state = _as_train_state(state)

        def losses(tape: LossTape) -> list[object]:
            given = tape.train_state() if train_state is state else tape.state(micro_batch=0)
            return [tape.result_of(function(given, *args, **kwargs))]

        outcome = Objective(
            differentiator, losses, train_state, (args, kwargs), micro_batch=0, extra=train_state.extra
        ).outcome()
        if is_sharded(train_state.embeddings._key):
            outcome = across_ranks.over_all_ranks(
                train_state, outcome, (args, kwargs), examples(*args, **kwargs) if callable(examples) else examples
            )
        dense = None if train_state.dense is None else gradients_by_leaf(train_state.dense, outcome.dense)
        next_extra = outcome.extra if outcome.has_new_extra else None
        grads = Gradients(sparse.with_tree_map_probes(outcome.sparse), dense, next_extra)
        return (outcome.loss, outcome.aux[0]) if has_aux else outcome.loss, grads

    return differentiated if is_compiling() else functools.wraps(function, updated=())(differentiated)


def _as_train_state(state: TrainState | Embeddings) -> TrainState:
    emb = embeddings_of(state)
    return state if isinstance(state, TrainState) else TrainState(emb)


def apply_gradients(state: State, grads: Gradients, *, where: Tensor | None = None) -> State:
    """The next state. Each touched row is updated once, however many lookups named it.

    Args:
        state: The `TrainState` or `Embeddings` that was differentiated.
        grads: From `value_and_grad`, or a sum of those.
        where: One boolean. If it is false, no step is counted, and nothing changes but the state's key.

    Returns:
        A state of the same kind.

    Example:
        >>> emb = pe.init({"t": pe.Table(2, 1, init_scale=0)}, {"f": pe.Feature("t")}, pe.sgd(0.5))
        >>> _, grads = pe.value_and_grad(lambda emb: pe.lookup(emb, {"f": torch.tensor([1])})["f"].sum())(emb)
        >>> pe.apply_gradients(emb, 4 * grads).table("t")[1].item()
        -2.0
    """
    train_state = _as_train_state(state)
    if not isinstance(grads, Gradients):
        raise TypeError(f"apply_gradients takes what pe.value_and_grad gave, not {described(grads)}.")
    if (train_state.dense is None) != (grads.dense is None):
        raise ValueError("Only one of the state and the gradients has a dense part, so they do not belong together.")
    dense = [] if train_state.dense is None else summed_over_ties(train_state.dense, grads.dense)
    if dense and is_sharded(train_state.embeddings._key):
        dense = across_ranks.equal_on_all_ranks(train_state.embeddings, dense)
    extra = train_state.extra if grads.extra is None else grads.extra
    next_state = stepped(train_state, grads.embeddings, dense, extra, where=where, is_random=True)
    return next_state if train_state is state else next_state.embeddings  # type: ignore[return-value]


def stepped(
    state: TrainState,
    sparse_grad: Gradient,
    dense_grads: Sequence[Tensor],
    extra: PyTree,
    *,
    where: Tensor | None,
    is_random: bool,
) -> TrainState:
    """Returns the state after one update. `dense_grads` has a gradient for each parameter that trains."""
    embeddings = sparse.update(state.embeddings, sparse_grad, where=where)
    if where is not None and is_random:
        embeddings = with_skip_counted(embeddings, where)
    dense = None if state.dense is None else update_trained(state.dense, dense_grads, where)
    extra = _new_unless_skipped(where, extra, state.extra)
    if type(state) is TrainState:
        return TrainState(embeddings, dense, extra)
    return state.replace(embeddings=embeddings, dense=dense, extra=extra)


def _new_unless_skipped(where: Tensor | None, new: PyTree, old: PyTree) -> PyTree:
    """Returns `new` if `where` is true or None, and otherwise the values of `old`."""
    if where is None or old is None:
        return new
    return pytree.tree_map(
        lambda after, before: after if after is before else torch.where(where, unless_skipped(where, after), before),
        new,
        old,
    )


@opaque
def unless_skipped(where: Tensor, result: Tensor) -> Tensor:
    """Returns a result of a step, which has a derivative unless the step is skipped."""
    return detached_unless(where, [result])[0]
