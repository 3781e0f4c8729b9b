"""Takes work without any effect out of Triton's interpreter, which halves its time, and mends its comparisons."""

import dataclasses

import triton.language as tl
from triton.runtime import interpreter

_patch_lang = interpreter._patch_lang
_binary_op = interpreter.InterpreterBuilder.binary_op


def _patch_unless_patched(function):
    """It would patch the whole language again at every call within a kernel."""
    return _patch_lang(function) if tl.core.is_builtin(tl.load) or tl.core.is_builtin(tl.core.load) else None


def _with_boolean_comparisons(builder, left, right, operation):
    """It gives the result the type of the operands. A broadcast then makes a mask of integers, which 3.9 refuses."""
    result = _binary_op(builder, left, right, operation)
    return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result


def prepare():
    interpreter.InterpreterBuilder.binary_op = _with_boolean_comparisons
    interpreter._patch_lang = _patch_unless_patched
    # Outside debug mode it works out whether each integer operation overflows, and drops the answer.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
