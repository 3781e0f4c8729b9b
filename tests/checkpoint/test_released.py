"""What each release stored still opens and trains on to its numbers, and programs written for it still run."""

import io
import json
import pickle
import re
import sys
import zipfile

import pytest
import safetensors.torch
import torch

import pure_embed as pe
import released
import released_keyed
import released_modules
from helpers import ROOT, assert_same
from pure_embed._dense.spec import DENSE_SPECS
from pure_embed._tables.spec import SPECS

FIXTURES = ROOT / "tests" / "fixtures"
MODULES = FIXTURES / "1e73fff" / "modules"
OPEN = {
    "checkpoint": lambda folder: pe.load(folder / "checkpoint.safetensors"),
    "torch.save": lambda folder: torch.load(folder / "pickled.pt", weights_only=False),
    "sharded folder": lambda folder: pe.distributed.load(folder / "sharded"),
}
OPEN_DELTAS = {
    "checkpoint": lambda folder: pe.load(folder / "deltas.safetensors"),
    "torch.save": OPEN["torch.save"],
}


@pytest.fixture(params=["449bf03", "5d6a099", "1e73fff"])
def folder(request):
    return FIXTURES / request.param


@pytest.fixture(params=["5d6a099", "1e73fff"])
def keyed(request):
    return FIXTURES / request.param / "keyed"


@pytest.mark.parametrize("kind", OPEN)
def test_a_stored_state_trains_on_to_the_numbers_of_the_release(folder, kind):
    got = released.numbers(released.trained(OPEN[kind](folder)["state"], 3))
    want = safetensors.torch.load_file(folder / "three_steps_later.safetensors")
    torch.testing.assert_close(got, want, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("kind", ["checkpoint", "torch.save"])
def test_other_stored_values_keep_their_classes_and_work(folder, kind):
    stored = OPEN[kind](folder)
    emb, today = stored["state"].embeddings, released.other_values(stored["state"])
    assert {name: type(stored[name]) for name in today} == {name: type(value) for name, value in today.items()}
    assert stored["feature"] == today["feature"]
    ids = today["batch"].ids
    for old_ids in (stored["batch"].ids, stored["packed"]):
        assert_same(pe.lookup(emb, old_ids), pe.lookup(emb, ids))
    assert_same(pe.sparse.update(emb, stored["gradient"]), pe.sparse.update(emb, today["gradient"]), 1e-6)
    assert_same(pe.lookup(stored["frozen"].embeddings, ids), pe.lookup(emb, ids), 1e-6)
    assert_same(stored["frozen"].dense.params, stored["state"].dense.params)
    request = {"f": pe.Jagged(*released.REQUEST)}
    assert_same(pe.lookup(stored["quantized"], request), pe.lookup(today["quantized"], request))


def test_pickled_descriptions_equal_todays(folder):
    stored, today = OPEN["torch.save"](folder), released.only_pickled()
    assert {name: stored[name] for name in today} == today


def test_an_exported_quantized_program_gives_the_answer_of_the_release(folder):
    program = torch.export.load(folder / "server.pt2").module()
    want = safetensors.torch.load_file(folder / "served.safetensors")["answer"]
    torch.testing.assert_close(program(*released.REQUEST), want)


def test_every_released_name_takes_the_arguments_that_it_took(folder):
    signatures = json.loads((folder / "signatures.json").read_text())
    today = released.public_surface()
    assert signatures.keys() - today.keys() == set()
    for name, old in signatures.items():
        # An argument that had to be given may have got a default since.
        required = {each[0] for each in old if each[2] is None}
        today[name] = [[*each[:2], None] if each[0] in required else each for each in today[name]]
        by_position = [each for each in old if each[1].startswith("POSITIONAL")]
        assert today[name][: len(by_position)] == by_position, name
        # The optimizers' `**common` stood for two keywords, which they now list.
        assert [each for each in old if each not in today[name] and each[0] != "common"] == [], name
        assert "common" not in str(old) or {"schedule", "max_gradient"} <= {each[0] for each in today[name]}, name
        assert [each for each in today[name] if each not in old and each[2] is None] == [], name


@pytest.mark.parametrize("kind", ["checkpoint", "torch.save"])
def test_a_stored_keyed_state_grows_and_evicts_on_to_the_numbers_of_the_release(keyed, kind):
    got = released_keyed.with_counts(released_keyed.trained(OPEN[kind](keyed)["state"], 3).embeddings)
    want = safetensors.torch.load_file(keyed / "three_steps_later.safetensors")
    assert min(want["user evicted"], want["item refused"], want["item room"] - 2) > 0
    torch.testing.assert_close(got, want, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("since", ["since a step", "since a state"])
@pytest.mark.parametrize("kind", OPEN_DELTAS)
def test_a_stored_delta_gives_the_later_state_of_the_release_and_its_quantized_copy(keyed, kind, since):
    stored, delta = OPEN[kind](keyed), OPEN_DELTAS[kind](keyed)[since]
    later = pe.patch(stored["state"], delta).embeddings
    assert_same(released_keyed.with_counts(later), safetensors.torch.load_file(keyed / "three_steps_later.safetensors"))
    served = pe.patch(stored["quantized"], delta)
    assert_same(released_keyed.with_counts(served), released_keyed.with_counts(pe.quantize(later, 8)))


def test_a_keyed_folder_from_two_ranks_opens_whole(keyed):
    got = released_keyed.with_counts(OPEN["sharded folder"](keyed)["state"].embeddings)
    assert_same(got, safetensors.torch.load_file(keyed / "sharded.safetensors"))


def test_an_exported_keyed_program_gives_the_answer_of_the_release(keyed):
    program = torch.export.load(keyed / "server.pt2").module()
    want = safetensors.torch.load_file(keyed / "served.safetensors")["answer"]
    torch.testing.assert_close(program(*released_keyed.REQUEST), want)


@pytest.mark.parametrize("kind", OPEN)
def test_a_stored_split_module_trains_on_to_the_numbers_of_the_release(kind):
    _, apply = released_modules.split()
    got = released_modules.numbers(released_modules.trained(OPEN[kind](MODULES)["state"], apply, 3))
    want = safetensors.torch.load_file(MODULES / "three_steps_later.safetensors")
    torch.testing.assert_close(got, want, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("kind", OPEN)
def test_stored_bfloat16_dense_parameters_open_whole_and_train(kind):
    state, (_, apply) = OPEN[kind](MODULES)["bfloat16"], released_modules.split(torch.bfloat16)
    assert_same(released_modules.numbers(state), safetensors.torch.load_file(MODULES / "bfloat16.safetensors"))
    later = released_modules.trained(state, apply, 1)
    assert not torch.equal(later.dense.params["head.0.weight"], state.dense.params["head.0.weight"])


@pytest.mark.parametrize("kind", ["checkpoint", "torch.save"])
def test_a_stored_fit_batch_and_sweep_give_the_results_of_the_release(kind):
    stored = OPEN[kind](MODULES)
    assert [type(stored[name]) for name in ("fit", "batch", "sweep")] == [pe.Fit, pe.Batch, pe.Sweep]
    assert stored["sweep"].points == [{"lr": rate} for rate in released_modules.RATES]
    assert (int(stored["fit"].best.step), stored["fit"].interrupted, len(stored["batch"])) == (4, False, 3)
    want = safetensors.torch.load_file(MODULES / "results.safetensors")
    torch.testing.assert_close(released_modules.results(stored), want, rtol=1e-5, atol=1e-6)


def test_a_checkpoint_opens_after_the_classes_that_it_names_have_moved(monkeypatch):
    for kind in (pe.Fit, pe.Batch, pe.Sweep):
        monkeypatch.delitem(sys.modules, kind.__module__)
    assert type(OPEN["checkpoint"](MODULES)["fit"]) is pe.Fit


@pytest.mark.parametrize("stored", sorted(str(path.parent.relative_to(FIXTURES)) for path in FIXTURES.rglob("*.pt")))
def test_a_pickle_names_no_module_of_the_library_but_one(stored):
    modules = set()

    class Noting(pickle.Unpickler):
        def find_class(self, module, name):
            modules.add(module)
            return super().find_class(module, name)

    values = OPEN["torch.save"](FIXTURES / stored)
    values.pop("warning", None)  # a class, which pickle names by its module
    again = Noting(io.BytesIO(pickle.dumps(values))).load()
    assert {module for module in modules if module.startswith("pure_embed")} == {"pure_embed.pickles"}
    assert list(map(type, again.values())) == list(map(type, values.values()))
    assert_same(again["state"], values["state"])


def contents(path):
    if not zipfile.is_zipfile(path):
        return path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        return b" ".join(name.encode() + archive.read(name) for name in archive.namelist())


def test_no_fixture_holds_a_path_of_the_machine_that_wrote_it():
    files = [path for path in FIXTURES.rglob("*") if path.is_file()]
    telling = re.compile(rb"/(tmp|home|root|work|usr|opt)/|site-packages|\.py\b")
    assert len(files) > 10
    assert [path.name for path in files if telling.search(contents(path))] == []


@pytest.mark.parametrize(
    ("optimizer", "want"),
    [
        (pe.sgd(0.1), ["9a0bade8889701cc33c8", "10019fd89cbe9e1d76bc"]),
        (pe.adam(0.1), ["b4fe24582637a7254f82", "0a34a7d012c716db84cd"]),
        (pe.adagrad(0.1, schedule=pe.schedules.cosine(10)), ["21443239860b7b5189e4", "8a400d016b7da677b38b"]),
    ],
    ids=["sgd", "adam", "scheduled"],
)
def test_states_have_the_keys_by_which_programs_exported_with_1e73fff_name_them(optimizer, want):
    tables = {"a": pe.Table(9, 4), "k": pe.Table(9, 4, keyed=True)}
    emb = pe.init(tables, {name: pe.Feature(name) for name in tables}, optimizer)
    dense = pe.dense.init({"w": torch.ones(2, 2)}, optimizer)
    states = emb, dense, pe.freeze(emb), pe.freeze(dense), pe.quantize(emb, 8)
    served = ["23a728f415e2e8465828", "1ef311006129d4b14433", "7e2b524d04c86e9123fc"]
    assert [state._key.partition("-")[0] for state in states] == want + served


def test_a_program_exported_with_5d6a099_finds_the_spec_of_its_input():
    emb = pe.init({"t": pe.Table(20, 8)}, {"a": pe.Feature("t")}, pe.adagrad(0.1))
    dense = pe.dense.init({"w": torch.ones(8, 2)}, pe.adam(0.1))
    found = (
        SPECS.of_exported_program("fed91e4a01ed683c1905-0"),
        DENSE_SPECS.of_exported_program("a68922fda3341f07dade-0"),
    )
    assert (*found, SPECS.of_exported_program("0" * 20 + "-0")) == (emb._spec, dense._spec, None)


def test_a_checkpoint_of_1e73fff_with_the_result_of_tune_opens():
    tuning = pe.load(MODULES / "tuning.safetensors")
    assert (tuning.point, len(tuning.frame())) == ({"lr": 0.2}, 3)


def test_a_checkpoint_of_449bf03_with_a_plan_opens():
    tables = {"t": pe.Table(20, 8), "u": pe.Table(2000, 8)}
    today = pe.distributed.plan(tables, {"a": pe.Feature("t"), "b": pe.Feature("u")}, pe.adagrad(0.1), ranks=2)
    assert pe.load(FIXTURES / "449bf03" / "plan.safetensors") == today
