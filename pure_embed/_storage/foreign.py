"""Tables from and to other libraries. None of those is imported: their objects are read through their attributes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from pure_embed_kernels.call.counters import STEP

from .._base.errors import described
from .._optim import factories as optimizers
from .._optim.method import Optimizer
from .._tables.config import Feature, Table
from .._tables.init import init
from .._tables.spec import SPECS
from .._tables.state import Embeddings, require_embeddings
from .freeze import freeze_tables

_POOLINGS: dict[str, Any] = {"SUM": "sum", "MEAN": "mean", "NONE": None}
_RATES: dict[int, Any] = {-1: None, 0: "tail_up", 1: "tail_down", 2: "count"}
_COUNTER_DECAYS: dict[int, Any] = {0: "decoupled", 1: "l2", 2: "decoupled", 3: "adagradw"}


def from_torch(
    modules: Mapping[str, nn.Embedding | nn.EmbeddingBag], optimizer: Optimizer, *, seed: int = 0
) -> Embeddings:
    """A copy of the modules, with a feature and a table under the name of each. Tied modules share one table."""
    if not isinstance(modules, Mapping | nn.ModuleDict) or not len(modules):
        raise TypeError(f"from_torch takes a dict from feature names to embedding modules, not {described(modules)}.")
    tables, features, weights, owners = {}, {}, {}, {}  # type: ignore[var-annotated]
    for name, module in modules.items():
        if not isinstance(module, nn.Embedding | nn.EmbeddingBag):
            raise TypeError(f"Feature {name!r} needs an nn.Embedding or nn.EmbeddingBag, not {described(module)}.")
        if module.max_norm is not None and module.norm_type != 2:
            raise ValueError(f"Feature {name!r} has norm_type {module.norm_type}, but max_norm limits only the 2-norm.")
        table = Table(
            *module.weight.shape,
            dtype=module.weight.dtype,
            padding_id=module.padding_idx,
            max_norm=module.max_norm,
            frozen=not module.weight.requires_grad,
            scale_grad_by_freq=module.scale_grad_by_freq,
        )
        is_bag, padding = isinstance(module, nn.EmbeddingBag), module.padding_idx
        if not is_bag and padding is not None and module.weight[padding].any():
            raise ValueError(
                f"Feature {name!r} has a padding row that is not zero, but here padding always reads as zero."
            )
        owner = owners.setdefault(id(module.weight), name)
        if tables.setdefault(owner, table) != table:
            raise ValueError(f"Features {owner!r} and {name!r} share their weights, but not their options.")
        weights[owner], features[name] = module.weight, Feature(owner, pooling=module.mode if is_bag else None)  # type: ignore[arg-type]
    return init(tables, features, optimizer, seed=seed, device=module.weight.device, weights=weights)


def to_torch(emb: Embeddings, feature: str) -> nn.Embedding | nn.EmbeddingBag:
    """A module with a copy of a feature's table: `Embedding` for no pooling, or else `EmbeddingBag`.

    The bag takes B + 1 offsets, as `Jagged` does.
    """
    require_embeddings(emb)
    chosen = SPECS[emb._key].feature(feature)
    table = SPECS[emb._key].tables[chosen.table]
    if chosen.pooling == "sqrtn" or table.bad_ids == "skip" or not 0 <= (table.padding_id or 0) < max(table.rows, 1):
        raise ValueError(
            f"Feature {feature!r} has no torch module: those lack sqrtn pooling, skipping of bad ids and padding ids "
            f"outside the table. Its weights are emb.table({chosen.table!r})."
        )
    weights = freeze_tables(emb).table(chosen.table).clone()
    options: dict[str, Any] = {"padding_idx": table.padding_id, "max_norm": table.max_norm}
    options |= {"scale_grad_by_freq": table.scale_grad_by_freq, "freeze": bool(emb.frozen(chosen.table))}
    if chosen.pooling is not None:
        return nn.EmbeddingBag.from_pretrained(weights, mode=chosen.pooling, include_last_offset=True, **options)
    if table.padding_id is not None:
        weights[table.padding_id] = 0
    return nn.Embedding.from_pretrained(weights, **options)


def from_torchrec(collection: Any, optimizer: Optimizer, *, seed: int = 0) -> Embeddings:
    """A copy of an unsharded `EmbeddingBagCollection`. A feature that reads several tables is named `feature@table`."""
    if not hasattr(collection, "embedding_bag_configs") or not hasattr(collection, "embedding_bags"):
        raise TypeError(f"from_torchrec takes an EmbeddingBagCollection, not {described(collection)}.")
    configs = collection.embedding_bag_configs()
    weights = {config.name: collection.embedding_bags[config.name].weight for config in configs}
    if any(each.is_meta for each in weights.values()):
        raise ValueError("This collection is on the meta device, so it has no weights to copy.")
    uses = [(name, config) for config in configs for name in config.feature_names]
    names = [name for name, _ in uses]
    features = {
        name if names.count(name) == 1 else f"{name}@{c.name}": Feature(c.name, pooling=_POOLINGS[c.pooling.name])
        for name, c in uses
    }
    tables = {
        name: Table(*each.shape, dtype=each.dtype, frozen=not each.requires_grad) for name, each in weights.items()
    }
    return init(tables, features, optimizer, seed=seed, device=weights[configs[0].name].device, weights=weights)


def from_fbgemm(
    tbe: Any, *, tables: Sequence[str] | None = None, features: Sequence[str] | None = None, seed: int = 0
) -> Embeddings:
    """A copy of a `SplitTableBatchedEmbeddingBagsCodegen` with its optimizer, slots, hyperparameters and step.

    Args:
        tables: A name for each table; by default `table0`, `table1` and so on.
        features: A name for each feature; by default `feature0`, `feature1` and so on.
    """
    if not hasattr(tbe, "split_optimizer_states"):
        raise TypeError(f"from_fbgemm takes a SplitTableBatchedEmbeddingBagsCodegen, not {described(tbe)}.")
    tbe.flush()
    table_names = _names("table", tables, len(tbe.embedding_specs))
    weights = dict(zip(table_names, tbe.split_embedding_weights(), strict=True))
    if not all(each.is_floating_point() and each.itemsize > 1 for each in weights.values()):
        raise ValueError(f"This TBE trains {tbe.weights_precision} tables, but only float32 and float16 convert.")
    rounding, pooling = bool(tbe.stochastic_rounding), _POOLINGS[tbe.pooling_mode.name]
    uses = zip(_names("feature", features, len(tbe.feature_table_map)), tbe.feature_table_map, strict=True)
    emb = init(
        {name: Table(*each.shape, dtype=each.dtype, stochastic_rounding=rounding) for name, each in weights.items()},
        {name: Feature(table_names[index], pooling=pooling) for name, index in uses},
        _optimizer_of(tbe),
        seed=seed,
        device=tbe.current_device,
        weights=weights,
    )
    # Nobody else has this state yet. Our slots are in FBGEMM's order.
    for name, theirs in zip(
        table_names, tbe.split_optimizer_states() if emb.slots(table_names[0]) else [], strict=False
    ):
        for slot, values in zip(emb.slots(name).values(), theirs, strict=True):
            slot.copy_(values)
    emb._counters[STEP] = int(tbe.iter_cpu) or int(tbe.iter) or tbe.step  # the first two stay 0 for simple optimizers
    return emb


def _names(kind: str, given: Sequence[str] | None, count: int) -> list[str]:
    if given is not None and (isinstance(given, str) or len(set(given)) != count or len(given) != count):
        raise ValueError(f"This TBE needs {count} distinct {kind} names, not {given!r}.")
    return [f"{kind}{index}" for index in range(count)] if given is None else list(given)


def _optimizer_of(tbe: Any) -> Optimizer:
    kind, args, lr = tbe.optimizer.name, tbe.optimizer_args, tbe.get_learning_rate()
    common: dict[str, Any] = {"max_gradient": args.max_gradient if args.gradient_clipping else None}
    if kind == "EXACT_SGD":
        return optimizers.sgd(lr, **common)
    if kind == "EXACT_ADAGRAD":
        return optimizers.adagrad(lr, eps=args.eps, **common)
    if kind == "EXACT_ROWWISE_ADAGRAD":
        return _rowwise_optimizer_of(tbe, lr, {"eps": args.eps, **common})
    if kind == "LARS_SGD":
        return optimizers.lars(lr, momentum=args.momentum, eta=args.eta, weight_decay=args.weight_decay, **common)
    if kind not in ("ADAM", "LAMB", "PARTIAL_ROWWISE_ADAM", "PARTIAL_ROWWISE_LAMB"):
        raise ValueError(f"This TBE's optimizer, {kind}, has no counterpart here.")
    common |= {"rowwise_bias_correction": True} if args.use_rowwise_bias_correction else {}
    factory = getattr(optimizers, kind.lower())
    return factory(lr, betas=(args.beta1, args.beta2), eps=args.eps, weight_decay=args.weight_decay, **common)


def _rowwise_optimizer_of(tbe: Any, lr: float, options: dict[str, Any]) -> Optimizer:
    args, mode = tbe.optimizer_args, tbe.weight_decay_mode.name
    options["weight_decay"] = args.weight_decay if args.weight_decay_mode else 0
    if mode in ("COUNTER", "COWCLIP"):
        options |= {"decay": _COUNTER_DECAYS[args.weight_decay_mode], "half_life": args.counter_halflife}
    if mode == "COWCLIP":
        options |= {"norm_coefficient": args.weight_norm_coefficient, "lower_bound": args.lower_bound}
        return optimizers.cowclip_adagrad(lr, **options)
    if mode == "COUNTER":
        most, tail = float(tbe.max_counter), args.tail_id_threshold
        options |= {"max_count": most, "tail_threshold": int(tail * most) if args.is_tail_id_thresh_ratio else tail}
        options |= {"adjustment_step": args.adjustment_iter, "adjustment_bound": args.adjustment_ub}
        return optimizers.counter_adagrad(lr, rate=_RATES[args.learning_rate_mode], **options)
    if mode == "DECOUPLE_GLOBAL":
        options |= {"decay": "global", "start_step": tbe.gwd_start_iter, "lower_bound": tbe.gwd_lower_bound}
    options |= {"decay": "l2"} if mode == "L2" else {}
    return optimizers.rowwise_adagrad(lr, max_norm=args.max_norm or None, **options)
