"""`scan`, which chooses how to run a loop over batches: compiled, differentiated, unrolled or eagerly."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

from pure_embed_kernels.private_torch.modes import has_dispatch_mode, is_compiling
from pure_embed_kernels.private_torch.transforms import is_plain_and_untracked, is_tracked, transforms_in_force

from .._base.pytrees import PyTree
from .._base.torch_modes import cleans_up_after_errors, never_in_inference_mode
from .._compile.backends import Backend, Compiler, compiler_named
from .._compile.eager_fallback import NotCompiled
from .._compile.graph_cache import Graphs
from .._purity.protection import is_protecting
from .batches import Slices, joined_outputs
from .differentiate import differentiated, unrolled_if_it_fits
from .loop import ByFunction, Scan, Step, one_step, unrolled
from .step_graph import NotReversible
from .streams import is_stream, lists_of

State = TypeVar("State")
_graphs = ByFunction(lambda: functools.cache(lambda compiler: Graphs(one_step, compiler)))


def scan(
    step: Callable[[State, Any], tuple[State, Any]], state: State, batches: PyTree, *, backend: Backend = "auto"
) -> tuple[State, Any]:
    """Runs `state, output = step(state, batch)` over `batches`, compiled, and returns the last state and the outputs.

    For small steps it is much quicker than a loop over `jit(step)`, because it checks its arguments once, and keeps no
    history of the states between the first and the last. The state passed in stays valid, also after an error or
    Ctrl-C. Its derivative in reverse mode, by anything in the state or the batches, costs only the rows that the steps
    touch.

    Args:
        step: A pure function. It is compiled once, however many batches there are.
        state: Any pytree.
        batches: A list of batches, or a tuple of `Batch`. Or any other pytree whose tensors have a first axis in
            common, of which each step gets one slice. Or any other iterable of batches, such as a `DataLoader` or a
            generator, which is read up to 256 batches ahead.
        backend: As for `jit`.

    Returns:
        The last state, and a pytree like one step's output in which each tensor has a new first axis. With no
        batches, the outputs are None.

    Example:
        >>> emb = pe.init({"t": pe.Table(9, 4)}, {"f": pe.Feature("t")}, pe.sgd(0.1))
        >>> step = pe.make_step(lambda params, rows, target: (rows["f"] - target).square().mean())
        >>> batches = pe.Batch({"f": torch.randint(9, (20, 8))}, torch.ones(20, 8, 4))
        >>> state, losses = pe.scan(step, pe.TrainState(emb), batches)
        >>> int(state.embeddings.step), losses.shape
        (20, torch.Size([20]))
    """
    if not callable(step):
        raise TypeError(f"scan takes a function as its step, not {step!r}.")
    compiler = compiler_named(backend)
    if is_stream(batches):
        return _over_a_stream(step, state, batches, backend)
    slices = Slices(batches)
    if not slices.count:
        return state, None
    if is_compiling() or has_dispatch_mode() or is_protecting():
        return unrolled(step, state, slices)
    return _compiled(step, state, slices, compiler)


def _over_a_stream(step: Step, state: PyTree, batches: Iterable[PyTree], backend: Backend) -> tuple[PyTree, PyTree]:
    """Scans one list of batches at a time. The iterable runs only between two whole scans, so it may read any state."""
    outputs, steps = [], []
    for chunk in [list(batches)] if is_compiling() else lists_of(batches):
        state, output = scan(step, state, chunk, backend=backend)
        outputs.append(output)
        steps.append(len(chunk))
    return state, joined_outputs(outputs, steps)


@cleans_up_after_errors
@never_in_inference_mode
def _compiled(step: Step, state: PyTree, slices: Slices, compiler: Compiler) -> tuple[PyTree, PyTree]:
    scan = Scan(step, state, slices, _graphs[step](compiler))
    if scan.has_stale_rule:
        return unrolled(step, state, slices)
    leaves = *scan.leaves, *slices.leaves()
    if not is_plain_and_untracked(*leaves) and (transforms_in_force() or is_tracked(filter(torch.is_tensor, leaves))):
        return differentiated(step, state, slices, compiler)
    try:
        return _compiled_or_eagerly(scan)
    except NotReversible as error:
        cause = str(error)
    return unrolled_if_it_fits(step, state, slices, cause)


def _compiled_or_eagerly(scan: Scan) -> tuple[PyTree, PyTree]:
    try:
        return scan.run()
    except NotCompiled as error:
        failure = error.with_traceback(None)
    return scan.run_eagerly(failure)
