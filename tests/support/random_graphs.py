"""Random graphs of element-wise operations, views, joins and reductions, compiled and compared with eager torch."""

import random

import torch
import torch.nn.functional as F

import pure_embed as pe

FLOATS = torch.float32, torch.float32, torch.float64, torch.bfloat16, torch.float16
DTYPES = *FLOATS, torch.int64, torch.int32, torch.uint8, torch.bool
SIZES = 0, 1, 1, 2, 3, 5, 16, 17, 32, 70


def some_axis(x, n):
    return n % x.dim() if x.dim() else 0


def whole(x):
    return x.float().nan_to_num(0, 9, -9).clamp(-99, 99).long()


def numeric(x):
    return x.int() if x.dtype == torch.bool else x


def converted(x, dtype):
    """From float64 to half precision, torch 2.16 rounds once. Earlier ones round twice, as the library does."""
    return (x.float() if dtype in (torch.float16, torch.bfloat16) else x).to(dtype)


def exact_sum(x, **options):
    """Whole numbers add up to the same in any order."""
    return whole(x).float().sum(**options)


def alike(x, y):
    """Returns `y` if it can be broadcast with `x`, and else a tensor that can."""
    pairs = zip(reversed(x.shape), reversed(y.shape), strict=False)
    return y if all(mine == theirs or mine == 1 or theirs == 1 for mine, theirs in pairs) else x.flip(()) > 0


def scattered(x, y, n):
    result = torch.atleast_1d(x).clone()
    result[..., n % 3 :: 1 + n % 2] = result[..., n % 3 :: 1 + n % 2] > 0
    return result


def some_indices(x, y, axis, count):
    """They are in range for an axis of `x`, which has elements."""
    return (torch.arange(count) * 7 + whole(y).sum()) % x.shape[axis]


def indexing(operation):
    return lambda x, y, n: operation(x, y, n, some_axis(x, n)) if x.dim() and x.numel() else x


def gathered(x, y, n, axis):
    return x.gather(axis, (whole(x) + torch.arange(x.shape[-1])) % x.shape[axis])


def with_rows_added(x, y, n, axis):
    indices = some_indices(x, y, axis, x.shape[axis]).view(-1, *[1] * (x.dim() - 1 - axis))
    return whole(x).float().scatter_add(axis, indices.expand_as(x), whole(x * x).float())


def with_parts_added(x, y, n, axis):
    """This is how autograd sums the gradients of slices."""
    total = x = x.float().contiguous()
    for start in range(n % 4):
        part = torch.ops.aten.slice(x, axis, start, None, 1 + n % 2)
        total = total + torch.zeros_like(x).slice_scatter(part * 2, axis, start, None, 1 + n % 2)
    return total + torch.zeros_like(x).select_scatter(x.select(axis, 0), axis, 0)


# Each takes two tensors and a number. None rounds otherwise than torch's kernel does, so the bits must be equal.
OPERATIONS = {
    "add": lambda x, y, n: numeric(x) + converted(alike(x, y), numeric(x).dtype),
    "promote": lambda x, y, n: x.float() - numeric(alike(x, y)),
    "multiply": lambda x, y, n: x * converted(alike(x, y), x.dtype),
    "divide": lambda x, y, n: x.double() / alike(x, y),
    "scale": lambda x, y, n: x * (n % 5),
    "by a size": lambda x, y, n: x.float() * y.numel(),
    "negate": lambda x, y, n: -numeric(x),
    "abs": lambda x, y, n: numeric(x).abs(),
    "relu": lambda x, y, n: numeric(x).relu(),
    "floor": lambda x, y, n: x.float().floor(),
    "maximum": lambda x, y, n: torch.maximum(x, alike(x, y)),
    "compare": lambda x, y, n: x <= alike(x, y),
    "where": lambda x, y, n: torch.where(alike(x, y) != 0, x, x.new_ones(())),
    "convert": lambda x, y, n: converted(x, FLOATS[n % len(FLOATS)]),
    "hash": lambda x, y, n: ((whole(x) * 0x9E3779B9) >> n % 9 ^ n) % 7 // 2,
    "count": lambda x, y, n: torch.atleast_1d(x) + torch.arange(torch.atleast_1d(x).shape[-1]),
    "fill": lambda x, y, n: torch.full_like(x, n % 2),
    "clone": lambda x, y, n: x.contiguous().clone(),
    "transpose": lambda x, y, n: x.transpose(0, some_axis(x, n)),
    "unsqueeze": lambda x, y, n: x.unsqueeze(n % (x.dim() + 1)) if x.dim() < 4 else x,
    "expand": lambda x, y, n: x.expand(n % 4, *x.shape) if x.dim() < 4 else x,
    "flatten": lambda x, y, n: x.flatten(some_axis(x, n)),
    "slice": lambda x, y, n: torch.atleast_1d(x)[..., n % 3 :: 1 + n % 2],
    "select": lambda x, y, n: x[-1] if x.dim() and len(x) else x,
    "chunk": lambda x, y, n: torch.atleast_1d(x).chunk(2, -1)[-1],
    "cat": lambda x, y, n: torch.cat(torch.atleast_1d(x, x > 0, torch.ones_like(x)), some_axis(x, n)),
    "stack": lambda x, y, n: torch.stack([x, x * x], some_axis(x, n)) if x.dim() < 4 else x,
    "scatter": scattered,
    "gather": indexing(gathered),
    "index_select": indexing(lambda x, y, n, axis: x.index_select(axis, some_indices(x, y, axis, n % 20))),
    "embedding": indexing(lambda x, y, n, _: F.embedding(some_indices(x, y, 0, 6).view(2, 3), x.reshape(len(x), -1))),
    "scatter_add": indexing(with_rows_added),
    "add parts": indexing(with_parts_added),
    "sum": lambda x, y, n: exact_sum(x, dim=some_axis(x, n), keepdim=n % 3 == 0),
    "total": lambda x, y, n: exact_sum(x),
    "amax": lambda x, y, n: x.amax(some_axis(x, n)) if x.numel() else x,
    "any": lambda x, y, n: (x > 0).any(some_axis(x, n)),
    "sort, by torch": lambda x, y, n: x.sort(some_axis(x, n)).values,
    "pad, by torch": lambda x, y, n: F.pad(torch.atleast_1d(x), (1, n % 3)),
}


def random_input(rng, shape, dtype, layout):
    generator = torch.Generator().manual_seed(rng.randrange(2**31))
    values = 4 * torch.randn(*shape, 2, generator=generator)
    if dtype.is_floating_point:
        for special in (torch.nan, torch.inf, -torch.inf, 0):
            values[torch.rand(values.shape, generator=generator) < 0.01] = special
    values = (values if dtype.is_signed else values.abs().floor()).to(dtype)
    if layout == "strided":
        return values[..., 1]
    reverse = tuple(reversed(range(len(shape))))
    return (
        values[..., 0].clone() if layout == "plain" else values[..., 0].permute(reverse).contiguous().permute(reverse)
    )


def check(seed, _folder=None):
    """The second and third calls have other sizes, which the graph then takes as symbols."""
    rng = random.Random(seed)
    axes = rng.randrange(4)
    forms = [(rng.choice(DTYPES), rng.choice(["plain", "plain", "strided", "reversed"])) for _ in range(3)]
    length = rng.randrange(3, 25)
    program = [(rng.choice(list(OPERATIONS)), *(rng.randrange(1000) for _ in range(3))) for _ in range(length)]
    returned = rng.sample(range(3, 3 + length), 3)

    def function(*inputs):
        values = list(inputs)
        for name, first, second, number in program:
            values.append(OPERATIONS[name](values[-1 - first % 3], values[second % len(values)], number))
        return [values[-1], *(values[place] for place in returned)]

    print(forms, program)
    compiled = pe.jit(function)
    shape = [rng.choice(SIZES) for _ in range(axes)]
    for _ in range(3):
        inputs = [random_input(rng, shape[number // 2 :], *form) for number, form in enumerate(forms)]
        want = function(*inputs)
        print(shape)
        torch.testing.assert_close(compiled(*inputs), want, rtol=0, atol=0, equal_nan=True)
        shape = [size if size < 2 or rng.random() < 0.5 else size + rng.randrange(20) for size in shape]
