"""`TrainState`, which holds all that a step changes, and the random key that each step draws from."""

from __future__ import annotations

import copy
import dataclasses
from typing import Self

import torch
from torch import Tensor

from pure_embed_kernels import noise
from pure_embed_kernels.call.counters import SEED, SKIPPED_STEPS, STEP
from pure_embed_kernels.private_torch import pytree

from .._base.numbers import is_on_the_host
from .._base.pytrees import Movable, PyTree, node, register_subclass
from .._base.text_tables import Displayed, TextTable, describe_leaves
from .._base.tracing import static
from .._dense.state import Dense
from .._tables.spec import SPECS
from .._tables.state import Embeddings, HoldsEmbeddings

_MAX_RANKS = 1 << 12  # so that a rank and a count of skipped steps fit in one number
_KEY_SALT = noise.salt("the keys of a step")


@node(takes_axes=True)
class TrainState(HoldsEmbeddings, Movable, Displayed):
    """All that training changes: an immutable pytree. A dataclass that derives from it keeps its fields through steps.

    Args:
        embeddings: From `pe.init`.
        dense: From `pe.dense.init`, if the model has parameters on top of the embeddings.
        extra: Any pytree, such as a temperature or running statistics. The loss gets it as `extra=`.

    Example:
        >>> emb = pe.init({"t": pe.Table(9, 4)}, {"f": pe.Feature("t")}, pe.sgd())
        >>> state = pe.TrainState(emb, extra={"temperature": torch.tensor(1.0)})
        >>> int(state.step), state.replace(extra=None).extra
        (0, None)
    """

    embeddings: Embeddings
    dense: Dense | None = None
    extra: PyTree = None

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        register_subclass(cls)

    @property
    def step(self) -> Tensor:
        """The number of updates so far."""
        return self.embeddings.step

    @property
    def key(self) -> Tensor:
        """The random key that the next step's loss gets. It follows from the seed, the step and any skips since."""
        return step_key(self.embeddings, self.embeddings._micro_batch)

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        for leaf in pytree.tree_leaves(self.extra):
            if isinstance(leaf, Tensor) and leaf.layout != torch.strided:  # torch cannot deep-copy all such layouts
                memo.setdefault(id(leaf), leaf.clone())
        copied = copy.copy(self)
        vars(copied).update(copy.deepcopy(vars(self), memo))
        return copied

    def _text_tables(self) -> list[TextTable]:
        sheets = [TextTable(type(self).__name__)]
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if value is not None:  # A tree_map may have put anything here.
                sheets += value._text_tables() if isinstance(value, Displayed) else [describe_leaves(field.name, value)]
        return sheets


def step_key(emb: Embeddings, micro_batch: int) -> Tensor:
    """Returns the key of the next step, which differs for each rank, micro-batch and retry after a skip."""
    counts = [emb._counters[..., index] for index in (SEED, STEP, SKIPPED_STEPS)]
    is_one_on_the_host = is_on_the_host(emb._counters) and emb._counters.dim() == 1
    # Hashing Python integers is far quicker than hashing tensors of one element.
    seed, step, skipped = map(int, counts) if is_one_on_the_host else counts
    rank_and_retry = _rank(emb._key) + skipped * _MAX_RANKS
    key = noise.absorb(noise.absorb(noise.step_key(seed, step), _KEY_SALT + rank_and_retry), micro_batch)
    return torch.full((), key, device=emb.device) if is_one_on_the_host else key


def with_skip_counted(emb: Embeddings, where: Tensor) -> Embeddings:
    """Counts a skipped step where `where` is false, and otherwise resets that count.

    The count goes into the key. If a skipped step drew the same numbers again, it might be skipped for ever.
    """
    counters = emb._counters
    skipped = torch.where(where, 0, counters[SKIPPED_STEPS] + 1)
    is_skip_counter = torch.arange(len(counters), device=counters.device) == len(counters) + SKIPPED_STEPS
    return Embeddings(emb._spec, emb._buffers, emb._hyper, torch.where(is_skip_counter, skipped, counters))


@static
def _rank(key: str) -> int:
    ranks = SPECS[key].ranks
    return ranks.rank if ranks else 0
