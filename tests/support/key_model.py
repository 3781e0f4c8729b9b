"""A keyed table as a Python dict, for `helpers.keyed` with `adagrad(1.0, eps=0)` and gradients of 1."""

import collections
import dataclasses
import math

import torch

import pure_embed as pe
from helpers import assert_close, keyed


@dataclasses.dataclass(frozen=True)
class KeyModel:
    rows: int
    when_full: str = "grow"
    entries: dict = dataclasses.field(default_factory=dict)  # a key's distance moved, its accumulator and its last step
    step: int = 0
    evicted: int = 0

    def updated(self, keys):
        entries, room = dict(self.entries), self.rows
        for key, count in collections.Counter(keys).items():
            moved, accumulator, _ = entries.get(key, (0, 0, 0))
            accumulator += count**2
            entries[key] = moved + count / math.sqrt(accumulator), accumulator, self.step + 1
        while len(entries) > room and self.when_full == "grow":
            room = max(2 * room, 1)
        oldest_first = sorted(entries.keys() - set(keys), key=lambda key: (entries[key][2], key))
        gone = oldest_first[: max(len(entries) - room, room // 16)] if len(entries) > room else []
        kept = {key: entry for key, entry in entries.items() if key not in gone}
        return KeyModel(room, self.when_full, kept, self.step + 1, self.evicted + len(gone))

    def assert_equals(self, emb):
        keys = emb.keys("t").cpu()
        counts = {name: int(count) for name, count in emb.key_counts("t").items()}
        assert sorted(keys.tolist()) == sorted(self.entries)
        assert counts == {"room": self.rows, "stored": len(self.entries), "evicted": self.evicted, "refused": 0}
        entries = torch.tensor([self.entries[key][:2] for key in keys.tolist()]).view(-1, 2, 1).expand(-1, 2, 4)
        want = pe.lookup(keyed(0), {"f": keys})["f"] - entries[:, 0]
        assert_close(pe.lookup(emb, {"f": keys.to(emb.device)})["f"], want)
        assert_close(emb.table("t"), want)
        assert_close(emb.slots("t")["accumulator"], entries[:, 1])
