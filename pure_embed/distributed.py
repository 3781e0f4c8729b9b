"""Tables across ranks, on `torch.distributed`. A sharded state goes through the same functions as any other."""

from ._sharded.checkpoint import load, save
from ._sharded.planner import Plan, plan
from ._sharded.states import gather, init
from ._tables.prefetch import prefetch

__all__ = ["Plan", "gather", "init", "load", "plan", "prefetch", "save"]
