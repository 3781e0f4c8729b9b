"""Packs a TorchRec `KeyedJaggedTensor` whole, without making tensors for each of its features."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from pure_embed_kernels import ops
from pure_embed_kernels.call.header import FeatureSizes
from pure_embed_kernels.call.layout import Pooling

from .id_checks import Bags, check_bags
from .ids import Jagged, KeyedJagged, Packed, refuse_inverse_indices
from .packing import checked_header, joined_weights, packing_device
from .plan import plan_for_entries
from .state import Embeddings


def can_pack_whole(ids: KeyedJagged) -> bool:
    """Whether every feature has the same number of bags, and the tensors agree with that."""
    names = ids.keys()
    if ids.variable_stride_per_key() or not names or len(set(names)) < len(names):
        return False
    starts = ids.offset_per_key()
    has_offsets = ids.offsets().shape == (len(names) * ids.stride() + 1,) and len(starts) == len(names) + 1
    return has_offsets and starts == sorted(starts) and starts[0] >= 0 and starts[-1] <= ids.values().numel()


def _offsets_by_feature(ids: KeyedJagged) -> Tensor:
    """`[features, bags + 1]`, each row starting at 0."""
    offsets = ids.offsets().contiguous()
    windows = offsets.as_strided((len(ids.keys()), ids.stride() + 1), (ids.stride(), 1))
    return windows - windows[:, :1]


def _runs(entries: Sequence[int]) -> list[slice]:
    """`entries` as stretches of neighbours."""
    runs: list[slice] = []
    for entry in entries:
        if runs and runs[-1].stop == entry:
            runs[-1] = slice(runs[-1].start, entry + 1)
        else:
            runs.append(slice(entry, entry + 1))
    return runs


def pack_whole(emb: Embeddings, ids: KeyedJagged) -> Packed:
    """For ids that pass `can_pack_whole`."""
    refuse_inverse_indices(ids)
    plan = plan_for_entries(emb._key, tuple(ids.keys()))
    values, weights, starts, bags = ids.values(), ids.weights_or_none(), ids.offset_per_key(), ids.stride()
    device = packing_device(emb._counters, [values])
    # The features share these tensors, and only max pooling asks more of them.
    strictest = next((each for each in plan.features if each.pooling is Pooling.MAX), plan.features[0])
    check_bags(strictest, Bags(values, ids.offsets(), weights, is_jagged=True), device)
    offsets = _offsets_by_feature(ids)

    sizes = []
    for index, feature in enumerate(plan.features):
        count = starts[index + 1] - starts[index]
        outputs = count if feature.pooling is Pooling.NONE else bags
        sizes.append(FeatureSizes(count, bags + 1, 0 if weights is None else count, outputs))
    packed_ids = []
    packed_weights = []
    for part in plan.parts:
        runs = _runs(part.entries)
        spans = [slice(starts[run.start], starts[run.stop]) for run in runs]
        header = checked_header(part, [sizes[i] for i in part.entries])
        packed_ids += ops.join(header, [*(values[span] for span in spans), *(offsets[run].flatten() for run in runs)])
        packed_weights.append(
            joined_weights(part, [] if weights is None else [weights[span] for span in spans], device)
        )
    shapes = tuple((size.outputs,) for size in sizes) if plan.has_unpooled else ((bags,),)
    counts = tuple((size.values, size.offsets, weights is not None) for size in sizes)
    return Packed(plan.form, shapes, counts, tuple(packed_ids), tuple(packed_weights))


def split_whole(ids: KeyedJagged) -> dict[str, Jagged]:
    """`by_feature` in a few calls to torch, for ids that pass `can_pack_whole`."""
    refuse_inverse_indices(ids)
    edges = ids.offset_per_key()
    weights = ids.weights_or_none()
    values = ids.values().tensor_split(edges)[1:-1]
    factors = [None] * len(values) if weights is None else weights.tensor_split(edges)[1:-1]
    return dict(zip(ids.keys(), map(Jagged, values, _offsets_by_feature(ids).unbind(), factors), strict=True))
