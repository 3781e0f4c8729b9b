"""How kernels find and sum the gradients of sorted keys.

The sorted keys are cut into blocks at fixed positions. Each block that one hot row fills is summed separately, and the
program that updates the row adds those sums in order. No gradient is added atomically, so results repeat.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..call.layout import Group
from . import tiles
from .launch import Arguments
from .stored_rows import by_row

KEYS_A_BLOCK = tl.constexpr(64)


class GradientSource(NamedTuple):
    """Where an update's gradients and their scales are.

    `offset_ptr` and `scale_ptr` are indexed by position or, once the runs are found, in sorted order.
    """

    grads_ptr: tl.tensor
    grads_stride: tl.tensor  # from one member to the next, in units of the alignment
    offset_ptr: tl.tensor  # from `grads_ptr`, in the same units
    scale_ptr: tl.tensor
    order_ptr: tl.tensor  # the position that each sorted key came from
    bag_at_ptr: tl.tensor
    bag_scale_ptr: tl.tensor
    winners_ptr: tl.tensor  # `[members, bags, dim]`, for max pooling
    length: tl.tensor
    bags: tl.tensor


class GradientFormat(NamedTuple):
    """The properties of the gradients on which a kernel is specialised."""

    dim: int
    alignment: int
    weighted: bool
    divides: bool
    has_max: bool


def summing_constants(group: Group, weighted: bool) -> Arguments:
    gradient_format = GradientFormat(
        group.rows.dim, tiles.activation_alignment(group), weighted, group.divides, group.has_max
    )
    return {
        "BLOCK_DIM": tiles.block_dim(group.rows.dim),
        "LANES": tiles.gradient_lanes(group),
        "FORMAT": gradient_format,
    }


@triton.jit
def scale_at(source: GradientSource, position: tl.tensor, mask: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Returns the factor for the gradient at a position, which is its weight over its bag's divisor."""
    scale = tl.full(position.shape, 1.0, source.grads_ptr.dtype.element_ty)
    if FORMAT.weighted:
        scale = tl.load(source.scale_ptr + position, mask=mask, other=0.0)
    if FORMAT.divides:
        bag = tl.load(source.bag_at_ptr + position, mask=mask, other=0)
        scale *= tl.load(source.bag_scale_ptr + bag, mask=mask, other=0.0)
    return scale


@triton.jit
def load_gradients(
    source: GradientSource,
    member: tl.tensor,
    sorted_index: tl.tensor,
    mask: tl.tensor,
    column: tl.tensor,
    FORMAT: tl.constexpr,
    SORTED: tl.constexpr,
) -> tl.tensor:
    """Returns the scaled gradients of the sorted keys at `sorted_index`, and zeros outside `mask`."""
    position = tl.load(source.order_ptr + sorted_index, mask=mask, other=0)
    offset = tl.load(source.offset_ptr + (sorted_index if SORTED else position), mask=mask, other=0)
    start = (member * source.grads_stride + offset) * FORMAT.alignment
    within = by_row(mask) & (column < FORMAT.dim)
    grad = tl.load(source.grads_ptr + by_row(start) + column, mask=within, other=0.0)
    if FORMAT.has_max:
        bag = member * source.bags + tl.load(source.bag_at_ptr + position, mask=mask, other=0) % source.bags
        winner = tl.load(source.winners_ptr + by_row(bag) * FORMAT.dim + column, mask=within, other=-1)
        grad = tl.where((winner < 0) | (winner == by_row(position % source.length)), grad, 0.0)
    if FORMAT.weighted or FORMAT.divides:
        if SORTED:
            grad *= by_row(tl.load(source.scale_ptr + sorted_index, mask=mask, other=0.0))
        else:
            grad *= by_row(scale_at(source, position, mask, FORMAT))
    return grad
