"""A split module trains as the module does under `torch.optim`, with sparse gradients."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.func import vmap

import pure_embed as pe
from conftest import exhaustive_when
from helpers import address, assert_close, assert_same, copied, random_bags

ROWS, DIM, BAGS = 9, 4, 5


class Scaled(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids) * self.weight.shape[1] ** 0.5


class Model(nn.Module):
    """It has what the names in `traits` say."""

    def __init__(self, traits=(), mode="sum"):
        super().__init__()
        self.traits = traits
        options = {
            "sparse": "tied head" not in traits and mode != "max",
            "padding_idx": 2 if "padding" in traits else None,
        }
        options["max_norm"] = (
            1.5 if "max_norm" in traits and "tied head" not in traits and "shared" not in traits else None
        )
        self.words = (Scaled if "subclass" in traits else nn.Embedding)(ROWS, DIM, **options)
        self.bags = nn.ModuleList(
            [nn.EmbeddingBag(ROWS, DIM, mode=mode, include_last_offset="last offset" in traits, **options)]
        )
        self.norm = nn.BatchNorm1d(DIM) if "batch norm" in traits else nn.Identity()
        self.layer, self.head = nn.Linear(DIM, DIM), nn.Linear(DIM, ROWS)
        self.importance = nn.Parameter(torch.ones(()))
        self.drop = nn.Dropout(0.3 * ("dropout" in traits))
        if "shared" in traits:
            self.bags[0].weight = self.words.weight
        if "tied head" in traits:
            self.head.weight = self.words.weight
        if "hook" in traits:
            self.words.register_forward_hook(lambda _, __, rows: rows.tanh())
            self.words.register_forward_pre_hook(lambda _, ids: (ids[0] + 1) % ROWS)
        self.layer.requires_grad_("frozen layer" not in traits)
        self.words.requires_grad_("frozen table" not in traits)

    def forward(self, words, bags):
        offsets = bags.offsets if "last offset" in self.traits else bags.offsets[:-1]
        weights = bags.weights * self.importance if "weights" in self.traits and self.bags[0].mode == "sum" else None
        x = self.words(words).sum((1, 2))
        x += self.bags[0](bags.values, offsets, per_sample_weights=weights)
        return self.head(self.drop(self.layer(self.norm(x)).tanh()))


def some_batch(device="cpu"):
    words, target = torch.randint(ROWS, (BAGS, 2, 1)), torch.randint(ROWS, (BAGS,))
    return words.to(device), random_bags(ROWS, BAGS, weighted=True, device=device), target.to(device)


def step_of(apply):
    return pe.make_step(lambda state, batch: F.cross_entropy(apply(state, *batch[:2]), batch[2]), takes_state=True)


def assert_trains_alike(module, wrap=lambda step: step, device="cpu"):
    before, theirs = copy.deepcopy(module.state_dict()), copy.deepcopy(module)
    state, apply = pe.convert.split(module.to(device), pe.adagrad(0.1, eps=0.01))
    step, place = wrap(step_of(apply)), address(state.embeddings)
    torch_optimizer = torch.optim.Adagrad(theirs.parameters(), 0.1, eps=0.01)
    for words, bags, target in [some_batch() for _ in range(3)]:
        with pe.random.using(state.key.cpu() + (1 << 40)):  # which is the key of a step's dropout
            want = F.cross_entropy(theirs(words, bags), target)
        torch_optimizer.zero_grad()
        want.backward()
        with torch.sparse.check_sparse_tensor_invariants():
            torch_optimizer.step()
        state, loss = step(state, (words.to(device), bags.to(device), target.to(device)))
        assert_close(loss, want)
    merged = pe.convert.merge(module, state).cpu()
    for each in (merged, theirs):  # torch also scales the rows that it reads in a frozen table, and stores that
        each.words(torch.arange(ROWS))
    torch.testing.assert_close(merged.state_dict(), theirs.state_dict(), atol=1e-4, rtol=1e-4)
    assert [x.requires_grad for x in merged.parameters()] == [x.requires_grad for x in theirs.parameters()]
    assert repr(merged) == repr(theirs)
    torch.testing.assert_close(module.cpu().state_dict(), before, atol=0, rtol=0)
    return address(state.embeddings) == place


TRAITS = ["shared", "tied head", "frozen layer", "frozen table", "padding", "max_norm", "weights", "last offset"]
TRAITS += ["batch norm", "dropout", "subclass", "hook"]


@pytest.mark.parametrize("trait", TRAITS)
@settings(max_examples=3)
@given(others=st.sets(st.sampled_from(TRAITS)), mode=st.sampled_from(["sum", "mean", "max"]))
def test_a_split_module_trains_as_the_module_does_and_copies_no_table(trait, others, mode):
    assert assert_trains_alike(Model({trait, *others}, mode))


def test_it_does_when_compiled_too(real_device):
    traits = {"padding", "weights", "batch norm", "dropout", "subclass", "hook", "frozen layer"}
    assert assert_trains_alike(Model(traits), pe.jit, real_device)


@pytest.mark.exhaustive
def test_a_compiled_head_may_be_tied(real_device):
    assert not assert_trains_alike(Model({"tied head", "shared", "padding"}), pe.jit, real_device)


def test_buffers_follow_each_call_in_a_loss_and_can_be_asked_for():
    module, (words, bags, _) = Model({"batch norm"}), some_batch()
    state, apply = pe.convert.split(module, pe.sgd(0.0))
    later, _ = pe.make_step(
        lambda state, _: (apply(state, words, bags) * apply(state, 0 * words, bags)).sum(), takes_state=True
    )(state, None)
    _, extra = apply(state, words, bags=bags, with_buffers=True)
    module(words, bags)
    assert_same(extra, dict(module.named_buffers()))
    module(0 * words, bags)
    assert_same(later.extra, dict(module.named_buffers()), 1e-6)
    assert_close(apply(later, words, bags), module(words, bags))
    module.eval()
    assert_close(apply(later, words, bags), pe.convert.merge(module, later)(words, bags))


SERVED = {
    "frozen": pe.freeze,
    "quantized": lambda state: pe.quantize(state, 8),
    "in half precision": lambda state: pe.quantize(state, 16),
    "resized": lambda state: pe.resize(state, {"bags.0": 20}),
}


@pytest.mark.parametrize(
    "traits", [{"subclass"}, {"tied head", "padding"}], ids=["a subclass", "a tied head and padding"]
)
@pytest.mark.parametrize("how", SERVED)
def test_apply_and_merge_take_a_changed_state(how, traits):
    module, (words, bags, _) = Model(traits), some_batch()
    state, apply = pe.convert.split(module, pe.sgd())
    served = SERVED[how](state)
    assert_close(apply(served, words, bags), module(words, bags), 0.05)
    assert_close(pe.convert.merge(module, served)(words, bags), apply(served, words, bags))


def as_keyed(state):
    return pe.rebuild(state, tables=dict.fromkeys(state.embeddings.tables, pe.Table(ROWS, DIM, keyed=True)))


def test_the_tables_of_a_module_can_become_keyed():
    (state, apply), (words, bags, target) = pe.convert.split(Model({"subclass"}), pe.sgd(0.1)), some_batch()
    plain, keyed = (step_of(apply)(each, (words, bags, target))[0] for each in (state, as_keyed(state)))
    assert_close(apply(keyed, words, bags), apply(plain, words, bags))
    assert step_of(apply)(keyed, (words + 10**12, bags, target))[0].embeddings.contains("words", words + 10**12).all()


def test_a_sweep_of_a_module():
    (state, apply), batch = pe.convert.split(Model({"batch norm", "dropout"}), pe.sgd(0.1)), some_batch()
    members, _ = vmap(step_of(apply), (0, None))(pe.sweep(state, lr=[0.5, 0.1]).state, batch)
    assert_same(pe.take(members, 1), step_of(apply)(state, batch)[0], 1e-5)


@pytest.mark.parametrize("module", [nn.Embedding(ROWS, DIM).half(), nn.EmbeddingBag(ROWS, DIM).double()], ids=str)
def test_a_module_may_be_an_embedding_and_nothing_else(module):
    state, apply = pe.convert.split(module, pe.sgd())
    ids = torch.randint(ROWS, (2, 3))
    assert_same((apply(state, ids), state.dense, state.extra), (module(ids).detach(), None, None), 1e-6)


def changed(change, traits=()):
    change(module := Model(traits))
    return module


REFUSED = {
    "a backward hook": (lambda x: x.layer.register_full_backward_hook(print), "Module 'layer' has backward hooks"),
    "a hook on a weight": (lambda x: x.head.bias.register_hook(print), "Parameter 'head.bias' has hooks"),
    "a parametrization": (lambda x: nn.utils.parametrizations.weight_norm(x.words), "Module 'words' computes"),
    "a lazy layer": (lambda x: setattr(x, "layer", nn.LazyLinear(2)), "Parameter 'layer.weight' is lazy"),
    "no weights": (lambda x: x.to("meta"), "is on the meta device"),
    "scaling by frequency": (lambda x: setattr(x.bags[0], "scale_grad_by_freq", True), "Module 'bags.0' has scale"),
    "another norm": (lambda x: vars(x.words).update(max_norm=1, norm_type=1), "Module 'words' has norm_type"),
    "a part of a table": (lambda x: setattr(x.layer, "weight", nn.Parameter(x.words.weight[:DIM])), "'layer.weight'"),
    "a head on limited rows": (
        lambda x: (setattr(x.words, "max_norm", 1), setattr(x.head, "weight", x.words.weight)),
        "'head.weight' is tied to 'words'",
    ),
    "shared with other options": (
        lambda x: (setattr(x.words, "padding_idx", 1), setattr(x.bags[0], "weight", x.words.weight)),
        "'words' and 'bags.0' share their weights",
    ),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_cannot_be_carried_over_is_refused_by_its_path(case):
    with pytest.raises(ValueError, match=REFUSED[case][1]):
        pe.convert.split(changed(REFUSED[case][0]), pe.sgd())


def test_a_state_that_does_not_fit_is_refused():
    module = Model({"tied head"})
    state, apply = pe.convert.split(module, pe.sgd())
    with pytest.raises(ValueError, match="uses table 'words' whole"):
        apply(as_keyed(state), *some_batch()[:2])
    with pytest.raises(ValueError, match=r"no parameter 'norm\.weight'"):
        pe.convert.merge(Model({"tied head", "batch norm"}), state)
    with pytest.raises(ValueError, match="functional_call"):
        pe.make_step(lambda _, batch: module.layer(module.words(batch[0])).sum(), takes_state=True)(state, some_batch())


WRITES = {
    "in place": (lambda module: module.words.weight.div_(2), "words.weight"),
    "through data": (lambda module: module.bags[0].weight.data.__setitem__(1, 0), "bags.0.weight"),
    "to a view of a dense one": (lambda module: module.head.bias.detach()[2:].clamp_(min=0), "head.bias"),
    "by init": (lambda module: nn.init.normal_(module.layer.weight), "layer.weight"),
    "by max_norm": (lambda module: F.embedding(torch.tensor([1]), module.words.weight, max_norm=0.1), "words.weight"),
}


@pytest.mark.parametrize("call", ["apply", "a step", "a compiled step"])
@pytest.mark.parametrize("write", WRITES)
@exhaustive_when(lambda case: case.call == "a compiled step" and case.write != "in place")
def test_a_forward_that_writes_to_a_parameter_is_refused_and_changes_no_state(write, call):
    class Writing(Model):
        def forward(self, *inputs):
            with torch.no_grad():
                WRITES[write][0](self)
            return super().forward(*inputs)

    state, apply = pe.convert.split(Writing(), pe.sgd())
    calls = {"apply": lambda state, batch: apply(state, *batch[:2]), "a step": step_of(apply)}
    before = copied(state)
    with pytest.raises(ValueError, match=f"writes to its parameter '{WRITES[write][1]}'"):
        calls.get(call, pe.jit(step_of(apply)))(state, some_batch())
    assert_same(state, before)


@pytest.mark.exhaustive
def test_a_compiled_apply_follows_the_modules_mode_and_a_frozen_one_exports():
    module, (words, bags, _) = Model({"batch norm", "padding"}), some_batch()
    state, apply = pe.convert.split(module, pe.sgd())
    compiled, frozen = pe.jit(apply), pe.freeze(state)
    for is_training in (True, False):
        module.train(is_training)
        assert_close(compiled(state, words, bags), copy.deepcopy(module)(words, bags))

    class Server(nn.Module):
        def forward(self, words, values, offsets):
            return apply(frozen, words, pe.Jagged(values, offsets))

    given = words, bags.values, bags.offsets
    assert_close(torch.export.export(Server(), given).module()(*given), module(words, bags))


@pytest.mark.parametrize("wrap", [lambda step: step, pe.jit], ids=["eager", "jit"])
def test_a_whole_weight_has_the_global_decay_that_is_due(wrap):
    module, ids = nn.Sequential(nn.Embedding(3, 2)), torch.arange(3)
    state, apply = pe.convert.split(module, pe.rowwise_adagrad(0.5, decay="global", weight_decay=0.2))
    by_ids = pe.make_step(lambda state, ids: apply(state, ids).square().sum(), takes_state=True)
    for row in (0, 0, 1, 1, 1):
        state, _ = by_ids(state, torch.tensor([row]))

    def whole(state):
        return apply(state, method=lambda module: module[0].weight * 1)

    by_weight = pe.make_step(lambda state, _: whole(state).square().sum(), takes_state=True)
    assert not torch.allclose(state.embeddings.table("0"), apply(state, ids))
    torch.testing.assert_close(wrap(whole)(state), apply(state, ids))
    assert_same(wrap(by_weight)(state, ids), by_ids(state, ids), 1e-6)


def test_indexing_a_weight_that_has_been_read_whole_touches_no_other_row():
    module = nn.Sequential(nn.Embedding(3, 2))
    state, apply = pe.convert.split(module, pe.rowwise_adagrad(0.5, decay="global", weight_decay=0.2))

    def centred(module, ids):
        mean = module[0].weight.detach().mean(0)
        return (module[0].weight[ids] - mean).square().sum()

    step = pe.make_step(lambda state, ids: apply(state, ids, method=centred), takes_state=True)
    later, _ = step(state, torch.tensor([0]))
    assert (later.embeddings.table("0") != module[0].weight).any(1).tolist() == [True, False, False]
