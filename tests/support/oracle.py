"""The maths, row by row in float64 NumPy. It shares no code with the library."""

from collections import defaultdict
from itertools import pairwise

import numpy as np
from numpy.linalg import norm


def bags_of(ids, pooling, padding_id=None):
    """For each output row, its (id, weight) pairs."""
    if hasattr(ids, "offsets"):
        values, offsets = ids.values.tolist(), ids.offsets.tolist()
        pairs = list(zip(values, [1.0] * len(values) if ids.weights is None else ids.weights.tolist(), strict=True))
        bags = [pairs[low:high] for low, high in pairwise(offsets)]
        if pooling is None:
            bags = [[pair] if at < offsets[-1] else [] for at, pair in enumerate(pairs)]
    elif pooling is None or ids.dim() == 1:
        bags = [[(value, 1.0)] for value in ids.flatten().tolist()]
    else:
        bags = [[(value, 1.0) for value in bag] for bag in ids.tolist()]
    return [[pair for pair in bag if pair[0] != padding_id] for bag in bags]


def _divisor(bag, pooling):
    return {"mean": len(bag), "sqrtn": len(bag) ** 0.5}.get(pooling, 1)


def pool(table, bags, pooling):
    out = np.zeros((len(bags), table.shape[1]))
    for row, bag in zip(out, bags, strict=True):
        if bag:
            rows = np.array([weight * table[value] for value, weight in bag])
            row[:] = rows.max(0) if pooling == "max" else rows.sum(0) / _divisor(bag, pooling)
    return out


def spread(table, bags, pooling, grad):
    """The (id, gradient) of each use of a row."""
    for bag, dy in zip(bags, grad, strict=True):
        winners = np.array([table[value] for value, _ in bag]).argmax(0) if bag else None
        for at, (value, weight) in enumerate(bag):
            yield value, dy * (winners == at) if pooling == "max" else dy * weight / _divisor(bag, pooling)


class Model:
    """Tables that `rule(w, g, state, t)` trains in place; `state` is a row's own dict."""

    def __init__(self, emb, rules):
        self.specs, self.features, self.rules, self.t = emb.tables, emb.features, rules, 0
        self.tables = {name: emb.table(name).double().cpu().clone().numpy() for name in emb.tables}
        self.state = {name: defaultdict(lambda: defaultdict(float)) for name in emb.tables}

    def _read(self, name, ids):
        feature = self.features[name]
        return (
            self.tables[feature.table],
            bags_of(ids, feature.pooling, self.specs[feature.table].padding_id),
            feature.pooling,
        )

    def lookup(self, ids):
        return {name: pool(*self._read(name, each)) for name, each in ids.items()}

    def gradient(self, ids, grads):
        sums = {}
        for name, each in ids.items():
            grad = grads[name].double().cpu().flatten(0, -2).numpy()
            for value, part in spread(*self._read(name, each), grad):
                key = self.features[name].table, value
                sums[key] = sums.get(key, 0) + part
        return sums

    def update(self, ids, grads):
        self.apply(self.gradient(ids, grads))

    def apply(self, sums):
        self.t += 1
        for (table, row), g in sums.items():
            rule = self.rules[table] if isinstance(self.rules, dict) else self.rules
            self.tables[table][row] = rule(self.tables[table][row].copy(), g, self.state[table][row], self.t)


def sgd(lr, weight_decay=0, momentum=0, nesterov=False):
    def rule(w, g, s, t):
        g = g + weight_decay * w
        s["momentum"] = momentum * s["momentum"] + g
        return w - lr * (g + momentum * s["momentum"] if nesterov else s["momentum"])

    return rule


def adagrad(lr, eps=1e-8, weight_decay=0, initial_accumulator=0):
    def rule(w, g, s, t):
        g = g + weight_decay * w
        s["accumulator"] = s.get("accumulator", initial_accumulator) + g * g
        return w - lr * g / (np.sqrt(s["accumulator"]) + eps)

    return rule


def rowwise_adagrad(lr, eps=1e-8, weight_decay=0, decay="decoupled", max_norm=np.inf, start_step=0, lower_bound=0):
    def rule(w, g, s, t):
        s["accumulator"] += np.mean((g + weight_decay * w if decay == "l2" else g) ** 2)
        a = lr / (np.sqrt(s["accumulator"]) + eps)
        k = 1 - a * weight_decay if decay == "l2" else 1 - lr * weight_decay
        if decay == "global" and t >= start_step:
            k *= max(lower_bound, (1 - lr * weight_decay) ** (t - s["last_step"] - 1)) if s["last_step"] else 1
            s["last_step"] = t
        w = k * w - a * g
        return w * min(1, max_norm / norm(w))

    return rule


def _counted(w, g, s, t, lr, eps, shrink, half_life):
    gap = t - s["last_step"] if s["last_step"] else 1
    s["last_step"] = t
    s["count"] = 1 + (2 ** (-gap / half_life) if half_life > 0 else half_life < 0) * s["count"]
    s["accumulator"] += np.mean((g + shrink * w) ** 2)
    return gap, s["count"], lr / (np.sqrt(s["accumulator"]) + eps)


def cowclip_adagrad(lr, eps=1e-8, weight_decay=0, decay="decoupled", half_life=-1, norm_coefficient=0, lower_bound=0):
    def rule(w, g, s, t):
        l2 = weight_decay * (decay == "l2")
        _, c, a = _counted(w, g, s, t, lr, eps, l2, half_life)
        limit = c * max(norm_coefficient * norm(w), lower_bound) if norm_coefficient or lower_bound else np.inf
        b = a * min(1, limit / max(norm(g + l2 * w), 1e-300))
        return (1 - weight_decay * (b if decay == "l2" else lr)) * w - b * g

    return rule


def counter_adagrad(
    lr,
    eps=1e-8,
    weight_decay=0,
    decay="decoupled",
    half_life=-1,
    rate=None,
    tail_threshold=0,
    adjustment_step=-1,
    adjustment_bound=1,
    max_count=1,
):
    def rule(w, g, s, t):
        gap, c, a = _counted(w, g, s, t, lr, eps, weight_decay * (decay == "l2"), half_life)
        b, u = a, adjustment_bound
        if t <= adjustment_step:
            return w - a * g
        if c > tail_threshold and rate:
            b = {
                "tail_up": a * np.clip((max_count / (c + 1)) ** u, 1, 10),
                "tail_down": a * np.clip(((c + 1) / max_count) ** u, 0.1, 1),
                "count": lr / (np.sqrt(u * c) + eps),
            }[rate]
        if decay != "adagradw":
            return (1 - abs(half_life) / c * weight_decay * (a if decay == "l2" else lr)) * w - b * g
        b = {-1: a * np.sqrt(c), -2: min(lr * c, u) * a / lr}.get(half_life, b)
        z = (1 - lr * weight_decay) ** (min(gap, t - adjustment_step) - 1)
        return (1 - lr * weight_decay) * z * w - b * z * g

    return rule


def adam(lr, betas=(0.9, 0.999), eps=1e-8, weight_decay=0, rowwise_bias_correction=False, rowwise=False, trust=False):
    def rule(w, g, s, t):
        s["count"] += 1
        t = s["count"] if rowwise_bias_correction else t
        m = s["first_moment"] = betas[0] * s["first_moment"] + (1 - betas[0]) * g
        v = s["second_moment"] = betas[1] * s["second_moment"] + (1 - betas[1]) * (np.mean(g * g) if rowwise else g * g)
        r = m / (1 - betas[0] ** t) / (np.sqrt(v / (1 - betas[1] ** t)) + eps) + weight_decay * w
        return w - lr * (norm(w) / norm(r) if trust and norm(w) and norm(r) else 1) * r

    return rule


def partial_rowwise_adam(lr, **options):
    return adam(lr, rowwise=True, **options)


def lamb(lr, **options):
    return adam(lr, trust=True, **options)


def partial_rowwise_lamb(lr, **options):
    return adam(lr, rowwise=True, trust=True, **options)


def lars(lr, momentum=0.9, eta=0.001, weight_decay=0):
    def rule(w, g, s, t):
        a = lr * eta * norm(w) / max(norm(g) + weight_decay * norm(w), 1e-300)
        s["momentum"] = momentum * s["momentum"] + a * (g + weight_decay * w)
        return w - s["momentum"]

    return rule


def ftrl(lr, l1=0, l2=0, beta=0):
    def rule(w, g, s, t):
        n = s["accumulator"] + g * g
        z = s["linear"] = s["linear"] + g - (np.sqrt(n) - np.sqrt(s["accumulator"])) / lr * w
        s["accumulator"] = n
        return np.where(n == 0, w, np.where(abs(z) > l1, (np.sign(z) * l1 - z) / ((beta + np.sqrt(n)) / lr + l2), 0))

    return rule
