"""Has Numba turn a kernel's Python into LLVM IR, without optimizing it or making machine code.

A *driver* is a kernel without the code for rows, so one serves every width and optimizer. Left to itself, Numba would
optimize each helper and make machine code of it, and then do that again inside each of its callers.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import llvmlite.binding as llvm
from llvmlite import ir
from numba.core import cgutils, compiler, types
from numba.core.base import BaseContext
from numba.core.codegen import CodeLibrary
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from ..headroom import with_headroom
from . import machine_code
from .intrinsics import I64, Intrinsic, Typed

Body: TypeAlias = Callable[[int], None]  # a kernel's Python, which takes the address of its arguments
ENTRY = "kernel"


class _Unoptimized(CodeLibrary):
    """Keeps one function's code as Numba has written it, with the libraries of those that it calls."""

    def __init__(self, name: str) -> None:
        super().__init__(cpu_target.target_context.codegen(), name)
        self.text = ""
        self.callees: list[CodeLibrary] = []

    def add_linking_library(self, library: CodeLibrary) -> None:
        self.callees.append(library)

    def add_ir_module(self, ir_module: ir.Module) -> None:
        self.text = cgutils.normalize_ir_text(str(ir_module))

    def get_llvm_str(self) -> str:
        return self.text

    def finalize(self) -> None:
        pass

    def get_function(self, name: str) -> None:
        raise NotImplementedError

    def get_asm_str(self) -> str:
        raise NotImplementedError


@functools.cache
def _lowered(function: Callable[..., object], parameters: tuple[types.Type, ...]) -> compiler.CompileResult:
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.no_rewrites = True
    flags.forceinline = True
    flags.error_model = "numpy"
    contexts = cpu_target.typing_context, cpu_target.target_context
    library = _Unoptimized(function.__name__)
    return compiler.compile_extra(*contexts, function, parameters, None, flags, locals={}, library=library)


def inline(function: Callable[..., object]) -> Intrinsic:
    """Turns `function` into a helper that kernels can call, with positional arguments only."""

    @intrinsic
    def helper(_: object, *arguments: types.Type) -> Typed:
        lowered = _lowered(function, tuple(map(types.unliteral, arguments)))

        def codegen(context: BaseContext, builder: ir.IRBuilder, _: object, packed: Sequence[ir.Value]) -> ir.Value:
            context.add_linking_libs([lowered.library])
            values = cgutils.unpack_tuple(builder, packed[0])
            return context.call_internal(builder, lowered.fndesc, lowered.signature, values)

        return lowered.signature.return_type(types.StarArgTuple.from_types(lowered.signature.args)), codegen

    return helper


def _with_callees(library: CodeLibrary) -> Iterator[CodeLibrary]:
    """Yields a library and all that it calls. A library that Numba has built has linked its callees already."""
    yield library
    if isinstance(library, _Unoptimized):
        for callee in dict.fromkeys(library.callees):
            yield from _with_callees(callee)


@global_compiler_lock
def bitcode_of(body: Body) -> bytes:
    """Returns a module whose function `ENTRY` runs `body`. Its helpers are inlined, and its variables in registers."""
    lowered = with_headroom(functools.partial(_lowered, body, (types.int64,)))
    entry = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), [I64]), ENTRY)
    builder = ir.IRBuilder(entry.append_basic_block())
    cpu_target.target_context.call_internal_no_propagate(builder, lowered.fndesc, lowered.signature, entry.args)
    builder.ret_void()

    module = machine_code.new_module(str(entry.module))
    for library in dict.fromkeys(_with_callees(lowered.library)):
        module.link_in(machine_code.new_module(library.get_llvm_str()))
    hide_all_but_entry(module)
    machine_code.inline_calls(module)
    return module.as_bitcode()


def hide_all_but_entry(module: llvm.ModuleRef) -> None:
    """Gives everything but `ENTRY` internal linkage, so that LLVM drops each function once it has inlined it."""
    for value in (*module.functions, *module.global_variables):
        if value.name != ENTRY and not value.is_declaration:
            value.linkage = llvm.Linkage.internal
