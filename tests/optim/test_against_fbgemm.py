"""Beside FBGEMM's CPU wheel, for what that wheel really computes."""

import pytest
import torch

import pure_embed as pe
from conftest import exhaustive_when
from helpers import assert_close, random_bags

fb = pytest.importorskip("fbgemm_gpu.split_table_batched_embeddings_ops_training")
BufferName, Decay = pytest.importorskip("fbgemm_gpu.split_embedding_configs").EmbOptimType, fb.WeightDecayMode


def rowwise(mode, **options):
    return {"optimizer": BufferName.EXACT_ROWWISE_ADAGRAD, "weight_decay": 0.1, "weight_decay_mode": mode, **options}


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
    "sgd": (pe.sgd(0.1), {"optimizer": BufferName.EXACT_SGD}),
    "clipped": (
        pe.sgd(0.1, max_gradient=0.5),
        {"optimizer": BufferName.EXACT_SGD, "gradient_clipping": True, "max_gradient": 0.5},
    ),
    "adagrad": (pe.adagrad(0.1), {"optimizer": BufferName.EXACT_ADAGRAD}),
    "rowwise": (pe.rowwise_adagrad(0.1), {"optimizer": BufferName.EXACT_ROWWISE_ADAGRAD}),
    "l2": (pe.rowwise_adagrad(0.1, weight_decay=0.1, decay="l2"), rowwise(Decay.L2)),
    "decoupled": (pe.rowwise_adagrad(0.1, weight_decay=0.1), rowwise(Decay.DECOUPLE)),
    "counter": (pe.counter_adagrad(0.1, weight_decay=0.1, half_life=3), counter("DECOUPLE", counter_halflife=3)),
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


ROWS = {"a": 10, "b": 30}
FEATURES = ("a1", "a2", "b1", "b2")  # two for each table, or the wheel ignores weight decay


def new_tbe(pooling="sum", **options):
    tbe = fb.SplitTableBatchedEmbeddingBagsCodegen(
        [(rows, 8, fb.EmbeddingLocation.HOST, fb.ComputeDevice.CPU) for rows in ROWS.values()],
        feature_table_map=[0, 0, 1, 1],
        learning_rate=0.1,
        pooling_mode=fb.PoolingMode[pooling.upper()],
        **options,
    )
    tbe.init_embedding_weights_uniform(-0.4, 0.4)
    return tbe


def step_both(tbe, emb, weighted=False):
    ids = {name: random_bags(ROWS[name[0]], 3, weighted=weighted) for name in FEATURES}
    lengths = torch.cat([torch.zeros(1, dtype=torch.int64), *(bags.offsets.diff() for bags in ids.values())])
    weights = torch.cat([bags.weights for bags in ids.values()]) if weighted else None
    pooled = tbe(torch.cat([bags.values for bags in ids.values()]), lengths.cumsum(0), weights)
    pooled.backward(grad := torch.randn_like(pooled))
    ids = pe.pack(emb, ids).to(emb.device)
    assert_close(torch.cat(list(pe.lookup(emb, ids).values()), 1), pooled)
    emb = pe.update(emb, ids, dict(zip(FEATURES, grad.to(emb.device).split(8, 1), strict=True)))
    assert_close(torch.cat([emb.table(name) for name in ROWS]), torch.cat(tbe.split_embedding_weights()))
    return emb


@pytest.mark.parametrize(("pooling", "weighted"), [("sum", False), ("sum", True), ("mean", False)])
@pytest.mark.parametrize("case", CASES)
@exhaustive_when(lambda case: case.device == "triton" and not case.weighted)
def test_training_matches_fbgemm(device, case, pooling, weighted):
    ours, tbe = CASES[case][0], new_tbe(pooling, **CASES[case][1])
    tables = {name: pe.Table(rows, 8) for name, rows in ROWS.items()}
    features = {name: pe.Feature(name[0], pooling=pooling) for name in FEATURES}
    emb = pe.init(
        tables, features, ours, device=device, weights=dict(zip(ROWS, tbe.split_embedding_weights(), strict=True))
    )
    for _ in range(3):
        emb = step_both(tbe, emb, weighted)


def converted(tbe):
    return pe.convert.from_fbgemm(tbe, tables=list(ROWS), features=FEATURES)


@pytest.mark.parametrize("case", CASES)
def test_training_goes_on_to_the_same_numbers_after_conversion(case):
    tbe = new_tbe("mean", **CASES[case][1])
    for rate in (0.3, 0.2, 0.05):
        tbe.set_learning_rate(rate)
        emb = step_both(tbe, step_both(tbe, converted(tbe)))
    assert emb.step == 6


ADAM = {"lr": 0.1, "eps": 1e-8, "beta1": 0.5, "beta2": 0.999, "weight_decay": 0.25}


@pytest.mark.parametrize(
    ("kind", "hyper", "widths"),
    [
        ("ADAM", ADAM, [2, 2]),
        ("PARTIAL_ROWWISE_ADAM", ADAM, [2, 1]),
        ("LAMB", ADAM, [2, 2]),
        ("PARTIAL_ROWWISE_LAMB", ADAM, [2, 1]),
        ("LARS_SGD", {"lr": 0.1, "momentum": 0.9, "eta": 0.001, "weight_decay": 0.25}, [2]),
    ],
)
def test_optimizers_that_the_cpu_wheel_cannot_run_convert(kind, hyper, widths):
    """The wheel refuses to construct these on a CPU, so a module is given their name and slots afterwards."""
    tbe = new_tbe(beta1=0.5, weight_decay=0.25)
    slots = [[torch.rand((rows, 8)[:axes]) for axes in widths] for rows in ROWS.values()]
    tbe.optimizer, tbe.split_optimizer_states = BufferName[kind], lambda: slots
    tbe.set_optimizer_step(7)
    emb = converted(tbe)
    assert kind.lower().removesuffix("_sgd") in repr(emb)
    assert ({name: float(value) for name, value in emb.hyper("b").items()}, emb.step) == (pytest.approx(hyper), 7)
    torch.testing.assert_close([list(emb.slots(name).values()) for name in ROWS], slots)
