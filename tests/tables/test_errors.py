"""Bad input gets an error that names the cause, and the state stays usable."""

import importlib.util

import pytest
import torch

import pure_embed as pe
from helpers import ROOT, assert_same, code_of, descend, jagged, run_python, tree_map
from pure_embed_kernels import devices
from pure_embed_kernels.private_torch.tensors import placeholder_maker

IDS, GRAD = torch.tensor([0, 1]), torch.ones(2, 5)
FEATURES = {"user": pe.Feature("t"), "top": pe.Feature("t", pooling="max")}


class Wrapper(torch.Tensor):
    """Like a DTensor, it has no memory of its own, and does not mix with plain tensors in a copy."""

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        if operator is torch.ops.aten.copy_.default:
            return NotImplemented
        return wrapped(operator(*tree_map(lambda x: getattr(x, "plain", x), args), **(kwargs or {})))


@torch.compiler.disable
def wrapped(tensor):
    result = placeholder_maker(tensor)(Wrapper)
    result.plain = tensor
    return result


def fresh():
    return pe.init({"t": pe.Table(4, 5)}, FEATURES, pe.rowwise_adagrad(0.1))


def init(table=None, **options):
    return pe.init({"t": table or pe.Table(4, 5)}, **{"features": FEATURES, "optimizer": pe.sgd()} | options)


def other_packed():
    return pe.pack(init(features={"user": pe.Feature("t", pooling=None)}), {"user": IDS})


CALLS = {
    "misspelt feature": (lambda e: pe.lookup(e, {"usr": IDS}), ValueError, "no feature 'usr'. Did you mean 'user'"),
    "misspelt table": (lambda e: e.table("x"), ValueError, "no table 'x'. The choices are: 't'"),
    "misspelt hyperparameter": (lambda e: pe.with_hyper(e, epss=1), ValueError, "'epss'. Did you mean 'eps'"),
    "rate of no table": (lambda e: pe.with_hyper(e, lr={"x": 1}), ValueError, "no table 'x'"),
    "rate of two numbers": (lambda e: pe.with_hyper(e, lr=torch.ones(2)), TypeError, "lr must be one real number"),
    "rate as text": (lambda e: pe.with_hyper(e, lr="0.1"), TypeError, "lr must be one real number"),
    "ids as a number": (lambda e: pe.lookup(e, {"user": 1}), TypeError, "ids of feature 'user' must be"),
    "ids with no name": (lambda e: pe.lookup(e, IDS), TypeError, "ids must be a dict"),
    "ids of three axes": (lambda e: pe.lookup(e, {"user": IDS.view(1, 1, 2)}), ValueError, "'user' has ids of shape"),
    "ids of no axes": (lambda e: pe.lookup(e, {"user": IDS[0]}), ValueError, "'user' has ids of shape"),
    "too many ids": (lambda e: pe.lookup(e, {"user": IDS[:1].expand(2**20, 2**20)}), ValueError, "'user'.*at most"),
    "too many bags": (lambda e: pe.lookup(e, {"user": IDS[:0].expand(2**31, 0)}), ValueError, "'user'.* bags, but"),
    "wrapped ids": (lambda e: pe.lookup(e, {"user": wrapped(IDS)}), TypeError, "'t' got a Wrapper"),
    "wrapped leaves": (lambda e: pe.lookup(tree_map(wrapped, e), {"user": IDS}), TypeError, "'t' got a Wrapper"),
    "wrapped gradient": (lambda e: pe.update(e, {"user": IDS}, {"user": wrapped(GRAD)}), TypeError, "'user' is a Wrap"),
    "wrapped condition": (
        lambda e: pe.update(e, {"user": IDS}, {"user": GRAD}, where=wrapped(IDS[0] > 0)),
        TypeError,
        "`where` is a Wrapper",
    ),
    "no offsets": (lambda e: pe.lookup(e, {"user": jagged([0], [])}), ValueError, r"'user'.*\[bags \+ 1\]"),
    "float offsets": (
        lambda e: pe.lookup(e, {"user": pe.Jagged(IDS, IDS * 1.0)}),
        TypeError,
        "offsets of feature 'user'",
    ),
    "weights with max": (lambda e: pe.lookup(e, {"top": jagged([0], [0, 1], [1.0])}), ValueError, "'top' has weights"),
    "ids elsewhere": (lambda e: pe.lookup(e, {"user": IDS.to("meta")}), ValueError, "'user' are on meta, but"),
    "packed for another": (lambda e: pe.lookup(e, other_packed()), ValueError, "packed for other tables"),
    "wrong width": (
        lambda e: pe.update(e, {"user": IDS}, {"user": GRAD[:, :4]}),
        ValueError,
        r"'user' has shape \[2, 4\]",
    ),
    "wrong batch": (
        lambda e: pe.update(e, {"user": IDS}, {"user": GRAD[:1]}),
        ValueError,
        r"'user' has shape \[1, 5\]",
    ),
    "no gradient": (lambda e: pe.update(e, {"user": IDS}, {}), ValueError, "'user' has ids but no gradient"),
    "gradient of None": (
        lambda e: pe.update(e, {"user": IDS}, {"user": None}),
        TypeError,
        "gradient of feature 'user'",
    ),
    "spare gradient": (lambda e: pe.update(e, {}, {"user": GRAD}), ValueError, "'user' has a gradient but no ids"),
    "gradient elsewhere": (
        lambda e: pe.update(e, {"user": IDS}, {"user": GRAD.to("meta")}),
        ValueError,
        "'user' is on meta",
    ),
    "where of two": (lambda e: pe.update(e, {}, {}, where=IDS > 0), TypeError, "one boolean"),
    "no state": (lambda e: pe.lookup([e], {}), TypeError, "or a TrainState, not a list"),
    "stack with no vmap": (lambda e: pe.lookup(pe.stack([e, e]), {"user": IDS}), ValueError, "stack of states"),
    "loss of many numbers": (
        lambda e: pe.make_step(lambda _, rows, __: rows["user"])(pe.TrainState(e), pe.Batch({"user": IDS})),
        TypeError,
        "Take its mean",
    ),
}


@pytest.mark.parametrize("wrap", [lambda f: f, pe.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("case", CALLS)
def test_a_bad_call(case, wrap):
    emb, (call, kind, message) = fresh(), CALLS[case]
    with pytest.raises(kind, match=message):
        wrap(call)(emb)
    assert_same(descend(emb, {"user": IDS}), descend(fresh(), {"user": IDS}))


SETTINGS = {
    "negative rows": (lambda: pe.Table(-1, 4), ValueError, "rows must be from 0"),
    "rows as a float": (lambda: pe.Table(1e6, 4), TypeError, "rows must be an integer"),
    "no width": (lambda: pe.Table(4, 0), ValueError, "dim must be from 1 to 8,192"),
    "integer table": (lambda: pe.Table(4, 4, dtype=torch.int8), ValueError, "dtype must be"),
    "max_norm of 0": (lambda: pe.Table(4, 4, max_norm=0), ValueError, "max_norm must be positive"),
    "unknown pooling": (lambda: pe.Feature("t", pooling="avg"), ValueError, "pooling must be one of"),
    "feature of no table": (
        lambda: init(features={"f": pe.Feature("tt")}),
        ValueError,
        "no table 'tt' for feature 'f'",
    ),
    "no optimizer": (lambda: init(optimizer=None), TypeError, "Table 't' needs an optimizer"),
    "optimizer not called": (lambda: init(optimizer=pe.adam), TypeError, "Table 't' needs an optimizer"),
    "weights of another shape": (lambda: init(weights={"t": GRAD}), ValueError, r"Table 't' needs .* \[4, 5\]"),
    "weights of no table": (lambda: init(weights={"x": GRAD}), ValueError, "no table 'x'"),
    "too large to allocate": (lambda: init(pe.Table(4 * 10**9, 8192)), MemoryError, "table 't', of 4,000,000,000 rows"),
    "negative rate": (lambda: pe.adam(-1), ValueError, "lr of adam"),
    "NaN rate": (lambda: pe.sgd(float("nan")), ValueError, "lr of sgd"),
    "beta of 1": (lambda: pe.adam(betas=(0.9, 1)), ValueError, "beta2 of adam"),
    "unknown option": (lambda: pe.adagrad(momentum=0.9), TypeError, "unexpected keyword argument 'momentum'"),
    "option that would do nothing": (
        lambda: pe.rowwise_adagrad(lower_bound=0.5),
        ValueError,
        "only with decay='global'",
    ),
    "schedule as the rate": (lambda: pe.sgd(pe.schedules.cosine(5)), TypeError, "schedule="),
    "warm-up past the end": (lambda: pe.schedules.cosine(5, warmup=5), ValueError, "steps must be from 6"),
}


@pytest.mark.parametrize("case", SETTINGS)
def test_a_bad_setting(case):
    call, kind, message = SETTINGS[case]
    with pytest.raises(kind, match=message):
        call()


@pytest.mark.parametrize(
    ("owner", "name", "value", "message"),
    [(torch.version, "hip", "6.2", "built for ROCm"), (importlib.util, "find_spec", lambda _: None, "need Triton")],
    ids=["ROCm", "no Triton"],
)
def test_what_a_gpu_lacks_is_named(monkeypatch, owner, name, value, message):
    monkeypatch.setattr(owner, name, value)
    with pytest.raises(RuntimeError, match=message):
        devices.cuda_kernels(None, torch.device("cuda"))


def test_mps_is_refused():
    with pytest.raises(ValueError, match="cannot lie on 'mps'"):
        pe.init({"t": pe.Table(1, 1)}, {"f": pe.Feature("t")}, pe.sgd(), device="mps")


WITHOUT_A_COMPILER = """
import sys, warnings, pure_embed
assert "torch._dynamo" not in sys.modules and "numba" not in sys.modules
warnings.simplefilter("error", pure_embed.PerformanceWarning)
{example}
pe.jit(step)(state, batch)
torch.func.grad(lambda lr: pe.scan(step, pe.with_hyper(state, lr=lr), [batch] * 3)[1].sum())(torch.tensor(0.1))
pe.tune(step, pe.sweep(state, lr=[0.1, 0.2]), [batch] * 3, evaluate=lambda x: loss_fn(x, batch), every=2)
assert "torch._inductor.lowering" not in sys.modules
print("done")
pe.jit(step, backend="inductor")(state, batch)
"""


def test_imports_are_light_and_only_inductor_needs_a_cpp_compiler(tmp_path):
    program = WITHOUT_A_COMPILER.format(example=code_of(ROOT / "README.md"))
    done = run_python("-c", program, CXX="no-such-compiler", PATH="", TORCHINDUCTOR_CACHE_DIR=str(tmp_path))
    assert (done.stdout.split(), "no C++ compiler" in done.stderr) == (["done"], True), done.stderr
