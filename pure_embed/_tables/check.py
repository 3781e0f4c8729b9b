"""Raises for the faults that kernels counted, on a device where they cannot raise."""

from __future__ import annotations

from pure_embed_kernels.call.counters import FAULTS_WIDTH
from pure_embed_kernels.reference.locate import bad_id_error
from pure_embed_kernels.torch_private import pytree

from .._base.errors import described
from .._base.tree import PyTree
from .state import Embeddings


def check(state: PyTree) -> None:
    """Raises if an update on the way to `state` met a bad id or offset. It waits for the device.

    On the CPU the call with the bad input raises at once. On CUDA that would stall every step, so the input is
    skipped and counted.

    Args:
        state: An `Embeddings`, or a pytree that holds some.

    Returns:
        None, if all was well.

    Example:
        >>> emb = pe.init({"t": pe.Table(9, 4)}, {"f": pe.Feature("t")}, pe.sgd(0.1))
        >>> pe.check(pe.TrainState(emb))
    """
    leaves = pytree.tree_leaves(state, is_leaf=lambda node: isinstance(node, Embeddings))
    if not any(isinstance(leaf, Embeddings) for leaf in leaves):
        raise TypeError(f"check takes a state with embeddings in it, not {described(state)}.")
    for emb in (leaf for leaf in leaves if isinstance(leaf, Embeddings)):
        spec = emb._spec
        for counters in emb._counters.reshape(-1, emb._counters.shape[-1]).tolist():
            for name, feature in spec.features.items():
                bad_ids, worst_id, bad_offsets = counters[spec.counter_of[name] :][:FAULTS_WIDTH]
                if bad_offsets:
                    raise ValueError(
                        f"Feature {name!r} had bad offsets: they must start at 0, never decrease, and not pass the "
                        "end of its ids."
                    )
                if bad_ids and spec.tables[feature.table].bad_ids == "raise":
                    raise bad_id_error(name, feature.table, spec.tables[feature.table].rows, worst_id, bad_ids)
