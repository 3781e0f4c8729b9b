"""Persistent arrays: the newest state owns a buffer, and older states are undo logs against it."""

from .._base.marks import before_tracing
from . import direct


@before_tracing
def _teach_the_compiler() -> None:
    # Inductor's disk cache does not know of lowerings: a graph once compiled without ours would keep copying.
    from . import lowering

    lowering.register()
    direct.compiler_left_garbage = True
