"""Takes work without any effect out of Triton's interpreter, which halves its time."""

import dataclasses

import triton.language as tl
from triton.runtime import interpreter

_patch_lang = interpreter._patch_lang


def _patch_unless_patched(function):
    """It would patch the whole language again at every call within a kernel."""
    return _patch_lang(function) if tl.core.is_builtin(tl.load) or tl.core.is_builtin(tl.core.load) else None


def speed_up():
    interpreter._patch_lang = _patch_unless_patched
    # Outside debug mode it works out whether each integer operation overflows, and drops the answer.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
