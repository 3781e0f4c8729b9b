"""Keeps a function's compiled graphs, and enters the one whose guards pass without torch's wrappers."""

from __future__ import annotations

import contextvars
import functools
import itertools
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.compiler import is_dynamo_compiling
from torch.fx import GraphModule

from pure_embed_kernels.headroom import with_headroom
from pure_embed_kernels.private_torch.compiled_code import (
    code_whose_guards_pass,
    is_from_the_tracer,
    tracer_settings,
    worth_checking,
)
from pure_embed_kernels.private_torch.guard_interrupts import wrapping_python_guards
from pure_embed_kernels.private_torch.tracer import (
    guarding_every_alias,
    keeping_bytecode,
    recording_mutation_stacks,
    side_effects,
    writes_to_an_input,
)

from .._base.pytrees import PyTree
from .._base.tracing import static, tracing_for_library
from .backends import Compiler
from .eager_fallback import Fallback, NotCompiled

Graph: TypeAlias = Callable[..., Any]  # takes the function's arguments, and checks no guard

_COMPILED_PREFIX = "__compiled_fn"  # how the tracer's code names a compiled graph
_entry_numbers = itertools.count()


class _Compilation:
    """Carries facts to and from `_refuse_lost_side_effects`, whose error the tracer would reword."""

    refusal: NotCompiled | None = None

    def __init__(self, may_run_twice: bool) -> None:
        self.may_run_twice = may_run_twice


_compilation: contextvars.ContextVar[_Compilation] = contextvars.ContextVar("compilation")


class ObservedCall(NamedTuple):
    """One call of a function, with what went into and came out of its compiled graph."""

    result: PyTree  # what the function has returned
    compiled: object  # what the compiler has made of the graph
    inputs: Sequence[Any]
    outputs: Sequence[Any]


def observed(graph: Graph, *args: object) -> ObservedCall:
    """Calls a result of `Graphs.find`, and records the call of the compiled graph inside it."""
    seen: list[Any] = [None, (), ()]

    def run(compiled: Graph, *inputs: object) -> Sequence[Any]:
        seen[:] = compiled, inputs, compiled(*inputs)
        return seen[-1]

    scope = graph.__globals__
    recorders = {name: functools.partial(run, scope[name]) for name in scope if name.startswith(_COMPILED_PREFIX)}
    result = types.FunctionType(graph.__code__, scope | recorders, None, None, graph.__closure__)(*args)
    return ObservedCall(result, *seen)


class Graphs:
    """`torch.compile(function, fullgraph=True)`, without the set-up for compiling that torch makes on every call."""

    def __init__(self, function: Callable[..., object], compiler: Compiler) -> None:
        self.function = function
        self.compiler = compiler
        self.entry = _with_new_code_object(function)
        self.code = self.entry.__code__
        self.compiled: Callable[..., Any] | None = None
        self.is_entered_directly = False  # true once a graph exists and if this torch lets it be entered directly
        self.hides_lengths = True  # the lengths of jagged ids are hidden until the function has needed one
        self.by_code: dict[int, Graph] = {}
        self.fallback = Fallback()

    def compile_and_run(self, args: tuple[Any, ...], kwargs: dict[str, Any], may_run_twice: bool = False) -> Any:
        """Calls through `torch.compile`, which compiles if no graph fits. It raises `NotCompiled` if that fails."""
        if self.fallback.is_taken:
            raise NotCompiled("It has failed before.")
        if self.compiled is None:
            options: dict[str, Any] = {"guard_filter_fn": worth_checking}
            backend = functools.partial(_compile_with, self.compiler)
            self.compiled = torch.compile(self.entry, fullgraph=True, backend=backend, options=options)
        # torch's search for NaN in a backward pass reads values, which a trace does not have.
        no_anomaly_detection = torch.autograd.set_detect_anomaly(False)
        compilation = _Compilation(may_run_twice)
        tokens: Sequence[contextvars.Token[Any]] = _compilation.set(compilation), tracing_for_library.set(True)
        try:
            with (
                no_anomaly_detection,
                tracer_settings(),
                guarding_every_alias(),
                keeping_bytecode(),
                recording_mutation_stacks(),
                wrapping_python_guards(),
            ):
                result = with_headroom(functools.partial(self.compiled, *args, **kwargs))
        except Exception as error:
            if not is_from_the_tracer(error):
                raise
            raise compilation.refusal or NotCompiled.of(error) from None
        finally:
            for token in tokens:
                token.var.reset(token)
        self.by_code.clear()  # some of its graphs may have died
        self.is_entered_directly = self.function is _probed or can_enter_directly()
        return result

    def __call__(self, *args: object) -> Any:
        graph = self.find(args, {})
        if graph is not None:
            return graph(*args)
        try:
            return self.compile_and_run(args, {})
        except NotCompiled as failure:
            eager = self.fallback.eager(self.function, failure)
        return eager(*args)

    def find(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Graph | None:
        """Returns a graph whose guards pass, if there is one."""
        if not self.is_entered_directly:
            return None
        code = code_whose_guards_pass(self.code, {"args": args, "kwargs": kwargs, "function": self.function})
        if code is None:
            return None
        return self.by_code.get(id(code)) or self._as_function(code)

    def _as_function(self, code: types.CodeType) -> Graph:
        scope = self.entry.__globals__
        named = {name: scope[name] for name in ("__builtins__", *code.co_names) if name in scope}
        for name in [name for name in named if name.startswith(_COMPILED_PREFIX)]:
            # torch's wrapper only disables the tracer, which is not running when a graph is entered directly.
            named[name] = getattr(named[name], "__wrapped__", named[name])
        graph = self.by_code[id(code)] = types.FunctionType(code, named, None, None, self.entry.__closure__)
        return graph


def _compile_with(compiler: Compiler, module: GraphModule, examples: Sequence[object], **_options: object) -> Graph:
    return compiler(module, examples)


@functools.cache
def can_enter_directly() -> bool:
    """Tries `Graphs.find`, which uses the insides of torch's compiler, on a function whose answers are known."""
    try:
        with torch.compiler.set_stance("default"):
            probe = Graphs(_probed, compiler=lambda graph, _: graph.forward)
            one = torch.ones(1, device="cpu")
            probe.compile_and_run((one,), {"sign": "+"})
            graph = probe.find((one,), {"sign": "+"})
            if graph is None or probe.find((one,), {"sign": "-"}) or probe.find((one.double(),), {"sign": "+"}):
                return False
            return graph(one, sign="+") == (2, True)
    except Exception:  # any failure means that those insides have changed
        return False


def _probed(x: torch.Tensor, sign: str) -> tuple[torch.Tensor, bool]:
    return x + 1 if sign == "+" else x - 1, torch.compiler.is_compiling()


@static
def _refuse_lost_side_effects() -> None:
    compilation = _compilation.get()
    if compilation.may_run_twice and writes_to_an_input():
        compilation.refusal = NotCompiled("It changes a tensor in place, and would do so twice if a table had to grow.")
    for effect in side_effects():
        if not effect.is_repeated:
            compilation.refusal = NotCompiled(f"It changes {effect.changed}, which it has not made.", effect.stack)
    if compilation.refusal is not None:
        raise compilation.refusal


def _with_new_code_object(function: Callable[..., object]) -> types.FunctionType:
    """Wraps a function in a new code object.

    torch keeps graphs, counts recompiles and learns which sizes vary for each code object, and closures share theirs.
    """

    def entry(*args: object, **kwargs: object) -> object:
        result = function(*args, **kwargs)
        if is_dynamo_compiling():
            _refuse_lost_side_effects()
        return result

    name = f"jit_{next(_entry_numbers)}"
    return types.FunctionType(entry.__code__.replace(co_name=name), entry.__globals__, name, None, entry.__closure__)
