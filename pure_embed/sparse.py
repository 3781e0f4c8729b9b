"""The gradient of the tables as a value: add, scale, measure and check it, then apply it in one fused step."""

from ._lookup.sparse_gradient import Gradient, coalesce, gradient, is_finite, norm, rows, update

__all__ = ["Gradient", "coalesce", "gradient", "is_finite", "norm", "rows", "update"]
