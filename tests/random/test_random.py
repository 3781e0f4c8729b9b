"""Randomness is a pure function of a key, also where torch's own functions draw."""

import contextlib
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.func import functional_call, vmap
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.utils.checkpoint import checkpoint

import pure_embed as pe
from helpers import assert_close, assert_same, one_table
from pure_embed import random
from pure_embed._random import redirect_torch

KEY, COUNT = random.key(0), 100_000
LOGITS = torch.tensor([[1.0, 2, 0, 5], [1, 0, 0, 1]]).log()


def drawn_by_torch(draw):
    def with_key(key):
        with random.using(key):
            return draw()

    return with_key


ONES = torch.ones(COUNT)
NORMAL, UNIFORM = torch.distributions.Normal(0, 1).cdf, lambda x: x
# Each has a function that makes its numbers uniform between 0 and 1, if they follow their law.
CONTINUOUS = {
    "uniform": (lambda key: random.uniform(key, COUNT), UNIFORM),
    "uniform in a range": (lambda key: random.uniform(key, (100, 1000), -3, 5), lambda x: (x + 3) / 8),
    "uniform float64": (lambda key: random.uniform(key, COUNT, dtype=torch.float64), UNIFORM),
    "normal": (lambda key: random.normal(key, (1000, 100)), NORMAL),
    "wide integers": (lambda key: random.randint(key, COUNT, -(2**40), 2**40), lambda x: x / 2**41 + 0.5),
    "one from each of split keys": (lambda key: vmap(random.uniform)(random.split(key, COUNT)), UNIFORM),
    "one from each of neighbouring keys": (lambda key: vmap(random.uniform)(key + torch.arange(COUNT)), UNIFORM),
    "one from each fold": (
        lambda key: vmap(lambda i: random.uniform(random.fold_in(key, i << 32)))(ONES.cumsum(0).long()),
        UNIFORM,
    ),
    "rand": (drawn_by_torch(lambda: torch.rand(100, 1000)), UNIFORM),
    "randn": (drawn_by_torch(lambda: torch.randn((COUNT,), dtype=torch.float64)), NORMAL),
    "rand_like": (drawn_by_torch(lambda: torch.rand_like(ONES)), UNIFORM),
    "randn_like": (drawn_by_torch(lambda: torch.randn_like(ONES)), NORMAL),
    "torch.normal": (drawn_by_torch(lambda: torch.normal(ONES, 2.0)), lambda x: NORMAL((x - 1) / 2)),
    "uniform_": (drawn_by_torch(lambda: ONES.clone().uniform_(2, 4)), lambda x: x / 2 - 1),
    "a distribution": (drawn_by_torch(lambda: torch.distributions.Normal(0 * ONES, 1).rsample()), NORMAL),
}


@pytest.mark.parametrize("law", CONTINUOUS)
def test_numbers_follow_their_law_repeat_and_are_unrelated(law):
    draw, to_uniform = CONTINUOUS[law]
    before = torch.get_rng_state()
    numbers, others = (to_uniform(draw(key).double()).flatten() for key in (KEY, KEY + 2**33))
    assert (numbers.sort().values - torch.arange(COUNT) / COUNT).abs().max() < 2 / math.sqrt(COUNT)  # Kolmogorov's test
    correlations = torch.corrcoef(
        torch.stack([numbers, others, numbers.roll(1), numbers.roll(100), numbers.roll(1000)])
    )
    assert correlations[0, 1:].abs().max() < 4.5 / math.sqrt(COUNT)
    assert torch.equal(draw(KEY), draw(KEY))
    assert torch.equal(torch.get_rng_state(), before)


CHANCES = [1 / 8, 2 / 8, 0, 5 / 8]
DISCRETE = {
    "randint": (lambda key: random.randint(key, COUNT, 1, 4), [0, 1 / 3, 1 / 3, 1 / 3]),
    "bernoulli": (lambda key: random.bernoulli(key, 0.3, COUNT), [0.7, 0.3]),
    "categorical": (lambda key: random.categorical(key, LOGITS, shape=(COUNT, 2))[:, 0], CHANCES),
    "categorical down": (lambda key: random.categorical(key, LOGITS.T, 0, (COUNT, 2))[:, 1], [0.5, 0, 0, 0.5]),
    "permutation": (lambda key: vmap(random.permutation, (0, None))(random.split(key, COUNT), 3)[:, 1], [1 / 3] * 3),
    "torch.randint": (drawn_by_torch(lambda: torch.randint(1, 3, (COUNT,))), [0, 0.5, 0.5]),
    "randint_like": (drawn_by_torch(lambda: torch.randint_like(ONES, 2)), [0.5, 0.5]),
    "torch.bernoulli": (drawn_by_torch(lambda: torch.bernoulli(0.3 * ONES)), [0.7, 0.3]),
    "multinomial": (drawn_by_torch(lambda: torch.multinomial(LOGITS[0].exp(), COUNT, True)), CHANCES),
    "first of multinomial": (drawn_by_torch(lambda: LOGITS[0].exp().expand(COUNT, 4).multinomial(2)[:, 0]), CHANCES),
    "nn.Dropout": (drawn_by_torch(lambda: nn.Dropout(0.75)(ONES)), [0.75, 0, 0, 0, 0.25]),
    "nn.Dropout2d": (drawn_by_torch(lambda: nn.Dropout2d()(torch.ones(100, 1000, 2, 2)).mean((2, 3))), [0.5, 0, 0.5]),
}


@pytest.mark.parametrize("law", DISCRETE)
def test_whole_numbers_come_as_often_as_they_should(law):
    draw, chances = DISCRETE[law]
    assert_close(draw(KEY).long().flatten().bincount() / COUNT, chances, 0.005)
    assert torch.equal(draw(KEY), draw(KEY))


def everything(key):
    first, second = random.split(random.fold_in(key, 3))
    with random.using(second):
        of_torch = F.dropout(torch.rand(2, 3, device=key.device), 0.5)
    logits = LOGITS.to(key.device)
    exact = random.uniform(first, 5), random.randint(first, (4,), 0, 9), random.permutation(second, 6)
    return *exact, random.bernoulli(first, 0.5, 7), random.categorical(first, logits), random.normal(first, 3), of_torch


@pytest.mark.exhaustive
def test_the_same_numbers_compiled_under_vmap_and_on_any_device(real_device):
    keys = random.split(KEY, 2)
    got = pe.jit(vmap(everything))(keys.to(real_device))
    assert_same(tuple(each.cpu() for each in got), pe.stack(map(everything, keys)), 1e-5)


@pytest.mark.parametrize(
    "options",
    [{}, {"is_causal": True}, {"attn_mask": torch.tensor([[0, 0, 0], [1, 0, 1], [1, 1, 1]]).bool()}, {"scale": 2.0}],
    ids=["plain", "causal", "with a blind query", "scaled"],
)
def test_attention_with_dropout_has_the_mean_of_attention_without(options):
    q, k, v = torch.randn(3, 1, 3, 4).expand(3, 40_000, 3, 4).requires_grad_()
    with random.using(KEY):
        dropped = F.scaled_dot_product_attention(q, k, v, dropout_p=0.25, **options)
    assert_close(dropped.mean(0), F.scaled_dot_product_attention(q[0], k[0], v[0], **options), 0.02)
    assert dropped.std(0).max() > 0.1
    assert torch.autograd.grad(dropped.sum(), q)[0].isfinite().all()


@pytest.mark.exhaustive
def test_a_step_through_a_transformer_is_pure_and_the_same_compiled_with_a_short_last_batch():
    layer = nn.TransformerEncoderLayer(4, 2, 4, dropout=0.3, batch_first=True)
    module = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)
    emb = one_table(torch.rand(9, 4), pe.sgd(0.1), pooling=None)
    state = pe.TrainState(emb, pe.dense.init(dict(module.named_parameters()), pe.sgd(0)))
    step = pe.make_step(lambda params, rows, _: functional_call(module, params, rows["f"]).sin().sum())
    compiled, before = pe.jit(step), torch.get_rng_state()
    for size in (5, 3):
        batch = pe.Batch({"f": torch.arange(size * 3).view(size, 3) % 9})
        assert_same(step(state, batch), step(state, batch))
        assert_same(compiled(state, batch), step(state, batch), 1e-4)
    assert torch.equal(torch.get_rng_state(), before)


def test_the_tracer_follows_a_transformers_dropout_to_the_same_numbers():
    """The quick part of the test above: it makes no machine code."""
    module = nn.TransformerEncoderLayer(4, 2, 4, dropout=0.3, batch_first=True).requires_grad_(False)
    step = pe.make_step(lambda _, rows, __: module(rows["f"]).sin().sum())
    state, batch = pe.TrainState(one_table(torch.rand(9, 4), pooling=None)), pe.Batch({"f": torch.arange(6).view(2, 3)})
    assert_same(torch.compile(step, backend="eager", fullgraph=True)(state, batch), step(state, batch), 1e-5)


def test_each_step_micro_batch_and_draw_has_numbers_of_its_own():
    def loss_fn(_, rows, drawn, key):
        return rows["f"].sum(), torch.stack([*drawn, random.uniform(key), torch.rand(()), torch.rand(())])

    def sample(key, ids):
        return pe.Batch(ids, (random.uniform(key), torch.rand(())))

    step, state = pe.make_step(loss_fn, has_aux=True, with_key=True, sample=sample), pe.TrainState(one_table([1]))
    later, (_, first) = step(state, pe.MicroBatches([{"f": torch.tensor([0])}] * 2))
    _, (_, second) = step(later, {"f": torch.tensor([0])})
    assert len(torch.cat([*first, second]).unique()) == 15
    assert second[2] == random.uniform(later.key)


def with_negatives(key, batch):
    return pe.Batch({"f": torch.cat([batch.ids["f"], random.randint(key, (3,), 0, 9)])})


@pytest.mark.exhaustive
def test_negatives_are_drawn_alike_in_a_scan_of_a_sweep_and_after_a_checkpoint(tmp_path):
    step = pe.make_step(lambda _, rows, __: rows["f"].square().sum(), sample=with_negatives)
    start, batch = pe.TrainState(one_table(torch.rand(9, 5), pe.sgd(0.1))), pe.Batch({"f": torch.tensor([1, 2])})
    pe.save(step(start, batch)[0], tmp_path / "file")
    swept, _ = pe.scan(vmap(step, (0, None)), pe.sweep(start, lr=[0.5, 0.1]).state, [batch] * 2)
    assert_same(pe.take(swept, 1), step(pe.load(tmp_path / "file"), batch)[0], 1e-6)


LSTM = nn.LSTM(1, 9, 2, dropout=0.5)
NOT_REDIRECTED = {
    "poisson": lambda x: torch.poisson(x.detach()),
    "gumbel_softmax": lambda x: F.gumbel_softmax(x, dim=0),
    "alpha_dropout": nn.AlphaDropout(),
    "lstm": lambda x: LSTM(x)[0],
    "a scripted module": lambda x: torch.jit.script(nn.Dropout())(x),
    "an exported module": lambda x: torch.export.export(nn.Dropout(), (x.detach(),)).module()(x),
}


@pytest.mark.parametrize(
    "name", [each for each in NOT_REDIRECTED if "script" not in each or hasattr(torch.jit, "script")]
)
def test_any_other_draw_follows_the_key_too(name):
    draw, before = drawn_by_torch(lambda: NOT_REDIRECTED[name](torch.ones(50, 1))), torch.get_rng_state()
    assert (torch.equal(draw(KEY), draw(KEY)), torch.equal(draw(KEY), draw(KEY + 1))) == (True, False)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_step_through_the_dropout_of_an_lstm_is_pure_and_such_a_draw_is_not_compiled():
    lstm = nn.LSTM(1, 9, 2, dropout=0.5).requires_grad_(False)
    step = pe.make_step(lambda _, rows, __: lstm(rows["f"])[0].sum())
    state, batch = pe.TrainState(one_table(torch.rand(9))), pe.Batch({"f": torch.arange(9)})
    assert_same(step(state, batch), step(state, batch))
    draw = drawn_by_torch(lambda: torch.poisson(ONES))
    with pytest.warns(pe.PerformanceWarning, match="global generator"):
        assert_same(pe.jit(draw)(KEY), draw(KEY))


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpointed_dropout_has_the_gradient_of_its_own_mask(reentrant):
    x = torch.ones(99, requires_grad=True)
    with random.using(KEY):
        dropped = checkpoint(F.dropout, x, use_reentrant=reentrant)
    dropped.sum().backward()
    assert torch.equal(x.grad, dropped.detach())


@pytest.mark.parametrize(("randomness", "masks"), [("different", 4), ("same", 1)])
def test_dropout_under_vmap_is_as_in_torch(randomness, masks):
    with random.using(KEY):
        assert len(vmap(F.dropout, randomness=randomness)(torch.ones(4, 99)).unique(dim=0)) == masks


def test_a_skipped_step_does_not_draw_the_same_negatives_again():
    def sample(key, _):
        return pe.Batch({"f": random.randint(key, (5,), 0, 100)})

    step = pe.make_step(lambda _, rows, __: rows["f"].sum(), sample=sample, skip_nonfinite=True)
    start = pe.TrainState(one_table([math.nan, *range(99)]))
    assert 180 <= pe.fit(step, start, range(200), progress=False).state.embeddings.step < 200


@pytest.mark.parametrize(
    ("logits", "drawn"),
    [
        ([0, math.nan, -math.inf], [0]),
        ([0, math.inf, -math.inf], [1]),
        ([math.inf, 0, math.inf], [0, 2]),
        ([-math.inf, math.nan], [-1]),
        ([1e30, -1e30], [0]),
    ],
)
def test_a_category_without_a_chance_is_never_drawn(logits, drawn):
    assert random.categorical(KEY, torch.tensor(logits), shape=999).unique().tolist() == drawn


@pytest.mark.parametrize(
    "draw",
    [
        lambda: random.uniform(KEY, (), torch.zeros(9), 1.0),
        lambda: random.randint(KEY, (), 0, torch.full((9,), 2**40)),
        lambda: random.bernoulli(KEY, torch.full((9, 1), 0.5), 99),
    ],
)
def test_each_element_of_a_parameter_gets_a_draw_of_its_own(draw):
    assert len(draw().unique(dim=0)) == 9


INT64 = st.integers(-(2**63), 2**63 - 1) | st.sampled_from([-(2**63), -1, 0, 2**62, 2**63 - 1])


@settings(max_examples=40)
@given(ends=st.lists(INT64, min_size=2, max_size=2, unique=True).map(sorted))
def test_integers_are_spread_evenly_between_any_ends(ends):
    low, high = ends
    shares = [(number - low) / (high - low) for number in random.randint(KEY, 2000, low, high).tolist()]
    assert 0 <= min(shares) <= max(shares) < 1
    assert sum(shares) / 2000 == pytest.approx(0.5 - 0.5 / (high - low), abs=0.04)


def test_a_numpy_integer_is_a_seed():
    assert torch.equal(random.key(np.int64(3)), random.key(3))


@pytest.mark.filterwarnings("error")
def test_a_generator_of_ones_own_and_modules_in_eval_mode_are_left_alone():
    with random.using(KEY):
        own = torch.rand(3, generator=torch.Generator().manual_seed(5))
        same = nn.Sequential(nn.Dropout(), nn.AlphaDropout(), nn.Dropout1d()).eval()(LOGITS)
    assert_same((own, same), (torch.rand(3, generator=torch.Generator().manual_seed(5)), LOGITS))


def test_every_public_operator_that_torch_marks_as_random_is_watched():
    names = {
        name for name in (*dir(torch), *dir(torch.Tensor)) if not name.startswith("_") and hasattr(torch.ops.aten, name)
    }
    packets = {name: getattr(torch.ops.aten, name) for name in names if name not in ("name", "names")}
    marked = {
        name
        for name, packet in packets.items()
        if any(torch.Tag.nondeterministic_seeded in getattr(packet, each).tags for each in packet.overloads())
    }
    assert {name for name in marked if name not in redirect_torch._WATCHED} == {
        "miopen_rnn",
        "random",
    }  # a detail, and a module


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: random.uniform(0.5), "A key must be an integer"),
        (lambda: random.uniform(random.split(KEY)), "Use torch.func.vmap"),
        (lambda: random.key(2**64), "must fit in 64 bits"),
        (lambda: random.randint(KEY, 1, 3, 3), "needs low < high"),
        (lambda: random.bernoulli(KEY, 1.5), "from 0 to 1"),
        (lambda: random.categorical(KEY, LOGITS, shape=3), r"must end with the other axes of the logits, \[2\]"),
    ],
)
def test_bad_draws(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def bits_by_definition(key, draw, shape):
    """Those of the numbered draw in `using(key)`, as every release has made them."""

    def mix(x):
        x = (x ^ (x >> 16)) * 0x21F0AAAD % 2**32
        x = (x ^ (x >> 15)) * 0x735A2D97 % 2**32
        return x ^ (x >> 15)

    def absorb(key, word):
        return mix(((key + 0x9E3779B9) ^ word) % 2**32)

    first = absorb(absorb(4, key >> 32), key)
    second = absorb(absorb(~4, first), key >> 32)
    by_row = absorb(absorb(first, draw), np.arange(math.prod(shape[:-1])))
    by_column = absorb(absorb(second, draw), np.arange(math.prod(shape[-1:])))
    return torch.from_numpy(mix(by_row[:, None] ^ by_column)).view(shape)


@pytest.mark.parametrize("p", [1e-12, 0.3, 1.0])
@pytest.mark.parametrize("shape", [(), (0, 3), (3, 0), (77,), (500, 1), (3, 5, 37), (3, 4097), (70_001, 5), (300_000,)])
def test_dropout_drops_by_the_bits_of_its_key(real_device, shape, p):
    key, x = -(2**62) - 12345, torch.ones(shape, device=real_device)
    with random.using(key):
        got = [F.dropout(x, p).cpu() == 0 for _ in range(2)]
    assert_same(got, [bits_by_definition(key, draw, shape) < int(p * 2**32) for draw in (1, 2)])


def test_a_compiled_function_goes_on_from_eager_draws_without_compiling_for_each_key():
    graphs = []
    compiled = torch.compile(lambda x: F.dropout(x), backend=lambda graph, _: graphs.append(graph) or graph)
    for key in range(3):
        with random.using(torch.tensor(key)):
            got = F.dropout(torch.ones(99)), compiled(torch.ones(99))
        assert torch.equal(got[1] == 0, bits_by_definition(key, 2, (99,)) < 2**31)
    assert len(graphs) == 1


def sampling(replacement):
    def draw(key, chances):
        with random.using(key):
            return torch.multinomial(chances, 1, replacement)

    return draw


SAMPLERS = {
    "with replacement": sampling(True),
    "without": sampling(False),
    "vmap": vmap(sampling(True), (None, 0)),
    "jit": pe.jit(sampling(True)),
}


@pytest.mark.parametrize("how", SAMPLERS)
@pytest.mark.parametrize("row", [[math.nan, 1], [-1, 2], [0, 0], [math.inf, 1]], ids=str)
def test_multinomial_refuses_bad_chances_as_torch_does(how, row):
    chances = torch.tensor([[0.0, 1.0], row])
    with pytest.raises(RuntimeError):
        torch.multinomial(chances, 1)
    with pytest.raises(RuntimeError, match="invalid multinomial distribution"):
        SAMPLERS[how](KEY, chances)
    assert SAMPLERS[how](KEY, torch.eye(2)).tolist() == [[0], [1]]


@pytest.mark.parametrize(
    ("chances", "count"),
    [(torch.ones(2), 3), (torch.ones(2), 0), (torch.ones(2, 2, 2), 1), (torch.ones(2).long(), 1), (torch.ones(0), 1)],
)
def test_multinomial_refuses_bad_arguments_as_torch_does(chances, count):
    with pytest.raises(RuntimeError), random.using(KEY):
        torch.multinomial(chances, count)


def test_multinomial_does_not_wait_for_a_gpu(gpu):
    key, chances = KEY.to(gpu), torch.eye(2, device=gpu)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with redirect_torch.DrawingFrom(lambda: key):
            drawn = torch.multinomial(chances, 1, replacement=True)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert drawn.tolist() == [[0], [1]]


IN_A_LOSS = {
    "rand": lambda x: torch.rand(x.shape),
    "randn": lambda x: torch.randn(x.shape),
    "randint": lambda x: torch.randint(9, x.shape),
    "randperm": lambda x: torch.randperm(x.shape[0])[:, None],
    "rand_like": torch.rand_like,
    "randn_like": torch.randn_like,
    "randint_like": lambda x: torch.randint_like(x, 9),
    "normal": lambda x: torch.normal(x, 2.0),
    "a distribution": lambda x: torch.distributions.Normal(x, 1, validate_args=False).sample(),
}


def test_every_kind_of_draw_in_a_compiled_loss_follows_the_key():
    def loss_fn(_, rows, __):
        return rows["f"].sum(), {name: draw(rows["f"].detach()) for name, draw in IN_A_LOSS.items()}

    step, before = pe.make_step(loss_fn, has_aux=True), torch.get_rng_state()
    state, batch = pe.TrainState(one_table(torch.ones(9, 4))), pe.Batch({"f": torch.arange(9)})
    assert_same(pe.jit(step)(state, batch)[1], step(state, batch)[1], 1e-5)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_draw_that_the_tracer_hides_is_not_compiled(monkeypatch):
    from torch._dynamo.variables.torch import get_overridable_functions

    monkeypatch.setattr(redirect_torch, "show_to_modes", lambda _: get_overridable_functions().discard(torch.rand_like))
    step = pe.make_step(lambda _, rows, __: (rows["f"] * torch.rand_like(rows["f"])).sum())
    state, batch = pe.TrainState(one_table(torch.ones(9))), pe.Batch({"f": torch.arange(9)})
    with pytest.warns(pe.PerformanceWarning, match="rand_like draws from torch's global generator"):
        assert_same(pe.jit(step)(state, batch), step(state, batch))


def noisy_parameters():
    noisy = pe.dense.optimizer(lambda _: {}, lambda param, grad, *_: (torch.randn_like(param), {}))
    return pe.dense.init([torch.zeros(3), torch.zeros(3)], noisy)


def noisy_step(state, key=None):
    with contextlib.nullcontext() if key is None else random.using(key):
        return pe.dense.update(state, state.params)


@pytest.mark.parametrize("wrap", [lambda step: step, pe.jit], ids=["eager", "jit"])
def test_a_dense_rule_draws_anew_for_each_step_parameter_and_key_and_repeats(wrap):
    start, step = noisy_parameters(), wrap(noisy_step)
    states = step(start), step(step(start)), step(start, random.key(1)), step(start, random.key(2))
    assert len(torch.stack([leaf for state in states for leaf in state.params]).unique(dim=0)) == 8
    assert_same(states[0], noisy_step(start), 1e-6)
    assert_same(states[2], noisy_step(start, random.key(1)), 1e-6)


def test_the_tracer_follows_a_transformer_with_a_padding_mask():
    module = nn.TransformerEncoderLayer(4, 2, 4, dropout=0.3, batch_first=True).requires_grad_(False)
    step = pe.make_step(lambda _, rows, mask: module(rows["f"], src_key_padding_mask=mask).sin().sum())
    state, ids = pe.TrainState(one_table(torch.rand(9, 4), pooling=None)), torch.arange(6).view(2, 3)
    batch = pe.Batch({"f": ids}, ids == 0)
    assert_same(torch.compile(step, backend="eager", fullgraph=True)(state, batch), step(state, batch), 1e-5)


@pytest.mark.parametrize("bias", [causal_upper_left, causal_lower_right])
def test_attention_with_dropout_keeps_a_causal_bias(bias):
    query, (key, value) = torch.randn(1, 2, 3, 4), torch.randn(2, 1, 2, 5, 4)
    with random.using(KEY):
        attended = F.scaled_dot_product_attention(query, key, value, bias(3, 5), dropout_p=1e-9)
    assert_close(attended, F.scaled_dot_product_attention(query, key, value, bias(3, 5)), 1e-5)


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return torch.bernoulli(x.sigmoid())

    @staticmethod
    def setup_context(*_):
        pass

    @staticmethod
    def backward(_, grad):
        return grad


@torch.compiler.allow_in_graph
def unread_noise(x):
    return x * torch.rand_like(x)


NOT_COMPILED = {
    "a draw in a Function": StraightThrough.apply,
    "a draw in an unread function": unread_noise,
    "cond": lambda x: torch.cond(x.sum() > 0, lambda x: x.cos(), lambda x: x * 2, (x,)),
}


@pytest.mark.parametrize("name", NOT_COMPILED)
def test_a_loss_that_cannot_be_compiled_purely_runs_eagerly(name):
    layer = NOT_COMPILED[name]
    step = pe.make_step(lambda _, rows, __: layer(rows["f"]).square().sum())
    state, batch = pe.TrainState(one_table(torch.ones(99))), pe.Batch({"f": torch.arange(99)})
    with pytest.warns(pe.PerformanceWarning, match="runs eagerly"):
        assert_same(pe.jit(step)(state, batch), step(state, batch))


@pytest.mark.parametrize("layer", [StraightThrough.apply, unread_noise], ids=["Function", "unread"])
def test_using_does_not_compile_a_draw_that_it_cannot_redirect(layer):
    def draw(key, x):
        with random.using(key):
            return layer(x)

    x = torch.ones(99, requires_grad=True)
    with pytest.warns(pe.PerformanceWarning, match="global generator"):
        assert torch.equal(pe.jit(draw)(KEY, x), draw(KEY, x))
