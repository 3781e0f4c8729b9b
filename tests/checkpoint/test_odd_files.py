"""Files and caches that are damaged, full, shared or oddly named."""

import errno
import os
import resource
import stat

import pytest

import pure_embed as pe
from helpers import assert_same, one_table, run_python


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o400], ids=oct)
def test_saving_over_a_file_keeps_its_mode(tmp_path, mode):
    (tmp_path / "file").touch()
    (tmp_path / "file").chmod(mode)
    pe.save(1, tmp_path / "file")
    assert stat.S_IMODE((tmp_path / "file").stat().st_mode) == mode


@pytest.mark.parametrize("call", [lambda path: pe.save(1, path), pe.load], ids=["save", "load"])
def test_a_pipe_is_refused_and_stays_a_pipe(tmp_path, call):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="pipe, which is a pipe"):
        call(tmp_path / "pipe")
    assert [path.is_fifo() for path in tmp_path.iterdir()] == [True]


@pytest.mark.parametrize("name", ["漢" * 80, "x" * 255, "😀" * 63, "-a b\n*?", os.fsdecode(b"\xff\xfe")], ids=range(5))
@pytest.mark.parametrize("mmap", [False, True])
def test_any_name_that_the_system_takes(tmp_path, name, mmap):
    pe.save(one_table([1, 2]), tmp_path / name)
    assert_same(pe.load(tmp_path / name, mmap=mmap), one_table([1, 2]))
    assert os.listdir(tmp_path) == [name]


@pytest.mark.parametrize(("name", "number"), [("x" * 256, errno.ENAMETOOLONG), ("file/x", errno.ENOTDIR)], ids=range(2))
def test_a_name_that_it_does_not_take(tmp_path, name, number):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="Saving failed") as error:
        pe.save(1, tmp_path / name)
    assert (error.value.errno, os.listdir(tmp_path)) == (number, ["file"])


@pytest.fixture
def room_for():
    """Limits the size of files, which fails a write as a full disk does."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def limited(size, call):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
        try:
            call()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    return limited


@pytest.mark.parametrize(
    "too_large", [one_table([1] * 99_999), [one_table([1]), "x" * 200_000]], ids=["table", "index"]
)
def test_a_sharded_save_with_no_room_names_the_cause_and_cleans_up(tmp_path, room_for, too_large):
    pe.distributed.save(one_table([7]), tmp_path)
    before = sorted(os.listdir(tmp_path))
    with pytest.raises(OSError, match="File too large"):
        room_for(100_000, lambda: pe.distributed.save(too_large, tmp_path))
    assert sorted(os.listdir(tmp_path)) == before
    assert_same(pe.distributed.load(tmp_path), one_table([7]))


LOOK_UP = """
import sys, torch, pure_embed as pe
from helpers import one_table
from pure_embed_kernels.cpu.launch import Kernel
compile = Kernel._compile
Kernel._compile = lambda *arguments: print("compiled") or compile(*arguments)
emb = one_table([2, 3], dtype=getattr(torch, sys.argv[1]))
print(pe.lookup(emb, pe.Columns(["f"], torch.tensor([[1]])))["f"].item())
"""


def look_up(folder, dtype="float32", **environment):
    run = run_python("-c", LOOK_UP, dtype, NUMBA_CACHE_DIR=str(folder), **environment)
    return run.stdout.split() or run.stderr


def flipped(data):
    return data[: len(data) // 2] + bytes([data[len(data) // 2] ^ 1]) + data[len(data) // 2 + 1 :]


@pytest.mark.exhaustive
def test_the_cache_of_kernels_is_hit_mends_itself_and_keeps_processors_apart(tmp_path):
    assert look_up(tmp_path) == ["compiled", "3.0"]
    for file in tmp_path.rglob("*.nbc"):
        file.write_bytes(flipped(file.read_bytes()))
    assert look_up(tmp_path) == ["compiled", "3.0"]
    assert look_up(tmp_path, NUMBA_CPU_NAME="generic") == ["compiled", "3.0"]
    assert look_up(tmp_path) == ["3.0"]


@pytest.mark.parametrize("size", [0, 20, 5000])
def test_a_cut_cache_file_is_not_loaded(tmp_path, size):
    from pure_embed_kernels.cpu import cache

    path, payload = tmp_path / "kernel.nbc", bytes(range(256)) * 20
    path.write_bytes((cache._digest(path, payload) + payload)[:size])
    assert cache._read(path) is None


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="other processors all convert float16")
def test_float16_on_a_generic_processor_raises_and_does_not_abort(tmp_path):
    run = run_python("-c", LOOK_UP, "float16", NUMBA_CACHE_DIR=str(tmp_path), NUMBA_CPU_NAME="generic")
    assert (run.returncode, "need the F16C instructions" in run.stderr) == (1, True)


@pytest.mark.parametrize("save", [pe.save, pe.distributed.save], ids=["a file", "a folder"])
def test_all_that_a_save_has_made_or_renamed_is_synced(tmp_path, monkeypatch, save):
    synced = set()
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino))
    save(one_table([1]), tmp_path / "saved")
    assert {path.stat().st_ino for path in (tmp_path, *tmp_path.rglob("*"))} <= synced
