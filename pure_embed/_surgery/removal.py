"""Takes keys out of a keyed table."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from pure_embed_kernels.call.keying import INDEX, LINE_WORDS, STORED
from pure_embed_kernels.call.undo import History
from pure_embed_kernels.places import rows_at, set_rows
from pure_embed_kernels.reference.index import empty_chains, find_rows, head_words, link, rows_of_chains

from .._base.arrays import list_or_array_as_tensor
from .._base.modes import without_gradients
from .._history import access
from .._history.rewind import pinned
from .._tables.extents import layout_now
from .._tables.ids import check_tensor
from .._tables.shards import require_equal
from .._tables.spec import KEYS, LAST_CHANGED
from .._tables.state import Embeddings, WithTables, embeddings_of, with_embeddings
from .._training.stacks import for_each_member
from .rebuild import require_between_steps


def without_keys(emb: WithTables, table: str, keys: Tensor) -> WithTables:
    """`emb` without these keys and their rows, at the cost of those keys. `emb` stays as it is, and no step is counted.

    The next delta removes them from a server, and a new checkpoint has nothing of them. A key that comes back starts
    from its first value.

    Args:
        emb: Any state. All ranks of a sharded one pass the same keys.
        table: The name of a keyed table.
        keys: Of any shape. Those that are not stored are passed over.

    Returns:
        A state of the same kind.

    Example:
        >>> emb = pe.init({"t": pe.Table(9, 2, keyed=True)}, {"f": pe.Feature("t")}, pe.sgd(0.1))
        >>> emb = pe.update(emb, {"f": torch.tensor([5, 70])}, {"f": torch.ones(2, 2)})
        >>> pe.without_keys(emb, "t", torch.tensor([5])).keys("t")
        tensor([70])
    """
    old = embeddings_of(emb)
    require_between_steps("without_keys", old)
    old.key_counts(table)  # which refuses a table that is not keyed
    given = check_tensor(f"table {table!r}", "keys", list_or_array_as_tensor(keys, "The keys"), device=None)
    distinct = given.to(old.device, torch.int64).unique()
    require_equal(old._spec.all_ranks, old.device, {f"the keys to take out of table {table!r}": distinct})
    return with_embeddings(emb, for_each_member(lambda member: _without(member, table, distinct), old))


@without_gradients
def _without(emb: Embeddings, name: str, keys: Tensor) -> Embeddings:
    """The rows in use must stay the first ones, so the last of them move into the gaps."""
    spec, group, occupied = emb._spec, emb._spec.group_of(name), emb._occupancies()
    layout = layout_now(group, occupied)
    table = layout.tables[spec.index(name).table]
    span = keys.new_tensor([table.first_row, table.rows])
    found = find_rows(pinned([emb._buffers[group.position(KEYS)]])[0], span, keys)
    gone = table.first_row + found[found >= 0].sort().values
    if not len(gone):
        return emb
    end = table.first_row + occupied[name].stored
    vacated = torch.arange(end - len(gone), end, device=keys.device)
    gaps, moving = gone[gone < vacated[0]], vacated[~torch.isin(vacated, gone)]

    def edit(buffers: Sequence[Tensor], history: History | None) -> None:
        if history is not None:
            history.keep(buffers, range(len(buffers) - 1), torch.cat([gaps, vacated]))
        _relink(buffers, history, span, gone, moving, gaps)
        for kind, buffer in zip(group.kinds, buffers[:INDEX], strict=False):
            # The state at this step may have been shipped already, so a move counts as a change of the next.
            lines = (emb.step + 1).expand(len(gaps), 1) if kind == LAST_CHANGED else rows_at(buffer, moving)
            set_rows(buffer, gaps, lines)
            buffer[end - len(gone) : end] = 0

    buffers = list(emb._buffers)
    buffers[group.buffers] = access.edited(layout, buffers[group.buffers], edit)
    counters = emb._counters.clone()
    counters[spec.key_counts_at[name] + STORED] -= len(gone)
    return Embeddings(spec, tuple(buffers), emb._hyper, counters)


def _relink(
    buffers: Sequence[Tensor], history: History | None, span: Tensor, gone: Tensor, moving: Tensor, gaps: Tensor
) -> None:
    """Makes the chains of the keys that go or move anew. A chain is in order of row, so none can be mended in place."""
    index = buffers[INDEX]
    heads = head_words(span, index[torch.cat([gone, moving]), 0]).unique()
    chained = rows_of_chains(index, int(span[0]), heads)
    if history is not None:
        history.keep(buffers, range(len(buffers) - 1, len(buffers)), torch.cat([chained, heads // LINE_WORDS]))
    staying = chained[~torch.isin(chained, torch.cat([gone, moving]))]
    rows, order = torch.cat([staying, gaps]).sort()
    keys = index[torch.cat([staying, moving])[order], 0]
    empty_chains(index, heads, chained)
    link(index, span.expand(len(rows), 2), rows, keys)
