import contextlib
import gc
import os
import weakref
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

        interpreter.prepare()

from pure_embed._retrieval.top_k import _repeated
from pure_embed._tables.spec import SPECS
from pure_embed_kernels import devices, gpu_errors
from pure_embed_kernels.call.layout import Layout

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


def _forget_decisions():
    """Calls keep the kernels that they were bound to, and the back end of a device never changes outside tests."""
    for layout in _layouts:
        layout.lookups, layout.updates = [], []
    for spec in list(SPECS._by_key.values()):
        spec.plans.clear()
        spec.caches.pop(_repeated.__wrapped__, None)


_layouts = weakref.WeakSet()
_make_layout = Layout.__init__
Layout.__init__ = lambda self, groups: _layouts.add(self) or _make_layout(self, groups)


@contextlib.contextmanager
def using(back_end):
    """Has CPU tensors run on this back end."""
    with pytest.MonkeyPatch.context() as patch:
        if back_end == "triton":
            pytest.importorskip("triton")
            patch.setitem(devices.BACK_ENDS, "cpu", devices.cuda_kernels)
        if back_end == "reference":
            patch.delitem(devices.BACK_ENDS, "cpu")
        _forget_decisions()
        try:
            yield torch.device("cuda", 0) if back_end == "cuda" else torch.device("cpu")
        finally:
            _forget_decisions()


@pytest.fixture
def switch_to():
    """Changes the back end for the rest of a test."""
    with contextlib.ExitStack() as stack:
        yield lambda back_end: stack.enter_context(using(back_end))


@pytest.fixture(params=["reference", *KERNELS])
def device(request):
    """Runs a test on each back end. Without a GPU, Triton's interpreter runs the CUDA kernels on CPU tensors."""
    with using(request.param) as device:
        yield device


@pytest.fixture(params=KERNELS)
def kernel_device(request):
    with using(request.param) as device:
        yield device


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=needs_gpu)])
def real_device(request):
    return torch.device(request.param)


@pytest.fixture(params=KERNELS[1:])
def triton_device(request):
    with using(request.param) as device:
        yield device


@pytest.fixture(params=[pytest.param("cuda:0", marks=needs_gpu)])
def gpu(request):
    return torch.device(request.param)


@pytest.fixture(autouse=True, scope="module")
def _quick_collections():
    """The compilers keep millions of objects, and each full collection would visit them all."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_report_is_left():
    yield
    gpu_errors.raise_reported(wait=True)


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory, request):
    """One for all the workers of a run."""
    base = tmp_path_factory.getbasetemp()
    return base.parent if hasattr(request.config, "workerinput") else base


@pytest.fixture
def shared_data():
    folder = Path(__file__).parent.parent.parent / "shared" / "data"
    if not folder.exists():
        pytest.skip("the real data is not beside the checkout")
    return folder
