"""Optimizes LLVM IR, turns it into machine code for this processor, and loads that."""

from __future__ import annotations

import functools

import llvmlite.binding as llvm
from numba.core.registry import cpu_target


def processor() -> tuple[str, str, str]:
    """Returns the target triple, the processor's name and its features. Numba's settings choose them."""
    return cpu_target.target_context.codegen().magic_tuple()


def _new_target() -> llvm.TargetMachine:
    system, name, features = processor()
    target = llvm.Target.from_triple(system)
    relocation = "static" if target.name.startswith("x86") else "pic"
    return target.create_target_machine(name, features, opt=2, reloc=relocation, codemodel="jitdefault", jit=True)


_target = functools.cache(_new_target)


def new_module(source: str | bytes) -> llvm.ModuleRef:
    """Returns a module for this processor, from LLVM IR as text or as bitcode."""
    module = llvm.parse_assembly(source) if isinstance(source, str) else llvm.parse_bitcode(source)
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
    passes.run(module, _pass_builder())


def simplify(module: llvm.ModuleRef) -> None:
    """Runs a few quick passes, for code that is already vectorized and mainly needs its variables in registers."""
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.run(module, _pass_builder())


def optimize(module: llvm.ModuleRef) -> None:
    builder = _pass_builder()
    builder.getModulePassManager().run(module, builder)


def _pass_builder() -> llvm.PassBuilder:
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = True
    options.slp_vectorization = False
    return llvm.create_pass_builder(_target(), options)


def object_code(module: llvm.ModuleRef) -> bytes:
    return _target().emit_object(module)


class MachineCode:
    """Object code that is loaded into memory, where it stays for as long as this object lives."""

    def __init__(self, code: bytes) -> None:
        self.engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _new_target())
        self.engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self.engine.finalize_object()

    def address(self, function: str) -> int:
        return self.engine.get_function_address(function)
