"""The built-in optimizers, each as a function of (rows, summed gradient, slots, hyperparameters).

Every back end runs these very functions, traced to a `Program`. `hyper["step"]` is 1 in the first update.
"""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from .steps import counted, steps_since, stored_step

Named = Mapping[str, Tensor]
Updated = tuple[Tensor, dict[str, Tensor]]


def _norm(x: Tensor) -> Tensor:
    return x.norm(dim=-1, keepdim=True)


def _mean_square(x: Tensor) -> Tensor:
    return x.square().mean(dim=-1, keepdim=True)


def _divide(a: Tensor, b: Tensor) -> Tensor:
    """Returns a / b, or a where b is 0. It serves where b is 0 only if nothing is to change, so NaN must not come."""
    return a / torch.where(b == 0, 1, b)


def _trust(size: Tensor, change: Tensor) -> Tensor:
    """Returns the ratio of the norms, or 1 where either is 0, so that a row of zeros can move."""
    return torch.where((size == 0) | (change == 0), 1, _divide(size, change))


def _shrunk_and_moved(w: Tensor, share: Tensor, change: Tensor) -> Tensor:
    """Returns (1 - share)·w - change, without forming 1 - share, which in float32 is coarse or 1 for usual shares."""
    return w - (share * w + change)


def _average(old: Tensor, new: Tensor, beta: Tensor) -> Tensor:
    """Returns beta·old + (1 - beta)·new, without rounding beta to float32, as it may be very near to 1."""
    return old - (1 - beta) * old + (1 - beta) * new


RENORM_EPS = 1e-7  # of a table's `max_norm`, as in torch.nn.Embedding


def limit_norm(w: Tensor, limit: Tensor | float, eps: float = 0.0) -> Tensor:
    norm = _norm(w)
    return w * torch.where(norm > limit, limit / torch.where(norm > limit, norm + eps, 1), 1)


def sgd(w: Tensor, g: Tensor, slots: Named, hyper: Named, *, nesterov: bool) -> Updated:
    g = g + hyper["weight_decay"] * w
    if "momentum" not in slots:
        return w - hyper["lr"] * g, {}
    momentum = hyper["momentum"] * slots["momentum"] + g
    return w - hyper["lr"] * (g + hyper["momentum"] * momentum if nesterov else momentum), {"momentum": momentum}


def adagrad(w: Tensor, g: Tensor, slots: Named, hyper: Named) -> Updated:
    g = g + hyper["weight_decay"] * w
    h = slots["accumulator"] + g.square()
    return w - hyper["lr"] * _divide(g, h.sqrt() + hyper["eps"]), {"accumulator": h}


def _rowwise_rate(w: Tensor, g: Tensor, slots: Named, hyper: Named, decay: str) -> tuple[Tensor, Tensor]:
    """Returns the new accumulator, and the row's rate."""
    h = slots["accumulator"] + _mean_square(g + hyper["weight_decay"] * w if decay == "l2" else g)
    return h, _divide(hyper["lr"], h.sqrt() + hyper["eps"])


def rowwise_adagrad(w: Tensor, g: Tensor, slots: Named, hyper: Named, *, decay: str) -> Updated:
    h, rate = _rowwise_rate(w, g, slots, hyper, decay)
    w = _shrunk_and_moved(w, (rate if decay == "l2" else hyper["lr"]) * hyper["weight_decay"], rate * g)
    if "max_norm" in hyper:
        w = limit_norm(w, hyper["max_norm"])
    if decay != "global":
        return w, {"accumulator": h}
    last_step = torch.where(hyper["step"] >= hyper["start_step"], stored_step(hyper["step"]), slots["last_step"])
    return w, {"accumulator": h, "last_step": last_step}


def globally_decayed(w: Tensor, slots: Named, hyper: Named) -> Tensor:
    """Returns the row after the decay of the steps that passed it by. Both the lookup and the rule start from this."""
    missed = torch.where(slots["last_step"] == 0, 0, (steps_since(slots["last_step"], hyper["step"]) - 1).clamp(min=0))
    return w * torch.maximum((1 - hyper["lr"] * hyper["weight_decay"]) ** missed, hyper["lower_bound"])


def _count(slots: Named, hyper: Named) -> tuple[Tensor, Tensor]:
    """Returns the steps since the row's last update, and its count of updates, which fades if `half_life` > 0."""
    gap = torch.where(slots["last_step"] == 0, 1, steps_since(slots["last_step"], hyper["step"]))
    half_life = hyper["half_life"]
    kept = torch.where(half_life > 0, 0.5 ** (gap / torch.where(half_life > 0, half_life, 1)), half_life < 0)
    return gap, counted(kept * slots["count"], hyper["step"])


def cowclip_adagrad(w: Tensor, g: Tensor, slots: Named, hyper: Named, *, decay: str) -> Updated:
    _, count = _count(slots, hyper)
    h, rate = _rowwise_rate(w, g, slots, hyper, decay)
    size = _norm(g + hyper["weight_decay"] * w if decay == "l2" else g)
    limit = count * torch.maximum(hyper["norm_coefficient"] * _norm(w), hyper["lower_bound"])
    has_limit = (hyper["norm_coefficient"] != 0) | (hyper["lower_bound"] != 0)
    rate = rate * torch.where(has_limit & (size > limit), _divide(limit, size), 1)
    share = hyper["weight_decay"] * (rate if decay == "l2" else hyper["lr"])
    return _shrunk_and_moved(w, share, rate * g), {
        "accumulator": h,
        "last_step": stored_step(hyper["step"]),
        "count": count,
    }


def counter_adagrad(w: Tensor, g: Tensor, slots: Named, hyper: Named, *, decay: str, rate: str | None) -> Updated:
    lr, shrink, bound, half_life = (hyper[name] for name in ("lr", "weight_decay", "adjustment_bound", "half_life"))
    gap, count = _count(slots, hyper)
    h, plain = _rowwise_rate(w, g, slots, hyper, decay)
    adjusted = {
        None: plain,
        "tail_up": plain * ((hyper["max_count"] / (count + 1)) ** bound).clamp(1, 10),
        "tail_down": plain * (((count + 1) / hyper["max_count"]) ** bound).clamp(0.1, 1),
        "count": _divide(lr, (bound * count).sqrt() + hyper["eps"]),
    }[rate]
    adjusted = torch.where(count > hyper["tail_threshold"], adjusted, plain)
    since = hyper["step"] - hyper["adjustment_step"]
    if decay == "adagradw":
        capped = _divide(torch.minimum(lr * count, bound), h.sqrt() + hyper["eps"])
        adjusted = torch.where(half_life == -1, plain * count.sqrt(), torch.where(half_life == -2, capped, adjusted))
        missed = (1 - lr * shrink) ** (torch.minimum(gap, since) - 1)
        adjusted = adjusted * missed
        share = 1 - missed + lr * shrink * missed
    else:
        share = half_life.abs() / count * shrink * (plain if decay == "l2" else lr)
    w = _shrunk_and_moved(w, torch.where(since > 0, share, 0), torch.where(since > 0, adjusted, plain) * g)
    return w, {"accumulator": h, "last_step": stored_step(hyper["step"]), "count": count}


def adam(w: Tensor, g: Tensor, slots: Named, hyper: Named, *, rowwise: bool, trust: bool) -> Updated:
    """Adam and LAMB, whole or partial row-wise."""
    beta1, beta2 = hyper["beta1"], hyper["beta2"]
    first = _average(slots["first_moment"], g, beta1)
    second = _average(slots["second_moment"], _mean_square(g) if rowwise else g.square(), beta2)
    new = {"first_moment": first, "second_moment": second}
    if "count" in slots:
        new["count"] = counted(slots["count"], hyper["step"])
    t = new.get("count", hyper["step"])
    root = (second * (1 / _one_minus_power(beta2, t))).sqrt()
    change = _divide(first * (1 / _one_minus_power(beta1, t)), root + hyper["eps"]) + hyper["weight_decay"] * w
    return w - (hyper["lr"] * _trust(_norm(w), _norm(change)) if trust else hyper["lr"]) * change, new


def _one_minus_power(beta: Tensor, t: Tensor) -> Tensor:
    """Returns 1 - beta**t. If t is a row's count this runs in float32, so a series keeps the digits near beta = 1."""
    x = t * torch.where(beta > 0, beta, 1).log()
    series = -x * (1 + x / 2 * (1 + x / 3 * (1 + x / 4 * (1 + x / 5 * (1 + x / 6)))))
    return torch.where((beta > 0) & (x > -0.02), series, 1 - beta**t)


def lars(w: Tensor, g: Tensor, slots: Named, hyper: Named) -> Updated:
    size, shrink = _norm(w), hyper["weight_decay"]
    rate = hyper["lr"] * _trust(hyper["eta"] * size, _norm(g) + shrink * size)
    momentum = hyper["momentum"] * slots["momentum"] + rate * (g + shrink * w)
    return w - momentum, {"momentum": momentum}


def ftrl(w: Tensor, g: Tensor, slots: Named, hyper: Named) -> Updated:
    lr, h = hyper["lr"], slots["accumulator"] + g.square()
    growth = _divide(g.square(), h.sqrt() + slots["accumulator"].sqrt())  # of the root; a difference would cancel
    linear = slots["linear"] + g - _divide(growth, lr) * w
    excess = linear - linear.clamp(-hyper["l1"], hyper["l1"])
    curvature = hyper["beta"] + h.sqrt() + lr * hyper["l2"]
    # With no rate, or no gradient yet, the closed form says nothing about the row.
    moved = torch.where((lr == 0) | (h == 0), w, -lr * _divide(excess, curvature))
    return moved, {
        "accumulator": torch.where(lr == 0, slots["accumulator"], h),
        "linear": torch.where(lr == 0, slots["linear"], linear),
    }
