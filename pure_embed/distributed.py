"""Tables across ranks, on `torch.distributed`. A sharded state goes through the same functions as any other."""

from ._distributed.checkpoint import load, save
from ._distributed.init import gather, init
from ._distributed.planner import Plan, plan
from ._distributed.prefetch import prefetch

__all__ = ["Plan", "gather", "init", "load", "plan", "prefetch", "save"]
