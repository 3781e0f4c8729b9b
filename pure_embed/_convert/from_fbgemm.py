"""Converts tables from FBGEMM. FBGEMM is never imported: its objects are read through their attributes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

from pure_embed_kernels.call.counters import STEP

from .._base.errors import described
from .._optim import optimizers
from .._optim.algorithm import Optimizer
from .._tables.config import Feature, Table
from .._tables.init import init
from .._tables.placement import HOST
from .._tables.state import Embeddings
from .from_torch import require_stock_behaviour

if TYPE_CHECKING:
    from fbgemm_gpu.split_table_batched_embeddings_ops_training import SplitTableBatchedEmbeddingBagsCodegen

_POOLINGS: dict[str, Literal["sum", "mean"] | None] = {"SUM": "sum", "MEAN": "mean", "NONE": None}
_MANAGED = ("MANAGED", "MANAGED_CACHING")
_RATES: dict[int, Literal["tail_up", "tail_down", "count"] | None] = {
    -1: None,
    0: "tail_up",
    1: "tail_down",
    2: "count",
}
_COUNTER_DECAYS = {0: "decoupled", 1: "l2", 2: "decoupled", 3: "adagradw"}


def from_fbgemm(
    tbe: SplitTableBatchedEmbeddingBagsCodegen,
    *,
    tables: Sequence[str] | None = None,
    features: Sequence[str] | None = None,
    seed: int = 0,
) -> Embeddings:
    """A copy of a `SplitTableBatchedEmbeddingBagsCodegen` with its optimizer, slots, hyperparameters and step.

    A table in managed memory is placed on the "host".

    Args:
        tbe: The module.
        tables: A name for each table; by default `table0`, `table1` and so on.
        features: A name for each feature; by default `feature0`, `feature1` and so on.
        seed: Of later randomness.

    Returns:
        An `Embeddings` that trains on to the same numbers.

    Example:
        >>> import fbgemm_gpu.split_table_batched_embeddings_ops_training as fb
        >>> tbe = fb.SplitTableBatchedEmbeddingBagsCodegen([(9, 4, fb.EmbeddingLocation.HOST, fb.ComputeDevice.CPU)])
        >>> pe.convert.from_fbgemm(tbe, tables=["item"]).table("item").shape
        torch.Size([9, 4])
    """
    if not hasattr(tbe, "split_optimizer_states"):
        raise TypeError(f"from_fbgemm takes a SplitTableBatchedEmbeddingBagsCodegen, not {described(tbe)}.")
    require_stock_behaviour(tbe, "fbgemm_gpu", "The TBE")
    tbe.flush()
    table_names = _names("table", tables, len(tbe.embedding_specs))
    weights = dict(zip(table_names, tbe.split_embedding_weights(), strict=True))
    if not all(each.is_floating_point() and each.itemsize > 1 for each in weights.values()):
        raise ValueError(f"This TBE trains {tbe.weights_precision} tables, but only float32 and float16 convert.")
    rounding = bool(tbe.stochastic_rounding)
    pooling = _POOLINGS[tbe.pooling_mode.name]
    table_indices = zip(_names("feature", features, len(tbe.feature_table_map)), tbe.feature_table_map, strict=True)
    locations = [location.name for _, _, location, _ in tbe.embedding_specs]
    emb = init(
        {name: Table(*each.shape, dtype=each.dtype, stochastic_rounding=rounding) for name, each in weights.items()},
        {name: Feature(table_names[index], pooling=pooling) for name, index in table_indices},
        _optimizer_of(tbe),
        seed=seed,
        device=tbe.current_device,
        weights=weights,
        place={name: HOST for name, location in zip(table_names, locations, strict=True) if location in _MANAGED},
    )
    # Nobody else has this state yet, so it can be written to. Its slots are in the same order as FBGEMM's.
    if emb.slots(table_names[0]):
        for name, fbgemm_slots in zip(table_names, tbe.split_optimizer_states(), strict=False):
            for slot, values in zip(emb.slots(name).values(), fbgemm_slots, strict=True):
                slot.copy_(values)
    emb._counters[STEP] = int(tbe.iter_cpu) or int(tbe.iter) or tbe.step  # the first two stay 0 for simple optimizers
    return emb


def _names(noun: str, given: Sequence[str] | None, count: int) -> list[str]:
    if given is not None and (isinstance(given, str) or len(set(given)) != count or len(given) != count):
        raise ValueError(f"This TBE needs {count} distinct {noun} names, not {given!r}.")
    return [f"{noun}{index}" for index in range(count)] if given is None else list(given)


def _optimizer_of(tbe: SplitTableBatchedEmbeddingBagsCodegen) -> Optimizer:
    name, args, lr = tbe.optimizer.name, tbe.optimizer_args, tbe.get_learning_rate()
    common: dict[str, Any] = {"max_gradient": args.max_gradient if args.gradient_clipping else None}
    if name == "EXACT_SGD":
        return optimizers.sgd(lr, **common)
    if name == "EXACT_ADAGRAD":
        return optimizers.adagrad(lr, eps=args.eps, **common)
    if name == "EXACT_ROWWISE_ADAGRAD":
        return _rowwise_optimizer_of(tbe, lr, {"eps": args.eps, **common})
    if name == "LARS_SGD":
        return optimizers.lars(lr, momentum=args.momentum, eta=args.eta, weight_decay=args.weight_decay, **common)
    if name not in ("ADAM", "LAMB", "PARTIAL_ROWWISE_ADAM", "PARTIAL_ROWWISE_LAMB"):
        raise ValueError(f"This TBE's optimizer, {name}, has no counterpart here.")
    if args.use_rowwise_bias_correction:
        common["rowwise_bias_correction"] = True
    factory = getattr(optimizers, name.lower())
    return factory(lr, betas=(args.beta1, args.beta2), eps=args.eps, weight_decay=args.weight_decay, **common)


def _rowwise_optimizer_of(tbe: SplitTableBatchedEmbeddingBagsCodegen, lr: float, options: dict[str, Any]) -> Optimizer:
    args, decay_name = tbe.optimizer_args, tbe.weight_decay_mode.name
    options["weight_decay"] = args.weight_decay if args.weight_decay_mode else 0
    if decay_name in ("COUNTER", "COWCLIP"):
        options |= {"decay": _COUNTER_DECAYS[args.weight_decay_mode], "half_life": args.counter_halflife}
    if decay_name == "COWCLIP":
        if not args.weight_norm_coefficient and not args.lower_bound:
            raise ValueError("This TBE clips every gradient to 0. Give it a weight_norm_coefficient or a lower_bound.")
        options |= {"norm_coefficient": args.weight_norm_coefficient, "lower_bound": args.lower_bound}
        return optimizers.cowclip_adagrad(lr, **options)
    if decay_name == "COUNTER":
        if options["weight_decay"] and args.counter_halflife < 0 and options["decay"] != "adagradw":
            raise ValueError("This TBE's weight decay makes rows grow. Give it a positive counter_halflife.")
        max_count, tail = float(tbe.max_counter), args.tail_id_threshold
        options |= {
            "max_count": max_count,
            "tail_threshold": int(tail * max_count) if args.is_tail_id_thresh_ratio else tail,
        }
        options |= {"adjustment_step": args.adjustment_iter, "adjustment_bound": args.adjustment_ub}
        return optimizers.counter_adagrad(lr, rate=_RATES[args.learning_rate_mode], **options)
    if decay_name == "DECOUPLE_GLOBAL":
        options |= {"decay": "global", "start_step": tbe.gwd_start_iter, "lower_bound": tbe.gwd_lower_bound}
    if decay_name == "L2":
        options["decay"] = "l2"
    return optimizers.rowwise_adagrad(lr, max_norm=args.max_norm or None, **options)
