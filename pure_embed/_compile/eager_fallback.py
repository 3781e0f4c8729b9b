"""Runs a function eagerly, after one warning, if it cannot be compiled."""

from __future__ import annotations

import inspect
import re
import traceback
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import ParamSpec, TypeVar

import torch

import pure_embed_kernels
from pure_embed_kernels.private_torch.tracer import lacks_cxx_compiler

from .._base.errors import PerformanceWarning

P = ParamSpec("P")
R = TypeVar("R")

_LIBRARIES = [Path(torch.__file__).parent, Path(pure_embed_kernels.__file__).parent, Path(__file__).parent.parent]
_LONGEST_CAUSE = 400  # characters
# torch's message gives the error only after its advice, or after all the arguments of the call that has failed.
_RAISED_IN_THE_TRACE = re.compile(r"(?:raised exception|\): got) (.*)")


class NotCompiled(Exception):
    """Compiling has failed, and nothing has run. Only an eager run shows whether the function is at fault."""

    def __init__(self, cause: str, stack: Sequence[traceback.FrameSummary] = ()) -> None:
        super().__init__(cause)
        self.cause = cause
        self.lines = _user_lines(stack)

    @staticmethod
    def of(error: Exception) -> NotCompiled:
        """Converts an error of torch's compiler."""
        if lacks_cxx_compiler(error):
            return NotCompiled("There is no C++ compiler. Install g++ or clang++, or set CXX.")
        raised = _RAISED_IN_THE_TRACE.search(str(error))
        cause = raised[1] if raised else " ".join(map(str.strip, str(error).strip().splitlines()[:2]))
        return NotCompiled(cause[:_LONGEST_CAUSE], getattr(error, "real_stack", None) or ())


def _user_lines(stack: Sequence[traceback.FrameSummary]) -> list[str]:
    return [f"{frame.filename}:{frame.lineno}" for frame in stack if _is_user_file(frame.filename)]


def _is_user_file(file: str) -> bool:
    return not any(map(Path(file).is_relative_to, _LIBRARIES))


class Fallback:
    """Remembers that one function could not be compiled, as each new try would take seconds."""

    is_taken = False

    def eager(self, function: Callable[P, R], failure: NotCompiled) -> Callable[P, R]:
        """Returns `function` with a warning added, which comes only once a call has succeeded.

        The compiler buries or rewords the errors that a function raises, so the failure may have been one of those.
        """

        def run(*args: P.args, **kwargs: P.kwargs) -> R:
            result = function(*args, **kwargs)
            if not self.is_taken:
                where = failure.lines[-1] if failure.lines else _first_line(function)
                message = f"A function runs eagerly, because it could not be compiled at {where}. {failure.cause}"
                warnings.warn(message, PerformanceWarning, stacklevel=1)
                self.is_taken = True
            return result

        return run


def _first_line(function: Callable[..., object]) -> str:
    """Returns where a function is defined. For one of the library's, such as a step, it returns the user's call."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is not None and _is_user_file(code.co_filename):
        return f"{code.co_filename}:{code.co_firstlineno}"
    return next(reversed(_user_lines(traceback.extract_stack())), "an unknown line")
