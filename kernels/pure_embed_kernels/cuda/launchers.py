"""The constants that each kernel is compiled with, for one group. Each method keeps the launchers that it makes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch

from ..call.layout import Group
from ..call.rows import RowFormat
from ..rules.program import Program
from . import rule, tiles
from .apply import apply_kernel
from .gradients import GradientForm
from .keys import KEYS_A_PROGRAM, KEYS_WARPS, keys_kernel, scales_kernel
from .launch import Launcher
from .lookup import pool_kernel
from .runs import SORTED_A_PROGRAM, runs_kernel
from .tiles import BagTile

F = TypeVar("F", bound=Callable[..., Launcher])
UNIFORMS_A_PROGRAM = 32


def _kept(method: F) -> F:
    @functools.wraps(method)
    def cached(self: Launchers, **variant: Hashable) -> Launcher:
        key = method, *variant.values()
        launcher = self.kept.get(key)
        if launcher is None:
            launcher = self.kept[key] = method(self, **variant)
        return launcher

    return cached  # type: ignore[return-value]


class Launchers:
    def __init__(self, group: Group, device: torch.device) -> None:
        self.group = group
        self.device = device
        self.warps = tiles.warps_for(group.rows.dim)
        self.alignment = tiles.activation_alignment(group)
        self.kept: dict[Hashable, Launcher] = {}

    @_kept
    def pool(self, *, tile: BagTile, stacked: tuple[bool, ...], weighted: bool, winners: bool) -> Launcher:
        group, rows = self.group, self.group.rows.for_lookup
        return Launcher(
            pool_kernel,
            self.device,
            self.warps,
            DIM=rows.dim,
            BLOCK_DIM=tiles.block_dim(rows.dim),
            BAGS=tile.bags,
            IDS=tile.ids,
            WIDE=rows.wide,
            STACKED=stacked,
            BITS=rows.bits,
            READ=rows.read and rule.constants(rows.read.body, rows.dim, len(rows.wide)),
            UNIFORMS=len(rows.read.prelude.outputs) if rows.read else 0,
            IS_MATRIX=bool(group.matrix_features),
            JOINED_WIDTH=0 if winners else group.joined_width,
            ALIGNMENT=self.alignment,
            WEIGHTED=weighted,
            DIVIDES=group.divides,
            HAS_MAX=group.has_max,
            WINNERS=winners,
        )

    @_kept
    def uniforms_for_reading(self) -> Launcher:
        constants = self._prelude(self.group.rows.read)
        return Launcher(rule.uniforms_kernel, self.device, warps=1, BLOCK=UNIFORMS_A_PROGRAM, **constants)

    def _prelude(self, program: Program | None) -> dict[str, Any]:
        assert program is not None
        return {"HYPER_COUNT": self.group.hyper_count, "PRELUDE": rule.constants(program.prelude, 1, 0)}

    @_kept
    def keys(self, *, key_dtype: torch.dtype, weighted: bool) -> Launcher:
        """Launchers differ by `key_dtype`, which the kernel reads from its pointer."""
        return Launcher(
            keys_kernel,
            self.device,
            KEYS_WARPS,
            BLOCK=KEYS_A_PROGRAM,
            IS_MATRIX=bool(self.group.matrix_features),
            WEIGHTED=weighted,
            TRANSLATED=self.group.is_translated,
            NOTES_BAGS=self.group.divides or self.group.has_max,
            **self._prelude(self.group.rows.rule),
        )

    @_kept
    def scales(self, *, tile: BagTile) -> Launcher:
        return Launcher(
            scales_kernel,
            self.device,
            warps=1,
            BAGS=tile.bags,
            IDS=tile.ids,
            IS_MATRIX=bool(self.group.matrix_features),
            TRANSLATED=self.group.is_translated,
        )

    def _summing(self, weighted: bool) -> dict[str, Any]:
        group = self.group
        form = GradientForm(group.rows.dim, self.alignment, weighted, group.divides, group.has_max)
        return {"BLOCK_DIM": tiles.block_dim(group.rows.dim), "LANES": tiles.gradient_lanes(group), "FORM": form}

    @_kept
    def runs(self, *, key_dtype: torch.dtype, weighted: bool) -> Launcher:
        return Launcher(runs_kernel, self.device, self.warps, BLOCK=SORTED_A_PROGRAM, **self._summing(weighted))

    @_kept
    def apply(
        self,
        *,
        summary: RowFormat | None,
        weighted: bool,
        stacked: bool,
        has_where: bool,
        has_log: bool,
    ) -> Launcher:
        """Launchers differ by `has_log`, which the kernel reads from the length of a tuple."""
        rows = summary or self.group.rows
        assert rows.rule is not None
        return Launcher(
            apply_kernel,
            self.device,
            self.warps,
            RUNS=tiles.runs_in_a_tile(self.group.rows),
            WIDE=rows.wide,
            RULE=rule.constants(rows.rule.body, rows.dim, len(rows.buffers)),
            UNIFORMS=len(rows.rule.prelude.outputs),
            HYPER_COUNT=self.group.hyper_count,
            STACKED=stacked,
            HAS_WHERE=has_where,
            TRANSLATED=self.group.is_translated and summary is None,
            BY_POSITION=summary is not None,
            **self._summing(weighted),
        )
