"""The fake tensors and symbolic sizes of a trace. Importing this takes a third of a second, so only compilers do."""

from __future__ import annotations

import contextlib
from contextlib import AbstractContextManager

import sympy
import torch
from torch import Tensor
from torch._guards import detect_fake_mode
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._sympy.printers import PythonPrinter


def new_fake_mode() -> FakeTensorMode:
    """Returns a mode in which operations compute only sizes, from real tensors too."""
    return FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True, allow_non_fake_inputs=True)


def fake_mode_of(examples: object) -> AbstractContextManager[object]:
    """Returns the mode of a fake tensor, or of those in a pytree, or else a context that does nothing."""
    return detect_fake_mode(examples) or contextlib.nullcontext()


def outside_fake_mode() -> AbstractContextManager[object]:
    return unset_fake_temporarily()


def is_surely_contiguous(example: Tensor) -> bool:
    """Whether it is contiguous for all sizes. It adds no guard."""
    return torch._prims_common.is_contiguous_or_false(example)


def as_python(expression: sympy.Basic) -> str:
    return PythonPrinter().doprint(expression)
