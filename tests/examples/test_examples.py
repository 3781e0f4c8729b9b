"""The two programs, from the file to the last line."""

import gzip
import re
import shutil

import pytest
import torch

import pure_embed as pe
from helpers import ROOT, assert_close, assert_same, run_python
from pure_embed.examples import _click_log, _command_line, _delimited, _ratings_data, clicks, ratings


def figures(text):
    return {name: float(value) for name, value in re.findall(r"^(.+) (\d\.\d{4})$", text, re.MULTILINE)}


@pytest.fixture
def run(capsys):
    def program(example, *arguments):
        example.main(list(map(str, arguments)))
        return capsys.readouterr().out

    return program


@pytest.mark.parametrize(
    ("name", "mean", "bias_only"),
    [("ml-latest-small/ratings.csv", 1.0505, 0.8850), ("movietweetings-10k/ratings.dat", 1.8688, 1.6932)],
)
def test_real_ratings_beat_the_bias_only_model(run, shared_data, name, mean, bias_only):
    found = figures(run(ratings, shared_data / name))
    assert found["global-mean RMSE"] == mean
    assert found["test RMSE"] < bias_only


@pytest.mark.exhaustive
def test_real_ratings_on_a_gpu_give_the_result_of_the_cpu(run, shared_data, gpu):
    path = shared_data / "movietweetings-10k/ratings.dat"
    assert figures(run(ratings, path, "--device", gpu)) == pytest.approx(figures(run(ratings, path)), abs=2e-4)


@pytest.mark.exhaustive
def test_a_wheel_installed_elsewhere_runs_the_main_job_and_needs_no_writable_cache(tmp_path):
    source = shutil.copytree(
        ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build")
    )
    install = run_python("-m", "pip", "install", "-q", "--no-deps", "--target", tmp_path / "site", source)
    assert install.returncode == 0, install.stderr
    # Files where the cache folders would go: unlike permissions, these stop root too.
    for folder in (tmp_path / "site").rglob("__pycache__"):
        shutil.rmtree(folder)
        folder.touch()
    program = (
        "import pure_embed.examples.ratings as r, pure_embed_kernels as k; print(r.__file__, k.__file__); r.main([])"
    )
    positions = {"PYTHONPATH": str(tmp_path / "site"), "XDG_CACHE_HOME": "/dev/null", "NUMBA_CACHE_DIR": ""}
    done = run_python("-P", "-c", program, **positions)
    assert done.stdout.count(str(tmp_path / "site")) == 2, done.stderr
    assert "synthetic" in done.stdout
    assert done.stderr.index("compiling") < done.stderr.index("100%")
    assert re.fullmatch(r"test RMSE 0\.\d{4}", done.stdout.splitlines()[-1])
    assert figures(done.stdout)["test RMSE"] < 0.7 * figures(done.stdout)["global-mean RMSE"]


RATINGS = [[["007", "7", "NA", "é"][i % 4], f"m{i % 7}", str(1 + i % 9 / 2), str(900 + i)] for i in range(40)]
HEADER = ["userId", "movieId", "rating", "timestamp"]


def text(rows, separator=",", end="\n"):
    return "".join(separator.join(row) + end for row in rows)


def forms(header, rows):
    """The same table as people save it."""
    table, blank = [header, *rows], [""] * len(header)
    return {
        "commas": text(table),
        "tabs": text(table, "\t"),
        "semicolons and decimal commas": text(table, ";").replace(".", ","),
        "CRLF and a byte-order mark": "\ufeff" + text(table, end="\r\n"),
        "blank rows": "\n" + text([header, [""], *rows[:5], blank, ["  "], *rows[5:], blank]),
        "a title": "My export\n\n" + text(table),
        "a padded title": text([["Export of 2024", *blank[1:]], blank, *table]),
        "a title with commas": "Export, of rating, 2024\n" + text(table),
        "upper case": text([[name.upper() for name in header], *rows]),
        "another order": text([row[::-1] for row in table]),
        "quotes": text([[f'"{field}"' for field in row] for row in table]),
        "spaces after commas": text(table, ", "),
        "a comma at the end": text(table, end=",\n"),
    }


RATING_FILES = forms(HEADER, RATINGS) | {
    "no header": text(RATINGS),
    "no header and a title": "Ratings\n" + text(RATINGS, "\t"),
    "double colons": text(RATINGS, "::"),
    "spaces": text(RATINGS, "  "),
    "only the rating named": text([["who", "what", "stars", "when"], *RATINGS]),
    "typed names": text([["user_id:token", "item_id:token", "rating:float", "t"], *RATINGS], "\t"),
}


@pytest.mark.parametrize("form", RATING_FILES)
def test_ratings_as_people_save_them(tmp_path, form):
    (tmp_path / "file").write_bytes(RATING_FILES[form].encode())
    number = torch.arange(40)
    assert_same(tuple(_ratings_data.read(tmp_path / "file")), (number % 4, number % 7, 1 + number % 9 / 2))


@pytest.mark.parametrize(
    ("top", "flags"),
    [([], "432"), ([[*"abcd"]], "432"), ([[*"abcd"]], "dcb"), ([["A title"], [*"abcd"]], "d3B")],
    ids=["numbers", "numbers under a header", "names", "both"],
)
def test_flags_name_any_column_of_ratings(tmp_path, top, flags):
    (tmp_path / "file").write_text(text([*top, *(row[::-1] for row in RATINGS)]))
    got = _ratings_data.read(tmp_path / "file", **dict(zip(("user", "item", "rating"), flags, strict=True)))
    number = torch.arange(40)
    assert_same(tuple(got), (number % 4, number % 7, 1 + number % 9 / 2))


CLICKS = [
    [str(10**19 + i), str(i % 2), ["", "-1.5", "3"][i % 3], f"0{i % 5}", ["", "a9f"][i % 4 == 0]] for i in range(40)
]
CLICK_HEADER = ["id", "click", "I1", "site", "app"]
CLICK_FILES = forms(CLICK_HEADER, CLICKS)


@pytest.mark.parametrize("form", CLICK_FILES)
def test_click_logs_as_people_save_them(tmp_path, monkeypatch, form):
    monkeypatch.setattr(_delimited, "_CHUNK_ROWS", 7)
    (tmp_path / "file").write_bytes(CLICK_FILES[form].encode())
    log, number = _click_log.read(tmp_path / "file"), torch.arange(3, 38)
    batches = list(log.batches(3, 38, 10))
    labels, numbers, hashes = map(torch.cat, zip(*batches, strict=True))
    assert (log.categories, [len(batch.clicks) for batch in batches]) == (["app", "site"], [10, 10, 10, 5])
    assert_close(labels, number % 2)
    assert_close(numbers[:, 0], torch.tensor([0, -0.458145, 0.693147])[number % 3])
    for column, group in zip(hashes.T, (number % 4 == 0, number % 5), strict=True):
        assert torch.equal(column == column.unsqueeze(-1), group == group.unsqueeze(-1))


@pytest.mark.parametrize("top", [[], [[*"abcde"]]], ids=["no header", "a header"])
def test_flags_number_the_columns_of_a_click_log(tmp_path, top):
    (tmp_path / "file").write_text(text([*top, *CLICKS]))
    rows = next(_click_log.read(tmp_path / "file", "2", as_numbers=["4"], as_categories=["3"]).chunks())
    assert_close(rows.clicks, torch.arange(40) % 2)
    assert_close(rows.numbers[:, 0], (torch.arange(40) % 5).log1p() / 2)


@pytest.mark.parametrize(
    ("rows", "want"),
    [
        (RATINGS, "by their positions, as there is no header:| user: 1| item: 2| rating: 3| not used: 4"),
        (
            [row[::-1] for row in [HEADER, *RATINGS]],
            "by the header:| user: 4 'userId'| item: 3 'movieId'| rating: 2 'rating'| not used: 1 'timestamp'",
        ),
    ],
    ids=["no header", "a header"],
)
def test_ratings_say_which_column_is_what(tmp_path, rows, want):
    (tmp_path / "file").write_text(text(rows))
    _ratings_data.read(tmp_path / "file", say=(said := []).append)
    assert said == ["columns, " + want.replace("|", "\n "), "  'NA', in 10 lines, is taken as the name of one user"]


@pytest.mark.parametrize(
    ("options", "want"),
    [
        ({}, "numbers: 2 'price'| categories: 3 'shop', 4 'age'"),
        ({"as_numbers": ["AGE"], "as_categories": ["price"]}, "numbers: 4 'age'| categories: 2 'price', 3 'shop'"),
    ],
    ids=["by their values", "as told"],
)
def test_a_click_log_says_which_column_is_what_and_decimals_are_numbers(tmp_path, options, want):
    rows = [[str(i % 2), str(i / 4), f"{i}.0", str(i)] for i in range(9)]
    (tmp_path / "file").write_text(text([["clk", "price", "shop", "age"], *rows]))
    log = _click_log.read(tmp_path / "file", "clk", say=(said := []).append, **options)
    assert said == [f"columns, by the header:| label: 1 'clk'| {want}".replace("|", "\n ")]
    assert next(log.chunks()).numbers.shape == (9, 2)


def changed(header, rows, at, *fields):
    return text([header, *rows[:at], list(fields), *rows[at:]]).encode()


BAD_FILES = {
    "empty": (ratings, b"\n\n", "the file is empty"),
    "two columns": (ratings, b"1,2\n3,4\n", "line 1: expected 3 or more columns"),
    "a word as a rating": (ratings, changed(HEADER, RATINGS, 30, "1", "2", "good", "3"), "line 32: the rating 'good'"),
    "a word in the first row": (ratings, text([["1", "2", "good"], *RATINGS]).encode(), "line 1: the rating 'good'"),
    "an infinite rating": (ratings, changed(HEADER, RATINGS, 0, "1", "2", "inf", "3"), "line 2: the rating 'inf'"),
    "no user": (ratings, changed(HEADER, RATINGS, 3, "", "2", "4", "3"), "line 5: the user is missing in 1 of"),
    "a spare field": (ratings, changed(HEADER, RATINGS, 3, "1", "2", "4", "5", "3"), "line 5: it has more than the 4"),
    "many spare fields": (ratings, changed(HEADER, RATINGS, 3, *"12345678"), "line 5"),
    "two users": (
        ratings,
        text([["user", "item", "rating", "User ID"], *RATINGS]).encode(),
        "line 1: both 'user' and 'User ID'",
    ),
    "unclear header": (
        ratings,
        text([["rating", "a", "b", "c"], *RATINGS]).encode(),
        "line 1: nothing says which column is the user or the item",
    ),
    "no rating": (
        ratings,
        text([["user_id", "item_id", "time", "label"], *RATINGS]).encode(),
        "line 1: no name in the header means rating",
    ),
    "only a header": (ratings, text([HEADER]).encode(), "line 1: no rows"),
    "a date as the item": (ratings, text([["a", "2024-01-31", "3", "4"]] * 30).encode(), "line 1: column 2 has times"),
    "a time as the rating": (ratings, text([["a", "b", "978300760"]] * 30).encode(), "line 1: column 3 has times"),
    "too few": (ratings, text(RATINGS[:5]).encode(), "5 ratings are too few"),
    "UTF-16": (ratings, text(RATINGS).encode("utf-16"), "not UTF-8"),
    "no label": (clicks, text([["a", "b", "c", "d", "e"], *CLICKS]).encode(), "line 2: no header names a label"),
    "two labels": (
        clicks,
        text([["id", "click", "Label", "d", "e"], *CLICKS]).encode(),
        "line 1: both 'click' and 'Label'",
    ),
    "a bad label": (clicks, changed(CLICK_HEADER, CLICKS, 9, "1", "2", "", "", ""), "line 11: the label is '2'"),
    "thousands": (
        clicks,
        (CLICK_FILES["semicolons and decimal commas"] + "1;0;3.000;a;b\n").encode(),
        "line 42: column 3 has '3.000'",
    ),
    "an amount with a unit": (
        clicks,
        b"click,price,site\n1,2.50 kg,a\n0,3.25 kg,b\n",
        "line 2: column 2 has '2.50 kg'",
    ),
    "a bad cell among amounts": (clicks, b"click,price,site\n1,2.5,a\n0,3,b\n0,n/a,b\n", "line 4: column 2 has 'n/a'"),
    "a bad number": (clicks, changed(CLICK_HEADER, CLICKS, 9, "1", "0", "x", "", ""), "line 11: column 3 has 'x'"),
}


@pytest.mark.parametrize("case", BAD_FILES)
def test_a_bad_file_gets_one_line_with_the_cause_and_the_place(run, tmp_path, case):
    example, data, message = BAD_FILES[case]
    (tmp_path / "file").write_bytes(data)
    with pytest.raises(SystemExit, match=rf"^error: \S*file.*{message}.*$"):
        run(example, tmp_path / "file")


@pytest.mark.parametrize("example", [ratings, clicks])
@pytest.mark.parametrize(
    ("name", "message"), [("absent", "No such file"), ("cut.gz", "ended before"), ("", "Is a directory")]
)
def test_a_file_that_cannot_be_read(run, tmp_path, example, name, message):
    (tmp_path / "cut.gz").write_bytes(gzip.compress(text([HEADER, *RATINGS]).encode())[:-20])
    with pytest.raises(SystemExit, match=message):
        run(example, tmp_path / name)


@pytest.fixture
def criteo(tmp_path):
    """10,000 gzipped rows in Criteo's format, with its share of missing values."""
    rows = next(_click_log.synthetic().chunks())
    numbers = [
        [str(int(x) - 1) if torch.rand(()) > 0.21 else "" for x in row]
        for row in (2 * rows.numbers[:, :13]).expm1().tolist()
    ]
    names = [
        [f"{x * 2654435761 % 2**32:08x}" if (x + i) % 9 else "" for i, x in enumerate(row)]
        for row in rows.hashes.tolist()
    ]
    lines = [[str(int(click)), *a, *b] for click, a, b in zip(rows.clicks.tolist(), numbers, names, strict=True)]
    (tmp_path / "log.gz").write_bytes(gzip.compress(text(lines, "\t").encode()))
    return tmp_path / "log.gz"


@pytest.mark.exhaustive
def test_a_short_click_log_learns_from_numbers_far_from_zero(run, tmp_path):
    causes = torch.randn(900, 3)
    labels = (causes @ torch.tensor([2.0, -3.0, 1.5]) + torch.randn(900) > 0).int()
    numbers = causes * torch.tensor([5, 20, 0.1]) + torch.tensor([45, 120, 0.5])
    rows = [
        [str(int(label)), *(f"{each:.4f}" for each in own), "s"] for label, own in zip(labels, numbers, strict=True)
    ]
    (tmp_path / "log.csv").write_text(text([["click", "age", "price", "share", "site"], *rows]))
    assert figures(run(clicks, tmp_path / "log.csv"))["AUC"] > 0.94


def interrupt_after_a_save(monkeypatch):
    def save(*arguments, real=pe.save):
        real(*arguments)
        monkeypatch.setattr(pe, "save", real)
        raise KeyboardInterrupt

    monkeypatch.setattr(pe, "save", save)


@pytest.mark.exhaustive
def test_a_small_click_log_beats_the_base_rate_and_resumes_to_the_same_result(run, criteo, tmp_path, monkeypatch):
    whole = run(clicks, criteo, "--save", tmp_path / "whole")
    assert re.fullmatch(r"test log loss 0\.\d{4}", whole.splitlines()[-1])
    assert figures(whole)["test log loss"] < figures(whole)["base-rate log loss"] - 0.01
    assert figures(whole)["AUC"] > 0.6
    monkeypatch.setattr(clicks, "SAVE_EVERY", 100)
    interrupt_after_a_save(monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        run(clicks, criteo, "--save", tmp_path / "part")
    assert figures(run(clicks, criteo, "--resume", tmp_path / "part", "--save", tmp_path / "part")) == figures(whole)
    assert_same(pe.load(tmp_path / "part")["state"], pe.load(tmp_path / "whole")["state"])


def test_the_hidden_bar_of_a_later_rank_takes_updates(capsys):
    with _command_line.Progress(total=2, disable=True) as bar:
        bar.update(1)
    assert capsys.readouterr().err == ""


def test_keyed_clicks_store_each_value_once_and_resume_only_as_keyed(run, criteo, tmp_path, monkeypatch):
    monkeypatch.setattr(pe, "jit", lambda step: step)  # compiling takes a minute
    monkeypatch.setattr(clicks, "FIRST_CAPACITY", 4)
    whole = figures(run(clicks, criteo, "--keyed", "--save", tmp_path / "whole"))
    assert whole["test log loss"] < whole["base-rate log loss"] - 0.01
    saved = pe.load(tmp_path / "whole")
    values = {
        line.split("\t")[14] for line in gzip.decompress(criteo.read_bytes()).decode().splitlines()[: saved["rows"]]
    }
    assert len(saved["state"].embeddings.keys("c1")) == len(values) > 4
    assert figures(run(clicks, criteo, "--keyed", "--resume", tmp_path / "whole")) == whole
    with pytest.raises(SystemExit, match="was trained with --keyed"):
        run(clicks, criteo, "--resume", tmp_path / "whole")


@pytest.mark.exhaustive
def test_clicks_on_a_gpu_give_the_result_of_the_cpu(run, criteo, gpu):
    assert figures(run(clicks, criteo, "--device", gpu)) == pytest.approx(figures(run(clicks, criteo)), abs=2e-3)


def test_ratings_resume_to_the_same_result(run, tmp_path, monkeypatch):
    monkeypatch.setattr(ratings, "MAX_EPOCHS", 3)
    whole = run(ratings)
    interrupt_after_a_save(monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        run(ratings, "--save", tmp_path / "part")
    assert figures(run(ratings, "--resume", tmp_path / "part")) == figures(whole)
    (tmp_path / "other").write_text(text(RATINGS))
    with pytest.raises(SystemExit, match="trained on other ratings"):
        run(ratings, tmp_path / "other", "--resume", tmp_path / "part")


def test_the_area_under_the_curve_counts_pairs():
    scores, labels = torch.randint(9, (300,)), torch.rand(300) < 0.3
    order = (scores[labels].unsqueeze(-1) - scores[~labels]).sign()
    counts = torch.stack([scores[~labels].bincount(minlength=9), scores[labels].bincount(minlength=9)])
    assert clicks.area_under_curve(counts) == pytest.approx(float((order.double().mean() + 1) / 2))
