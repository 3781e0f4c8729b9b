"""Sends the ids of a sharded state's next batch while this one trains."""

from __future__ import annotations

from pure_embed_kernels.call.operands import Operands
from pure_embed_kernels.private_torch.modes import is_compiling
from pure_embed_kernels.private_torch.transforms import is_plain_eager
from pure_embed_kernels.sharded.send_ids import send_ahead

from .._base.torch_modes import without_gradients
from .._ids.containers import Ids
from .._ids.pack import pack_for_one_call
from .._lookup.dispatch import without_matrix
from .._tables.call_plan import plan_of
from .._tables.state import Embeddings, HasTables, tables_of


def prefetch(emb: HasTables, ids: Ids) -> None:
    """Starts sending ids to their shards, for a later lookup or update with equal ones. It changes no result.

    All ranks call it together, before the step that is to run meanwhile. It does nothing
    for a state that is not sharded, or under `jit`.

    Args:
        emb: Any state of the run.
        ids: As for `lookup`. A bad one raises in the later call.

    Returns:
        None.

    Example:
        >>> emb = pe.init({"t": pe.Table(9, 4)}, {"f": pe.Feature("t")}, pe.sgd(0.1))
        >>> now, later = {"f": torch.tensor([1, 2])}, {"f": torch.tensor([3])}
        >>> pe.distributed.prefetch(emb, later)
        >>> emb = pe.update(emb, now, pe.lookup(emb, now))
    """
    emb = tables_of(emb)
    if not is_compiling() and is_plain_eager() and emb._spec.ranks:
        _send(emb, ids)


@without_gradients
def _send(emb: Embeddings, ids: Ids) -> None:
    """Sending reads none of the tables, so the operands have no buffers."""
    packed = without_matrix(emb, pack_for_one_call(emb, ids))
    plan = plan_of(emb._spec, packed._form)
    if any(each.device != emb.device for each in packed._ids):  # the step will move them, or say what is wrong
        return
    groups = plan.invocation(updating=False).layout.groups
    calls = []
    for group, group_plan, group_ids, weights in zip(groups, plan.groups, packed._ids, packed._weights, strict=True):
        hyper = emb._hyper[group_plan.group_index]
        calls.append(Operands(group, (), (), emb._counters, hyper, group_ids, weights))
    send_ahead(calls)
