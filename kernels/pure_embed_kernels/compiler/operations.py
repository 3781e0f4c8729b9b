"""The ATen operations that loops can do. A new one is a row of a table.

A rule's parameters have the names that the operator's schema gives them. It gets each tensor and number as an
`Expression` of the dtype to compute in, and returns None for what it leaves to torch.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, TypeAlias, TypeVar

import torch

from . import exp_and_log
from .expressions import Constant, Expression, Position, maximum, minimum, where

T = TypeVar("T")
Rule: TypeAlias = Callable[..., Expression | None]


def _operators(names: str) -> list[object]:
    """Returns the operators for names such as `neg` and `add.Tensor`, which are separated by spaces."""
    found = []
    for name in names.split():
        namespace, _, operator = name.rpartition("::")
        packet, _, overload = operator.partition(".")
        overloads = getattr(getattr(torch.ops, namespace or "aten"), packet)
        found.append(getattr(overloads, overload or "default"))
    return found


def _by_operator(table: Mapping[str, T]) -> dict[object, T]:
    return {operator: entry for names, entry in table.items() for operator in _operators(names)}


def _constant_value(operand: Expression) -> float | None:
    """Returns the value of an operand, if that is known while compiling."""
    if isinstance(operand, Constant) and isinstance(operand.value, int | float):
        return operand.value
    return None


def _times(operand: Expression, alpha: Expression) -> Expression:
    return operand if _constant_value(alpha) == 1 else operand * alpha


def _of_floats(rule: Callable[[Expression], Expression]) -> Rule:
    """Applies a rounding rule to floats only, as integers are whole already."""
    return lambda self: rule(self) if self.dtype.is_floating_point else self


def _of_doubles(primitive: str) -> Rule:
    """Fuses float64 only. The C library takes one number at a time, which suffices for a learning-rate schedule."""
    return lambda self: self.apply(primitive) if self.dtype == torch.float64 else None


_POWERS: dict[float | None, Callable[[Expression], Expression]] = {
    0: lambda base: base.like(1),
    1: lambda base: base,
    2: lambda base: base * base,
    3: lambda base: base * base * base,
    0.5: lambda base: base.apply("sqrt"),
    -0.5: lambda base: 1 / base.apply("sqrt"),
    -1: lambda base: 1 / base,
    -2: lambda base: 1 / (base * base),
}


def _any_power(self: Expression, exponent: Expression) -> Expression | None:
    return self.apply("pow", exponent) if self.dtype == torch.float64 else None


def _power(self: Expression, exponent: Expression) -> Expression | None:
    if self.dtype.is_floating_point and _constant_value(exponent) in _POWERS:
        return _POWERS[_constant_value(exponent)](self)
    return _any_power(self, exponent)


def _floor_divide(self: Expression, other: Expression) -> Expression | None:
    """torch raises for a divisor of 0, so only a positive constant is taken."""
    if self.dtype.is_floating_point or (_constant_value(other) or 0) <= 0:
        return None
    quotient = self / other
    return where(self < quotient * other, quotient - 1, quotient)


def _remainder(self: Expression, other: Expression) -> Expression | None:
    quotient = _floor_divide(self, other)
    return None if quotient is None else self - quotient * other


def _divide(self: Expression, other: Expression, rounding_mode: str | None) -> Expression | None:
    if rounding_mode is None:
        return self / other
    return _floor_divide(self, other) if rounding_mode == "floor" else None


def _shift(primitive: str) -> Rule:
    def rule(self: Expression, other: Expression) -> Expression | None:
        is_in_range = _constant_value(other) in range(8 * self.dtype.itemsize)
        return self.apply(primitive, other) if is_in_range and not self.dtype.is_floating_point else None

    return rule


def _clamp(self: Expression, min: Expression | None = None, max: Expression | None = None) -> Expression:
    raised = self if min is None else maximum(self, min)
    return raised if max is None else minimum(raised, max)


def _arange(start: Expression | None = None, step: Expression | None = None) -> Expression | None:
    """torch's floats depend on how it divides the work, so only integers are counted here."""
    if start is None or start.dtype.is_floating_point:
        return None
    return Position().to(start.dtype) * (1 if step is None else step) + start


# Their operands are converted to the dtype of the result.
ARITHMETIC: dict[object, Rule] = _by_operator(
    {
        "clone _to_copy lift_fresh_copy": lambda self: self,
        "prims::convert_element_type": lambda a: a,
        "copy": lambda src: src,
        "full full_like new_full": lambda fill_value: fill_value,
        "fill.Scalar fill.Tensor": lambda value: value,
        "scalar_tensor": lambda s: s,
        "zeros zeros_like new_zeros empty_like": lambda: Constant(0, torch.int64),
        "ones ones_like new_ones": lambda: Constant(1, torch.int64),
        "arange": Position,
        "arange.start": lambda start: _arange(start),
        "arange.start_step prims::iota": _arange,
        "add.Tensor add.Scalar": lambda self, other, alpha: self + _times(other, alpha),
        "sub.Tensor sub.Scalar": lambda self, other, alpha: self - _times(other, alpha),
        "rsub.Tensor rsub.Scalar": lambda self, other, alpha: other - _times(self, alpha),
        "mul.Tensor mul.Scalar": lambda self, other: self * other,
        "div.Tensor div.Scalar": lambda self, other: self / other,
        "div.Tensor_mode div.Scalar_mode": _divide,
        "floor_divide floor_divide.Scalar": _floor_divide,
        "remainder.Tensor remainder.Scalar": _remainder,
        "pow.Tensor_Scalar": _power,
        "pow.Tensor_Tensor pow.Scalar": _any_power,
        "neg": lambda self: -self,
        "abs": lambda self: abs(self),
        "sign sgn": lambda self: (self > 0).to(self.dtype) - (self < 0).to(self.dtype),
        "reciprocal": lambda self: 1 / self,
        "sqrt": lambda self: self.apply("sqrt"),
        "rsqrt": lambda self: 1 / self.apply("sqrt"),
        "floor": _of_floats(lambda x: x.apply("floor")),
        "ceil": _of_floats(lambda x: x.apply("ceil")),
        "trunc": _of_floats(lambda x: x.apply("trunc")),
        "round": _of_floats(lambda x: x.apply("round")),
        "exp": lambda self: exp_and_log.exp(self),
        "expm1": lambda self: exp_and_log.expm1(self),
        "log": lambda self: exp_and_log.log(self),
        "log1p": lambda self: exp_and_log.log1p(self),
        "tanh": lambda self: exp_and_log.tanh(self),
        "sigmoid": lambda self: exp_and_log.sigmoid(self),
        "sin": _of_doubles("sin"),
        "cos": _of_doubles("cos"),
        "maximum": lambda self, other: maximum(self, other),
        "minimum": lambda self, other: minimum(self, other),
        "relu": lambda self: maximum(self, 0),
        "clamp clamp.Tensor": _clamp,
        "clamp_min clamp_min.Tensor": lambda self, min: maximum(self, min),
        "clamp_max clamp_max.Tensor": lambda self, max: minimum(self, max),
        "where.self": lambda condition, self, other: where(condition.differs(0), self, other),
        "masked_fill.Scalar": lambda self, mask, value: where(mask.differs(0), value, self),
        "bitwise_and.Tensor bitwise_and.Scalar": lambda self, other: self & other,
        "bitwise_or.Tensor bitwise_or.Scalar": lambda self, other: self | other,
        "bitwise_xor.Tensor bitwise_xor.Scalar": lambda self, other: self ^ other,
        "bitwise_left_shift.Tensor_Scalar __lshift__.Scalar": _shift("shift_left"),
        "bitwise_right_shift.Tensor_Scalar __rshift__.Scalar": _shift("shift_right"),
    }
)

# Their operands are converted to the dtype that they have in common.
COMPARISONS: dict[object, Rule] = _by_operator(
    {
        "eq.Tensor eq.Scalar": lambda self, other: self.equals(other),
        "ne.Tensor ne.Scalar": lambda self, other: self.differs(other),
        "lt.Tensor lt.Scalar": lambda self, other: self < other,
        "le.Tensor le.Scalar": lambda self, other: self <= other,
        "gt.Tensor gt.Scalar": lambda self, other: self > other,
        "ge.Tensor ge.Scalar": lambda self, other: self >= other,
        "isnan": lambda self: self.differs(self),
        "isinf": lambda self: abs(self).equals(math.inf) if self.dtype.is_floating_point else self.differs(self),
        "logical_not": lambda self: self.equals(0),
        "logical_and": lambda self, other: self.differs(0) & other.differs(0),
        "logical_or": lambda self, other: self.differs(0) | other.differs(0),
        "logical_xor": lambda self, other: self.differs(0) ^ other.differs(0),
    }
)


def rule_for(operator: object, result: torch.dtype) -> Rule | None:
    if operator is torch.ops.aten.bitwise_not.default:  # a boolean has one bit, and is computed as an integer
        return lambda self: self ^ (1 if result == torch.bool else -1)
    return ARITHMETIC.get(operator) or COMPARISONS.get(operator)


class Reduction(NamedTuple):
    combine: Callable[[Expression, Expression], Expression]
    identity: Callable[[torch.dtype], float]
    is_wide: bool = False  # whether its totals have 64 bits, with which a long sum does not drift
    divides: bool = False  # whether the total is divided by the number of elements


def _highest(dtype: torch.dtype) -> float:
    return math.inf if dtype.is_floating_point else torch.iinfo(dtype).max


def _lowest(dtype: torch.dtype) -> float:
    return -math.inf if dtype.is_floating_point else torch.iinfo(dtype).min


REDUCTIONS: dict[object, Reduction] = _by_operator(
    {
        "sum sum.dim_IntList": Reduction(Expression.__add__, lambda _: 0, is_wide=True),
        "mean mean.dim": Reduction(Expression.__add__, lambda _: 0, is_wide=True, divides=True),
        "amax max": Reduction(maximum, _lowest),
        "amin min": Reduction(minimum, _highest),
        "any any.dim": Reduction(Expression.__or__, lambda _: 0),
        "all all.dim": Reduction(Expression.__and__, lambda _: 1),
    }
)

# Each gives some of its first argument's elements, or a list of such views.
VIEWS = frozenset(
    _operators(
        "view _unsafe_view reshape expand permute transpose.int t unsqueeze squeeze squeeze.dim squeeze.dims alias "
        "detach slice.Tensor select.int split.Tensor split_with_sizes unbind.int prims::broadcast_in_dim"
    )
)

# torch can express these by those above, and they then fuse with their neighbours. Its expression of
# `smooth_l1_loss_backward` is left out, because that turns NaN into 0.
_DECOMPOSED = """
    addcdiv addcmul binary_cross_entropy_with_logits dot elu elu_backward hardtanh hardtanh_backward huber_loss
    huber_loss_backward leaky_relu leaky_relu_backward lerp.Scalar lerp.Tensor linalg_vector_norm log_sigmoid_backward
    log_sigmoid_forward mse_loss mse_loss_backward nan_to_num select_backward sigmoid_backward silu silu_backward
    slice_backward smooth_l1_loss softplus softplus_backward stack tanh_backward
    threshold_backward
"""


@functools.cache
def decomposed() -> Iterable[object]:
    return _operators(_DECOMPOSED)
