"""Names a state's tensors for a file. The names do not depend on which tables share a buffer."""

from __future__ import annotations

from collections.abc import Mapping
from urllib.parse import quote

import torch
from torch import Tensor

from pure_embed_kernels.call.counters import FAULTS_WIDTH, SEED, SKIPPED_STEPS, STEP
from pure_embed_kernels.call.key_index import KEY_COUNTS_WIDTH
from pure_embed_kernels.call.row_format import INIT_SCALE

from .._dense.state import Dense
from .._tables.allocate import hyper_row
from .._tables.extents import Occupancy, table_views
from .._tables.placement import split_by_place
from .._tables.spec import intern
from .._tables.state import Embeddings


def name_of(*components: object) -> str:
    return "/".join(quote(str(component), safe="", errors="backslashreplace") for component in components)


def buffer_tensors(emb: Embeddings, occupied: Mapping[str, Occupancy]) -> list[dict[str, Tensor]]:
    """Returns views of each buffer's tables, in order. Only weights and wide slots keep an axis for the columns."""
    views = table_views(emb._spec, emb._buffers, occupied)
    found = []
    for group in emb._spec.groups:
        names = [table.name for table in group.layout.tables]
        for buffer_name, is_wide in zip(group.buffer_names, (*group.layout.rows.wide, False), strict=False):
            by_name = {name_of("tables", name, *buffer_name): views[name][buffer_name] for name in names}
            found.append(by_name if is_wide else {name: view.squeeze(-1) for name, view in by_name.items()})
    return found


def in_file_order(emb: Embeddings) -> dict[str, Tensor]:
    """Orders the tables so that those which share a buffer, when none is placed, can be mapped as one."""
    spec = emb._spec
    views = {name: view for each in buffer_tensors(emb, emb._occupancies()) for name, view in each.items()}
    unplaced = intern(spec.tables, spec.features, split_by_place(spec.tables, spec.usages, places={}))
    names = [
        name_of("tables", table.name, *buffer_name)
        for group in unplaced.groups
        for buffer_name in group.buffer_names
        for table in group.layout.tables
    ]
    return {name: views[name] for name in names}


def first_value_tensors(emb: Embeddings) -> dict[str, Tensor]:
    """Returns the numbers that say how each table's rows start. Version 0.1 neither writes nor reads them."""
    return {
        name_of("tables", name, "first_values"): hyper_row(emb, name)[..., INIT_SCALE:] for name in emb._spec.tables
    }


def counter_and_hyper_tensors(emb: Embeddings) -> dict[str, Tensor]:
    spec = emb._spec
    found = {"step": emb._counters[..., STEP], "seed": emb._counters[..., SEED]}
    for feature, start in spec.counter_of.items():
        found[name_of("features", feature, "faults")] = emb._counters[..., start : start + FAULTS_WIDTH]
    found["faults"] = emb._counters[..., SKIPPED_STEPS:]  # the format has this name for the last three counters
    for table, start in spec.key_counts_at.items():
        found[name_of("tables", table, "census")] = emb._counters[..., start : start + KEY_COUNTS_WIDTH]
    for table, offset in spec.source_offset_at.items():
        found[name_of("tables", table, "source_offset")] = emb._counters[..., offset]
    for group, hyper in zip(spec.groups, emb._hyper, strict=True):
        for layout, values in zip(group.layout.tables, hyper.unbind(-2), strict=True):
            for name, value in zip(("frozen", *group.usage.hyper), values[..., :INIT_SCALE].unbind(-1), strict=True):
                found[name_of("tables", layout.name, "hyper", name)] = value
    return found


def dense_tensors(state: Dense) -> dict[str, Tensor]:
    """Returns the tensors of dense parameters. A complex one becomes a real one with a last axis of 2."""
    spec = state._spec
    found = {"step": state._step}
    found |= {name_of("hyper", name): value for name, value in zip(spec.hyper, state._hyper, strict=True)}
    found |= {name_of("params", index): view for index, view in sorted(spec.params_in(state._buffers[0]).items())}
    for slot, views in spec.slots_in(state._buffers).items():
        found |= {name_of("slots", slot, index): view for index, view in sorted(views.items())}
    return {name: torch.view_as_real(tensor) if tensor.is_complex() else tensor for name, tensor in found.items()}
