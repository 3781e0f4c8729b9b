"""Each operation that the CPU's compiler fuses gives what torch's own kernel does."""

import functools
import itertools
import math
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._decomp import get_decompositions
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

import pure_embed as pe
from conftest import exhaustive_when
from pure_embed_kernels.compiler import operations
from pure_embed_kernels.compiler.program import CompiledGraph
from pure_embed_kernels.compiler.schedule import PythonCall

if "gpu_sim" in sys.modules:
    pytest.skip("importing torch's samples asks a real driver of CUDA", allow_module_level=True)
pytest.importorskip("expecttest")
op_db = pytest.importorskip("torch.testing._internal.common_methods_invocations").op_db
settings.load_profile("seeded")  # importing torch's samples has loaded a profile of its own

FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
DTYPES = [*FLOATS, torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool]
NAMES = """
    add sub rsub mul div floor_divide remainder pow neg abs sign sgn reciprocal sqrt rsqrt floor ceil trunc round exp
    expm1 log log1p tanh sigmoid sin cos maximum minimum clamp clamp_min clamp_max where masked_fill bitwise_and
    bitwise_or bitwise_xor bitwise_not eq ne lt le gt ge isnan isinf isfinite logical_not logical_and logical_or
    logical_xor sum mean amax amin any all cat stack clone full_like zeros_like ones_like new_full new_zeros new_ones
    arange fill slice_scatter select_scatter float double half bfloat16 bool long int view expand permute transpose t
    unsqueeze squeeze select split_with_sizes unbind addcmul addcdiv lerp dot nan_to_num linalg.vector_norm
    nn.functional.relu nn.functional.softplus nn.functional.silu nn.functional.elu nn.functional.leaky_relu
    nn.functional.hardtanh nn.functional.logsigmoid nn.functional.mse_loss nn.functional.huber_loss
    nn.functional.smooth_l1_loss nn.functional.binary_cross_entropy_with_logits gather index_select scatter_add
    nn.functional.embedding
""".split()  # noqa: SIM905
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 1e-3, 1e-40, 20.0, -20.0, 100.0, -200.0, math.inf, -math.inf, math.nan]
TOLERANCES = {torch.float16: {"rtol": 4e-3, "atol": 2e-3}, torch.bfloat16: {"rtol": 3e-2, "atol": 2e-2}}


def program_of(function, *tensors, mode="fake"):
    decompositions = get_decompositions(operations.decomposed())
    flat = torch.func.functionalize(lambda *given: pytree.tree_leaves(function(*given)))
    return CompiledGraph(make_fx(flat, decompositions, tracing_mode=mode)(*tensors), stand_ins={}, checks_inputs=False)


def calls_in(program):
    return [step.function for step in program.schedule.steps if isinstance(step, PythonCall)]


def assert_equals_torch(function, *tensors, **tolerances):
    got = program_of(function, *tensors).run(*tensors)
    torch.testing.assert_close(list(got), pytree.tree_leaves(function(*tensors)), equal_nan=True, **tolerances)


def samples_of(info, dtype, most):
    """Returns one function for all the samples, which compiles much sooner than one for each, and its tensors."""
    samples = list(info.sample_inputs("cpu", dtype))
    chosen = samples[:: -(-len(samples) // most)]
    leaves, structure = pytree.tree_flatten([(each.input, each.args, each.kwargs) for each in chosen])

    def function(*tensors):
        given = iter(tensors)
        filled = pytree.tree_unflatten([next(given) if torch.is_tensor(each) else each for each in leaves], structure)
        return [info.op(first, *args, **kwargs) for first, args, kwargs in filled]

    return function, *filter(torch.is_tensor, leaves)


CASES = [
    pytest.param(info, dtype, id=f"{info.full_name}-{dtype}")
    for info in op_db
    for dtype in DTYPES
    if info.name in NAMES and dtype in info.supported_dtypes("cpu") and info.variant_test_name != "complex"
]


@exhaustive_when(lambda case: case.dtype != torch.float32)
@pytest.mark.parametrize(("info", "dtype"), CASES)
def test_torchs_own_samples(info, dtype):
    assert_equals_torch(*samples_of(info, dtype, most=12), **TOLERANCES.get(dtype, {}))


UNARY = "neg abs sign reciprocal sqrt rsqrt floor ceil trunc round exp expm1 log log1p tanh sigmoid relu isnan isinf"
BINARY = "add sub mul div maximum minimum eq ne lt le gt ge logical_and logical_or logical_xor"


@pytest.mark.parametrize("dtype", FLOATS)
def test_special_values_give_torchs_results_without_a_call_of_torch(dtype):
    def function(x):
        unary = [getattr(torch, name)(x) for name in UNARY.split()]
        binary = [getattr(torch, name)(x, x[:, None]) for name in BINARY.split()]
        pairs = torch.stack(torch.broadcast_tensors(x, x[:, None]))
        powers = [x**exponent for exponent in (0, 1, 2, 3, -1, -2)]
        return unary, binary, powers, x.clamp(-1, 2), pairs.sum(0), pairs.amax(0), pairs.movedim(0, -1).amin(-1)

    x = torch.tensor(SPECIAL, dtype=dtype)
    assert_equals_torch(function, x)
    assert calls_in(program_of(function, x)) == []


@functools.cache
def compiled_series(name):
    return program_of(getattr(torch, name), torch.empty(1 << 20)).run


@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "tanh", "sigmoid"])
@settings(max_examples=3)
@given(first=st.integers(0, 4095))
def test_series_are_within_a_few_units_of_the_last_place_over_all_floats(name, first):
    x = (torch.arange(1 << 20) * 4096 + first).int().view(torch.float32)
    (got,) = compiled_series(name)(x)
    exact = getattr(torch, name)(x.double()).float()
    torch.testing.assert_close(got, exact, rtol=5 * 2.0**-23, atol=torch.finfo().tiny, equal_nan=True)


@pytest.mark.parametrize(("source", "result"), [*itertools.product(DTYPES, [torch.float32, *DTYPES[2:5], torch.bool])])
def test_conversions_have_torchs_bits(source, result):
    x = torch.tensor([0, 1, 2.5, 3.5, 100, 127, 0.1, 1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11]).to(source)
    assert_equals_torch(lambda x: x.to(result, copy=True), x, rtol=0, atol=0)


def test_a_float_that_no_integer_holds_becomes_no_valid_id():
    x = torch.tensor([math.nan, math.inf, -math.inf, 1e30])
    assert program_of(torch.Tensor.long, x).run(x)[0].tolist() == [-(2**63)] * 4


@pytest.mark.parametrize(
    ("function", "x", "error"),
    [
        (lambda x: x // 0, torch.arange(3), "ZeroDivisionError"),
        (lambda x: x % x, torch.arange(3), "ZeroDivisionError"),
        (lambda x: x.masked_fill(x > 0, -1e9), torch.ones(3).half(), "overflow"),
    ],
)
def test_what_torch_refuses_is_refused(function, x, error):
    with pytest.raises(RuntimeError, match=error):
        pe.jit(function)(x)


@pytest.mark.parametrize("bad", [-1, 3, 2**40])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, at: x.index_select(0, at) + 1,
        lambda x, at: torch.nn.functional.embedding(at, x) + 1,
        lambda x, at: x.gather(1, at[None]) + 1,
        lambda x, at: x.scatter_add(0, at[:, None].expand(2, 3), x[:2]),
    ],
)
def test_an_index_out_of_range_is_refused(function, bad):
    with pytest.raises(IndexError, match=f"Index {bad} is out of range for an axis of size 3"):
        program_of(function, torch.ones(3, 3), torch.tensor([0, 1])).run(torch.ones(3, 3), torch.tensor([0, bad]))


def test_rows_are_gathered_from_a_tensor_only_once_all_of_it_is_written():
    x = torch.randn(40, 16)
    assert_equals_torch(lambda x, at: (y := x + 1, y.index_select(0, at) * y), x, torch.randperm(40))


def test_a_slice_that_covers_its_tensor_replaces_it():
    def negated(x):
        return -x.slice_scatter(x + 1, 0, 0, None, 2)

    assert pe.jit(negated)(torch.tensor([8.0])) == -9


def test_the_gradient_of_many_slices_writes_the_whole_tensor_once():
    gradient = torch.func.grad(lambda x: torch.cat([x[:, row, :row] for row in range(1, 20)], -1).square().sum())
    x = torch.randn(5, 20, 20)
    assert_equals_torch(gradient, x)
    (segment,) = program_of(gradient, x).schedule.steps
    assert sum(loop.shape == x.shape for loop in segment.loops) <= 3


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[3:].clone().as_strided((2,), (2,), 1) + 1,
        lambda x: x[1:9].clone().view(torch.int64) + 1,
        lambda x: torch.as_strided_copy(x[3:].clone(), (2,), (2,), 1),
    ],
)
def test_a_copy_is_kept_for_what_reads_its_storage(function):
    x = torch.arange(10, dtype=torch.int32)
    assert torch.equal(pe.jit(function)(x), function(x))


def test_results_that_are_copies_have_memory_of_their_own():
    x = torch.ones(1 << 19)
    copy = pe.jit(lambda x: (x.clone(), (y := x + 1).clone()[1:], y))
    results = [*copy(x), *copy(x)]
    assert len({each.untyped_storage().data_ptr() for each in (x, *results)}) == 7


def sums(x):
    y = (x * 1.1).exp()
    return y, y.sum(), y.sum(0), y.mean(1), y.sum(-1), y.transpose(0, 2).sum((0, 1))


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("shape", [(3, 5, 7), (70, 33, 517), (2, 2, 300_001)], ids=str)
def test_bits_depend_neither_on_threads_nor_on_whether_sizes_are_symbols(shape, threads):
    x = torch.randn(shape, dtype=torch.float64)
    static, symbolic = program_of(sums, x), program_of(sums, torch.empty(4, 6, 8, dtype=x.dtype), mode="symbolic")
    threads(1)
    want = static.run(x)
    torch.testing.assert_close(want, sums(x))
    for count, program in itertools.product([1, 2, 5], [static, symbolic]):
        threads(count)
        torch.testing.assert_close(program.run(x), want, rtol=0, atol=0)


def test_a_long_sum_does_not_drift():
    x = torch.full((1 << 24,), 0.1)
    assert program_of(torch.mean, x).run(x)[0] == x[0]


def test_a_chain_of_thousands_of_operations_compiles():
    x = torch.randn(5)
    assert_equals_torch(lambda x: functools.reduce(lambda y, _: y * 0.5 + x, range(600), x), x, rtol=0, atol=0)


@torch.library.custom_op("tests::wrongly_faked", mutates_args=())
def wrongly_faked(x: torch.Tensor, rows: int) -> torch.Tensor:
    return x[:rows].T.contiguous().T


wrongly_faked.register_fake(lambda x, rows: x.new_empty(x.shape))


def test_a_result_with_other_strides_than_its_trace_is_read_rightly():
    x = torch.randn(4, 5)
    assert torch.equal(pe.jit(lambda x: wrongly_faked(x, 4) * 2)(x), x * 2)


def test_a_result_that_is_smaller_than_its_trace_is_not_read():
    with pytest.raises(RuntimeError, match=r"gave torch.float32 \[2, 5\], but torch.float32 \[4, 5\]"):
        pe.jit(lambda x: wrongly_faked(x, 2) * 2)(torch.randn(4, 5))


@pytest.mark.parametrize("loss", ["smooth_l1_loss", "huber_loss", "mse_loss"])
def test_the_gradient_of_a_loss_keeps_nan(loss):
    function = getattr(torch.nn.functional, loss)
    assert_equals_torch(torch.func.grad(function), torch.tensor([math.nan, 2.0, 0.1]), torch.zeros(3))
