"""Waits for a GPU to report any bad input."""

from __future__ import annotations

from pure_embed_kernels.gpu_errors import raise_reported

from .._base.errors import described
from .._base.pytrees import PyTree
from .._tables.state import embeddings_in


def check(state: PyTree) -> None:
    """Waits for the GPU, and raises if a lookup or an update there met a bad id or offset that has not been raised yet.

    On the CPU the call with the bad input raises at once. On CUDA that would stall every step, so the input is
    skipped, and a later call raises. Call this after the last one.

    Args:
        state: An `Embeddings`, or a pytree that holds some.

    Returns:
        None, if all was well.

    Example:
        >>> emb = pe.init({"t": pe.Table(9, 4)}, {"f": pe.Feature("t")}, pe.sgd(0.1))
        >>> pe.check(pe.TrainState(emb))
    """
    if not embeddings_in(state):
        raise TypeError(f"check takes a state with embeddings in it, not {described(state)}.")
    raise_reported(wait=True)
