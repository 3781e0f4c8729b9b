"""A state's tensors under names that say nothing of how it shares buffers."""

from __future__ import annotations

from urllib.parse import quote

import torch
from torch import Tensor

from pure_embed_kernels.call.counters import FAULTS_WIDTH, SEED, STEP

from ..._dense.state import Dense
from ..._tables.state import Embeddings


def name_of(*steps: object) -> str:
    return "/".join(quote(str(step), safe="", errors="backslashreplace") for step in steps)


def buffer_parts(emb: Embeddings) -> list[dict[str, Tensor]]:
    """For each buffer, views of its tables in order."""
    found = []
    for group in emb._spec.groups:
        kinds = [(("weights",), True), *((("slots", slot.name), slot.wide) for slot in group.mode.slots)]
        for buffer, (kind, wide) in zip(emb._buffers[group.buffers], kinds, strict=True):
            views = (buffer if wide else buffer.squeeze(-1)).split(
                [t.rows for t in group.layout.held.tables], -1 - wide
            )
            found.append({name_of("tables", t.name, *kind): x for t, x in zip(group.layout.tables, views, strict=True)})
    return found


def small_parts(emb: Embeddings) -> dict[str, Tensor]:
    spec = emb._spec
    found = {"step": emb._counters[..., STEP], "seed": emb._counters[..., SEED]}
    for feature, start in spec.counter_of.items():
        name = "faults" if feature is None else name_of("features", feature, "faults")
        found[name] = emb._counters[..., start : start + FAULTS_WIDTH]
    for group, hyper in zip(spec.groups, emb._hyper, strict=True):
        for table, values in zip(group.layout.tables, hyper.unbind(-2), strict=True):
            for name, value in zip(("frozen", *group.mode.hyper), values.unbind(-1), strict=True):
                found[name_of("tables", table.name, "hyper", name)] = value
    return found


def dense_parts(state: Dense) -> dict[str, Tensor]:
    """Complex tensors are real ones with a last axis of 2."""
    spec = state._spec
    found = {"step": state._step}
    found |= {name_of("hyper", name): value for name, value in zip(spec.hyper, state._hyper, strict=True)}
    found |= {name_of("params", index): view for index, view in spec.params_in(state._buffers[0]).items()}
    for slot, views in spec.slots_in(state._buffers).items():
        found |= {name_of("slots", slot, index): view for index, view in sorted(views.items())}
    return {name: torch.view_as_real(x) if x.is_complex() else x for name, x in found.items()}
