"""The CPU kernels, bound to one group."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from ..call.layout import Group
from ..call.operands import Operands, end_to_end, feature_columns
from .apply import apply_rule
from .blocks import TEMPLATES_KEPT, Template, refuse, run_on_buffers, sizes_of
from .launch import Kernel, kernel
from .lookup import LookupArguments, pool, share_max_gradient
from .sort import sort_ids
from .update import CpuUpdate, UpdateTemplate


class CpuBackend:
    def __init__(self, group: Group, device: torch.device) -> None:
        self.group = group
        self.pool = kernel(pool, group.rows.for_lookup, group.has_max)
        self.sort = kernel(sort_ids, group.rows.compute_dtype == torch.float64)
        self.apply = kernel(apply_rule, dataclasses.replace(group.rows, read=None), False)
        remembered = functools.lru_cache(TEMPLATES_KEPT)
        self.lookup_template = remembered(functools.partial(Template, group, own_fields=LookupArguments._fields))
        self.update_template = remembered(functools.partial(UpdateTemplate, group))

    def _bags_in(self, activations: Tensor) -> int:
        """The output rows over all features."""
        return activations.shape[-2] * (len(self.group.features) if self.group.joined_width else 1)

    def lookup(self, call: Operands, out: Tensor) -> None:
        self._run_over_bags(self.pool, call, self._bags_in(out), out)

    def _run_over_bags(self, bag_kernel: Kernel, call: Operands, bags: int, out: Tensor) -> None:
        template = self.lookup_template(sizes_of(call, bags))
        block = template.filled(call)
        block.out = out.data_ptr()
        block.out_stride = out.nbytes // block.members
        run_on_buffers(bag_kernel, block, call.buffers, call.members)
        if block.failed:
            refuse(call)

    def prepare_update(
        self, call: Operands, grads: Sequence[Tensor], where: Tensor | None, new_counters: Tensor
    ) -> CpuUpdate:
        bags = self._bags_in(grads[0]) if len(grads) == 1 else sum([grad.shape[-2] for grad in grads])
        template = self.update_template(sizes_of(call, bags))
        if self.group.has_max:
            grads = [self._with_shares(call, grads, bags, template.block.length)]
        elif call.members:
            grads = [end_to_end(grads, call.members)]
        update = CpuUpdate(template, self.apply, call, where, new_counters)
        update.point_at_gradients(grads)
        update.sort(self.sort)
        return update

    def _with_shares(self, call: Operands, grads: Sequence[Tensor], bags: int, positions: int) -> Tensor:
        """The features' gradients end to end, and then each position's share of a max-pooled bag's."""
        if self.group.joined_width:
            grads = feature_columns(self.group, grads[0])
        whole = end_to_end(grads, call.members, spare_rows=positions)
        self._run_over_bags(
            kernel(share_max_gradient, dataclasses.replace(self.group.rows, rule=None)), call, bags, whole
        )
        return whole
