"""The loss, the search and the measures, against float64 maths on all the items."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import forward_ad
from torch.func import vmap

import pure_embed as pe
from conftest import exhaustive_when, using
from helpers import assert_close, assert_same, descend, jagged, keyed, one_table, random_bags
from pure_embed.retrieval import hit_rate, mrr, ndcg, sampled_softmax, top_k
from pure_embed_kernels.reference import best_rows


def by_sorting(rows, queries, k, seen=()):
    scores = F.pad(queries.double() @ rows.double().T, (0, k), value=-math.inf).nan_to_num(
        -math.inf, math.inf, -math.inf
    )
    for query, row in seen:
        scores[query, row] = -math.inf
    scores, ids = (each[:, :k] for each in scores.sort(descending=True, stable=True))
    return scores.to(queries.dtype), torch.where(scores == -math.inf, -1, ids)


@pytest.mark.parametrize("back_end", ["numba", "reference"])
@settings(max_examples=60)
@given(
    rows=st.sampled_from([0, 1, 15, 33, 700]),
    queries=st.integers(0, 7),
    k=st.sampled_from([0, 1, 5, 40]),
    order=st.sampled_from([lambda x: x, lambda x: x.sort(0).values]),
    padding=st.sampled_from([-1, 0, 14]),
)
def test_top_k_equals_sorting_every_score(back_end, rows, queries, k, order, padding):
    """Small integers give exact scores, and many ties."""
    table, asked = order(torch.randint(-3, 4, (rows, 3)).float()), torch.randint(-3, 4, (queries, 3)).float()
    table[rows // 2 : rows // 2 + 1] = math.nan
    bags = random_bags(rows + 5, queries, longest=20, spare=2, low=-3)
    owners = torch.repeat_interleave(bags.offsets.diff()).tolist()
    pairs = [*zip(owners, bags.values.tolist(), strict=False), *((query, padding) for query in range(queries))]
    with using(back_end), pytest.MonkeyPatch.context() as patch:
        patch.setattr(best_rows, "_TILE_SCORES", {"cpu": 200})
        patch.setattr(best_rows, "_MOST_QUERIES", 3)
        got = top_k(one_table(table, padding_id=padding), "t", asked, k, exclude=bags)
    assert_same(got, by_sorting(table, asked, k, [(query, row) for query, row in pairs if 0 <= row < rows]))


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize(("dim", "dtype"), [(17, torch.float32), (200, torch.float32), (40, torch.float64)], ids=str)
@pytest.mark.parametrize(("queries", "k"), [(1, 10), (301, 3), (6, 9_000)])
@exhaustive_when(lambda case: case.dim > 17)
def test_a_large_search_on_any_number_of_threads(threads, dim, dtype, queries, k, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    table, asked = (torch.randint(-3, 4, (count, dim)).to(dtype) for count in (70_001 // queries + 8_000, queries))
    bags = random_bags(len(table), queries, longest=300)
    seen = zip(torch.repeat_interleave(bags.offsets.diff()).tolist(), bags.values.tolist(), strict=True)
    assert_same(top_k(one_table(table, dtype=dtype), "t", asked, k, exclude=bags), by_sorting(table, asked, k, seen))


def test_a_keyed_table_breaks_ties_by_the_lower_key(real_device):
    emb = keyed(9, device=real_device, padding_id=3)
    for keys in ([7, 2**63 - 1], [-(2**63), 5], [-4]):
        emb = pe.with_rows(emb, "t", torch.tensor(keys).to(real_device), torch.ones(len(keys), 4).to(real_device))
    _, found = top_k(emb, "t", torch.ones(1, 4).to(real_device), 5, exclude=jagged([5], [0, 1], device=real_device))
    assert found.tolist() == [[-(2**63), -4, 7, 2**63 - 1, -1]]


def test_a_repeated_search_follows_its_state_its_queries_and_its_mode():
    first, query = one_table([1, 3, 2]), torch.ones(1, 1)
    assert top_k(first, "t", query, 1)[1] == 1
    second = pe.with_rows(first, "t", torch.tensor([0]), torch.tensor([[9.0]]))
    calls = (second, query), (first, query), (second, query), (second, -query)
    assert [int(top_k(emb, "t", asked, 1)[1]) for emb, asked in calls] == [0, 1, 0, 2]
    assert top_k(second, "t", query, 1, exclude=jagged([0], [0, 1]))[1] == 1
    assert torch.func.grad(lambda asked: top_k(second, "t", asked, 1)[0].sum())(query) == 9
    with forward_ad.dual_level():
        assert forward_ad.unpack_dual(top_k(second, "t", forward_ad.make_dual(query, query), 1)[0]).tangent == 9


def second_of_two(device, optimizer=None, **options):
    tables = {"other": pe.Table(7, 16, **options), "t": pe.Table(300, 16, **options)}
    return pe.init(tables, {"f": pe.Feature("t")}, optimizer or pe.rowwise_adagrad(0.1), device=device)


def stepped(emb):
    return descend(descend(emb, {"f": torch.arange(99).to(emb.device)}), {"f": torch.arange(9).to(emb.device)})


def left_behind(emb):
    stepped(emb)
    return emb


STATES = {
    "an old state": lambda device: left_behind(second_of_two(device)),
    "frozen": lambda device: pe.freeze(second_of_two(device)),
    "8 bits": lambda device: pe.quantize(second_of_two(device), 8),
    "4 bits": lambda device: pe.quantize(second_of_two(device), 4),
    "bfloat16": lambda device: second_of_two(device, dtype=torch.bfloat16),
    "max_norm": lambda device: second_of_two(device, max_norm=0.5),
    "global decay": lambda device: stepped(
        second_of_two(device, pe.rowwise_adagrad(0.1, weight_decay=3, decay="global"))
    ),
}


@pytest.mark.parametrize("kind", STATES)
def test_top_k_sees_rows_as_a_lookup_does(kind, real_device):
    emb, queries = STATES[kind](real_device), torch.randn(9, 16)
    got = tuple(each.cpu() for each in top_k(emb, "t", queries.to(real_device), 20))
    assert_same(got, by_sorting(pe.lookup(emb, {"f": torch.arange(300).to(real_device)})["f"].cpu(), queries, 20), 1e-5)


def test_top_k_in_a_compiled_vmap():
    members, queries, seen = (
        [one_table(torch.randn(50, 5)) for _ in range(2)],
        torch.randn(3, 5),
        random_bags(50, 3, 30),
    )
    search = pe.jit(vmap(lambda emb, queries, seen: top_k(emb, "t", queries, 4, exclude=seen), (0, None, None)))
    want = [top_k(emb, "t", queries, 4, exclude=seen) for emb in members]
    assert_same(search(pe.stack(members), queries, seen), pe.stack(want))


def test_hard_negatives_can_be_mined_inside_a_loss():
    emb = one_table([1, 2, 3])
    step = pe.make_step(lambda _, rows, __: (rows["f"].sum(), top_k(emb, "t", rows["f"], 1)[1]), has_aux=True)
    assert step(pe.TrainState(emb), pe.Batch({"f": torch.tensor([0])}))[1][1].tolist() == [[2]]


@pytest.mark.parametrize(
    ("arguments", "exclude", "message"),
    [
        (("tt", torch.ones(1, 1), 1), None, "no table 'tt'"),
        (("t", torch.ones(1, 2), 1), None, r"'t' needs queries of shape \[n, 1\]"),
        (("t", torch.ones(1, 1), 10**9), None, "k must be from 0 to 100,000"),
        (("t", torch.ones(1, 1), 1), jagged([0], [0, 1, 1]), "2 offsets, one more than there are queries"),
        (("t", torch.ones(1, 1), 1), jagged([0], [0, 2**40]), "exclude has bad offsets"),
    ],
)
def test_bad_searches(arguments, exclude, message):
    with pytest.raises(ValueError, match=message):
        top_k(one_table([1]), *arguments, exclude=exclude)


@pytest.mark.parametrize("shape", [(9,), (2, 3, 9)], ids=["shared negatives", "their own"])
def test_with_every_item_as_a_negative_the_loss_and_its_gradient_are_the_softmaxs(shape):
    items, queries = (torch.randn(size, dtype=torch.float64, requires_grad=True) for size in ((9, 4), (2, 3, 4)))
    targets, every, weights = (
        torch.randint(9, (2, 3)),
        torch.arange(9).expand(shape),
        torch.tensor([[1, 0, 2], [0, 0, 1]]),
    )
    got = sampled_softmax(
        30 * queries, items[targets], items[every], positive_ids=targets, negative_ids=every, weights=weights
    )
    want = (F.cross_entropy((30 * queries @ items.T).mT, targets, reduction="none") * weights).sum() / 4
    assert_same(*([loss, *torch.autograd.grad(loss, (items, queries))] for loss in (got, want)), 1e-9)


def test_the_correction_makes_a_skewed_sample_estimate_the_whole_softmax():
    items, queries, targets = torch.randn(20, 4) / 2, torch.randn(5, 4), torch.arange(5)
    chances = torch.arange(1.0, 21) / 210
    drawn = pe.random.categorical(0, chances.log(), shape=100_000)
    options = {"positive_ids": targets, "negative_ids": drawn, "negative_log_q": (len(drawn) * chances[drawn]).log()}
    assert_close(
        sampled_softmax(queries, items[targets], items[drawn], **options),
        F.cross_entropy(queries @ items.T, targets),
        0.01,
    )


@pytest.mark.parametrize("negatives", [0, 2])
def test_with_no_negative_left_the_loss_and_its_gradient_are_zero(negatives):
    queries, ids = torch.ones(1, 3, requires_grad=True), torch.zeros(negatives, dtype=torch.int64)
    loss = sampled_softmax(queries, queries, torch.ones(negatives, 3), positive_ids=torch.tensor([0]), negative_ids=ids)
    assert (loss.item(), torch.autograd.grad(loss, queries)[0].tolist()) == (0, [[0, 0, 0]])


@settings(max_examples=30)
@given(
    dtype=st.sampled_from([torch.float16, torch.bfloat16, torch.float32]),
    counted=st.lists(st.booleans(), min_size=4, max_size=4).filter(any),
    drawn=st.lists(st.booleans(), min_size=3, max_size=3),
    junk=st.sampled_from([0, math.inf, math.nan]),
)
def test_padding_changes_neither_the_loss_nor_its_gradient(dtype, counted, drawn, junk):
    counted, drawn = torch.tensor(counted), torch.tensor(drawn)
    rows = [torch.randn(count, 2).to(dtype) for count in (4, 4, 3)]
    own_log_q, other_log_q = (torch.rand(len(real)).log().masked_fill(~real, -math.inf) for real in (counted, drawn))
    rows[0][~counted] = junk
    loss = sampled_softmax(
        *(each.requires_grad_() for each in rows), positive_log_q=own_log_q, negative_log_q=other_log_q, weights=counted
    )
    queries, positives, negatives = (
        each.double()[real] for each, real in zip(rows, (counted, counted, drawn), strict=True)
    )
    own = (queries * positives).sum(-1, keepdim=True) - own_log_q[counted, None]
    want = -torch.cat([own, queries @ negatives.T - other_log_q[drawn]], -1).log_softmax(-1)[:, 0].mean()
    assert_close(loss, want)
    assert_same(torch.autograd.grad(loss, rows), torch.autograd.grad(want, rows), 0.01)


def test_a_large_loss_in_float16_does_not_overflow():
    queries = torch.zeros(16_384, 2, dtype=torch.float16)
    assert_close(sampled_softmax(queries, queries, queries[:256]), math.log(257))


@pytest.mark.parametrize(
    "option",
    [
        {"weights": torch.ones(4, 1)},
        {"positive_log_q": torch.ones(4, 1)},
        {"negative_log_q": torch.ones(4, 1)},
        {"positive_ids": torch.ones(4), "negative_ids": torch.arange(3)},
        {"negative_ids": torch.arange(1), "positive_ids": torch.arange(4)},
    ],
    ids=lambda option: next(iter(option)),
)
def test_no_argument_of_the_loss_broadcasts_by_accident(option):
    with pytest.raises((TypeError, ValueError), match=f"The {next(iter(option))} must"):
        sampled_softmax(torch.ones(4, 2), torch.ones(4, 2), torch.ones(3, 2), **option)


IDS = st.lists(st.sampled_from([-(2**63), -7, -2, -1, 0, 1, 2, 2**63 - 1]), min_size=3, max_size=3)


@given(st.lists(st.tuples(IDS, IDS), min_size=1, max_size=5))
def test_the_measures_follow_their_definitions(queries):
    found, gains, firsts = [], [], []
    for ranked, wanted in ((ranked, set(wanted) - {-1}) for ranked, wanted in queries if set(wanted) != {-1}):
        places = [ranked.index(item) for item in wanted if item in ranked]
        found.append(bool(places))
        firsts.append(1 / (1 + min(places, default=math.inf)))
        gains.append(sum(1 / math.log2(p + 2) for p in places) / sum(1 / math.log2(p + 2) for p in range(len(wanted))))
    given = torch.tensor(queries).unbind(1)
    assert_close(
        torch.stack([hit_rate(*given), ndcg(*given), mrr(*given)]),
        [sum(x) / max(len(x), 1) for x in (found, gains, firsts)],
    )
