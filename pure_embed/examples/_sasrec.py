"""SASRec (Kang and McAuley, 2018): causal self-attention over the rows of the items that a user has had."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor, nn

DIM, BLOCKS = 64, 2


class Positions(NamedTuple):
    """Says where each item is in its history. A row of `[rows, length]` may hold several histories end to end."""

    age: Tensor  # how many items of its history follow
    history: Tensor  # tells the histories of a row apart


class SASRec(nn.Module):
    """The items' rows come from outside, so this is an ordinary module."""

    def __init__(self, length: int, dropout: float) -> None:
        super().__init__()
        self.ages = nn.Embedding(length, DIM)
        nn.init.normal_(self.ages.weight, std=0.1)
        self.dropout = nn.Dropout(dropout)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(DIM, 1, DIM, dropout, batch_first=True, norm_first=True) for _ in range(BLOCKS)
        )
        self.norm = nn.LayerNorm(DIM)

    def forward(self, rows: Tensor, positions: Positions) -> Tensor:
        """Takes `[rows, length, DIM]`, and returns at each position a query for the next item."""
        order = torch.arange(rows.shape[1], device=rows.device)
        is_later = order > order.unsqueeze(-1)
        is_masked = is_later | (positions.history.unsqueeze(-2) != positions.history.unsqueeze(-1))
        x = self.dropout(rows * DIM**0.5 + self.ages(positions.age))
        for block in self.blocks:
            x = block(x, is_masked)
        return self.norm(x)
