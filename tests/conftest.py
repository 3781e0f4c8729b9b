import contextlib
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import HealthCheck, settings

# Triton reads this when it is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    with contextlib.suppress(ModuleNotFoundError):
        import interpreter

        interpreter.speed_up()

from pure_embed_kernels import back_ends

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

needs_gpu = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU runs these kernels")
KERNELS = ["numba", pytest.param("triton", marks=interpreted), pytest.param("cuda", marks=needs_gpu)]


def exhaustive_when(holds):
    """Marks as exhaustive the cases of a test whose parameters satisfy `holds`."""
    return pytest.mark.exhaustive_when(holds=holds)


def pytest_itemcollected(item):
    for mark in item.iter_markers("exhaustive_when"):
        if mark.kwargs["holds"](SimpleNamespace(**item.callspec.params)):
            item.add_marker("exhaustive")


def _use(back_end, monkeypatch):
    if back_end == "triton":
        pytest.importorskip("triton")
        monkeypatch.setitem(back_ends.BACK_ENDS, "cpu", back_ends.cuda_kernels)
    if back_end == "reference":
        monkeypatch.delitem(back_ends.BACK_ENDS, "cpu")
    return torch.device("cuda", 0) if back_end == "cuda" else torch.device("cpu")


@pytest.fixture(params=["reference", *KERNELS])
def device(request, monkeypatch):
    """Runs a test on each back end. Without a GPU, Triton's interpreter runs the CUDA kernels on CPU tensors."""
    return _use(request.param, monkeypatch)


@pytest.fixture(params=KERNELS)
def kernel_device(request, monkeypatch):
    return _use(request.param, monkeypatch)


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=needs_gpu)])
def real_device(request):
    return torch.device(request.param)


@pytest.fixture(params=KERNELS[1:])
def triton_device(request, monkeypatch):
    return _use(request.param, monkeypatch)


@pytest.fixture(params=[pytest.param("cuda:0", marks=needs_gpu)])
def gpu(request):
    return torch.device(request.param)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def shared_data():
    folder = Path(__file__).parent.parent.parent / "shared" / "data"
    if not folder.exists():
        pytest.skip("the real data is not beside the checkout")
    return folder
