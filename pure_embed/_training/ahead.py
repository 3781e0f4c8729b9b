"""Has a loop over a sharded state send each batch's ids one step early."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor

from pure_embed_kernels.sharded.delivery import Delivery
from pure_embed_kernels.torch_private import pytree

from .._tables.prefetch import started
from .._tables.state import Embeddings
from .batch import Batch
from .stacks import parts_of

_END = object()


def sending_ahead(
    items: Iterable[Any], state: Any, batch_of: Callable[[Any], Any] = lambda item: item
) -> Iterator[Any]:
    """`items`. It stops looking ahead if its first step does not use what was sent, which all ranks see alike."""
    sharded = [part for part in parts_of(state) if isinstance(part, Embeddings) and part._spec.ranks]
    if len(sharded) != 1:
        return iter(items)
    # Ids are routed by the description alone, and holding the tables would keep their history alive.
    outline = dataclasses.replace(sharded[0], _buffers=())
    return _one_ahead(iter(items), lambda item: _send(outline, batch_of(item)), not isinstance(items, Sequence))


def _one_ahead(items: Iterator[Any], send: Callable[[Any], Delivery | None], must_copy: bool) -> Iterator[Any]:
    waiting = next(items, _END)
    has_helped = False
    sent: Delivery | None = None
    while waiting is not _END:
        # A loader may write the next batch over this one.
        current = pytree.tree_map_only(Tensor, Tensor.clone, waiting) if must_copy else waiting
        try:
            waiting = next(items, _END)
        except Exception:
            yield current
            raise
        following = None if waiting is _END else send(waiting)
        yield current
        has_helped = has_helped or (sent is not None and sent.was_used)
        if following is None or (sent is not None and not has_helped):
            break
        sent = following
    if waiting is not _END:
        yield waiting
        yield from items


def _send(emb: Embeddings, batch: Any) -> Delivery | None:
    try:
        return started(emb, batch.ids if isinstance(batch, Batch) else batch)
    except (TypeError, ValueError):  # perhaps not ids at all; if they are, their step will say what is wrong
        return None
