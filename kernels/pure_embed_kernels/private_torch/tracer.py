"""What torch.compile's tracer knows of the objects in its trace, for functions that it calls while it traces.

Before torch 2.13 such a function can be given no object, and traced code cannot list an object's attributes. So an
object is named here by its `id`.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from traceback import FrameSummary
from typing import Any, NamedTuple, cast

import torch

from .operators import named_arguments
from .tensors import version
from .transforms import without_transforms

COPY_OF = "_pure_embed_copy_of"  # an attribute by which an object that was made in the trace names its original
_FOREACH_IN_PLACE = re.compile(r"_foreach_.*_")


def _trace() -> Any:
    """Returns the tracer's record of the trace in progress."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx().output


def is_tracing_a_subgraph() -> bool:
    """Whether the tracer is in the body of an `autograd.Function`, a `torch.cond` or the like."""
    return not _trace().is_root_tracer()


def show_to_modes(functions: Iterable[Callable[..., object]]) -> None:
    """Has the tracer pass calls of these functions to a function mode, as eager code does. It leaves some out."""
    from torch._dynamo.variables.torch import get_overridable_functions

    get_overridable_functions().update(functions)


def random_operators() -> list[str]:
    """Names the operators that have drawn in this trace since the first call of this function. The list grows.

    The tracer runs every operator on fake tensors, even in a function that it does not read, so they are seen there.
    """
    fake_mode = _trace().fake_mode
    if "pure_embed_draws" in vars(fake_mode):
        return fake_mode.pure_embed_draws
    draws: list[str] = []
    dispatch = fake_mode.dispatch

    def recording(operator: Any, types: object, args: Sequence[object] = (), kwargs: Any = None) -> object:
        if _draws(operator, args, kwargs or {}):
            draws.append(operator.__name__.partition(".")[0])
        return dispatch(operator, types, args, kwargs)

    fake_mode.dispatch, fake_mode.pure_embed_draws = recording, draws
    return draws


def _draws(operator: Any, args: Sequence[object], kwargs: dict[str, object]) -> bool:
    """torch also tags as random the operators that draw only while training, or only with a chance of dropout."""
    if torch.Tag.nondeterministic_seeded not in getattr(operator, "tags", ()):
        return False
    given = named_arguments(operator, args, kwargs)
    is_training = given.get("train", given.get("training", True)) is not False
    return is_training and given.get("dropout_p", given.get("dropout", 1)) != 0


def count_foreach_writes() -> bool:
    """Counts the writes of calls such as `torch._foreach_mul_`, and returns whether there were any.

    The tracer shows such a call to no mode, and does not count its writes.
    """
    nodes = [node for node in _trace().graph.nodes if _FOREACH_IN_PLACE.fullmatch(getattr(node.target, "__name__", ""))]
    written = [each.meta["example_value"] for node in nodes for each in node.args[0]]
    torch.autograd.graph.increment_version(list(map(without_transforms, written)))
    return bool(written)


class SideEffect(NamedTuple):
    changed: str  # such as "a list"
    stack: Sequence[FrameSummary]  # that of the code that changed it last
    is_repeated: bool  # whether torch is known to make the same change after each run of the graph


def side_effects() -> list[SideEffect]:
    """Returns what the code traced so far has changed, among the objects that were there before the trace."""
    from torch._dynamo.variables.base import AttributeMutationNew, ValueMutationNew
    from torch._dynamo.variables.torch_function import TorchFunctionModeStackVariable

    # The stack of modes counts as changed once any mode has been entered and left, as a loss's is.
    return [
        _side_effect(variable)
        for variable in _trace().side_effects._get_modified_vars()
        if type(variable) is not TorchFunctionModeStackVariable
        and not isinstance(variable.mutation_type, AttributeMutationNew | ValueMutationNew)
        and not _is_restored_dict(variable)
    ]


def writes_to_an_input() -> bool:
    """Whether the code traced so far has changed in place a tensor that it has not made."""
    inputs = [node.meta.get("example_value") for node in _trace().graph.find_nodes(op="placeholder")]
    tensors = [each for each in inputs if isinstance(each, torch.Tensor) and not each.is_inference()]
    return any(map(version, tensors))


def inputs_from_numpy(graph: torch.fx.GraphModule) -> list[int]:
    """Returns the indices of the inputs of a traced graph that are NumPy arrays."""
    sources = [node.meta["grapharg"].source for node in graph.graph.find_nodes(op="placeholder")]
    return [index for index, source in enumerate(sources) if source and source.name.startswith("___from_numpy")]


def _is_restored_dict(variable: Any) -> bool:
    """Whether a changed dict has its first items again, as a module's dicts have after `functional_call`."""
    if not hasattr(variable, "original_items") or len(variable.items) != len(variable.original_items):
        return False
    original_names = [f"{_name_of(variable)}[{key!r}]" for key in variable.original_items]
    keys = [key.vt.as_python_constant() for key in variable.items if key.vt.is_python_constant()]
    return keys == list(variable.original_items) and list(map(_name_of, variable.items.values())) == original_names


def _name_of(variable: Any) -> str | None:
    """Returns the expression by which a guard reaches an object that was there before the trace."""
    return None if variable.source is None else variable.source.name


def _side_effect(variable: Any) -> SideEffect:
    stores = _trace().side_effects.store_attr_mutations.get(variable)
    *_, stack = _trace().side_effects.mutation_user_stacks.get(variable) or [()]
    if stores:
        lost = [name for name, value in stores.items() if not _is_replayed_correctly(value)]
        return SideEffect(f"the attribute {(lost or list(stores))[0]!r}", stack, is_repeated=not lost)
    items = getattr(variable, "items", None)
    values = list(items.values()) if isinstance(items, dict) else items
    is_repeated = isinstance(values, list) and all(map(_is_replayed_correctly, values))
    return SideEffect(f"a {variable.python_type_name()}", stack, is_repeated)


def _is_replayed_correctly(value: Any) -> bool:
    """Whether torch stores this value anew after each run. A computed number may stay as it was in the trace."""
    from torch._dynamo.variables import ConstantVariable, SymNodeVariable, TensorVariable

    if isinstance(value, ConstantVariable) and isinstance(value.value, bool | str | None):
        return True
    return isinstance(value, TensorVariable) or (value.source is not None and not isinstance(value, SymNodeVariable))


@contextlib.contextmanager
def guarding_every_alias() -> Iterator[None]:
    """Adds a guard that two names still refer to one object. The tracer omits it if just one of them is a global."""
    from unittest import mock

    from torch._dynamo import guards
    from torch._dynamo.guards import GuardBuilder, make_dupe_guard
    from torch._dynamo.variables import builder

    def guard_of_alias(source: Any, other: Any) -> object:
        guard = make_dupe_guard(source, other)
        if guard is not None or not other or other == source:
            return guard
        return functools.partial(GuardBuilder.DUPLICATE_INPUT, source_b=other)

    # To say which tensors have become one, torch looks for each where it was, and fails if the objects have changed.
    explaining = "recompilation_reason_for_no_tensor_aliasing_guard"
    with (
        mock.patch.object(builder, "make_dupe_guard", guard_of_alias),
        mock.patch.object(guards, explaining, lambda *_: ["Two tensors have become one."], create=True),
    ):
        yield


def recording_mutation_stacks() -> contextlib.AbstractContextManager[object]:
    """Keeps the stack of each side effect, whose line a warning needs. torch 2.16 keeps it only if it is logging."""
    from unittest import mock

    from torch._dynamo.side_effects import SideEffects

    always = property(lambda _: True, lambda *_: None)
    return mock.patch.object(SideEffects, "_capture_user_stacks", always, create=True)


def keeping_bytecode() -> contextlib.AbstractContextManager[object]:
    """Enlarges the tracer's cache of bytecode, which holds 128 functions. A step has more, and would always miss."""
    from unittest import mock

    from torch._dynamo import bytecode_transformation

    name = "_cached_cleaned_instructions"
    read = getattr(getattr(bytecode_transformation, name, None), "__wrapped__", None)
    return contextlib.nullcontext() if read is None else mock.patch.object(bytecode_transformation, name, _cached(read))


@functools.cache
def _cached(function: Callable[..., object]) -> Callable[..., object]:
    return functools.lru_cache(maxsize=2048)(function)


def in_aten_operations(
    graph: torch.fx.GraphModule,
    examples: Sequence[object],
    decomposed: Iterable[Any],
    compile_graph: Callable[..., Callable[..., Any]],
) -> Callable[..., Any]:
    """Converts a graph from the tracer to ATen operations, and returns the compiled function.

    `compile_graph` gets each graph of ATen operations. With `is_guarded`, its function is the result, and so gets the
    very inputs that the tracer has guarded. Otherwise torch wraps it, for gradients, writes or subclasses.
    """
    from torch._decomp import get_decompositions
    from torch._dynamo import disable
    from torch._functorch._aot_autograd.utils import make_boxed_func
    from torch._functorch.aot_autograd import aot_module_simplified

    unwrapped = []
    has_plain_inputs = all(
        type(each) in (torch.Tensor, torch.nn.Parameter) and not each.requires_grad
        for each in examples
        if isinstance(each, torch.Tensor)
    )
    is_plain = has_plain_inputs and not torch._C._is_any_autocast_enabled()

    def for_inference(module: torch.fx.GraphModule, inputs: Sequence[object]) -> Callable[..., object]:
        metadata: Any = torch._guards.TracingContext.get().fw_metadata
        outputs: list[Any] = [each.graph.output_node().args[0] for each in (graph, module)]
        has_same_edges = len(inputs) == len(examples) and len(outputs[0]) == len(outputs[1])
        has_plain_outputs = all(
            type(each).__name__ == "PlainTensorMeta" for each in metadata.subclass_fw_graph_out_meta
        )
        has_effects = (
            metadata.num_mutated_inp_runtime_indices or metadata.tokens or metadata.grad_enabled_mutation is not None
        )
        is_guarded = is_plain and has_same_edges and has_plain_outputs and not has_effects
        run = compile_graph(module, is_inference=True, is_guarded=is_guarded)
        if is_guarded:
            unwrapped.append(run)
        return make_boxed_func(run)

    def for_autograd(module: torch.fx.GraphModule, _: object) -> Callable[..., object]:
        return make_boxed_func(disable(compile_graph(module, is_inference=False, is_guarded=False)))

    wrapped = cast(Any, aot_module_simplified)(
        graph,
        examples,
        fw_compiler=for_autograd,
        bw_compiler=disable(for_autograd),
        inference_compiler=for_inference,
        decompositions=get_decompositions(list(decomposed)),
    )
    return unwrapped[0] if unwrapped else wrapped


def applies_an_autograd_function(graph: torch.fx.GraphModule) -> bool:
    """Whether a traced graph, or any of its subgraphs, calls an `autograd.Function`."""
    modules = [each for each in graph.modules() if isinstance(each, torch.fx.GraphModule)]
    return any(str(node.target) == "autograd_function_apply" for each in modules for node in each.graph.nodes)


def mend_guard_of_array(entry: Any) -> None:
    """Mends two faults in the guard of a NumPy array, which torch checks by making a tensor of the array."""
    from torch._dynamo.guards import GuardBuilder

    if not entry.name.startswith("___from_numpy") or entry.guard_type != "TENSOR_MATCH":
        return
    entry.orig_guard.obj_weakref = None  # or, after a filter, it would compare two such tensors by `==`
    entry.orig_guard.create_fn = GuardBuilder.TENSOR_MATCH  # or it would expect one from inside a `torch.func.grad`


def traced_object(identity: int) -> Any:
    """Returns the object whose `id` traced code has taken. The tracer still holds it, so the address is valid."""
    return ctypes.cast(identity, ctypes.py_object).value


def guard_length(identity: int, attribute: str) -> None:
    """Has the graph compiled again once this container of the object has another number of items."""
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource

    source = _trace().side_effects.id_to_variable[identity].source
    install_guard(AttrSource(source, attribute).make_guard(GuardBuilder.SEQUENCE_LENGTH))


def _marks() -> list[dict[object, dict[str, object]]]:
    return vars(_trace()).setdefault("pure_embed_marks", [])


def mark_assignments() -> int:
    """Returns a number that stands for this moment of the trace."""
    _marks().append({each: dict(stores) for each, stores in _trace().side_effects.store_attr_mutations.items()})
    return len(_marks()) - 1


def _is_a_copy(stores: dict[str, Any], identity: int) -> bool:
    return COPY_OF in stores and stores[COPY_OF].as_python_constant() == identity


def use_assigned_forward(identity: int) -> None:
    """Has the tracer call a `forward` that was set on the copy of an object.

    torch 2.11 looks for it in the empty object that stands for the copy, and not among the attributes that were set.
    """
    for variable, stores in _trace().side_effects.store_attr_mutations.items():
        if _is_a_copy(stores, identity):
            vars(variable.value).setdefault("forward", None)


def assigned_since(mark: int, identity: int, in_a_copy: bool) -> tuple[str, ...]:
    """Returns the attributes that traced code has set, on an object or else on a copy of it."""
    names: list[str] = []
    for variable, stores in _trace().side_effects.store_attr_mutations.items():
        is_target = _is_a_copy(stores, identity) if in_a_copy else id(getattr(variable, "value", None)) == identity
        if is_target:
            before = _marks()[mark].get(variable, {})
            names += [name for name, value in stores.items() if before.get(name) is not value]
    return tuple(names)


def mark_as_constant(function: Callable[..., object]) -> None:
    """Does what `torch.compiler.assume_constant_result` does, without importing the tracer."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]


def hide_length(tensor: torch.Tensor) -> None:
    """Has the tracer make one graph for all sizes of the first axis, 0 and 1 included."""
    torch._dynamo.decorators.mark_unbacked(tensor, 0)


def lacks_cxx_compiler(error: Exception) -> bool:
    from torch._inductor.exc import InvalidCxxCompiler

    return isinstance(getattr(error, "inner_exception", None), InvalidCxxCompiler)
