"""`jit`, and the back ends that compile a traced function."""

from .._base.tracing import before_tracing
from .._history import update_buffers


@before_tracing
def _prepare_for_compiling(is_library_call: bool) -> None:
    if is_library_call:
        # `jit` compiles without collecting garbage, so that stays young. Its Inductor back end registers the lowerings.
        update_buffers.garbage_generation = update_buffers.garbage_generation or 0
        return
    update_buffers.garbage_generation = 2
    # Inductor's disk cache does not know of lowerings: a graph once compiled without ours would keep copying.
    from . import inductor_lowering

    inductor_lowering.register()
