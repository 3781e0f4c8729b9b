"""For models that rank all items: a loss, exact search, and the usual measures."""

from ._retrieval.losses import sampled_softmax
from ._retrieval.measures import hit_rate, mrr, ndcg
from ._retrieval.top_k import top_k

__all__ = ["hit_rate", "mrr", "ndcg", "sampled_softmax", "top_k"]
