"""Takes keys out of a keyed table."""

from __future__ import annotations

import torch
from torch import Tensor

from pure_embed_kernels.call.key_index import STORED
from pure_embed_kernels.call.layout import TableLayout
from pure_embed_kernels.call.named_buffers import GroupState
from pure_embed_kernels.keyed.write_rows import Moves, RowChange
from pure_embed_kernels.memory.placement import before_host_access
from pure_embed_kernels.reference.key_index import find_rows

from .._base.from_arrays import check_tensor, list_or_array_as_tensor
from .._base.torch_modes import without_gradients
from .._history.rewind import pinned
from .._stacks.stacks import for_each_member
from .._tables.extents import layout_now
from .._tables.read_shards import require_equal
from .._tables.state import Embeddings, WithTables, embeddings_of, with_embeddings
from .._tables.write_rows import with_changes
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
    old.key_counts(table)  # This raises for a table that is not keyed.
    given = check_tensor(f"table {table!r}", "keys", list_or_array_as_tensor(keys, "The keys"), device=None)
    distinct = given.to(old.device, torch.int64).unique()
    require_equal(old._spec.all_ranks, old.device, {f"the keys to take out of table {table!r}": distinct})
    return with_embeddings(emb, for_each_member(lambda member: _without(member, table, distinct), old))


@without_gradients
def _without(emb: Embeddings, name: str, keys: Tensor) -> Embeddings:
    spec, group = emb._spec, emb._spec.group_of(name)
    occupied = emb._occupancies()
    table = layout_now(group, occupied).tables[spec.index(name).table]
    state = group.layout.named(pinned(emb._buffers[group.buffers]))
    change = _removal(state, table, occupied[name].stored, keys, emb.step)
    del state  # While its views of the buffers live, writing the change would copy the table.
    if change is None:
        return emb
    counters = emb._counters.clone()
    counters[spec.key_counts_at[name] + STORED] = change.stored_after
    return Embeddings(spec, with_changes(emb._buffers, group, [change]), emb._hyper, counters)


def _removal(state: GroupState, table: TableLayout, stored: int, keys: Tensor, step: Tensor) -> RowChange | None:
    """Returns the change that removes these keys, or None if none of them is stored.

    The rows in use must stay the first ones, so the last of them move into the gaps.
    """
    before_host_access(state.values())
    rows = find_rows(state.index, keys.new_tensor([table.first_row, table.rows]), keys)
    removed_rows = rows[rows >= 0].sort().values
    if not len(removed_rows):
        return None
    # The state at this step may have been shipped already, so a move counts as a change of the next.
    return Moves.without(removed_rows, stored).as_change(table, state, step + 1)
