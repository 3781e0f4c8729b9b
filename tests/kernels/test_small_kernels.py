"""The CPU's kernels for single jobs, each against plain Python or plain torch."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pure_embed as pe
from helpers import POOLINGS, random_bags
from pure_embed._tables.call_plan import plan_of
from pure_embed_kernels.cpu import checksums, distinct, locate
from pure_embed_kernels.reference import locate as reference_locate
from pure_embed_kernels.reference import ordering

SEGMENTS = 3
KEYS = st.integers(-2, 5) | st.integers(-(2**63), 2**63 - 1)


def by_sorting(segments, ids, count):
    return ordering.distinct_ids(segments, ids, count, are_keys=True, keep_repeats=False)


@pytest.mark.parametrize("find", [distinct.distinct_ids, by_sorting])
@given(pairs=st.lists(st.tuples(st.integers(0, SEGMENTS), KEYS), max_size=60))
def test_each_distinct_id_of_a_segment_gets_one_number(find, pairs):
    segments, ids = torch.tensor(pairs, dtype=torch.int64).view(-1, 2).unbind(-1)
    found = find(segments, ids, SEGMENTS)
    listed = list(zip(torch.repeat_interleave(found.counts).tolist(), found.ids.tolist(), strict=False))
    assert sorted(listed) == sorted({pair for pair in pairs if pair[0] < SEGMENTS})
    assert found.numbers.tolist() == [listed.index(pair) if pair[0] < SEGMENTS else -1 for pair in pairs]


@pytest.mark.parametrize("keyed", [False, True])
@pytest.mark.parametrize("padding_id", [None, 2])
@pytest.mark.parametrize("bags", [0, 1, 9])
def test_the_kernel_locates_ids_as_the_reference_does(keyed, padding_id, bags):
    tables = dict.fromkeys("ab", pe.Table(7, 4, keyed=keyed, padding_id=padding_id))
    features = {f"{name} {pooling}": pe.Feature(name, pooling=pooling) for name in tables for pooling in POOLINGS}
    emb = pe.init(tables, features, pe.sgd())
    ids = {name: random_bags(9, bags, weighted="max" not in name, spare=2, low=-1) for name in features}
    packed = pe.pack(emb, ids | {"a mean": torch.randint(-1, 9, (bags, 3)), "b sum": torch.randint(9, (bags,))})
    (group,) = plan_of(emb._spec, packed._form).invocation(updating=False).layout.groups
    want = reference_locate.locate_fusibly(group, packed._ids[0])[:4]
    torch.testing.assert_close(locate.locate(group, packed._ids[0], packed._weights[0]), list(want))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("shape", [(0, 3), (5, 1), (4, 67)], ids=str)
def test_weighted_sums_wrap_round_as_torch_does(dtype, shape):
    limits = torch.iinfo(dtype)
    rows = torch.randint(limits.min, limits.max, shape, dtype=dtype)
    factors = torch.randint(-(2**63), 2**63 - 1, shape[1:])
    assert torch.equal(checksums.weighted_sums(rows, factors), (rows * factors).sum(-1))
