"""What the hand-over assumes of torch's private interfaces. A new torch that changes one fails here."""

import contextlib
import weakref

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.func import grad, jvp, vmap
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from pure_embed_kernels.private_torch.modes import in_plain_torch, is_inside_compiler, outside_inference_mode
from pure_embed_kernels.private_torch.operators import written_arguments
from pure_embed_kernels.private_torch.tensors import (
    TensorGuard,
    are_seen_elsewhere,
    can_hand_over,
    is_storage_held,
    lack_memory,
    placeholder_maker,
    swap,
    users_of,
    users_when_free,
    version,
)
from pure_embed_kernels.private_torch.transforms import (
    as_variables,
    at_new_grad_level,
    is_plain_eager,
    is_tracked,
    is_transformed,
)


@pytest.mark.parametrize(
    "hold",
    [
        torch.detach,
        torch.Tensor.numpy,
        torch.from_dlpack,
        lambda x: x[1:],
        lambda x: x * torch.ones(3, requires_grad=True),
    ],
)
def test_use_counts_show_what_holds_a_tensor(hold):
    tensor = torch.ones(3)
    held = hold(tensor)
    assert are_seen_elsewhere([tensor])
    assert users_of([tensor]) != users_when_free([tensor])
    del held
    assert not are_seen_elsewhere([tensor])


@pytest.mark.parametrize(
    ("use", "is_free"),
    [
        (torch.Tensor.sum, True),
        (torch.Tensor.untyped_storage, False),
        (lambda x: x.numpy().sum(), False),
        (lambda x: x.share_memory_().sum(), False),
    ],
)
def test_memory_is_free_only_if_nothing_else_can_reach_it(use, is_free):
    tensor = torch.ones(3)
    _result = use(tensor)
    assert (users_of([tensor]) == users_when_free([tensor])) == is_free


def test_a_storage_that_python_holds_is_noticed():
    tensor = torch.ones(3)
    storage = tensor.untyped_storage()
    assert is_storage_held(tensor)
    del storage
    assert not is_storage_held(tensor)


def test_a_guard_that_is_dropped_restores_the_modes():
    with torch.inference_mode():
        guard = outside_inference_mode()
        guard.__enter__()
        assert not torch.is_inference_mode_enabled()
        del guard
        assert torch.is_inference_mode_enabled()


def test_swap_exchanges_class_attributes_and_memory_despite_weak_references():
    class Hollow(torch.Tensor):
        __torch_dispatch__ = classmethod(lambda *_: NotImplemented)

    a, log = torch.ones(3), []
    b, reference = placeholder_maker(a)(Hollow), weakref.ref(a)
    b.note = "b's"
    swap([a], [b], (log.append, "done"))
    assert (type(a), a.note, a.shape, b.tolist(), log) == (Hollow, "b's", (3,), [1, 1, 1], ["done"])
    assert reference() is a
    assert can_hand_over()


def test_the_version_counts_writes_through_views_but_not_through_data():
    tensor = torch.ones(3)
    tensor[1:].zero_()
    tensor.data.zero_()
    assert version(tensor) == 1


@pytest.mark.parametrize(
    ("first", "second", "want"),
    [
        (torch.zeros(9), torch.zeros(2, 3), True),
        (torch.zeros(9)[::2], torch.zeros(2, 3), False),
        (torch.zeros(3, 1), torch.zeros(2, 3), False),
        (torch.zeros(3), torch.zeros(4, 3), False),
        (torch.zeros(3), torch.zeros(3, 2).T, False),
        (torch.zeros(3).double(), torch.zeros(2, 3), False),
        (torch.zeros(3, device="meta"), torch.zeros(2, 3), False),
        (torch._efficientzerotensor(3), torch.zeros(2, 3), False),
        (TwoTensor(torch.zeros(3), torch.zeros(3)), torch.zeros(2, 3), False),
    ],
)
def test_a_tensor_guard_allows_only_other_values_and_the_lengths_left_open(first, second, want):
    twice = torch.ones(2, 3)
    check = TensorGuard([torch.ones(3), twice, twice], of_any_length={0}).check
    assert check(first, second, second) == want
    assert not check(first, second, torch.ones(7))
    assert not check(first, second)


@pytest.mark.parametrize(
    "run",
    [
        lambda check, x: check(x.requires_grad_()),
        lambda check, x: vmap(lambda _: torch.tensor(check(x)))(x).any(),
        lambda check, x: grad(lambda y: y.sum() * check(x))(x).any(),
        lambda check, x: under(FlopCounterMode(display=False), check, x),
        lambda check, x: under(torch.inference_mode(), check, x),
    ],
    ids=["requires grad", "vmap", "grad", "dispatch mode", "inference mode"],
)
def test_a_tensor_guard_fails_where_a_call_must_take_another_path(run):
    tensor = torch.ones(3)
    check = TensorGuard([tensor]).check
    assert check(tensor)
    assert not run(check, tensor)


def under(context, function, *arguments):
    with context:
        return function(*arguments)


def test_a_tensor_guard_raises_for_another_number_of_tensors():
    with pytest.raises(TypeError):
        TensorGuard([ONES]).check(ONES, torch.ones(2))


def test_without_the_compilers_guard_nothing_is_alike(monkeypatch):
    monkeypatch.delattr(torch._C._dynamo.guards, "TensorGuards")
    assert not TensorGuard([ONES]).check(ONES)


def test_written_arguments_are_found_by_position_and_by_name():
    assert written_arguments(torch.ops.aten.add_.Tensor, ("self", "other"), {}) == ["self"]
    assert written_arguments(torch.ops.aten.neg.out, ("self",), {"out": "out"}) == ["out"]


ONES = torch.ones(2)
SCALE = torch.tensor(3.0, requires_grad=True)
CONTEXTS = {
    "eager": (lambda f: f(ONES), (True, False, False)),
    "autograd": (lambda f: f(ONES.clone().requires_grad_()), (True, True, False)),
    "vmap": (lambda f: vmap(f)(ONES), (False, False, True)),
    "grad": (lambda f: grad(f)(ONES), (False, True, True)),
    "grad of vmap": (lambda f: grad(lambda x: vmap(f)(x).sum())(ONES), (False, True, True)),
    "jvp": (lambda f: jvp(f, (ONES,), (ONES,)), (False, True, True)),
}


@pytest.mark.parametrize("context", CONTEXTS)
def test_transforms_are_noticed(context):
    (run, want), seen = CONTEXTS[context], []
    run(
        lambda x: (
            seen.append((is_plain_eager(), is_tracked([x]), is_transformed(x))),
            x.sum(),
        )[1]
    )
    assert seen == [want]


@pytest.mark.parametrize("mode", [FakeTensorMode, torch.inference_mode, contextlib.nullcontext])
def test_plain_torch_makes_ordinary_tensors(mode):
    with mode():
        made = in_plain_torch(torch.ones)(1)
    assert (type(made), made.is_inference()) == (torch.Tensor, False)


def test_the_compiler_is_noticed():
    seen = []
    torch.compile(lambda x: x + 1, backend=lambda graph, _: (seen.append(is_inside_compiler()), graph)[1])(ONES)
    assert [*seen, is_inside_compiler()] == [True, False]


@pytest.mark.parametrize(
    ("tensor", "want"),
    [
        (ONES, False),
        (torch.nn.Parameter(ONES), False),
        (TwoTensor(ONES, ONES.clone()), True),
        (grad(lambda x: x.sgn().sum())(ONES)[1:], True),
    ],
    ids=["plain", "parameter", "wrapper", "zeros"],
)
def test_tensors_without_memory_are_noticed(tensor, want):
    assert lack_memory([ONES, tensor]) == want


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: (x * y * SCALE).sum(),
        lambda x, y: x.square().sum(),
        lambda x, y: SCALE * 2,
        lambda x, y: torch.ones(()),
    ],
    ids=["both", "one unused", "only a closure", "a constant"],
)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_a_gradient_at_a_new_level_is_that_of_torch_func(function, mode):
    def with_aux(leaves):
        return function(*leaves), [{"aux": leaves[0] * SCALE}]

    def differentiate():
        variables = as_variables(leaves)
        loss, aux = with_aux(variables)
        loss = loss + 0 * sum(variables).sum()
        return list(torch.autograd.grad(loss, variables, create_graph=True)), aux

    leaves = [torch.rand(3), torch.rand(3)]
    with mode():
        got, want = at_new_grad_level(differentiate), grad(with_aux, has_aux=True)(leaves)
    torch.testing.assert_close(got, want)
    facts = [[(x.requires_grad, is_transformed(x)) for x in tree_leaves(each)] for each in (got, want)]
    assert facts[0] == facts[1]


def test_a_function_at_a_new_level_cannot_write_to_what_it_captured():
    with pytest.raises(RuntimeError, match="would mutate a captured Tensor"):
        at_new_grad_level(lambda: ONES.add_(*as_variables([torch.ones(2)])))
    assert (is_plain_eager(), ONES.tolist()) == (True, [1, 1])
