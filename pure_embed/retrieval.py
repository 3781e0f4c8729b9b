"""A loss, an exact search and the usual metrics, for models that rank all items."""

from ._retrieval.losses import sampled_softmax
from ._retrieval.measures import hit_rate, mrr, ndcg
from ._retrieval.top_k import top_k

__all__ = ["hit_rate", "mrr", "ndcg", "sampled_softmax", "top_k"]
