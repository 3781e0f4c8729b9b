"""Persistent arrays: the newest state owns a buffer, and older states are undo logs against it."""

from .._base.marks import before_tracing
from . import access


@before_tracing
def _teach_the_compiler(is_own_call: bool) -> None:
    if is_own_call:
        # It compiles without collections, so its garbage is young. It teaches Inductor if it comes to use that.
        access.garbage_generation = access.garbage_generation or 0
        return
    access.garbage_generation = 2
    # Inductor's disk cache does not know of lowerings: a graph once compiled without ours would keep copying.
    from . import lowering

    lowering.register()
