"""The optimizers, for tables and dense parameters alike."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

from torch import Tensor

from pure_embed_kernels.private_torch import pytree
from pure_embed_kernels.rules.builtin import globally_decayed

from .algorithm import BUILT_IN_RULES, Algorithm, Optimizer, Rule, Schedule, Slot
from .trace_rules import trace

# A number or a tensor of one number. For dense parameters, also a pytree of those with one for each leaf.
Hyper: TypeAlias = Any

_MAY_BE_NEGATIVE = ("half_life", "adjustment_step")
_ACCUMULATOR = Slot("accumulator", wide=False)
_LAST_STEP = Slot("last_step", wide=False)
_COUNT = Slot("count", wide=False)
_MOMENTS = [Slot("first_moment", wide=True), Slot("second_moment", wide=True)]
_PARTIAL_MOMENTS = [Slot("first_moment", wide=True), Slot("second_moment", wide=False)]


def _optimizer(
    name: str,
    hyper: dict[str, Hyper],
    slots: Sequence[Slot],
    *,
    schedule: Schedule | None,
    max_gradient: Hyper | None,
    user_rule: Rule | None = None,
    read: Callable[..., Tensor] | None = None,
    initial_accumulator: float = 0.0,
    **options: object,
) -> Optimizer:
    if callable(hyper["lr"]):
        raise TypeError(
            f"{name}() takes a number as lr. Pass a function of the step as schedule=, which multiplies it."
        )
    if schedule is not None and not callable(schedule):
        raise TypeError(f"The schedule of {name}() must be a function of the step, not {schedule!r}.")
    if max_gradient is not None:
        hyper = hyper | {"max_gradient": max_gradient}
    if user_rule is None:
        _check_ranges(name, hyper | {"initial_accumulator": initial_accumulator})
    algorithm = Algorithm(
        name, user_rule or BUILT_IN_RULES[name], tuple(options.items()), tuple(hyper), tuple(slots), read, schedule
    )
    return Optimizer(algorithm, tuple(hyper.values()), initial_accumulator)


def _check_ranges(optimizer: str, hyper: Mapping[str, Hyper]) -> None:
    for name, values in hyper.items():
        for value in pytree.tree_leaves(values):
            if not isinstance(value, numbers.Real) or name in _MAY_BE_NEGATIVE:
                continue
            if not float(value) >= 0:
                raise ValueError(f"The {name} of {optimizer}() must be 0 or more, not {value}.")
            if name in ("beta1", "beta2") and float(value) >= 1:
                raise ValueError(f"The {name} of {optimizer}() must be under 1, not {value}.")


def _require_one_of(name: str, value: object, *choices: object) -> object:
    if value not in choices:
        raise ValueError(f"{name} must be one of {choices}, not {value!r}.")
    return value


def split_betas(betas: object) -> dict[str, Hyper]:
    if not isinstance(betas, Sequence) or len(betas) != 2:
        raise ValueError(f"betas must be a pair, such as (0.9, 0.999), not {betas!r}.")
    return {"beta1": betas[0], "beta2": betas[1]}


def sgd(
    lr: Hyper = 0.01,
    *,
    weight_decay: Hyper = 0,
    momentum: Hyper | None = None,
    nesterov: bool = False,
    schedule: Schedule | None = None,
    max_gradient: Hyper | None = None,
) -> Optimizer:
    """Gradient descent: w ← w - lr·(g + λw).

    Here w is a row, g the sum of its gradients in this step. With momentum, m ← μm + g + λw takes the place of g + λw.
    Only the rows that a batch names change.

    Args:
        lr: The learning rate.
        weight_decay: λ.
        momentum: μ, or None for no momentum and no slot.
        nesterov: Step along g + λw + μm, and not along m.
        schedule: A function of the number of updates so far, which multiplies `lr`. See `pe.schedules`.
        max_gradient: Each element of the incoming gradients is first clamped to ± this.

    Returns:
        An optimizer for `pe.init`, a `Table` or `pe.dense.init`.

    Example:
        >>> state = pe.dense.init(torch.zeros(1), pe.sgd(0.5))
        >>> round(pe.dense.update(state, torch.tensor([2.0])).params.item(), 4)
        -1.0
    """
    if nesterov and momentum is None:
        raise ValueError("sgd(nesterov=True) needs a momentum.")
    hyper = {"lr": lr, "weight_decay": weight_decay} | ({} if momentum is None else {"momentum": momentum})
    slots = [] if momentum is None else [Slot("momentum", wide=True)]
    return _optimizer("sgd", hyper, slots, schedule=schedule, max_gradient=max_gradient, nesterov=bool(nesterov))


def adagrad(
    lr: Hyper = 0.01,
    *,
    eps: Hyper = 1e-8,
    weight_decay: Hyper = 0,
    initial_accumulator: float = 0.0,
    schedule: Schedule | None = None,
    max_gradient: Hyper | None = None,
) -> Optimizer:
    """Adagrad: g ← g + λw; h ← h + g²; w ← w - lr·g/(√h + eps).

    Here w is a row, g the sum of its gradients in this step, and h has a sum of squares for each element. Only the rows
    that a batch names change.

    Args:
        lr: The learning rate.
        eps: Keeps the divisor from 0.
        weight_decay: λ.
        initial_accumulator: The value that h starts with.
        schedule: A function of the number of updates so far, which multiplies `lr`. See `pe.schedules`.
        max_gradient: Each element of the incoming gradients is first clamped to ± this.

    Returns:
        An optimizer for `pe.init`, a `Table` or `pe.dense.init`.

    Example:
        >>> state = pe.dense.init(torch.zeros(1), pe.adagrad(0.5))
        >>> round(pe.dense.update(state, torch.tensor([2.0])).params.item(), 4)
        -0.5
    """
    hyper = {"lr": lr, "eps": eps, "weight_decay": weight_decay}
    return _optimizer(
        "adagrad",
        hyper,
        [Slot("accumulator", wide=True)],
        schedule=schedule,
        max_gradient=max_gradient,
        initial_accumulator=initial_accumulator,
    )


def rowwise_adagrad(
    lr: Hyper = 0.01,
    *,
    eps: Hyper = 1e-8,
    weight_decay: Hyper = 0,
    decay: Literal["decoupled", "l2", "global"] = "decoupled",
    max_norm: Hyper | None = None,
    start_step: Hyper | None = None,
    lower_bound: Hyper | None = None,
    initial_accumulator: float = 0.0,
    schedule: Schedule | None = None,
    max_gradient: Hyper | None = None,
) -> Optimizer:
    """Adagrad with one number of state for each row: h ← h + mean(g²); a = lr/(√h + eps); w ← (1 - lr·λ)w - a·g.

    Here w is a row, g the sum of its gradients in this step, and the mean is over the row. Only the rows that a batch
    names change.

    Args:
        lr: The learning rate.
        eps: Keeps the divisor from 0.
        weight_decay: λ.
        decay: "decoupled" is as above. With "l2", h sums (g + λw)², and the row shrinks by 1 - aλ. With "global", a row
            that has been updated once also shrinks by 1 - lr·λ in every step that does not touch it, which costs
            nothing until it is read.
        max_norm: A row that ends up longer is scaled down to this norm.
        start_step: The update from which global decay applies.
        lower_bound: The least factor that global decay applies between two updates of a row.
        initial_accumulator: The value that h starts with.
        schedule: A function of the number of updates so far, which multiplies `lr`. See `pe.schedules`.
        max_gradient: Each element of the incoming gradients is first clamped to ± this.

    Returns:
        An optimizer for `pe.init`, a `Table` or `pe.dense.init`.

    Example:
        >>> state = pe.dense.init(torch.zeros(1), pe.rowwise_adagrad(0.5))
        >>> round(pe.dense.update(state, torch.tensor([2.0])).params.item(), 4)
        -0.5
    """
    hyper = {"lr": lr, "eps": eps, "weight_decay": weight_decay}
    slots = [_ACCUMULATOR]
    if max_norm is not None:
        if isinstance(max_norm, numbers.Real) and max_norm == 0:
            raise ValueError("A max_norm of 0 would erase every row. Pass None for no limit.")
        hyper["max_norm"] = max_norm
    if _require_one_of("decay", decay, "decoupled", "l2", "global") == "global":
        hyper["start_step"] = 0 if start_step is None else start_step
        hyper["lower_bound"] = 0 if lower_bound is None else lower_bound
        slots.append(_LAST_STEP)
    elif start_step is not None or lower_bound is not None:
        raise ValueError("start_step and lower_bound apply only with decay='global'.")
    read = globally_decayed if decay == "global" else None
    return _optimizer(
        "rowwise_adagrad",
        hyper,
        slots,
        schedule=schedule,
        max_gradient=max_gradient,
        read=read,
        initial_accumulator=initial_accumulator,
        decay=decay,
    )


def counter_adagrad(
    lr: Hyper = 0.01,
    *,
    eps: Hyper = 1e-8,
    weight_decay: Hyper = 0,
    decay: Literal["decoupled", "l2", "adagradw"] = "decoupled",
    half_life: Hyper = -1,
    rate: Literal["tail_up", "tail_down", "count"] | None = None,
    tail_threshold: Hyper = 0,
    adjustment_step: Hyper = -1,
    adjustment_bound: Hyper = 1,
    max_count: Hyper = 1,
    schedule: Schedule | None = None,
    max_gradient: Hyper | None = None,
) -> Optimizer:
    """FBGEMM's row-wise Adagrad whose decay and rate depend on how often a row is updated.

    Here w is a row, g the sum of its gradients in this step. Each row has h ← h + mean(g²), a plain rate a = lr/(√h +
    eps), and a count c of its updates in which old ones fade. An update is w ← (1 - (abs(H)/c)·lr·λ)w - a·g, so rare
    rows decay more. Only the rows that a batch names change.

    Args:
        lr: The learning rate.
        eps: Keeps the divisor from 0.
        weight_decay: λ.
        decay: "decoupled" is as above. With "l2", h sums (g + λw)², and a takes the place of lr in the decay. With
            "adagradw" the row shrinks by 1 - lr·λ for each step since its last update, and `half_life` chooses the
            rate: a·√c at -1, and min(lr·c, u)/(√h + eps) at -2.
        half_life: H, in steps: an update counts half after so many. With 0, c is always 1. Below 0, it never fades.
        rate: What replaces a in rows whose c is over `tail_threshold`. "tail_up" raises it for rare rows, by (M/(c+1))ᵘ
            but at most 10 times. "tail_down" lowers it by the inverse of that. "count" is lr/(√(uc) + eps).
        tail_threshold: See `rate`.
        adjustment_step: Up to this update, every row has the plain rate and no decay.
        adjustment_bound: u.
        max_count: M, the count of the most frequent row. You keep it up to date, with `with_hyper`.
        schedule: A function of the number of updates so far, which multiplies `lr`. See `pe.schedules`.
        max_gradient: Each element of the incoming gradients is first clamped to ± this.

    Returns:
        An optimizer for `pe.init`, a `Table` or `pe.dense.init`.

    Example:
        >>> state = pe.dense.init(torch.zeros(1), pe.counter_adagrad(0.5))
        >>> round(pe.dense.update(state, torch.tensor([2.0])).params.item(), 4)
        -0.5
    """
    hyper = {
        "lr": lr,
        "eps": eps,
        "weight_decay": weight_decay,
        "half_life": half_life,
        "max_count": max_count,
        "tail_threshold": tail_threshold,
        "adjustment_step": adjustment_step,
        "adjustment_bound": adjustment_bound,
    }
    return _optimizer(
        "counter_adagrad",
        hyper,
        [_ACCUMULATOR, _LAST_STEP, _COUNT],
        schedule=schedule,
        max_gradient=max_gradient,
        decay=_require_one_of("decay", decay, "decoupled", "l2", "adagradw"),
        rate=_require_one_of("rate", rate, None, "tail_up", "tail_down", "count"),
    )


def cowclip_adagrad(
    lr: Hyper = 0.01,
    *,
    eps: Hyper = 1e-8,
    weight_decay: Hyper = 0,
    decay: Literal["decoupled", "l2"] = "decoupled",
    half_life: Hyper = -1,
    norm_coefficient: Hyper = 0,
    lower_bound: Hyper = 0,
    schedule: Schedule | None = None,
    max_gradient: Hyper | None = None,
) -> Optimizer:
    """Row-wise Adagrad that clips each row's gradient to the norm c·max(norm_coefficient·‖w‖, lower_bound).

    Here w is a row, g the sum of its gradients in this step, and c a count of the row's updates in which old ones fade.
    Only the rows that a batch names change.

    Args:
        lr: The learning rate.
        eps: Keeps the divisor from 0.
        weight_decay: λ.
        decay: "decoupled" or "l2", as in `rowwise_adagrad`.
        half_life: H, in steps: an update counts half after so many. With 0, c is always 1. Below 0, it never fades.
        norm_coefficient: The limit, as a share of the row's norm.
        lower_bound: The least limit. If both are 0, there is no limit.
        schedule: A function of the number of updates so far, which multiplies `lr`. See `pe.schedules`.
        max_gradient: Each element of the incoming gradients is first clamped to ± this.

    Returns:
        An optimizer for `pe.init`, a `Table` or `pe.dense.init`.

    Example:
        >>> state = pe.dense.init(torch.zeros(1), pe.cowclip_adagrad(0.5, lower_bound=1))
        >>> round(pe.dense.update(state, torch.tensor([2.0])).params.item(), 4)
        -0.25
    """
    hyper = {
        "lr": lr,
        "eps": eps,
        "weight_decay": weight_decay,
        "half_life": half_life,
        "norm_coefficient": norm_coefficient,
        "lower_bound": lower_bound,
    }
    return _optimizer(
        "cowclip_adagrad",
        hyper,
        [_ACCUMULATOR, _LAST_STEP, _COUNT],
        schedule=schedule,
        max_gradient=max_gradient,
        decay=_require_one_of("decay", decay, "decoupled", "l2"),
    )


def _adam_hyper(lr: Hyper, betas: Sequence[Hyper], eps: Hyper, weight_decay: Hyper) -> dict[str, Hyper]:
    return {"lr": lr, **split_betas(betas), "eps": eps, "weight_decay": weight_decay}


def adam(
    lr: Hyper = 0.01,
    *,
    betas: tuple[Hyper, Hyper] = (0.9, 0.999),
    eps: Hyper = 1e-8,
    weight_decay: Hyper = 0,
    rowwise_bias_correction: bool = False,
    schedule: Schedule | None = None,
    max_gradient: Hyper | None = None,
) -> Optimizer:
    """AdamW: m ← β₁m + (1-β₁)g; v ← β₂v + (1-β₂)g²; r = m/(1-β₁ᵗ) / (√(v/(1-β₂ᵗ)) + eps) + λw; w ← w - lr·r.

    Here w is a row, g the sum of its gradients in this step, m and v running means of g and g², and t the number of the
    update, from 1. Only the rows that a batch names change.

    Args:
        lr: The learning rate.
        betas: β₁ and β₂: how much of m and of v each update keeps.
        eps: Keeps the divisor from 0.
        weight_decay: λ.
        rowwise_bias_correction: Have t count the updates of each row, and not those of the state.
        schedule: A function of the number of updates so far, which multiplies `lr`. See `pe.schedules`.
        max_gradient: Each element of the incoming gradients is first clamped to ± this.

    Returns:
        An optimizer for `pe.init`, a `Table` or `pe.dense.init`.

    Example:
        >>> state = pe.dense.init(torch.zeros(1), pe.adam(0.5))
        >>> round(pe.dense.update(state, torch.tensor([2.0])).params.item(), 4)
        -0.5
    """
    hyper = _adam_hyper(lr, betas, eps, weight_decay)
    slots = [*_MOMENTS, _COUNT] if rowwise_bias_correction else _MOMENTS
    return _optimizer("adam", hyper, slots, schedule=schedule, max_gradient=max_gradient, rowwise=False, trust=False)


def partial_rowwise_adam(
    lr: Hyper = 0.01,
    *,
    betas: tuple[Hyper, Hyper] = (0.9, 0.999),
    eps: Hyper = 1e-8,
    weight_decay: Hyper = 0,
    schedule: Schedule | None = None,
    max_gradient: Hyper | None = None,
) -> Optimizer:
    """`adam` with one v for each row, which saves nearly half of the slots' memory.

    Here w is a row, g the sum of its gradients in this step, m a running mean of g, and v one of mean(g²) over the row.
    λ is the weight decay of AdamW. Only the rows that a batch names change.

    Args:
        lr: The learning rate.
        betas: β₁ and β₂: how much of m and of v each update keeps.
        eps: Keeps the divisor from 0.
        weight_decay: λ.
        schedule: A function of the number of updates so far, which multiplies `lr`. See `pe.schedules`.
        max_gradient: Each element of the incoming gradients is first clamped to ± this.

    Returns:
        An optimizer for `pe.init`, a `Table` or `pe.dense.init`.

    Example:
        >>> state = pe.dense.init(torch.zeros(1), pe.partial_rowwise_adam(0.5))
        >>> round(pe.dense.update(state, torch.tensor([2.0])).params.item(), 4)
        -0.5
    """
    hyper = _adam_hyper(lr, betas, eps, weight_decay)
    return _optimizer(
        "partial_rowwise_adam",
        hyper,
        _PARTIAL_MOMENTS,
        schedule=schedule,
        max_gradient=max_gradient,
        rowwise=True,
        trust=False,
    )


def lamb(
    lr: Hyper = 0.01,
    *,
    betas: tuple[Hyper, Hyper] = (0.9, 0.999),
    eps: Hyper = 1e-8,
    weight_decay: Hyper = 0,
    schedule: Schedule | None = None,
    max_gradient: Hyper | None = None,
) -> Optimizer:
    """LAMB: w ← w - lr·(‖w‖/‖r‖)·r, where r is the change that `adam` would make at a rate of 1.

    Here w is a row, g the sum of its gradients in this step, and m and v running means of g and g². The ratio is 1
    where either norm is 0. Only the rows that a batch names change.

    Args:
        lr: The learning rate.
        betas: β₁ and β₂: how much of m and of v each update keeps.
        eps: Keeps the divisor from 0.
        weight_decay: λ.
        schedule: A function of the number of updates so far, which multiplies `lr`. See `pe.schedules`.
        max_gradient: Each element of the incoming gradients is first clamped to ± this.

    Returns:
        An optimizer for `pe.init`, a `Table` or `pe.dense.init`.

    Example:
        >>> state = pe.dense.init(torch.zeros(1), pe.lamb(0.5))
        >>> round(pe.dense.update(state, torch.tensor([2.0])).params.item(), 4)
        -0.5
    """
    hyper = _adam_hyper(lr, betas, eps, weight_decay)
    return _optimizer("lamb", hyper, _MOMENTS, schedule=schedule, max_gradient=max_gradient, rowwise=False, trust=True)


def partial_rowwise_lamb(
    lr: Hyper = 0.01,
    *,
    betas: tuple[Hyper, Hyper] = (0.9, 0.999),
    eps: Hyper = 1e-8,
    weight_decay: Hyper = 0,
    schedule: Schedule | None = None,
    max_gradient: Hyper | None = None,
) -> Optimizer:
    """`lamb` with one v for each row, which saves nearly half of the slots' memory.

    Here w is a row, g the sum of its gradients in this step, m a running mean of g, and v one of mean(g²) over the row.
    Only the rows that a batch names change.

    Args:
        lr: The learning rate.
        betas: β₁ and β₂: how much of m and of v each update keeps.
        eps: Keeps the divisor from 0.
        weight_decay: λ.
        schedule: A function of the number of updates so far, which multiplies `lr`. See `pe.schedules`.
        max_gradient: Each element of the incoming gradients is first clamped to ± this.

    Returns:
        An optimizer for `pe.init`, a `Table` or `pe.dense.init`.

    Example:
        >>> state = pe.dense.init(torch.zeros(1), pe.partial_rowwise_lamb(0.5))
        >>> round(pe.dense.update(state, torch.tensor([2.0])).params.item(), 4)
        -0.5
    """
    hyper = _adam_hyper(lr, betas, eps, weight_decay)
    return _optimizer(
        "partial_rowwise_lamb",
        hyper,
        _PARTIAL_MOMENTS,
        schedule=schedule,
        max_gradient=max_gradient,
        rowwise=True,
        trust=True,
    )


def lars(
    lr: Hyper = 0.01,
    *,
    momentum: Hyper = 0.9,
    eta: Hyper = 0.001,
    weight_decay: Hyper = 0,
    schedule: Schedule | None = None,
    max_gradient: Hyper | None = None,
) -> Optimizer:
    """LARS: m ← μm + lr·q·(g + λw); w ← w - m, with q = eta·‖w‖/(‖g‖ + λ‖w‖).

    Here w is a row, g the sum of its gradients in this step, and m its momentum. q is 1 where either side of it is 0.
    Only the rows that a batch names change.

    Args:
        lr: The learning rate.
        momentum: μ.
        eta: How far a step moves a row at a rate of 1, as a share of the row's norm.
        weight_decay: λ.
        schedule: A function of the number of updates so far, which multiplies `lr`. See `pe.schedules`.
        max_gradient: Each element of the incoming gradients is first clamped to ± this.

    Returns:
        An optimizer for `pe.init`, a `Table` or `pe.dense.init`.

    Example:
        >>> state = pe.dense.init(torch.zeros(1), pe.lars(0.5))
        >>> round(pe.dense.update(state, torch.tensor([2.0])).params.item(), 4)
        -1.0
    """
    hyper = {"lr": lr, "momentum": momentum, "eta": eta, "weight_decay": weight_decay}
    return _optimizer("lars", hyper, [Slot("momentum", wide=True)], schedule=schedule, max_gradient=max_gradient)


def ftrl(
    lr: Hyper = 0.01,
    *,
    l1: Hyper = 0,
    l2: Hyper = 0,
    beta: Hyper = 0,
    initial_accumulator: float = 0.0,
    schedule: Schedule | None = None,
    max_gradient: Hyper | None = None,
) -> Optimizer:
    """FTRL-Proximal: z ← z + g - (√(h + g²) - √h)·w/lr; h ← h + g²; w ← -shrink(z, l1) / ((beta + √h)/lr + l2).

    Here w is a row, g the sum of its gradients in this step, and z and h are slots with a value for each element.
    shrink moves z towards 0 by l1, and stops there. Only the rows that a batch names change.

    Args:
        lr: The learning rate.
        l1: The penalty that makes weights exactly 0.
        l2: The penalty on their squares.
        beta: Slows the first steps.
        initial_accumulator: The value that h starts with.
        schedule: A function of the number of updates so far, which multiplies `lr`. See `pe.schedules`.
        max_gradient: Each element of the incoming gradients is first clamped to ± this.

    Returns:
        An optimizer for `pe.init`, a `Table` or `pe.dense.init`.

    Example:
        >>> state = pe.dense.init(torch.zeros(1), pe.ftrl(0.5))
        >>> round(pe.dense.update(state, torch.tensor([2.0])).params.item(), 4)
        -0.5
    """
    hyper = {"lr": lr, "l1": l1, "l2": l2, "beta": beta}
    slots = [Slot("accumulator", wide=True), Slot("linear", wide=True)]
    return _optimizer(
        "ftrl", hyper, slots, schedule=schedule, max_gradient=max_gradient, initial_accumulator=initial_accumulator
    )


def row_optimizer(
    rule: Callable[..., Any],
    lr: Hyper = 0.01,
    *,
    slots: Sequence[str] = (),
    row_slots: Sequence[str] = (),
    schedule: Schedule | None = None,
    max_gradient: Hyper | None = None,
    **hyper: Hyper,
) -> Optimizer:
    """An optimizer from `rule(rows, grad, slots, hyper) -> (rows, slots)`, fused like the built-in ones.

    Args:
        rule: Plain torch on `[n, dim]` tensors: element-wise operations, and reductions with `dim=-1, keepdim=True`. It
            is traced when a state is made. If it reads a value from outside that changes later, updates raise.
        lr: The learning rate.
        slots: The names of its `[n, dim]` state, which starts at zero.
        row_slots: The names of its `[n, 1]` state.
        schedule: A function of the number of updates so far, which multiplies `lr`. See `pe.schedules`.
        max_gradient: Each element of the incoming gradients is first clamped to ± this.
        hyper: Further hyperparameters. The rule also gets `hyper["lr"]`, and `hyper["step"]`, which counts from 1.

    Returns:
        An optimizer for `pe.init`, a `Table` or `pe.dense.init`.

    Example:
        >>> def by_sign(rows, grad, slots, hyper):
        ...     return rows - hyper["lr"] * grad.sign(), {}
        >>> state = pe.dense.init(torch.zeros(2), pe.row_optimizer(by_sign, 0.5))
        >>> pe.dense.update(state, torch.tensor([3.0, -0.1])).params.tolist()
        [-0.5, 0.5]
    """
    if isinstance(slots, str) or isinstance(row_slots, str) or len({*slots, *row_slots}) < len(slots) + len(row_slots):
        raise ValueError(f"slots and row_slots must be lists of distinct names, not {slots!r} and {row_slots!r}.")
    if reserved := sorted(hyper.keys() & {"step", "frozen", "betas"}):
        raise ValueError(f"The name {reserved[0]!r} is taken. Call the hyperparameter something else.")
    all_slots = [*(Slot(name, wide=True) for name in slots), *(Slot(name, wide=False) for name in row_slots)]
    optimizer = _optimizer(
        getattr(rule, "__name__", "row_optimizer"),
        {"lr": lr, **hyper},
        all_slots,
        schedule=schedule,
        max_gradient=max_gradient,
        user_rule=rule,
    )
    trace(optimizer._algorithm)  # so that a rule the kernels cannot run fails here
    return optimizer
