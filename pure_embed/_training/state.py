"""What a training step takes."""

from __future__ import annotations

from typing import Any

from .._base.sheets import Displayed, Sheet
from .._base.tree import Movable, node
from .._dense.state import Dense
from .._tables.ids import Ids
from .._tables.state import Embeddings


@node()
class TrainState(Movable, Displayed):
    """The embeddings and, if the model has any, the dense parameters on top of them."""

    embeddings: Embeddings
    dense: Dense | None = None

    def _sheets(self) -> list[Sheet]:
        sheets = [Sheet("TrainState")]
        for part in (self.embeddings, self.dense):
            if part is not None:  # a tree_map may have put anything here
                sheets += part._sheets() if isinstance(part, Displayed) else [Sheet(repr(part))]
        return sheets


@node()
class Batch(Movable):
    """The ids for `lookup`, and any pytree of other inputs for the loss."""

    ids: Ids
    inputs: Any = None
