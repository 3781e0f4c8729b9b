"""Derivatives of random training runs, beside central differences of the same run in float64."""

import dataclasses
import random

import torch
from torch import nn
from torch.func import grad, jvp, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel

import pure_embed as pe

ROWS, DIM, EXAMPLES = 9, 4, 5
# Each is smooth from its first step, and needs kernels of its own. So early seeds draw from the first few.
OPTIMIZERS = [
    lambda: pe.sgd(0.1),
    lambda: pe.adagrad(0.1, initial_accumulator=1.0),
    lambda: pe.rowwise_adagrad(0.1, initial_accumulator=1.0, weight_decay=0.3, decay="global"),
    lambda: pe.sgd(0.1, momentum=0.5, weight_decay=0.1),
    lambda: pe.adam(0.02, eps=0.1, weight_decay=0.1),
    lambda: pe.partial_rowwise_lamb(0.05, eps=0.1),
    lambda: pe.lars(0.1, eta=0.3),
    lambda: pe.ftrl(0.1, beta=1.0, l2=0.1, initial_accumulator=1.0),
]
TOLERANCES = {torch.float64: 1e-5, torch.float32: 2e-3, torch.float16: 0.05, torch.bfloat16: 0.3}


class Cube(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x**3

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx, cotangent):
        return 3 * ctx.saved_tensors[0] ** 2 * cotangent

    jvp = backward


class Applied(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def attended(x):
    heads = x[None, None]
    return nn.functional.scaled_dot_product_attention(heads, heads, heads)[0, 0] + x


LAYERS = {
    "linear": lambda: nn.Linear(DIM, DIM),
    "tanh": nn.Tanh,
    "gelu": nn.GELU,
    "layer norm": lambda: nn.LayerNorm(DIM, eps=0.1),
    "batch norm": lambda: nn.BatchNorm1d(DIM, eps=0.1, momentum=0.5),
    "instance norm": lambda: nn.Sequential(
        Applied(lambda x: x.T[None]),
        nn.InstanceNorm1d(DIM, eps=0.1, track_running_stats=True),
        Applied(lambda x: x[0].T),
    ),
    "dropout": lambda: nn.Dropout(0.2),
    "attention": lambda: Applied(attended),
    "a custom function": lambda: Applied(lambda x: x + Cube.apply(x.tanh())),
}


@dataclasses.dataclass
class Run:
    dtype: torch.dtype
    optimizer: int
    table: dict
    pooling: str
    layers: list
    options: dict
    steps: int
    skipped: int | None  # the step whose targets are NaN

    def as_function(self, seed, dtype, scans):
        """Returns the held-out loss as a function of some changes to the run, which are zeros."""
        torch.manual_seed(seed)
        wide = torch.promote_types(dtype, torch.float32)
        first = (torch.randn(ROWS, DIM) / 2).to(self.dtype)
        module = nn.Sequential(*[LAYERS[name]() for name in self.layers], nn.Linear(DIM, 1)).to(wide)
        ids = torch.randint(ROWS, (self.steps + 1, EXAMPLES, 2))
        targets = torch.randn(self.steps + 1, EXAMPLES).to(wide)
        if self.skipped is not None:
            targets[self.skipped] = torch.nan
        table = pe.Table(ROWS, DIM, dtype=dtype, **self.table)
        features = {"f": pe.Feature("t", pooling=self.pooling)}
        emb = pe.init({"t": table}, features, OPTIMIZERS[self.optimizer](), weights={"t": first})
        dense = pe.dense.init(dict(module.named_parameters()), pe.sgd(0.05))
        start = pe.TrainState(emb, dense, {name: each.clone() for name, each in module.named_buffers()})
        apply = pe.convert.functional(module)

        def errors(state, ids, target, method):
            rows = pe.lookup(state, {"f": ids})["f"].to(wide)
            return (apply(state, rows, method=method)[:, 0] - target).square()

        def loss_fn(state, batch):
            own_ids, target, weights = batch
            return (weights * errors(state, own_ids, target, "forward")).mean()

        step = pe.make_step(loss_fn, takes_state=True, skip_nonfinite=self.skipped is not None, **self.options)

        def held_out(changes):
            lr = start.embeddings.hyper("t")["lr"]
            state = pe.with_hyper(start, lr=lr + changes["lr"] / 10, dense_lr=0.05 + changes["dense_lr"] / 10)
            state = pe.with_weights(state, {"t": first.to(wide) + changes["weights"]})
            batches = ids[:-1], targets[:-1] + changes["targets"].to(wide), 1 + changes["examples"].to(wide)
            state, losses = pe.scan(step, state, batches) if scans else looped(step, state, batches)
            with sdpa_kernel(SDPBackend.MATH):  # outside a loss, torch's fused attention has no forward mode
                last = errors(state, ids[-1], targets[-1], lambda module, x: module.eval()(x))
            return last.mean() + losses[-1]

        return held_out


def looped(step, state, batches):
    losses = []
    for batch in zip(*batches, strict=True):
        state, loss = step(state, batch)
        losses.append(loss)
    return state, torch.stack(losses)


def along(gradients, direction):
    return sum((gradients[name].double() * each).sum() for name, each in direction.items())


def by_grad(function, zeros, direction):
    return along(grad(function)(zeros), direction)


def by_backward(function, zeros, direction):
    variables = {name: each.clone().requires_grad_() for name, each in zeros.items()}
    function(variables).backward()
    return along({name: each.grad for name, each in variables.items()}, direction)


def by_jvp(function, zeros, direction):
    return jvp(function, (zeros,), (direction,))[1]


def by_grad_of_a_stack(function, zeros, direction):
    both = vmap(grad(function))({name: torch.stack([each + 0.01, each]) for name, each in zeros.items()})
    return along({name: each[1] for name, each in both.items()}, direction)


def random_run(seed, choose):
    steps = 70 if seed % 100 == 99 else choose.randint(2, 6)  # a long scan is compiled
    tables = [
        {},
        {},
        {"padding_id": 0},
        {"keyed": True},
        {"track": True},
        {"max_norm": 1.0},
        {"scale_grad_by_freq": True},
    ]
    return Run(
        dtype=torch.float64 if steps > 6 else choose.choice(list(TOLERANCES)),
        optimizer=choose.randrange(min(len(OPTIMIZERS), 2 + seed // 10)),
        table=choose.choice(tables[: 4 + seed // 10]),
        pooling=choose.choice(["sum", "mean", "sqrtn"]),
        layers=choose.sample(list(LAYERS), choose.randint(0, 3)),
        options=choose.choice([{}, {}, {"clip_norm": 0.01}, {"loss_scale": 8.0}]),
        steps=steps,
        skipped=choose.choice([None, None, choose.randrange(steps - 1)]),
    )


def check(seed, _folder=None):
    choose = random.Random(seed)
    run = random_run(seed, choose)
    ways = [by_grad, by_backward] + [by_jvp, by_grad_of_a_stack] * (run.steps < 10 and "keyed" not in run.table)
    way, scans = choose.choice(ways), choose.random() < 0.6
    shapes = {"lr": (), "dense_lr": (), "weights": (ROWS, DIM)}
    shapes |= dict.fromkeys(("targets", "examples"), (run.steps, EXAMPLES))
    varied = choose.sample(list(shapes), choose.randint(1, 3))
    print(run, way.__name__, "of a scan" if scans else "of a loop", "by", varied)
    torch.manual_seed(seed)
    zeros = {name: torch.zeros(shape, dtype=torch.float64) for name, shape in shapes.items()}
    direction = {name: torch.randn(shapes[name], dtype=torch.float64) for name in varied}

    exact = run.as_function(seed, torch.float64, scans=False)
    slopes = [
        (exact(zeros | {name: 1e-6 * each}) - exact(zeros | {name: -1e-6 * each})) / 2e-6
        for name, each in direction.items()
    ]
    function = run.as_function(seed, run.dtype, scans)
    got = way(lambda some: function(zeros | some), {name: zeros[name] for name in varied}, direction)
    scale = sum(map(abs, slopes)) + 0.1
    assert abs(got - sum(slopes)) <= TOLERANCES[run.dtype] * scale, (got, slopes)
