"""One request to a server, by each route that a trained model can take there."""

from __future__ import annotations

import importlib
import importlib.util
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

import torch
from torch import Tensor, nn

import pure_embed as pe

from .measuring import interleaved, show

Server: TypeAlias = Callable[[Tensor, Tensor], object]
_ROWS, _CANDIDATES = 20_000, 50


class Ranker(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.users, self.films = nn.Embedding(_ROWS, 32), nn.Embedding(_ROWS, 32)
        self.layers = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, user: Tensor, film: Tensor) -> Tensor:
        return self.layers(torch.cat([self.users(user), self.films(film)], -1))


class Frozen(nn.Module):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.server = by_apply(folder)

    def forward(self, user: Tensor, film: Tensor) -> object:
        return self.server(user, film)


def request() -> tuple[Tensor, Tensor]:
    return torch.full((_CANDIDATES,), 7), torch.arange(_CANDIDATES)


def by_module(folder: Path) -> Server:
    module = Ranker().eval()
    module.load_state_dict(torch.load(folder / "module.pt"))
    return module


def by_apply(folder: Path) -> Server:
    state, apply = pe.load(folder / "state.safetensors"), pe.convert.functional(Ranker().eval())
    return lambda user, film: apply(state, user, film)


def by_jit(folder: Path) -> Server:
    state, apply = pe.load(folder / "state.safetensors"), pe.jit(pe.convert.functional(Ranker().eval()))
    return lambda user, film: apply(state, user, film)


def by_program(folder: Path) -> Server:
    return torch.export.load(folder / "program.pt2").module()


def by_aot_inductor(folder: Path) -> Server:
    return importlib.import_module("torch._inductor").aoti_load_package(str(folder / "compiled.pt2"))


def by_onnx_runtime(folder: Path) -> Server:
    session = importlib.import_module("onnxruntime").InferenceSession(folder / "model.onnx")
    return lambda user, film: torch.from_numpy(session.run(None, {"user": user.numpy(), "film": film.numpy()})[0])


ROUTES = {
    "the module, from `merge`": by_module,
    "`apply`": by_apply,
    "`pe.jit(apply)`": by_jit,
    "an exported program": by_program,
    "AOTInductor": by_aot_inductor,
    **({"ONNX Runtime": by_onnx_runtime} if importlib.util.find_spec("onnxruntime") else {}),
}


def write_files(folder: Path) -> None:
    module = Ranker().eval()
    state, _ = pe.convert.split(module, pe.adam())
    torch.save(pe.convert.merge(module, state).state_dict(), folder / "module.pt")
    pe.save(pe.freeze(state), folder / "state.safetensors")
    program = torch.export.export(Frozen(folder), request(), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}] * 2)
    torch.export.save(program, folder / "program.pt2")
    inductor = importlib.import_module("torch._inductor")
    inductor.aoti_compile_and_package(program, package_path=str(folder / "compiled.pt2"))
    if "ONNX Runtime" in ROUTES:
        torch.onnx.export(program, f=folder / "model.onnx", verbose=False)


@torch.no_grad()
def seconds_to_an_answer(route: str, folder: Path) -> float:
    start = time.perf_counter()
    ROUTES[route](folder)(*request())
    return time.perf_counter() - start


@torch.no_grad()
def measure(folder: Path) -> list[list[object]]:
    servers, given = {name: route(folder) for name, route in ROUTES.items()}, request()
    answers = [server(*given) for server in servers.values()]
    torch.testing.assert_close(answers, answers[:1] * len(answers))
    rows: list[list[object]] = []
    for name, server in servers.items():
        # Each takes turns only with the module, as ONNX Runtime's threads spin for a while after a call.
        pair = servers["the module, from `merge`"], server
        plain, own = interleaved(dict(enumerate(lambda _, run=run: run(*given) for run in pair)), rounds=1000).values()
        wait = json.loads(subprocess.check_output([sys.executable, "-m", __name__, name, str(folder)]))
        rows.append([name, 1e3 * own, own / plain, wait])
    return rows


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_files(Path(folder))
        columns = ["route", "µs a request", "over the module", "seconds to a first answer"]
        show(f"Scoring {_CANDIDATES} candidates", columns, measure(Path(folder)))


if __name__ == "__main__":
    print(seconds_to_an_answer(sys.argv[1], Path(sys.argv[2])))
