"""The CPU kernels, bound to one group."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from ..call.layout import Group
from ..call.operands import Operands, bags_in, end_to_end, feature_columns
from .apply import apply_rule
from .arguments import words
from .blocks import Template, point_at_buffers, refuse, stride_in_bytes
from .launch import Kernel, kernel
from .lookup import LookupArguments, pool, share_max_gradient
from .pages import fetch_pages
from .sort import sort_ids
from .update import CpuUpdate, UpdateTemplate


class CpuBackend:
    def __init__(self, group: Group, device: torch.device) -> None:
        self.pool = kernel(pool, group.rows.for_lookup, group.has_max, False)
        self.pool_with_guests = kernel(pool, group.rows.for_lookup, group.has_max, True)
        self.sort = kernel(sort_ids, group.rows.compute_dtype == torch.float64)
        self.apply = kernel(apply_rule, dataclasses.replace(group.rows, read=None), False)

    def bind_lookup(self, like: Operands, bags: int) -> OverBags:
        return OverBags(self.pool_with_guests if like.guests else self.pool, like, bags)

    def bind_update(self, like: Operands, grads: Sequence[Tensor]) -> CpuUpdater:
        return CpuUpdater(self, like, grads)


class OverBags:
    """A kernel that visits every bag, bound to a kind of call."""

    def __init__(self, bag_kernel: Kernel, like: Operands, bags: int) -> None:
        self.kernel = bag_kernel
        self.bags = bags
        self.template = Template(like, bags, LookupArguments._fields)

    def __call__(self, call: Operands, out: Tensor) -> None:
        template = self.template
        if not template.fits(call):
            template = self.template = Template(call, self.bags, LookupArguments._fields)
        fetch_pages(call)
        block = template.filled(call)
        block.out = out.data_ptr()
        if call.members:
            block.out_stride = out.nbytes // block.members
        point_at_buffers(block, call.buffers)
        if call.guests:
            _addresses, block.guests = words(list(map(Tensor.data_ptr, call.guests)))
            block.guest_count = call.guests[0].shape[0]
        self.kernel(block.status, block.threads)
        if block.failed:
            refuse(call)


class CpuUpdater:
    """The sort and the rule, bound to a kind of call."""

    def __init__(self, kernels: CpuBackend, like: Operands, grads: Sequence[Tensor]) -> None:
        self.kernels = kernels
        self.bags = bags_in(like.group, grads)
        self.grad_sizes, self.grad_sizes_address = words(list(map(Tensor.numel, grads)))
        self.template = UpdateTemplate(like, self.bags)

    def __call__(
        self, call: Operands, grads: Sequence[Tensor], where: Tensor | None, new_counters: Tensor
    ) -> CpuUpdate:
        template = self.template
        if not template.fits(call):
            template = self.template = UpdateTemplate(call, self.bags)
        update = CpuUpdate(template, self.kernels.apply, call, where, new_counters)
        block = update.block
        if call.group.has_max:
            grads = [self._with_shares(call, grads, block.length)]
        elif call.members:
            grads = [end_to_end(grads, call.members)]
        if len(grads) == 1:
            block.grads = grads[0].data_ptr()
            update.held.append(grads)
        else:
            addresses, block.grad_addresses = words(list(map(Tensor.data_ptr, grads)))
            block.grad_sizes = self.grad_sizes_address
            update.held += [grads, addresses, self.grad_sizes]
        if call.members:
            block.grads_stride = stride_in_bytes(grads[0], call.members)
        update.sort(self.kernels.sort)
        fetch_pages(call)
        return update

    def _with_shares(self, call: Operands, grads: Sequence[Tensor], positions: int) -> Tensor:
        """The features' gradients end to end, and then each position's share of a max-pooled bag's."""
        if call.group.joined_width:
            grads = feature_columns(call.group, grads[0])
        whole = end_to_end(grads, call.members, spare_rows=positions)
        reading = call.reading or call
        share = kernel(share_max_gradient, dataclasses.replace(reading.group.rows, rule=None), bool(reading.guests))
        OverBags(share, reading, self.bags)(reading, whole)
        return whole
