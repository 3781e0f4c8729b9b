"""The SASRec example: reading histories, packing them, and training to the last line."""

import datetime

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import assert_close
from pure_embed.examples import _event_log, _histories, _sasrec, sequences
from test_examples import figures, forms, interrupt_after_a_save, text

EVENTS = [[f"u{i % 10}", f"m{i * 7 % 23}", str(i % 5), str(10**9 + i)] for i in range(50)]
SHUFFLED = EVENTS[:10] + EVENTS[:9:-1]


def day(row):
    return datetime.datetime(2024, 1, 1) + datetime.timedelta(days=int(row[3]) - 10**9)


FILES = forms(["userId", "movieId", "rating", "timestamp"], SHUFFLED) | {
    "user item lines": text([row[:2] for row in EVENTS], " "),
    "those under a title": "Purchases\n" + text([row[:2] for row in EVENTS], "\t"),
    "a header and no time": text([["user", "item"], *(row[:2] for row in EVENTS)]),
    "no header and a time": text(SHUFFLED, "::"),
    "dates": text([["user", "item", "date"], *([*row[:2], f"2024-01-31 09:{row[3][-2:]}"] for row in SHUFFLED)]),
    "nanoseconds": text([[*row[:2], str(10**18 + int(row[3]))] for row in SHUFFLED]),
    "spaces and then a tab": "".join(f"{row[0][1:]} {row[1][1:]}\t1\n" for row in EVENTS),
    "user item 1": text([[*row[:2], "1"] for row in EVENTS], " "),
    "a history a line": text([[f"u{user}", *(row[1] for row in EVENTS[user::10])] for user in range(10)], " "),
    "sessions with a date before a long item": text(
        [[row[0], f"{day(row):%Y-%m-%dT10:51:09.277Z}", str(214536500 + int(row[1][1:])), "0"] for row in SHUFFLED]
    ),
    **{
        f"a header with {user} and {item}": text([[user, item, "x", "Time"], *SHUFFLED])
        for user, item in [("SessionId", "ItemId"), ("visitorid", "artistID"), ("user_id", "parent_asin")]
    },
    **{
        f"dates like {form}": text([["user", "item", "seen"], *([*row[:2], f"{day(row):{form}}"] for row in SHUFFLED)])
        for form in ["%d %B %Y", "%d/%m/%Y", "%m/%d/%y %H:%M", "%d.%m.%Y", "%Y-%m-%d %H:%M:%S UTC", "%Y/%m/%d"]
    },
}
SESSIONS = text(
    [["session_id", "user_id", "item_id", "when"], *([row[0], "NA", row[1], row[3]] for row in SHUFFLED)], ";"
)
WITH_FLAGS = {
    "sessions": (SESSIONS, {"user": "session_id", "time": "WHEN"}),
    "numbers": (text([row[::-1] for row in SHUFFLED]), {"user": "4", "item": "3", "time": "1"}),
    "numbers under a header": (text([[*"abcd"], *SHUFFLED]), {"user": "1", "item": "2", "time": "4"}),
    "names": (text([[*"abcd"], *SHUFFLED]), {"user": "a", "item": "b", "time": "d"}),
    "no time": (text([row[:3] for row in EVENTS]), {"time": "none"}),
}
CASES = {form: (file, {}) for form, file in FILES.items()} | WITH_FLAGS


@pytest.mark.parametrize("form", CASES)
def test_histories_as_people_save_them(tmp_path, form):
    file, flags = CASES[form]
    (tmp_path / "file").write_bytes(file.encode())
    got, numbers = _histories.from_events(_event_log.read(tmp_path / "file", **flags), "file"), {}
    want = [numbers.setdefault(row[1], len(numbers)) for user in range(10) for row in EVENTS[user::10]]
    assert (got.items.tolist(), got.ends.tolist()) == (want, [*range(5, 55, 5)])


BAD_FILES = {
    "no time among three": (text([row[:3] for row in EVENTS]), "line 1: it is not clear which column has the time"),
    "an unknown header": (text([["who", "what"], *(row[:2] for row in EVENTS)]), "line 1: this is neither an event"),
    "a bad time": (text([["user", "item", "x", "time"], *EVENTS, ["a", "b", "c", "soon"]]), "line 52: the time 'soon'"),
    "a local date": (
        text([["user", "item", "date"], ["a", "b", "01/02/24"]]),
        "line 2: in the time '01/02/24', either number may be the month",
    ),
    "no item": (text([*EVENTS, ["u1", "", "1", str(10**9)]]), "line 51: the item is missing"),
    "no user in the first line": (text([["", *EVENTS[0][1:]], *EVENTS]), "line 1: the user is missing"),
    "most users unknown": (SESSIONS.replace("when", "time"), "line 2: the user is 'NA' in 50 lines.*--user"),
    "a column that may be the time": (text([["user", "item", "x", "y"], *EVENTS]), "line 1: the time may be in 'y'"),
    "two that may be": (text([[row[0], row[3], row[3]] for row in EVENTS]), "line 1: it is not clear which column"),
    "days and months mixed": (
        text([["user", "item", "date"], ["a", "b", "13/02/2024"], ["a", "b", "02/13/2024"]]),
        "line 3: the time '02/13/2024' does not start with a day",
    ),
    "only a header": (text([["user", "item", "time"]]), "line 1: no rows"),
    "too few": (text(EVENTS[:30]), "it takes 10 users with 4 items"),
}


@pytest.mark.parametrize("case", BAD_FILES)
def test_a_bad_file_gets_one_line(tmp_path, case):
    (tmp_path / "file").write_text(BAD_FILES[case][0])
    with pytest.raises(SystemExit, match=rf"^error: \S*file.*{BAD_FILES[case][1]}.*$"):
        sequences.main([str(tmp_path / "file")])


def test_histories_of_unlike_lengths_a_line(tmp_path):
    lines = [[str(user), *map(str, range(10**9, 10**9 + user + 4))] for user in range(12)]
    (tmp_path / "file").write_text(text(lines, " "))
    events = _event_log.read(tmp_path / "file")
    assert events.to_numpy().tolist() == [[user, item] for user, *items in lines for item in items]


def test_an_item_that_was_viewed_and_then_bought_can_be_ranked(capsys, tmp_path, monkeypatch):
    monkeypatch.setattr(sequences, "MAX_EPOCHS", 1)
    (tmp_path / "file").write_text(text([[row[0], f"m{i % 8}"] for i, row in enumerate(EVENTS) for _ in range(2)]))
    with torch.compiler.set_stance("force_eager"):
        found = figures(run(capsys, tmp_path / "file"))
    assert found["test HR@10"] == found["popularity HR@10"] == 1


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
    follows = (rows.positions.history.diff() == 0) & real[:, 1:]
    assert {*rows.items.diff()[follows].tolist(), *(-rows.positions.age.diff()[follows]).tolist()} <= {1}


def test_a_history_in_a_packed_row_gives_the_query_that_it_gives_alone():
    data, module, table = counting([4, 3]), _sasrec.SASRec(8, 0).eval(), torch.randn(7, _sasrec.DIM)
    rows = _histories.packed(data, 8, np.random.default_rng(0))
    items, positions = _histories.latest(data._replace(ends=data.ends - 1), 8)
    together = module(table[rows.items], rows.positions)
    assert_close(torch.cat([together[rows.items == last] for last in (2, 5)]), module(table[items], positions)[:, -1])


def run(capsys, *arguments):
    sequences.main(list(map(str, arguments)))
    return capsys.readouterr().out


@pytest.mark.exhaustive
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
