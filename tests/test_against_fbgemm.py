"""Beside FBGEMM's CPU wheel, for what that wheel really computes."""

import pytest
import torch

import pure_embed as pe
from helpers import assert_close, random_bags

fb = pytest.importorskip("fbgemm_gpu.split_table_batched_embeddings_ops_training")
Kind, Decay = pytest.importorskip("fbgemm_gpu.split_embedding_configs").EmbOptimType, fb.WeightDecayMode


def rowwise(mode, **options):
    return {"optimizer": Kind.EXACT_ROWWISE_ADAGRAD, "weight_decay": 0.1, "weight_decay_mode": mode, **options}


def counter(mode, rate="EQUAL", **options):
    definition = fb.CounterBasedRegularizationDefinition(
        counter_weight_decay_mode=fb.CounterWeightDecayMode[mode],
        learning_rate_mode=fb.LearningRateMode[rate],
        **options,
    )
    return rowwise(Decay.COUNTER, counter_based_regularization=definition)


def cowclip(mode):
    definition = fb.CowClipDefinition(fb.CounterWeightDecayMode[mode], 3, 0.5, 0.2)
    return rowwise(Decay.COWCLIP, cowclip_regularization=definition)


CLIP = {"weight_decay": 0.1, "half_life": 3, "norm_coefficient": 0.5, "lower_bound": 0.2}
CASES = {
    "sgd": (pe.sgd(0.1), {"optimizer": Kind.EXACT_SGD}),
    "clipped": (
        pe.sgd(0.1, max_gradient=0.5),
        {"optimizer": Kind.EXACT_SGD, "gradient_clipping": True, "max_gradient": 0.5},
    ),
    "adagrad": (pe.adagrad(0.1), {"optimizer": Kind.EXACT_ADAGRAD}),
    "rowwise": (pe.rowwise_adagrad(0.1), {"optimizer": Kind.EXACT_ROWWISE_ADAGRAD}),
    "l2": (pe.rowwise_adagrad(0.1, weight_decay=0.1, decay="l2"), rowwise(Decay.L2)),
    "decoupled": (pe.rowwise_adagrad(0.1, weight_decay=0.1), rowwise(Decay.DECOUPLE)),
    "counter": (pe.counter_adagrad(0.1, weight_decay=0.1), counter("DECOUPLE")),
    "counter l2": (
        pe.counter_adagrad(0.1, weight_decay=0.1, decay="l2", half_life=2, rate="tail_up", adjustment_step=2),
        counter("L2", "TAIL_ID_LR_INCREASE", counter_halflife=2, adjustment_iter=2),
    ),
    "counter sgd": (
        pe.counter_adagrad(0.1, weight_decay=0.1, half_life=0, rate="count", adjustment_bound=2),
        counter("DECOUPLE", "COUNTER_SGD", counter_halflife=0, adjustment_ub=2),
    ),
    "adagradw": (pe.counter_adagrad(0.1, weight_decay=0.1, decay="adagradw"), counter("ADAGRADW")),
    "cowclip": (pe.cowclip_adagrad(0.1, **CLIP), cowclip("DECOUPLE")),
    "cowclip l2": (pe.cowclip_adagrad(0.1, decay="l2", **CLIP), cowclip("L2")),
}


@pytest.mark.parametrize(("pooling", "weighted"), [("sum", False), ("sum", True), ("mean", False)])
@pytest.mark.parametrize("case", CASES)
def test_training_matches_fbgemm(device, case, pooling, weighted):
    # Every table has two features, or the wheel ignores weight decay.
    tables, (ours, theirs) = {"a": pe.Table(10, 8), "b": pe.Table(30, 8)}, CASES[case]
    features = {name: pe.Feature(name[0], pooling=pooling) for name in ("a1", "a2", "b1", "b2")}
    emb = pe.init(tables, features, ours, device=device)
    tbe = fb.SplitTableBatchedEmbeddingBagsCodegen(
        [(table.rows, table.dim, fb.EmbeddingLocation.HOST, fb.ComputeDevice.CPU) for table in tables.values()],
        feature_table_map=[0, 0, 1, 1],
        learning_rate=0.1,
        pooling_mode=fb.PoolingMode[pooling.upper()],
        **theirs,
    )
    for weights, name in zip(tbe.split_embedding_weights(), tables, strict=True):
        weights.copy_(emb.table(name))
    for _ in range(4):
        ids = {name: random_bags(tables[name[0]].rows, 3, weighted=weighted, device=device) for name in features}
        lengths = torch.cat([torch.zeros(1, dtype=torch.int64), *(bags.offsets.diff().cpu() for bags in ids.values())])
        weights = torch.cat([bags.weights for bags in ids.values()]).cpu() if weighted else None
        pooled = tbe(torch.cat([bags.values for bags in ids.values()]).cpu(), lengths.cumsum(0), weights)
        assert_close(torch.cat(list(pe.lookup(emb, ids).values()), 1), pooled)
        pooled.backward(grad := torch.randn_like(pooled))
        emb = pe.update(emb, ids, dict(zip(features, grad.to(device).split(8, 1), strict=True)))
    for weights, name in zip(tbe.split_embedding_weights(), tables, strict=True):
        assert_close(emb.table(name), weights)
