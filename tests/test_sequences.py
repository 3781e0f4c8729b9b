"""The SASRec example: reading histories, packing them, and training to the last line."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import assert_close
from pure_embed.examples import _histories, _sasrec, sequences
from test_examples import figures, forms, interrupt_after_a_save, text

EVENTS = [[f"u{i % 10}", f"m{i * 7 % 23}", str(i % 5), str(10**9 + i)] for i in range(50)]
SHUFFLED = EVENTS[:10] + EVENTS[:9:-1]
FILES = forms(["userId", "movieId", "rating", "timestamp"], SHUFFLED) | {
    "user item lines": text([row[:2] for row in EVENTS], " "),
    "those under a title": "Purchases\n" + text([row[:2] for row in EVENTS], "\t"),
    "a header and no time": text([["user", "item"], *(row[:2] for row in EVENTS)]),
    "no header and a time": text(SHUFFLED, "::"),
    "dates": text([["user", "item", "date"], *([*row[:2], f"2024-01-31 09:{row[3][-2:]}"] for row in SHUFFLED)]),
    "nanoseconds": text([[*row[:2], str(10**18 + int(row[3]))] for row in SHUFFLED]),
}


@pytest.mark.parametrize("form", FILES)
def test_histories_as_people_save_them(tmp_path, form):
    (tmp_path / "file").write_bytes(FILES[form].encode())
    got, numbers = _histories.read(tmp_path / "file"), {}
    want = [numbers.setdefault(row[1], len(numbers)) for user in range(10) for row in EVENTS[user::10]]
    assert (got.items.tolist(), got.ends.tolist()) == (want, [*range(5, 55, 5)])


BAD_FILES = {
    "no time among three": (text([row[:3] for row in EVENTS]), "line 1: it is not clear which column has the time"),
    "an unknown header": (text([["who", "what"], *(row[:2] for row in EVENTS)]), "line 1: this is neither an event"),
    "a bad time": (text([["user", "item", "x", "time"], *EVENTS, ["a", "b", "c", "soon"]]), "line 52: the time 'soon'"),
    "a local date": (
        text([["user", "item", "date"], ["a", "b", "01/02/24"]]),
        "line 2: the time '01/02/24' is neither",
    ),
    "no item": (text([*EVENTS, ["u1", "", "1", str(10**9)]]), "line 51: the item is missing"),
    "too few": (text(EVENTS[:30]), "it takes 10 users with 4 items"),
}


@pytest.mark.parametrize("case", BAD_FILES)
def test_a_bad_file_gets_one_line(tmp_path, case):
    (tmp_path / "file").write_text(BAD_FILES[case][0])
    with pytest.raises(SystemExit, match=rf"^error: \S*file.*{BAD_FILES[case][1]}.*$"):
        sequences.main([str(tmp_path / "file")])


def counting(lengths):
    """Histories in which the item after each is its number plus one."""
    ends = torch.tensor(lengths).cumsum(0)
    return _histories.Histories(torch.arange(sum(lengths)), ends - torch.tensor(lengths), ends)


@settings(max_examples=50)
@given(st.lists(st.integers(1, 20), max_size=9).map(lambda lengths: [2, *lengths]))
def test_packing_keeps_each_training_pair_once_and_none_that_is_held_out(lengths):
    data = counting(lengths)
    rows = _histories.packed(data.without_last(2), 6, np.random.default_rng(0))
    real = rows.items >= 0
    want = [
        i for n, end in zip(lengths, data.ends.tolist(), strict=True) for i in range(end - n, end - 1 - 2 * (n >= 4))
    ]
    assert sorted(rows.items[real].tolist()) == want
    assert torch.equal(rows.targets, torch.where(real, rows.items + 1, -1))
    follows = (rows.places.history.diff() == 0) & real[:, 1:]
    assert {*rows.items.diff()[follows].tolist(), *(-rows.places.age.diff()[follows]).tolist()} <= {1}


def test_a_history_in_a_packed_row_gives_the_query_that_it_gives_alone():
    data, module, table = counting([4, 3]), _sasrec.SASRec(8, 0).eval(), torch.randn(7, _sasrec.DIM)
    rows = _histories.packed(data, 8, np.random.default_rng(0))
    items, places = _histories.latest(data._replace(ends=data.ends - 1), 8)
    together = module(table[rows.items], rows.places)
    assert_close(torch.cat([together[rows.items == last] for last in (2, 5)]), module(table[items], places)[:, -1])


def run(capsys, *arguments):
    sequences.main(list(map(str, arguments)))
    return capsys.readouterr().out


def test_the_model_beats_popularity_and_resumes_to_the_same_result(capsys, tmp_path, monkeypatch):
    monkeypatch.setattr(sequences, "MAX_EPOCHS", 8)
    with torch.compiler.set_stance("force_eager"):  # compiling a transformer takes a minute
        whole = run(capsys)
        interrupt_after_a_save(monkeypatch)
        with pytest.raises(KeyboardInterrupt):
            run(capsys, "--save", tmp_path / "part")
        assert figures(run(capsys, "--resume", tmp_path / "part")) == figures(whole)
    assert whole.splitlines()[-1].startswith("test NDCG@10 0.")
    assert figures(whole)["test NDCG@10"] > 1.5 * figures(whole)["popularity NDCG@10"]


@pytest.mark.exhaustive
def test_real_histories_beat_popularity(capsys, shared_data):
    found = figures(run(capsys, shared_data / "ml-latest-small/ratings.csv"))
    assert found["test NDCG@10"] > 1.5 * found["popularity NDCG@10"]
