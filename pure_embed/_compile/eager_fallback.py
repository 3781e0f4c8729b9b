"""What happens to a function that cannot be compiled: it runs eagerly, after one warning."""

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
# torch tells the error only after its own advice, or after all the arguments of the call that has failed.
_RAISED_IN_THE_TRACE = re.compile(r"(?:raised exception|\): got) (.*)")


class NotCompiled(Exception):
    """Nothing has run. The function may be at fault, which only running it eagerly shows."""

    def __init__(self, cause: str, stack: Sequence[traceback.FrameSummary] = ()) -> None:
        super().__init__(cause)
        self.cause = cause
        self.lines = _users_lines(stack)

    @staticmethod
    def of(error: Exception) -> NotCompiled:
        """Takes an error of torch's compiler."""
        if lacks_cxx_compiler(error):
            return NotCompiled("There is no C++ compiler. Install g++ or clang++, or set CXX.")
        raised = _RAISED_IN_THE_TRACE.search(str(error))
        cause = raised[1] if raised else " ".join(map(str.strip, str(error).strip().splitlines()[:2]))
        return NotCompiled(cause[:_LONGEST_CAUSE], getattr(error, "real_stack", None) or ())


def _users_lines(stack: Sequence[traceback.FrameSummary]) -> list[str]:
    return [f"{frame.filename}:{frame.lineno}" for frame in stack if _is_users(frame.filename)]


def _is_users(file: str) -> bool:
    return not any(map(Path(file).is_relative_to, _LIBRARIES))


class Fallback:
    """Remembers that one function could not be compiled, as each new try would take seconds."""

    is_taken = False

    def eager(self, function: Callable[P, R], failure: NotCompiled) -> Callable[P, R]:
        """The compiler buries or rewords a function's own errors. So it is blamed only once the function has run."""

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
    """For one of the library's own, such as a step from `make_step`, it is the line of the user's call."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is not None and _is_users(code.co_filename):
        return f"{code.co_filename}:{code.co_firstlineno}"
    return next(reversed(_users_lines(traceback.extract_stack())), "an unknown line")
