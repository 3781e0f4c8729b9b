"""Beside torch's own embedding modules and optimizers."""

import pytest
import torch
import torch.nn.functional as F

import pure_embed as pe
from conftest import exhaustive_when
from helpers import assert_close, one_table, random_bags, tree_map


@pytest.mark.parametrize("padding_id", [None, 2])
@pytest.mark.parametrize(("pooling", "weighted"), [("sum", False), ("sum", True), ("mean", False), ("max", False)])
def test_lookup_and_gradient_match_embedding_bag(device, pooling, weighted, padding_id):
    weights, bags = torch.nn.Parameter(torch.randint(4, (7, 5)).float()), random_bags(7, 20, weighted=weighted)
    options = {"per_sample_weights": bags.weights, "include_last_offset": True, "padding_idx": padding_id}
    want = F.embedding_bag(bags.values, weights, bags.offsets, mode=pooling, **options)
    want.backward(grad := torch.randn_like(want))
    emb, ids = (
        one_table(weights, None, device, pooling, padding_id=padding_id),
        {"f": tree_map(lambda x: x.to(device), bags)},
    )
    assert_close(pe.lookup(emb, ids)["f"], want)
    assert_close(pe.update(emb, ids, {"f": grad.to(device)}).table("t"), weights - weights.grad)


PAIRS = {
    "sgd": (pe.sgd(0.1), lambda p: torch.optim.SGD(p, 0.1)),
    "adagrad": (pe.adagrad(0.1, eps=1e-10), lambda p: torch.optim.Adagrad(p, 0.1)),
}


@pytest.mark.parametrize("options", [{}, {"max_norm": 1.5}, {"scale_grad_by_freq": True}], ids=str)
@pytest.mark.parametrize("pair", PAIRS)
@exhaustive_when(lambda case: case.device != "reference" and case.options)
def test_training_follows_nn_embedding(device, pair, options):
    module, (ours, theirs) = torch.nn.Embedding(12, 5, **options), PAIRS[pair]
    emb, optimizer = one_table(module.weight, ours, device, None, **options), theirs(module.parameters())
    for _ in range(6):
        ids, grad = torch.randint(12, (3, 2)), torch.randn(3, 2, 5)
        optimizer.zero_grad()
        (want := module(ids)).backward(grad)
        optimizer.step()
        assert_close(pe.lookup(emb, {"f": ids.to(device)})["f"], want)
        emb = pe.update(emb, {"f": ids.to(device)}, {"f": grad.to(device)})
        assert_close(emb.table("t"), module.weight)


def test_adam_with_every_row_touched_is_adamw(device):
    weights = torch.nn.Parameter(torch.randn(4, 5))
    emb, optimizer = (
        one_table(weights, pe.adam(0.1, weight_decay=0.2), device),
        torch.optim.AdamW([weights], 0.1, weight_decay=0.2),
    )
    for _ in range(5):
        weights.grad = torch.randn(4, 5)
        optimizer.step()
        emb = pe.update(emb, {"f": torch.arange(4, device=device)}, {"f": weights.grad.to(device)})
    assert_close(emb.table("t"), weights)
