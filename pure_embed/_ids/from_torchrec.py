"""Reads a TorchRec `KeyedJaggedTensor` as TorchRec does and, where it can, whole: with no tensors for each feature."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from pure_embed_kernels.call.header import FeatureSizes
from pure_embed_kernels.call.layout import Pooling
from pure_embed_kernels.operators import ops
from pure_embed_kernels.private_torch.modes import is_compiling

from .._base.errors import unknown
from .._base.tracing import static
from .._tables.call_plan import plan_for_entries
from .._tables.spec import SPECS, Spec, kept_with_spec
from .._tables.state import Embeddings
from .containers import Bags, Jagged, KeyedJagged, Packed, bags_at, by_feature, check_bags
from .packed_tensors import checked_header, joined_weights, packing_device


def can_pack_whole(emb: Embeddings, ids: KeyedJagged) -> bool:
    return ids.inverse_indices_or_none() is None and _are_read_alike(emb._spec, tuple(ids.keys())) and _is_regular(ids)


@kept_with_spec
def _are_read_alike(spec: Spec, keys: tuple[str, ...]) -> bool:
    """Returns whether each key is a feature, and all or none of those take weights."""
    return spec.features.keys() >= set(keys) and len({spec.features[key].ignore_weights for key in keys}) == 1


def _is_regular(ids: KeyedJagged) -> bool:
    """Returns whether every feature has the same number of bags, and the tensors agree with that."""
    names = ids.keys()
    if ids.variable_stride_per_key() or not names or len(set(names)) < len(names):
        return False
    starts = ids.offset_per_key()
    has_offsets = ids.offsets().shape == (len(names) * ids.stride() + 1,) and len(starts) == len(names) + 1
    return has_offsets and starts == sorted(starts) and starts[0] >= 0 and starts[-1] <= ids.values().numel()


def _offsets_by_feature(ids: KeyedJagged) -> Tensor:
    """Returns the offsets as `[features, bags + 1]`, with each row starting at 0."""
    offsets = ids.offsets().contiguous()
    windows = offsets.as_strided((len(ids.keys()), ids.stride() + 1), (ids.stride(), 1))
    return windows - windows[:, :1]


def _runs(entries: Sequence[int]) -> list[slice]:
    """Returns `entries` as slices of consecutive numbers."""
    runs: list[slice] = []
    for entry in entries:
        if runs and runs[-1].stop == entry:
            runs[-1] = slice(runs[-1].start, entry + 1)
        else:
            runs.append(slice(entry, entry + 1))
    return runs


def pack_whole(emb: Embeddings, ids: KeyedJagged) -> Packed:
    """Packs ids that pass `can_pack_whole`, without making tensors for each feature."""
    plan = plan_for_entries(emb._spec, tuple(ids.keys()))
    values, weights, starts, bags = ids.values(), ids.weights_or_none(), ids.offset_per_key(), ids.stride()
    if plan.ignore_weights[0]:
        weights = None
    device = packing_device(emb._counters, [values])
    # The features share these tensors, and only max pooling asks more of them.
    strictest = next((feature for feature in plan.features if feature.pooling is Pooling.MAX), plan.features[0])
    check_bags(strictest.name, strictest.pooling, Bags(values, ids.offsets(), weights, is_jagged=True), device)
    offsets = _offsets_by_feature(ids)

    sizes = []
    for index, feature in enumerate(plan.features):
        count = starts[index + 1] - starts[index]
        outputs = count if feature.pooling is Pooling.NONE else bags
        sizes.append(FeatureSizes(count, bags + 1, 0 if weights is None else count, outputs))
    packed_ids = []
    packed_weights = []
    for group_plan in plan.groups:
        runs = _runs(group_plan.entries)
        spans = [slice(starts[run.start], starts[run.stop]) for run in runs]
        header = checked_header(group_plan, [sizes[i] for i in group_plan.entries])
        group_values = [values[span] for span in spans]
        group_offsets = [offsets[run].flatten() for run in runs]
        packed_ids += ops.join(header, group_values + group_offsets)
        group_weights = [] if weights is None else [weights[span] for span in spans]
        packed_weights.append(joined_weights(group_plan, group_weights, device))
    shapes = tuple((size.outputs,) for size in sizes) if plan.has_unpooled else ((bags,),)
    counts = tuple((size.values, size.offsets, weights is not None) for size in sizes)
    return Packed(plan.key, shapes, counts, tuple(packed_ids), tuple(packed_weights))


def by_key(ids: KeyedJagged) -> dict[str, Jagged]:
    if is_compiling() or not _is_regular(ids):
        return dict(by_feature(ids))  # type: ignore[arg-type]
    edges = ids.offset_per_key()
    weights = ids.weights_or_none()
    values = ids.values().tensor_split(edges)[1:-1]
    factors = [None] * len(values) if weights is None else weights.tensor_split(edges)[1:-1]
    return dict(zip(ids.keys(), map(Jagged, values, _offsets_by_feature(ids).unbind(), factors), strict=True))


def for_features(emb: Embeddings, ids: KeyedJagged) -> dict[str, Jagged]:
    """Returns the ids of each of the state's features that reads one of the keys."""
    given = by_key(ids)
    inverse = ids.inverse_indices_or_none()
    found = {}
    for feature, key, is_pooled in _readers(emb._key, tuple(given)):
        # TorchRec applies inverse indices to pooled rows only.
        found[feature] = given[key] if inverse is None or not is_pooled else _expanded(key, given[key], *inverse)
    return found


@static
def _readers(spec_key: str, keys: tuple[str, ...]) -> tuple[tuple[str, str, bool], ...]:
    return _find_readers(SPECS[spec_key], keys)


@kept_with_spec
def _find_readers(spec: Spec, keys: tuple[str, ...]) -> tuple[tuple[str, str, bool], ...]:
    """Returns each feature that reads a key, with that key and whether the feature pools.

    A key that is no feature's name is read by the features named `key@table`.
    """
    shared: dict[str, list[str]] = {}
    for name in spec.features:
        for index, letter in enumerate(name):
            if letter == "@" and name not in keys:
                shared.setdefault(name[:index], []).append(name)
    readers = {name: key for key in keys for name in ([key] if key in spec.features else shared.get(key, []))}
    # A batch may carry keys for other modules. But where a feature has got none, a spare key is likelier misspelt.
    spare = [key for key in keys if key not in spec.features and key not in shared]
    if spare and len(readers) < len(spec.features):
        raise unknown("feature", spare[0], spec.features)
    return tuple((name, key, spec.features[name].pooling is not None) for name, key in readers.items())


def _expanded(key: str, bags: Jagged, keys: list[str], indices: Tensor) -> Jagged:
    """Returns the bags in the order of a key's inverse indices, which name each as often as it was in the batch."""
    if key not in keys:
        raise ValueError(f"This KeyedJaggedTensor has inverse indices, but none for {key!r}.")
    chosen = indices[keys.index(key)].long()
    lengths = bags.offsets.diff()
    if (lengths < 0).any() or bags.offsets[0] != 0 or bags.offsets[-1] > len(bags.values):
        raise ValueError(f"Feature {key!r} has bad offsets: they must start at 0, never decrease, and fit its ids.")
    if ((chosen < 0) | (chosen >= len(lengths))).any():
        raise IndexError(f"Feature {key!r} has an inverse index outside its {len(lengths)} bags.")
    return bags_at(bags, chosen)
