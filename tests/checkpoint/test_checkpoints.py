"""Saving and loading."""

import dataclasses
import io
import json
import signal
import types
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_structure

import pure_embed as pe
from helpers import (
    OPTIMIZERS,
    ROOT,
    address,
    assert_close,
    assert_same,
    descend,
    leaves,
    one_table,
    optimizer,
    run_python,
)
from pure_embed._checkpoint import load, replace_file, safetensors_file

IDS = {"f": torch.tensor([0])}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def reloaded(value, path, **options):
    pe.save(value, path)
    return pe.load(path, **options)


def rich_state(device="cpu", lr=0.1):
    """The fixture of format 1 holds this state, and must keep giving its numbers."""
    tables = {
        "user/é": pe.Table(6, 5, dtype=torch.bfloat16, padding_id=-1),
        "item": pe.Table(9, 5, max_norm=0.5, optimizer=pe.adam(lr, schedule=pe.schedules.cosine(9, warmup=2))),
        "still": pe.Table(4, 5, frozen=True, bad_ids="skip", dtype=torch.bfloat16),
        "none": pe.Table(0, 1),
    }
    features = {
        "u": pe.Feature("user/é", pooling="mean"),
        "i": pe.Feature("item"),
        "s": pe.Feature("still", pooling="max"),
    }
    params = {"w": torch.linspace(0, 1, 5), "more": [torch.ones(2, 2, dtype=torch.float16), (torch.tensor(1j),)]}
    dense = pe.dense.init(params, pe.partial_rowwise_adam({"w": 0.1, "more": [0.2, (0.3,)]}))
    return pe.TrainState(pe.init(tables, features, pe.rowwise_adagrad(lr), seed=7), dense).to(device)


def rich_loss(params, rows, _, key):
    pooled = pe.dropout(rows["u"] * rows["i"] + rows["s"], 0.3, key)
    return (pooled @ params["w"]).square().sum() + params["more"][0].float().sum() + params["more"][1][0].abs()


def trained(state, steps):
    batch = pe.Batch(dict.fromkeys("uis", torch.tensor([[0, 1], [3, 3]])) | {"s": torch.tensor([[0, 7], [1, 2]])})
    for _ in range(steps):
        state = pe.make_step(rich_loss, with_key=True)(state, batch.to(state.embeddings.device))[0]
    return state


@pytest.mark.parametrize("mmap", [False, True])
def test_a_resumed_run_is_bit_identical(path, mmap):
    halfway = trained(rich_state(), 2)
    end = trained(halfway, 2)
    loaded = reloaded(halfway, path, mmap=mmap)
    assert tree_structure(loaded) == tree_structure(halfway)
    assert_same(trained(loaded, 2), end)
    assert_same(pe.load(path), halfway)


def test_saving_on_one_device_and_loading_on_another(path, real_device):
    state = trained(rich_state(real_device), 1)
    assert_same(reloaded(state, path), state.to("cpu"))
    assert_same(pe.load(path, device=real_device), state)


def test_format_1_still_loads_whole():
    loaded = pe.load(ROOT / "tests" / "fixtures" / "format_1.safetensors")
    assert tree_structure(loaded["state"]) == tree_structure(rich_state())
    # Its float16 parameter was rounded to nearest, and today's is rounded stochastically.
    for stored, today in zip(leaves(loaded["state"]), leaves(trained(rich_state(), 2)), strict=True):
        assert_same(stored, today, 1e-3 if today.dtype == torch.float16 else 1e-6)
    assert loaded["notes"] == {"epoch": 3, 4: (None, "x", 1.5, 2j)}
    assert loaded["row"].data_ptr() == loaded["state"].embeddings.table("item")[1].data_ptr()
    assert_same(loaded["small"].stored("t"), pe.quantize(one_table([[0, 1, 2, 3]]), 4).stored("t"))


def test_numpy_numbers_as_settings(path):
    table = pe.Table(
        np.int64(3), np.int32(5), max_norm=np.float32(0.5), padding_id=np.int8(-1), scale_grad_by_freq=np.True_
    )
    emb = pe.init({"t": table}, {"f": pe.Feature("t")}, pe.sgd(np.float32(0.5)), seed=np.int64(1))
    assert reloaded(emb, path).tables == {"t": pe.Table(3, 5, max_norm=0.5, padding_id=-1, scale_grad_by_freq=True)}


def test_the_step_and_the_rate_are_saved(path):
    emb, grads = one_table([2], pe.adam(0.1)), {"f": torch.ones(1, 1)}
    emb = reloaded(pe.update(pe.update(emb, IDS, grads), IDS, grads), path)
    assert_close(pe.update(emb, IDS, grads).table("t"), [[1.7]])


@pytest.mark.parametrize("label", OPTIMIZERS)
def test_every_optimizer(path, label):
    emb = descend(one_table(torch.rand(4, 5), optimizer(label)), IDS)
    assert_same(descend(reloaded(emb, path), IDS), descend(emb, IDS))


@pytest.mark.parametrize("mmap", [False, True])
def test_a_sweep_keeps_its_axis(path, mmap):
    sweep = pe.sweep(rich_state, lr=[0.1, 0.2, 0.3])
    loaded = reloaded(sweep, path, mmap=mmap)
    assert_same(loaded.state, sweep.state)
    assert_same(loaded.pick(loaded.state, lr=0.2), rich_state(lr=0.2))


def test_other_programs_can_read_the_tables_by_name(path):
    pe.save(state := rich_state(), path)
    assert_close(safetensors.torch.load_file(path)["0/tables/item/weights"], state.embeddings.table("item"), 0)


def test_neither_saving_nor_loading_makes_a_step_copy(path):
    emb = one_table(torch.rand(9, 5))
    for state in (reloaded(emb, path), emb):
        place = address(state)
        assert address(descend(state, IDS)) == place


def test_a_mapped_state_reads_the_file_and_never_writes_it(path):
    mapped = reloaded(one_table([1, 2]), path, mmap=True)
    before = path.read_bytes()
    assert_close(descend(mapped, IDS).table("t"), [[0], [2]])
    assert not leaves(mapped)[0].untyped_storage().resizable()
    assert path.read_bytes() == before
    pe.save(one_table([5, 5]), path)
    assert_close(mapped.table("t"), [[1], [2]])


def test_users_code_is_asked_for_by_name(path):
    def signed(rows, grad, slots, hyper):
        return rows - hyper["lr"] * grad.sign(), slots

    def halving(step):
        return 0.5**step

    emb = descend(one_table([5], pe.row_optimizer(signed, 1, schedule=halving)), IDS)
    with pytest.raises(ValueError, match=r"'signed', the row rule of table 't'; 'halving', the schedule of table 't'"):
        reloaded(emb, path)
    assert_close(descend(pe.load(path, provide={"signed": signed, "halving": halving}), IDS).table("t"), [[3.5]])


@dataclasses.dataclass(frozen=True)
class Model:
    name: str
    parts: object


class Pair(NamedTuple):
    left: int
    right: int


PLAIN = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5)
NESTS = st.recursive(
    PLAIN,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(PLAIN, inner, max_size=3)
        | st.builds(Model, st.text(max_size=3), inner)
        | st.builds(Pair, inner, inner)
    ),
    max_leaves=8,
)


@settings(max_examples=60)
@given(nest=NESTS)
def test_any_nest_of_plain_values(path, nest):
    assert repr(reloaded(nest, path)) == repr(nest)


@pytest.mark.parametrize(
    ("value", "message"),
    [({"f": print}, r"state\['f'\] is a builtin"), ([torch.eye(2, device="meta")], r"state\[0\] is not")],
)
def test_what_cannot_be_saved_is_named_and_the_old_file_stays(path, value, message):
    pe.save(1, path)
    with pytest.raises(TypeError, match=message):
        pe.save(value, path)
    assert pe.load(path) == 1


def with_header(data, change):
    length = int.from_bytes(data[:8], "little")
    header = json.loads(change(data[8 : 8 + length].decode()))
    del header["__metadata__"]["pure_embed_checksums"]  # as in a file of version 0.1, so that the reader must notice
    header = json.dumps(header).encode()
    return len(header).to_bytes(8, "little") + header + data[8 + length :]


FIRST_COUNT = {
    "empty": (lambda data: b"", "is truncated"),
    "cut in the header": (lambda data: data[:50], "is truncated"),
    "cut in the data": (lambda data: data[:-1], r"is truncated: it has [\d,]+ of its"),
    "text": (lambda data: b"user,item,rating\n1,2,3\n", "not a pure_embed checkpoint"),
    "zip": (lambda data: b"PK\x03\x04" + bytes(60), "not a pure_embed checkpoint"),
    "foreign": (lambda data: safetensors.torch.save({"x": torch.ones(1)}), "from another program"),
    "newer": (lambda data: with_header(data, lambda x: x.replace('format":"1"', 'format":"9"')), "format 9, newer"),
    "other rows": (
        lambda data: with_header(data, lambda x: x.replace('rows\\": 9', 'rows\\": 4000000000')),
        "is damaged",
    ),
    "other shape": (
        lambda data: with_header(data, lambda x: x.replace('shape\\": [2, 2]', 'shape\\": [2000000000, 2]')),
        "is damaged",
    ),
    "lost tensor": (lambda data: with_header(data, lambda x: x.replace("0/seed", "0/sead")), "is damaged.*seed"),
    "changed byte": (
        lambda data: data[:-1] + bytes([data[-1] ^ 1]),
        "is damaged.*tensor .* does not match its checksum",
    ),
    "changed setting": (lambda data: data.replace(b"raise", b"skips"), "its header does not match its checksum"),
    "bad JSON": (lambda data: data[:9] + b"}" + data[10:], "is damaged"),
}


@pytest.mark.parametrize("fault", FIRST_COUNT)
def test_a_bad_file_gets_an_error_that_says_which(path, fault):
    pe.save(rich_state(), path)
    path.write_bytes(FIRST_COUNT[fault][0](path.read_bytes()))
    with pytest.raises(ValueError, match=FIRST_COUNT[fault][1]):
        pe.load(path)


@pytest.mark.parametrize("change", ['offset\\": 4096', 'offset\\": -4', 'offset\\": 1'])
def test_a_view_cannot_reach_outside_its_bytes(path, change):
    pe.save(torch.ones(4), path)
    path.write_bytes(with_header(path.read_bytes(), lambda text: text.replace('offset\\": 0', change)))
    with pytest.raises(ValueError, match="is damaged"):
        pe.load(path)


# A limit on the size of files stands in for a full disk, and by default it also kills the process mid-write.
LIMITED = """
import resource, signal, sys, torch, pure_embed as pe
signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[2]))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
pe.save(torch.ones(1_000_000), sys.argv[1])
"""


def test_the_earlier_checkpoint_survives_a_kill(path):
    pe.save("earlier", path)
    assert run_python("-B", "-c", LIMITED, path, "SIG_DFL").returncode == -signal.SIGXFSZ
    assert pe.load(path) == "earlier"


def test_the_earlier_checkpoint_survives_a_full_disk(path):
    pe.save("earlier", path)
    assert "any earlier checkpoint is intact" in run_python("-B", "-c", LIMITED, path, "SIG_IGN").stderr
    assert (pe.load(path), list(path.parent.iterdir())) == ("earlier", [path])


def stored_by_torch(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def stored_by_us(value, path):
    pe.save(value, path)
    return path.read_bytes()


SECRET = np.float32(1234.5678)


def test_a_result_holds_no_rows_of_an_earlier_one():
    pe.lookup(one_table(torch.full((700, 64), float(SECRET))), {"f": torch.arange(700)})
    rows = pe.lookup(one_table(torch.zeros(550, 64)), {"f": torch.arange(550)})
    assert SECRET.tobytes() not in stored_by_torch(rows)


@pytest.mark.parametrize("columns", [[0], [0, 2]])
def test_the_gaps_of_a_strided_tensor_are_not_stored(path, columns):
    whole = torch.full((9, 4), float(SECRET)).index_fill(1, torch.tensor(columns), 1)
    views = [whole[:, column] for column in columns]
    assert SECRET.tobytes() not in stored_by_us(views, path) + stored_by_torch(pe.freeze(views))
    assert_same(pe.load(path), views)


def test_a_mapped_checkpoint_reserves_no_swap(path):
    pe.save(one_table(torch.ones(9000, 4)), path)
    emb = pe.load(path, mmap=True)
    maps = Path("/proc/self/smaps").read_text().split(str(path))[1:]
    assert {"nr" in text.split("VmFlags:")[1].splitlines()[0].split() for text in maps} == {True}
    assert emb.table("t").all()


_KILLED_WHILE_SAVING = """
import os, signal, sys, torch, pure_embed as pe
os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
pe.save(torch.ones(3), sys.argv[1])
"""


@pytest.mark.parametrize("name", ["run", "a long name [with brackets] " * 3])
def test_a_save_removes_what_a_killed_one_has_left(tmp_path, name):
    assert run_python("-c", _KILLED_WHILE_SAVING, str(tmp_path / name)).returncode == -signal.SIGKILL
    assert [each.suffix for each in tmp_path.iterdir()] == [".partial"]
    pe.save(torch.zeros(3), tmp_path / name)
    assert [each.name for each in tmp_path.iterdir()] == [name]


def test_a_save_leaves_the_partial_file_of_one_that_is_still_running(tmp_path):
    def fill(file):
        pe.save("the second", tmp_path / "run")
        file.write(b"the first")

    replace_file.replace(tmp_path / "run", fill)
    assert (tmp_path / "run").read_bytes() == b"the first"


def test_python_values_that_pass_the_limit_of_a_header_are_saved(tmp_path, monkeypatch):
    monkeypatch.setattr(safetensors_file, "_MAX_HEADER_BYTES", 10_000)
    saved = {"ids": {f"user é {number}": number for number in range(2000)}, "emb": one_table([1.0, 2.0])}
    pe.save(saved, tmp_path / "run")
    loaded = pe.load(tmp_path / "run", mmap=True)
    assert loaded["ids"] == saved["ids"]
    assert_same(loaded["emb"], saved["emb"])


def test_where_a_keyed_table_cannot_be_mapped_it_is_read(tmp_path, monkeypatch):
    pe.save(emb := one_table([1.0, 2.0], keyed=True), tmp_path / "run")
    monkeypatch.setattr(load, "os", types.SimpleNamespace(name="nt"))
    monkeypatch.delattr(safetensors_file.Reader, "map_with_zeros")
    assert_same(pe.load(tmp_path / "run", mmap=True), emb)
