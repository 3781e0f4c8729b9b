"""The optimizers, for tables and dense parameters alike.

In the formulas w is a row, g its summed gradient, λ the weight decay and t the number of the update, from 1. Means and
norms are over one row. Every optimizer also takes:

    schedule: A function of the number of updates so far, which multiplies `lr`. See `pure_embed.schedules`.
    max_gradient: Each element of the incoming gradients is first clamped to ± this.
"""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypedDict, Unpack

from torch import Tensor

from pure_embed_kernels.rules.builtin import globally_decayed
from pure_embed_kernels.torch_private import pytree

from .method import Method, Optimizer, Rule, Schedule, Slot
from .rules import BUILT_IN_RULES
from .tracing import trace

# A number or a tensor of one number. For dense parameters, also a pytree of those with one for each leaf.
Hyper: TypeAlias = Any

_MAY_BE_NEGATIVE = ("half_life", "adjustment_step")
_ACCUMULATOR, _LAST_STEP, _COUNT = Slot("accumulator", False), Slot("last_step", False), Slot("count", False)
_MOMENTS = [Slot("first_moment", True), Slot("second_moment", True)]
_PARTIAL_MOMENTS = [Slot("first_moment", True), Slot("second_moment", False)]


class _Common(TypedDict, total=False):
    schedule: Schedule | None
    max_gradient: Hyper


def _optimizer(
    name: str,
    hyper: dict[str, Hyper],
    slots: Sequence[Slot],
    common: Mapping[str, Any],
    *,
    own_rule: Rule | None = None,
    read: Callable[..., Tensor] | None = None,
    start: float = 0.0,
    **options: Any,
) -> Optimizer:
    if unexpected := sorted(common.keys() - _Common.__annotations__.keys()):
        raise TypeError(f"{name}() got an unexpected keyword argument {unexpected[0]!r}")
    if callable(hyper["lr"]):
        raise TypeError(
            f"{name}() takes a number as lr. Pass a function of the step as schedule=, which multiplies it."
        )
    schedule = common.get("schedule")
    if schedule is not None and not callable(schedule):
        raise TypeError(f"The schedule of {name}() must be a function of the step, not {schedule!r}.")
    if common.get("max_gradient") is not None:
        hyper = hyper | {"max_gradient": common["max_gradient"]}
    if own_rule is None:
        _check_ranges(name, hyper | {"initial_accumulator": start})
    method = Method(
        name, own_rule or BUILT_IN_RULES[name], tuple(options.items()), tuple(hyper), tuple(slots), read, schedule
    )
    return Optimizer(method, tuple(hyper.values()), start)


def _check_ranges(optimizer: str, hyper: Mapping[str, Hyper]) -> None:
    for name, values in hyper.items():
        for value in pytree.tree_leaves(values):
            if not isinstance(value, numbers.Real) or name in _MAY_BE_NEGATIVE:
                continue
            if not float(value) >= 0:
                raise ValueError(f"The {name} of {optimizer}() must be 0 or more, not {value}.")
            if name in ("beta1", "beta2") and float(value) >= 1:
                raise ValueError(f"The {name} of {optimizer}() must be under 1, not {value}.")


def _choice(name: str, value: Any, *choices: Any) -> Any:
    if value not in choices:
        raise ValueError(f"{name} must be one of {choices}, not {value!r}.")
    return value


def split_betas(betas: Any) -> dict[str, Hyper]:
    if not isinstance(betas, Sequence) or len(betas) != 2:
        raise ValueError(f"betas must be a pair, such as (0.9, 0.999), not {betas!r}.")
    return {"beta1": betas[0], "beta2": betas[1]}


def sgd(
    lr: Hyper = 0.01,
    *,
    weight_decay: Hyper = 0,
    momentum: Hyper | None = None,
    nesterov: bool = False,
    **common: Unpack[_Common],
) -> Optimizer:
    """g ← g + λw; w ← w - lr·g. With momentum μ: m ← μm + g, and m (or g + μm, with `nesterov`) takes g's place."""
    if nesterov and momentum is None:
        raise ValueError("sgd(nesterov=True) needs a momentum.")
    hyper = {"lr": lr, "weight_decay": weight_decay} | ({} if momentum is None else {"momentum": momentum})
    slots = [] if momentum is None else [Slot("momentum", True)]
    return _optimizer("sgd", hyper, slots, common, nesterov=bool(nesterov))


def adagrad(
    lr: Hyper = 0.01,
    *,
    eps: Hyper = 1e-8,
    weight_decay: Hyper = 0,
    initial_accumulator: float = 0.0,
    **common: Unpack[_Common],
) -> Optimizer:
    """g ← g + λw; h ← h + g²; w ← w - lr·g/(√h + eps)."""
    hyper = {"lr": lr, "eps": eps, "weight_decay": weight_decay}
    return _optimizer("adagrad", hyper, [Slot("accumulator", True)], common, start=initial_accumulator)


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
    **common: Unpack[_Common],
) -> Optimizer:
    """h ← h + mean(g²); a = lr/(√h + eps); w ← (1 - lr·λ)w - a·g. One number of state for each row.

    Args:
        decay: With "l2", h sums (g + λw)², and the row shrinks by 1 - aλ. With "global", a row that has been updated
            once also shrinks by 1 - lr·λ in every step that does not touch it, which costs nothing until it is read.
        max_norm: A row that ends up longer is scaled down to this norm.
        start_step: The update from which global decay applies.
        lower_bound: The least factor that global decay applies between two updates of a row.
    """
    hyper, slots = {"lr": lr, "eps": eps, "weight_decay": weight_decay}, [_ACCUMULATOR]
    if max_norm is not None:
        if isinstance(max_norm, numbers.Real) and max_norm == 0:
            raise ValueError("A max_norm of 0 would erase every row. Pass None for no limit.")
        hyper["max_norm"] = max_norm
    if _choice("decay", decay, "decoupled", "l2", "global") == "global":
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
        common,
        read=read,
        start=initial_accumulator,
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
    **common: Unpack[_Common],
) -> Optimizer:
    """Row-wise Adagrad whose decay and rate depend on how often a row is updated. See docs/optimizers.md."""
    hyper = {"lr": lr, "eps": eps, "weight_decay": weight_decay, "half_life": half_life, "max_count": max_count}
    hyper |= {
        "tail_threshold": tail_threshold,
        "adjustment_step": adjustment_step,
        "adjustment_bound": adjustment_bound,
    }
    return _optimizer(
        "counter_adagrad",
        hyper,
        [_ACCUMULATOR, _LAST_STEP, _COUNT],
        common,
        decay=_choice("decay", decay, "decoupled", "l2", "adagradw"),
        rate=_choice("rate", rate, None, "tail_up", "tail_down", "count"),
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
    **common: Unpack[_Common],
) -> Optimizer:
    """Row-wise Adagrad with ‖g‖ clipped to c·max(norm_coefficient·‖w‖, lower_bound), c counting the row's updates."""
    hyper = {"lr": lr, "eps": eps, "weight_decay": weight_decay, "half_life": half_life}
    hyper |= {"norm_coefficient": norm_coefficient, "lower_bound": lower_bound}
    return _optimizer(
        "cowclip_adagrad",
        hyper,
        [_ACCUMULATOR, _LAST_STEP, _COUNT],
        common,
        decay=_choice("decay", decay, "decoupled", "l2"),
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
    **common: Unpack[_Common],
) -> Optimizer:
    """m ← β₁m + (1-β₁)g; v ← β₂v + (1-β₂)g²; r = m/(1-β₁ᵗ) / (√(v/(1-β₂ᵗ)) + eps) + λw; w ← w - lr·r.

    The decay is AdamW's. With `rowwise_bias_correction`, t counts the updates of each row.
    """
    hyper = _adam_hyper(lr, betas, eps, weight_decay)
    slots = [*_MOMENTS, _COUNT] if rowwise_bias_correction else _MOMENTS
    return _optimizer("adam", hyper, slots, common, rowwise=False, trust=False)


def partial_rowwise_adam(
    lr: Hyper = 0.01,
    *,
    betas: tuple[Hyper, Hyper] = (0.9, 0.999),
    eps: Hyper = 1e-8,
    weight_decay: Hyper = 0,
    **common: Unpack[_Common],
) -> Optimizer:
    """`adam` with one v for each row, which averages mean(g²)."""
    hyper = _adam_hyper(lr, betas, eps, weight_decay)
    return _optimizer("partial_rowwise_adam", hyper, _PARTIAL_MOMENTS, common, rowwise=True, trust=False)


def lamb(
    lr: Hyper = 0.01,
    *,
    betas: tuple[Hyper, Hyper] = (0.9, 0.999),
    eps: Hyper = 1e-8,
    weight_decay: Hyper = 0,
    **common: Unpack[_Common],
) -> Optimizer:
    """With `adam`'s r: w ← w - lr·(‖w‖/‖r‖)·r. The ratio is 1 where either norm is 0."""
    hyper = _adam_hyper(lr, betas, eps, weight_decay)
    return _optimizer("lamb", hyper, _MOMENTS, common, rowwise=False, trust=True)


def partial_rowwise_lamb(
    lr: Hyper = 0.01,
    *,
    betas: tuple[Hyper, Hyper] = (0.9, 0.999),
    eps: Hyper = 1e-8,
    weight_decay: Hyper = 0,
    **common: Unpack[_Common],
) -> Optimizer:
    """`lamb` with one v for each row, which averages mean(g²)."""
    hyper = _adam_hyper(lr, betas, eps, weight_decay)
    return _optimizer("partial_rowwise_lamb", hyper, _PARTIAL_MOMENTS, common, rowwise=True, trust=True)


def lars(
    lr: Hyper = 0.01, *, momentum: Hyper = 0.9, eta: Hyper = 0.001, weight_decay: Hyper = 0, **common: Unpack[_Common]
) -> Optimizer:
    """m ← μm + lr·q·(g + λw); w ← w - m. The ratio q = eta·‖w‖/(‖g‖ + λ‖w‖) is 1 where either side is 0."""
    hyper = {"lr": lr, "momentum": momentum, "eta": eta, "weight_decay": weight_decay}
    return _optimizer("lars", hyper, [Slot("momentum", True)], common)


def ftrl(
    lr: Hyper = 0.01,
    *,
    l1: Hyper = 0,
    l2: Hyper = 0,
    beta: Hyper = 0,
    initial_accumulator: float = 0.0,
    **common: Unpack[_Common],
) -> Optimizer:
    """FTRL-Proximal: z ← z + g - (√(h + g²) - √h)·w/lr; h ← h + g²; w ← -shrink(z, l1) / ((beta + √h)/lr + l2)."""
    hyper, slots = {"lr": lr, "l1": l1, "l2": l2, "beta": beta}, [Slot("accumulator", True), Slot("linear", True)]
    return _optimizer("ftrl", hyper, slots, common, start=initial_accumulator)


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
        rule: Plain torch on `[n, dim]` tensors: element-wise operations, and reductions with `dim=-1, keepdim=True`.
        slots: The names of its `[n, dim]` state, which starts at zero.
        row_slots: The names of its `[n, 1]` state.
        hyper: Further hyperparameters. The rule also gets `hyper["lr"]`, and `hyper["step"]`, which counts from 1.
    """
    if isinstance(slots, str) or isinstance(row_slots, str) or len({*slots, *row_slots}) < len(slots) + len(row_slots):
        raise ValueError(f"slots and row_slots must be lists of distinct names, not {slots!r} and {row_slots!r}.")
    if reserved := sorted(hyper.keys() & {"step", "frozen", "betas"}):
        raise ValueError(f"The name {reserved[0]!r} is taken. Call the hyperparameter something else.")
    described = [*(Slot(name, True) for name in slots), *(Slot(name, False) for name in row_slots)]
    common = {"schedule": schedule, "max_gradient": max_gradient}
    optimizer = _optimizer(
        getattr(rule, "__name__", "row_optimizer"), {"lr": lr, **hyper}, described, common, own_rule=rule
    )
    trace(optimizer._method)  # so that a rule the kernels cannot run fails here
    return optimizer
