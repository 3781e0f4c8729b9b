"""A function's compiled graphs, and the shortest way into one."""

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

from pure_embed_kernels.guard_interrupts import raise_dropped_interrupt, wrapping_python_guards
from pure_embed_kernels.headroom import with_headroom
from pure_embed_kernels.tracer_private import (
    guarding_every_alias,
    keeping_bytecode,
    mend_guard_of_array,
    noting_where_objects_change,
    side_effects,
    writes_to_an_input,
)

from .._base.marks import static, tracing_for_library
from .backends import Compiler
from .fallback import Fallback, NotCompiled

Graph: TypeAlias = Callable[..., Any]  # takes the function's arguments, and checks no guard

# Each kind of batch and state is a graph. torch stops at 8, which one sweep or evaluation can pass.
_RECOMPILE_LIMIT = 128
# How guards name this library's private modules. So a private folder must start with an underscore.
_OWN_MODULES = ("G['__import_pure_embed_dot__", "G['__import_pure_embed_kernels_dot_")
_TORCH_MODULES = ("G['__import_torch_dot_", "__import__('torch')")
_COMPILED = "__compiled_fn"  # how the tracer's code names a compiled graph
_numbers = itertools.count()


class _Compilation:
    """What the tracer's calls into this module need to know, and what they find. It would reword their errors."""

    refusal: NotCompiled | None = None

    def __init__(self, may_run_twice: bool) -> None:
        self.may_run_twice = may_run_twice


_compilation: contextvars.ContextVar[_Compilation] = contextvars.ContextVar("compilation")


class ObservedCall(NamedTuple):
    result: Any  # of the function
    compiled: object  # what the compiler has made of its graph
    inputs: Sequence[Any]  # of that
    outputs: Sequence[Any]


def observed(graph: Graph, *args: object) -> ObservedCall:
    """Calls what `Graphs.find` has given."""
    seen: list[Any] = [None, (), ()]

    def run(compiled: Graph, *inputs: object) -> Sequence[Any]:
        seen[:] = compiled, inputs, compiled(*inputs)
        return seen[-1]

    scope = graph.__globals__
    watching = {name: functools.partial(run, scope[name]) for name in scope if name.startswith(_COMPILED)}
    result = types.FunctionType(graph.__code__, scope | watching, None, None, graph.__closure__)(*args)
    return ObservedCall(result, *seen)


class Graphs:
    """`torch.compile(function, fullgraph=True)`, without the set-up for compiling that torch makes on every call."""

    def __init__(self, function: Callable[..., object], compiler: Compiler) -> None:
        self.function = function
        self.compiler = compiler
        self.entry = _with_own_code(function)
        self.code = self.entry.__code__
        self.compiled: Callable[..., Any] | None = None
        self.frames: Any = None  # torch's module, once a graph exists and if this torch lets it be entered directly
        self.hides_lengths = True  # of jagged ids, until the function has needed to know one
        self.by_code: dict[int, Graph] = {}
        self.fallback = Fallback()

    def compile_and_run(self, args: tuple[Any, ...], kwargs: dict[str, Any], may_run_twice: bool = False) -> Any:
        """Takes torch's own way in, which compiles if no graph fits. It raises `NotCompiled` if that fails."""
        if self.fallback.is_taken:
            raise NotCompiled("It has failed before.")
        if self.compiled is None:
            options: dict[str, Any] = {"guard_filter_fn": _worth_checking}
            backend = functools.partial(_compile_with, self.compiler)
            self.compiled = torch.compile(self.entry, fullgraph=True, backend=backend, options=options)
        # torch's search for NaN in a backward pass reads values, which a trace does not have.
        untraceable = torch.autograd.set_detect_anomaly(False)
        compilation = _Compilation(may_run_twice)
        tokens: Sequence[contextvars.Token[Any]] = _compilation.set(compilation), tracing_for_library.set(True)
        try:
            with (
                untraceable,
                torch._dynamo.config.patch(_tracer_settings()),
                guarding_every_alias(),
                keeping_bytecode(),
                noting_where_objects_change(),
                wrapping_python_guards(),
            ):
                result = with_headroom(functools.partial(self.compiled, *args, **kwargs))
        except (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit) as error:
            raise compilation.refusal or NotCompiled.of(error) from None
        finally:
            for token in tokens:
                token.var.reset(token)
        self.by_code.clear()  # of any graph that has died
        if self.function is _probed or can_enter_directly():
            self.frames = torch._dynamo.eval_frame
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
        if self.frames is None or self.frames._stance.stance != "default":
            return None
        variables = {"args": args, "kwargs": kwargs, "function": self.function}
        for cached in _graphs_of_code(self.code):
            code = cached.code  # None once an object that the guards name has died
            if code is not None and cached.guard_manager.root.check(variables):
                return self.by_code.get(id(code)) or self._as_function(code)
            raise_dropped_interrupt()
        return None

    def _as_function(self, code: types.CodeType) -> Graph:
        scope = self.entry.__globals__
        named = {name: scope[name] for name in ("__builtins__", *code.co_names) if name in scope}
        for name in [name for name in named if name.startswith(_COMPILED)]:
            # torch's wrapper only stops a tracer, and none is at work.
            named[name] = getattr(named[name], "__wrapped__", named[name])
        graph = self.by_code[id(code)] = types.FunctionType(code, named, None, None, self.entry.__closure__)
        return graph


_graphs_of_code: Any = getattr(torch._C._dynamo.eval_frame, "_debug_get_cache_entry_list", None)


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


@functools.cache
def _tracer_settings() -> dict[str, object]:
    wanted = {
        "recompile_limit": _RECOMPILE_LIMIT,
        "record_runtime_overhead": False,
        "run_gc_after_compile": False,  # which would age what becomes garbage a moment later
        "skip_nnmodule_hook_guards": False,
        "use_numpy_random_stream": True,
    }
    return {name: value for name, value in wanted.items() if hasattr(torch._dynamo.config, name)}


def _worth_checking(guards: Sequence[object]) -> list[bool]:
    """Leaves out the guards that cannot fail, which would be most of those of a small step."""
    for guard in guards:
        mend_guard_of_array(guard)
    needs_autograd = any(
        isinstance(value := getattr(guard, "value", None), torch.Tensor) and value.requires_grad for guard in guards
    )

    def is_needless(name: str, kind: str) -> bool:
        if name.startswith(_OWN_MODULES):  # that our own functions have not been replaced
            return True
        if kind == "DUPLICATE_INPUT":  # that two of torch's own globals are one object
            return any(module in name for module in _TORCH_MODULES)
        if kind == "AUTOGRAD_SAVED_TENSORS_HOOKS":
            return not needs_autograd
        return kind == "FUNCTORCH_STACK_MATCH"  # a graph is entered only outside every transform

    return [not is_needless(getattr(guard, "name", ""), getattr(guard, "guard_type", "")) for guard in guards]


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


def _with_own_code(function: Callable[..., object]) -> types.FunctionType:
    """torch keeps graphs, counts recompiles and learns which sizes vary by code object, which closures share."""

    def entry(*args: object, **kwargs: object) -> Any:
        result = function(*args, **kwargs)
        if is_dynamo_compiling():
            _refuse_lost_side_effects()
        return result

    name = f"jit_{next(_numbers)}"
    return types.FunctionType(entry.__code__.replace(co_name=name), entry.__globals__, name, None, entry.__closure__)
