"""Turns LLVM's code into that of this processor, and loads it."""

from __future__ import annotations

import functools
import threading

import llvmlite.binding as llvm
from numba.core.registry import cpu_target

# A target machine makes one piece of code at a time.
_lock = threading.Lock()


def processor() -> tuple[str, str, str]:
    """The system, the processor and the features that code is made for. Numba's settings choose them."""
    return cpu_target.target_context.codegen().magic_tuple()


def _new_target() -> llvm.TargetMachine:
    system, name, features = processor()
    target = llvm.Target.from_triple(system)
    relocation = "static" if target.name.startswith("x86") else "pic"
    return target.create_target_machine(name, features, opt=2, reloc=relocation, codemodel="jitdefault", jit=True)


_target = functools.cache(_new_target)


def new_module(context: llvm.ContextRef, source: str | bytes) -> llvm.ModuleRef:
    """Takes LLVM's text, or its bitcode."""
    module = llvm.parse_assembly(source, context) if isinstance(source, str) else llvm.parse_bitcode(source, context)
    module.triple = _target().triple
    module.data_layout = str(_target().target_data)
    return module


def inline_calls(module: llvm.ModuleRef) -> None:
    """Inlines the functions that ask for it, and moves variables to registers."""
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_always_inliner_pass()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_global_dead_code_eliminate_pass()
    with _lock:
        passes.run(module, llvm.create_pass_builder(_target(), llvm.create_pipeline_tuning_options()))


def optimize(module: llvm.ModuleRef) -> None:
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = True
    options.slp_vectorization = False
    with _lock:
        passes = llvm.create_pass_builder(_target(), options)
        passes.getModulePassManager().run(module, passes)


def object_code(module: llvm.ModuleRef) -> bytes:
    with _lock:
        return _target().emit_object(module)


class MachineCode:
    """Object code in memory, where it stays for as long as this lives."""

    def __init__(self, code: bytes) -> None:
        self.engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _new_target())
        self.engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self.engine.finalize_object()

    def address(self, function: str) -> int:
        return self.engine.get_function_address(function)
