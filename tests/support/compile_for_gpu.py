"""Compiles every Triton kernel that real calls would launch, without a GPU, and prints a JSON line for each.

It is a program of its own because the interpreter, which the other tests use, cannot be switched off once loaded.
"""

import json
import linecache
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

import pure_embed as pe
from helpers import POOLINGS, optimizer, random_bags
from pure_embed_kernels import devices

TARGET = GPUTarget("cuda", int(sys.argv[1]), 32)
SOURCES = Path(devices.__file__).with_name("cuda")
BACK_END = make_backend(TARGET)
case, seen = "", set()


def row_access_bytes(ptx):
    """The sizes of the loads and stores that come from lines of the source which address columns."""
    files = dict(re.findall(r'\.file\s+(\d+) "(.*?)"', ptx))
    sizes, text = set(), ""
    for line in ptx.splitlines():
        if place := re.search(r"\.loc\s+(\d+) (\d+)", line):
            # Cached PTX may name the files of another checkout.
            source, number = str(SOURCES / Path(files[place[1]]).name), int(place[2])
            text = linecache.getline(source, number).strip()
            if text.endswith("("):  # Newer Tritons name the first line of a call that has been wrapped.
                text += linecache.getline(source, number + 1).strip()
        # The sum of a hot row's block is stored once for 64 gradients, so its width does not matter.
        is_of_a_row = "+ column" in text and "tl.store(aligned_pointer_to(block_sums" not in text
        if (access := re.search(r"(?:ld|st)\.global(?:\.v(\d))?\.b(\d+)", line)) and is_of_a_row:
            sizes.add(int(access[1] or 1) * int(access[2]) // 8)
    return sizes


def compile_only(kernel, *args, grid, warmup, **options):
    """What `JITFunction.run` does, short of the launch, with the most registers that a launcher allows."""
    options["maxnreg"] = min(255, 2048 // options["num_warps"])
    bound, specialization, chosen = create_function_from_signature(kernel.signature, kernel.params, BACK_END)(
        *args, **options
    )
    chosen, signature, constants, attributes = kernel._pack_args(BACK_END, options, bound, specialization, chosen)
    compiled = triton.compile(
        ASTSource(kernel, signature, constants, attributes), target=TARGET, options=chosen.__dict__
    )
    if compiled.hash in seen:
        return
    seen.add(compiled.hash)
    ptx = compiled.asm["ptx"]
    with tempfile.NamedTemporaryFile("w", suffix=".ptx") as file:
        file.write(ptx)
        file.flush()
        architecture = re.search(r"\.target (\w+)", ptx)[1]
        command = [get_ptxas(TARGET.arch).path, "-v", f"--gpu-name={architecture}", file.name, "-o", "/dev/null"]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    facts = {
        "case": case,
        "kernel": kernel.__name__,
        "spilled": sum(map(int, re.findall(r"(\d+) bytes spill", report))),
        "row_access_bytes": sorted(row_access_bytes(ptx)),
        "flushes": len(re.findall(r"\.ftz\S*\.f32", ptx)),  # float64's logarithm flushes only numbers near 1
        "float_atomics": len(re.findall(r"(?:atom|red)\.\S*\.f(?:16|32|64)", ptx)),
    }
    print(json.dumps(facts), flush=True)


def run(name, label, dim, dtype, poolings, length, **options):
    global case
    case = name
    features = {str(pooling): pe.Feature("t", pooling=pooling) for pooling in poolings}
    emb = pe.init({"t": pe.Table(10_000, dim, dtype=dtype, **options)}, features, optimizer(label))
    ids = {each: random_bags(100, 256, 2 * length, weighted=each == "mean") for each in features}
    grads = pe.lookup(emb, ids)
    if options:
        pe.sparse.norm(emb, pe.sparse.gradient(emb, ids, grads))
    # Last, because no kernel runs to fill the log that `emb` then depends on.
    pe.update(emb, ids, grads, where=torch.tensor(True) if options else None)


torch.manual_seed(0)  # the number of ids decides which kernels are launched
triton.JITFunction.run = compile_only
devices.BACK_ENDS["cpu"] = devices.cuda_kernels
run("default", "rowwise", 128, torch.float32, ["sum"], 20)
run("narrow", "adam", 16, torch.float32, ["sum"], 1)
run("half", "partial-lamb", 64, torch.bfloat16, ["mean"], 20)
case = "joined"
emb = pe.init({"t": pe.Table(100, 24)}, {"f": pe.Feature("t"), "g": pe.Feature("t")}, pe.sgd())
ids = pe.Columns(["f", "g"], torch.zeros(64, 2, dtype=torch.int64))
pe.update(emb, ids, pe.lookup(emb, ids, joined=True))
run("everything", "rowwise-global", 5, torch.float64, POOLINGS, 4, max_norm=1.0)
run("keyed", "adam", 32, torch.float32, ["sum"], 4, keyed=True)
run("keyed", "rowwise", 128, torch.bfloat16, ["sum"], 4, keyed=True, when_full="evict")
for bits in (8, 4):
    case = "quantized"
    frozen = pe.quantize(pe.init({"t": pe.Table(0, 64)}, {"f": pe.Feature("t")}, pe.sgd()), bits)
    pe.lookup(frozen, {"f": torch.zeros(64, 20, dtype=torch.int64)})
run("wide", "counter", 1000, torch.float16, ["sum", "max"], 4)
