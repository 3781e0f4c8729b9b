"""The optimizers over pytrees of ordinary tensors."""

from collections import defaultdict

import pytest
import torch
from torch.func import functional_call, vmap

import oracle
import pure_embed as pe
from conftest import exhaustive_when
from helpers import OPTIMIZERS, assert_close, assert_same, copied, one_table, optimizer, tree_map

SHAPES = [(), (3,), (2, 3), (4, 1, 2), (0, 2)]
DTYPES = [torch.float32, torch.float64, torch.complex64, torch.complex128]
PAIRS = {
    "sgd": (pe.sgd(0.1, weight_decay=0.1), lambda p: torch.optim.SGD(p, 0.1, weight_decay=0.1)),
    "momentum": (pe.sgd(0.1, momentum=0.9), lambda p: torch.optim.SGD(p, 0.1, momentum=0.9)),
    "nesterov": (
        pe.sgd(0.1, momentum=0.9, nesterov=True),
        lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, nesterov=True),
    ),
    "adagrad": (pe.adagrad(0.1, weight_decay=0.1), lambda p: torch.optim.Adagrad(p, 0.1, eps=1e-8, weight_decay=0.1)),
    "adam": (pe.adam(0.1, weight_decay=0.1), lambda p: torch.optim.AdamW(p, 0.1, weight_decay=0.1)),
}


@pytest.mark.parametrize(("pair", "wrap"), [*((pair, lambda f: f) for pair in PAIRS), ("adam", pe.jit)])
@pytest.mark.filterwarnings("ignore:.*complex operators")
def test_mixed_shapes_and_dtypes_match_torch_optim(real_device, pair, wrap):
    params = [
        torch.nn.Parameter(torch.randn(shape, dtype=dtype).to(real_device)) for shape in SHAPES for dtype in DTYPES
    ]
    state, theirs, update = pe.dense.init(params, PAIRS[pair][0]), PAIRS[pair][1](params), wrap(pe.dense.update)
    for _ in range(4):
        for param in params:
            param.grad = torch.randn_like(param)
        state = update(state, [param.grad for param in params])
        theirs.step()
    torch.testing.assert_close(state.params, params, rtol=1e-5, atol=1e-5)


def large_params(dtype=torch.float32):
    """Enough for the kernel, with leaves that end inside its vectors, and one in another bucket."""
    shapes = [(3,), (515, 513), (0, 2), (), (37, 5)]
    return [*(torch.randn(shape, dtype=dtype) for shape in shapes), torch.randn(2, dtype=torch.complex64)]


@pytest.mark.parametrize(("pair", "wrap"), [*((pair, lambda f: f) for pair in PAIRS), ("adam", pe.jit)])
@pytest.mark.filterwarnings("ignore:.*complex operators")
def test_large_parameters_match_torch_optim_and_old_states_stay(pair, wrap):
    params = list(map(torch.nn.Parameter, large_params()))
    states, want = [pe.dense.init(params, PAIRS[pair][0])], [copied(params)]
    theirs, update = PAIRS[pair][1](params), wrap(pe.dense.update)
    for _ in range(3):
        for param in params:
            param.grad = torch.randn(param.shape[::-1], dtype=param.dtype).permute([*range(param.dim())][::-1])
        states.append(update(states[-1], [param.grad for param in params]))
        theirs.step()
        want.append(copied(params))
    torch.testing.assert_close([state.params for state in states], want, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("where", [True, False])
def test_large_parameters_take_a_rate_for_each_leaf_and_a_condition(dtype, where):
    params, grads, rates = large_params(dtype), large_params(dtype), [0.5, 0.25, 1.0, 2.0, 0.0, 0.125]
    later = pe.dense.update(pe.with_hyper(pe.dense.init(params, pe.sgd()), lr=rates), grads, where=where)
    want = [param - where * rate * grad for param, rate, grad in zip(params, rates, grads, strict=True)]
    torch.testing.assert_close(later.params, want)
    assert later._buffers[0][0].untyped_storage().nbytes() == later._buffers[0][0].nbytes


@pytest.mark.parametrize("label", [label for label in OPTIMIZERS if label != "rowwise-global"])
def test_every_optimizer_takes_the_last_axis_as_a_row(label):
    params = {"a": torch.randn(2, 3).double(), "b": torch.randn(3).double(), "c": torch.randn(2, 1, 4).double()}
    state, rule, slots = (
        pe.dense.init(params, optimizer(label)),
        optimizer(label, oracle),
        defaultdict(lambda: defaultdict(float)),
    )
    for t in (1, 2, 3):
        grads = {name: torch.randn_like(param) for name, param in reversed(params.items())}
        state = pe.dense.update(state, grads)
        for name, param in params.items():
            for i, row in enumerate(param.view(-1, param.shape[-1]).numpy()):
                row[:] = rule(row.copy(), grads[name].view(-1, len(row))[i].numpy(), slots[name, i], t)
    torch.testing.assert_close(state.params, params)
    assert all(slot["c"].shape[:2] == (2, 1) for slot in state.slots.values())


@pytest.mark.parametrize("wrap", [lambda f: f, pe.jit], ids=["eager", "jit"])
@pytest.mark.filterwarnings("ignore:.*complex operators")
def test_a_rate_for_each_leaf_of_any_scalar_type(wrap):
    dtypes = [torch.int64, torch.float16, torch.float32, torch.float32, torch.complex64, torch.bfloat16]
    params, rates = (
        [torch.full((2,), 8, dtype=dtype) for dtype in dtypes],
        [2, True, 0.5, torch.tensor(0.25), 1 + 2j, False],
    )
    later = wrap(pe.dense.update)(pe.dense.init(params, pe.sgd(rates)), params)
    torch.testing.assert_close(later.params, [p - rate * p for p, rate in zip(params, rates, strict=True)])


def test_betas_for_each_leaf():
    params, grads = (
        {"a": torch.randn(3), "b": torch.randn(2)},
        [{"a": torch.randn(3), "b": torch.randn(2)} for _ in "xy"],
    )

    def run(beta1):
        state = pe.with_hyper(pe.dense.init(params, pe.adam(0.1)), beta1=beta1)
        return pe.dense.update(pe.dense.update(state, grads[0]), grads[1])

    both = run({"b": 0.1, "a": 0.7})
    assert_same(both.params, {"a": run(0.7).params["a"], "b": run(0.1).params["b"]}, 1e-6)
    assert both.hyper["beta1"] == {"a": 0.7, "b": 0.1}


ONE, WHOLE = torch.ones(2), torch.ones(2, dtype=torch.int64)
REFUSALS = {
    "complex rate": (lambda: pe.dense.init({"w": ONE}, pe.sgd(1j)), r"params\['w'\] is torch.float32.*complex lr"),
    "float rate": (lambda: pe.dense.init([WHOLE], pe.sgd(0.5)), r"params\[0\] is torch.int64.*floating-point lr"),
    "adam on integers": (lambda: pe.dense.init([WHOLE], pe.adam(1)), "cannot store what adam computes"),
    "booleans": (lambda: pe.dense.init([ONE > 0], pe.sgd(1)), "torch.bool"),
    "complex beta": (lambda: pe.dense.update(pe.dense.init(ONE * 1j, pe.adam(betas=(0.5j, 0.9))), ONE), "must be real"),
    "complex gradient": (lambda: pe.dense.update(pe.dense.init(ONE, pe.sgd()), ONE * 1j), "complex64 gradient"),
    "wrong shape": (lambda: pe.dense.update(pe.dense.init([ONE], pe.sgd()), [ONE[:1]]), r"params\[0\] must have shape"),
    "wrong keys": (lambda: pe.dense.update(pe.dense.init({"w": ONE}, pe.sgd()), {"v": ONE}), "structure of the param"),
    "too few rates": (lambda: pe.dense.init([ONE, ONE, ONE], pe.sgd([1, 2])), "values of lr must have the structure"),
    "two devices": (lambda: pe.dense.init([ONE, ONE.to("meta")], pe.sgd()), r"params\[1\] is on meta"),
    "a module": (lambda: pe.dense.init(torch.nn.ReLU(), pe.sgd()), "named_parameters"),
    "global decay": (lambda: pe.dense.init(ONE, optimizer("rowwise-global")), "global decay"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_what_cannot_be_done_raises(case):
    call, message = REFUSALS[case]
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_init_copies_and_update_leaves_the_old_state_alone():
    given = torch.nn.Parameter(torch.ones(3))
    state = pe.dense.init(given, pe.sgd(1, max_gradient=0.5))
    before = copied(state)
    given.data.zero_()
    assert_close(pe.dense.update(state, torch.tensor([-3, 0.25, 3])).params, [1.5, 0.75, 0.5])
    assert_same(pe.dense.update(state, torch.ones(3), where=torch.tensor(False)), before)
    assert not state.params.requires_grad


def test_no_parameters_at_all():
    assert pe.dense.update(pe.dense.init({}, pe.adam()), {}).params == {}


def test_a_module_is_the_dense_part():
    module = torch.nn.Sequential(torch.nn.Linear(5, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1))
    state = pe.TrainState(one_table(torch.rand(3, 5)), pe.dense.init(dict(module.named_parameters()), pe.sgd(0.1)))
    step = pe.jit(pe.make_step(lambda params, rows, _: functional_call(module, params, rows["f"]).sum()))
    later, _ = step(state, pe.Batch({"f": torch.arange(3)}))
    module(state.embeddings.table("t")).sum().backward()
    torch.optim.SGD(module.parameters(), 0.1).step()
    torch.testing.assert_close(later.dense.params, dict(module.named_parameters()))


def test_many_leaves_compiled_and_swept():
    params, grads = ([torch.randn(size, 3) for size in range(40)] for _ in range(2))
    sweep = pe.sweep(pe.dense.init(params, pe.sgd()), lr=[0.5, 2])
    later = pe.jit(torch.func.vmap(pe.dense.update))(sweep.state, pe.stack([grads, grads]))
    torch.testing.assert_close(sweep.pick(later, lr=2).params, [p - 2 * g for p, g in zip(params, grads, strict=True)])


@pytest.mark.parametrize("label", ["momentum", "adam", "rowwise", "partial-lamb"])
@pytest.mark.parametrize("grad_axis", [None, 0, 1])
def test_each_member_of_an_eager_vmap_follows_the_oracle(label, grad_axis):
    params, rates, goes_on = [torch.randn(5, 3), torch.randn(7, 3)], [0.1, 0.5, 0.25], [True, True, False]
    grads = [torch.randn_like(param) for param in params]
    given = grads if grad_axis is None else [torch.stack([grad] * 3, grad_axis) for grad in grads]
    update = vmap(lambda state, grads, where: pe.dense.update(state, grads, where=where), (0, grad_axis, 0))
    later = update(pe.sweep(pe.dense.init(params, optimizer(label)), lr=rates).state, given, torch.tensor(goes_on))
    for member, rate in enumerate([0.1, 0.5, 0.0]):
        rule, rows = optimizer(label, oracle, rate), zip(torch.cat(params), torch.cat(grads), strict=True)
        want = [rule(row.double().numpy(), grad.double().numpy(), defaultdict(float), 1).tolist() for row, grad in rows]
        assert_close(torch.cat(pe.take(later, member).params), want)


GRADIENT_FORMS = {
    "transposed": lambda grad: grad.T.contiguous().T,
    "expanded": lambda grad: grad[:1, :1].expand(grad.shape),
    "negated lazily": lambda grad: (grad * 1j).conj().imag,
    "float64": torch.Tensor.double,
    "bfloat16": torch.Tensor.bfloat16,
    "integers": torch.Tensor.long,
    "a parameter": lambda grad: torch.nn.Parameter(grad, requires_grad=False),
}


@pytest.mark.parametrize("form", GRADIENT_FORMS)
def test_gradients_may_change_their_form_from_call_to_call(form):
    state, plain = pe.dense.init([torch.zeros(6, 7), torch.zeros(6, 7)], pe.sgd(1)), 9 * torch.randn(6, 7)
    other = GRADIENT_FORMS[form](plain)
    for grads in [[plain, plain + 1], [other, plain], [other, other], [plain, plain]] * 2:
        assert_same(pe.dense.update(state, grads).params, [-grad.float() for grad in grads])


HALVES = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


def descend_in_float32(param, grad, slots, hyper):
    return param.float() - hyper["lr"] * grad.float(), {}


def with_derivatives(state, grads):
    return tree_map(torch.detach, pe.dense.update(state, tree_map(lambda grad: grad.clone().requires_grad_(), grads)))


def as_a_member(state, grads):
    return pe.take(vmap(pe.dense.update, (0, None))(pe.stack([state, state]), grads), 1)


UPDATES = {"eager": pe.dense.update, "tracked": with_derivatives, "vmap": as_a_member, "jit": pe.jit(pe.dense.update)}


@HALVES
@pytest.mark.parametrize(
    "rule",
    [
        pe.sgd(2**-14),
        pe.adam(2**-14),
        pe.partial_rowwise_adam(2**-14),
        pe.dense.optimizer(lambda _: {}, descend_in_float32, lr=2**-14),
    ],
    ids=["sgd", "adam", "rowwise", "whole"],
)
def test_updates_below_the_last_place_add_up_without_bias(real_device, dtype, rule):
    ones = torch.ones(512, 16, dtype=dtype, device=real_device)
    state = pe.dense.init([ones, -ones], rule)
    for _ in range(32):
        state = pe.dense.update(state, [ones, ones])
    moved = torch.stack(state.params).double().mean((1, 2)).cpu() - torch.tensor([1, -1])
    assert moved.tolist() == pytest.approx([-(2**-9)] * 2, rel=0.08)


@HALVES
@pytest.mark.parametrize("how", UPDATES)
@pytest.mark.parametrize("rows", [3, 2**14])
@exhaustive_when(lambda case: case.how == "jit" and case.dtype == torch.float16)
def test_rounding_picks_a_neighbour_alike_on_every_path_and_after_a_resume(real_device, dtype, how, rows, tmp_path):
    params = [torch.rand(shape).add(1).to(dtype) for shape in [(5,), (rows, 37)]]
    grads = [torch.randint(-999, 999, param.shape) * 2.0**-14 for param in params]
    first = pe.dense.update(pe.dense.init(params, pe.sgd(1)), grads)
    pe.save(first, tmp_path / "file")
    on_device = [grad.to(real_device) for grad in grads]
    got = UPDATES[how](pe.load(tmp_path / "file", device=real_device), on_device).to("cpu")
    assert_same(got, pe.dense.update(first, grads))
    exact = first.params[1].double() - grads[1]
    assert ((got.params[1] - exact).abs() < torch.finfo(dtype).eps * 2 ** exact.log2().floor()).all()


@HALVES
@pytest.mark.parametrize("how", ["eager", "tracked"])
def test_every_number_that_needs_no_rounding_stays(real_device, dtype, how):
    every = torch.arange(-(2**15), 2**15).short().view(dtype).to(real_device)
    keep = pe.row_optimizer(lambda rows, grad, slots, hyper: (rows - grad, {}), 1.0)
    assert_same(UPDATES[how](pe.dense.init(every, keep), torch.zeros_like(every)).params, every)


@HALVES
def test_a_derivative_passes_straight_through_the_rounding(dtype):
    state, grad = pe.dense.init(torch.ones(4, dtype=dtype), pe.sgd()), torch.tensor([1.0, 2, 3, 4])

    def total(lr):
        return pe.dense.update(pe.with_hyper(state, lr=lr), grad).params.float().sum()

    lr = torch.tensor(1e-5)
    assert (torch.func.grad(total)(lr), torch.func.jvp(total, (lr,), (torch.ones(()),))[1]) == (-10, -10)


def test_a_compiled_rule_may_write_to_a_gradient_that_two_parameters_share():
    def decayed(param, grad, slots, hyper):
        grad += 0.5 * param
        return param - 0.1 * grad, slots

    state = pe.dense.init([torch.ones(4), torch.ones(4)], pe.dense.optimizer(lambda _: {}, decayed))
    grad = torch.ones(4)
    later = pe.jit(lambda state, grad: pe.dense.update(state, [grad, grad]))(state, grad)
    torch.testing.assert_close([*later.params, grad], [torch.full((4,), value) for value in (0.85, 0.85, 1.0)])


@pytest.mark.parametrize("factory", [pe.adam, torch.optim.Adam])
def test_an_optimizer_that_has_not_been_made_is_refused(factory):
    with pytest.raises(TypeError, match="needs an optimizer, such as"):
        pe.dense.init(torch.ones(2), factory)
