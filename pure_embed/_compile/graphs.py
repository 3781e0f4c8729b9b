"""A function's compiled graphs, and the shortest way into one."""

from __future__ import annotations

import contextvars
import functools
import inspect
import itertools
import operator
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch.compiler import is_dynamo_compiling

from pure_embed_kernels.back_ends import BACK_ENDS
from pure_embed_kernels.torch_private import any_requires_grad
from pure_embed_kernels.tracer_private import (
    guarding_every_alias,
    mend_guard_of_array,
    side_effects,
    writes_to_an_input,
)

from .._base.marks import OPAQUE_NAMES, static
from .._tables.plan import revision
from .fallback import Fallback, NotCompiled

Graph: TypeAlias = Callable[..., Any]  # takes the function's arguments, and checks no guard

# Each kind of batch and state is a graph. torch stops at 8, which one sweep or evaluation can pass.
_RECOMPILE_LIMIT = 128
# How guards name this library's private modules. So a private folder must start with an underscore.
_OWN_MODULES = ("G['__import_pure_embed_dot__", "G['__import_pure_embed_kernels_dot_")
_TORCH_MODULES = ("G['__import_torch_dot_", "__import__('torch')")
# What torch puts round Inductor's code if the graph needs nothing but to run without gradients.
_PLAIN_WRAPPERS = {"_fn", "forward", "SerializableCompiledFunction", "runtime_wrapper", "CompiledFxGraph"}
_NAMES_IN_A_PLAIN_WRAPPER = frozenset(
    ("torch", "is_grad_enabled", "_C", "_set_grad_enabled", "isinstance", "tuple", "list", "len", "AssertionError")
) | {"_mark_dynamic_", "_replay_aliases_"}
_UTILITIES = "__import_torch_dot__dynamo_dot_utils"
_STREAM_NOTES = "__import_torch_dot__dynamo_dot_graph_bytecode_inputs"
_READERS_OF_STREAM_NOTES = frozenset(("get_external_object_by_index", "streams", "higher_order"))
_numbers = itertools.count()


class _Compilation:
    """What the tracer's calls into this module need to know, and what they find. It would reword their errors."""

    refusal: NotCompiled | None = None

    def __init__(self, may_run_twice: bool) -> None:
        self.may_run_twice = may_run_twice


_compilation: contextvars.ContextVar[_Compilation] = contextvars.ContextVar("compilation")


class Graphs:
    """`torch.compile(function, fullgraph=True)`, without the set-up for compiling that torch makes on every call."""

    def __init__(self, function: Callable[..., object], backend: str | Callable[..., object] = "inductor") -> None:
        self.function = function
        self.backend = backend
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
            options: dict[str, Any] = _options() if self.backend == "inductor" else {"guard_filter_fn": _worth_checking}
            self.compiled = torch.compile(self.entry, fullgraph=True, backend=self.backend, options=options)
        # torch's search for NaN in a backward pass reads values, which a trace does not have.
        untraceable = torch.autograd.set_detect_anomaly(False)
        compilation = _Compilation(may_run_twice)
        token = _compilation.set(compilation)
        try:
            with untraceable, torch._dynamo.config.patch(_tracer_settings()), guarding_every_alias():
                result = self.compiled(*args, **kwargs)
        except (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit) as error:
            raise compilation.refusal or NotCompiled.of(error) from None
        finally:
            _compilation.reset(token)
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
        return None

    def _as_function(self, code: types.CodeType) -> Graph:
        scope = self.entry.__globals__
        named = {name: scope[name] for name in ("__builtins__", *code.co_names) if name in scope}
        for name in [name for name in named if name.startswith("__compiled_fn")]:
            named |= _unwrapped(name, named)
        graph = self.by_code[id(code)] = types.FunctionType(code, named, None, None, self.entry.__closure__)
        return graph


_graphs_of_code: Any = getattr(torch._C._dynamo.eval_frame, "_debug_get_cache_entry_list", None)


def _unwrapped(name: str, scope: dict[str, Any]) -> dict[str, Any]:
    """Returns globals that pass torch's wrappers by where they would do nothing. They are a third of a small step."""
    compiled = scope[name]
    layers: list[Any] = [compiled]
    while hasattr(layers[-1], "__wrapped__"):
        layers.append(layers[-1].__wrapped__)
    names = [each.__code__.co_name if inspect.isfunction(each) else type(each).__name__ for each in layers]
    if not {"forward", "runtime_wrapper"} <= set(names) <= _PLAIN_WRAPPERS:
        return {}
    parameters = inspect.getclosurevars(layers[names.index("forward")]).nonlocals.get("params_buffers_flat")
    wrapper = inspect.getclosurevars(layers[names.index("runtime_wrapper")]).nonlocals.get("_codegen_runtime_wrapper")
    inductor_code = getattr(layers[-1], "current_callable", None)
    if parameters != [] or wrapper is None or inductor_code is None:
        return {}
    if not _NAMES_IN_A_PLAIN_WRAPPER.issuperset(wrapper.__code__.co_names):
        return {}
    replay_aliases = wrapper.__globals__.get("_replay_aliases_")
    pick = None if replay_aliases is None else _as_choice(replay_aliases)
    if replay_aliases is not None and pick is None:
        return {}

    is_untracked = False  # which the guards keep as it is

    def run(*inputs: object) -> object:
        nonlocal is_untracked
        if not is_untracked:
            if any_requires_grad(*inputs):  # then the wrappers must turn grad mode off
                return compiled(*inputs)
            is_untracked = True
        results = inductor_code([*inputs])
        return results if pick is None else pick((*results, *reversed(inputs)))

    return {name: run} | _without_stream_notes(scope, inductor_code)


def _as_choice(replay_aliases: Callable[..., list[int]]) -> Callable[[Sequence[object]], object] | None:
    """torch replaces results that alias inputs. If it only chooses among the two, this returns that choice."""
    try:
        places = replay_aliases(range(-1, -sys.maxsize, -1), range(sys.maxsize))
    except (AttributeError, TypeError):  # it has begun to make a view
        return None
    return operator.itemgetter(*places) if len(places) > 1 else None


def _without_stream_notes(scope: dict[str, Any], inductor_code: object) -> dict[str, Any]:
    """On a GPU, torch notes the current stream before each call, which only a graph that switches streams reads."""
    code = getattr(inductor_code, "__func__", inductor_code)
    if _STREAM_NOTES not in scope or not inspect.isfunction(code):
        return {}
    if not _READERS_OF_STREAM_NOTES.isdisjoint((*code.__code__.co_names, *code.__globals__)):
        return {}
    utilities = types.SimpleNamespace(**vars(scope[_UTILITIES]) | {"get_current_stream": id})
    return {_UTILITIES: utilities, _STREAM_NOTES: types.SimpleNamespace(store_user_object_weakrefs=lambda *_: None)}


@functools.cache
def can_enter_directly() -> bool:
    """Tries `Graphs.find`, which uses the insides of torch's compiler, on a function whose answers are known."""
    try:
        with torch.compiler.set_stance("default"):
            probe = Graphs(_probed, backend=lambda graph, _: graph.forward)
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
        "skip_nnmodule_hook_guards": False,
        "use_numpy_random_stream": True,
    }
    return {name: value for name, value in wanted.items() if hasattr(torch._dynamo.config, name)}


def _options() -> dict[str, Any]:
    from torch._inductor import config, list_options

    from .joining import JoinLookups

    # torch's disk cache would stop at our functions in a graph. Beyond their arguments they depend on our source
    # alone: a spec's key covers its description, and none calls a user's function.
    wanted = {
        # The guards have checked the sizes, and our operators keep the alignment that their fakes promise.
        "size_asserts": False,
        "alignment_asserts": False,
        "fallback_random": True,  # so that a draw outside a loss gives the numbers that it gives eagerly
        "unsafe_marked_cacheable_functions": config.unsafe_marked_cacheable_functions
        | dict.fromkeys(OPAQUE_NAMES, f"{revision()} {sorted(BACK_ENDS)}"),
    }
    known: dict[str, Any] = {name: value for name, value in wanted.items() if name in list_options()}
    if config.post_grad_custom_post_pass is None:
        known["post_grad_custom_post_pass"] = JoinLookups()
    return {**known, "guard_filter_fn": _worth_checking}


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
