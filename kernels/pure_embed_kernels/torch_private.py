"""torch's private interfaces outside its compiler. `test_private_torch.py` holds what is assumed of them."""

from __future__ import annotations

import functools
import operator
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from itertools import chain, repeat, starmap
from typing import Any, ParamSpec, TypeVar

import torch
import torch._guards
from torch import Tensor, UntypedStorage
from torch.autograd import Variable, forward_ad
from torch.utils import _pytree as pytree

__all__ = ["pytree"]

P = ParamSpec("P")
R = TypeVar("R")
S = TypeVar("S", bound=Tensor)
_functorch: Any = torch._C._functorch
_Key: Any = torch._C.DispatchKey
_KEYS_OF_MODES = (
    *(_Key.Python, _Key.PythonTLSSnapshot, _Key.PreDispatch),
    *(_Key.FuncTorchDynamicLayerFrontMode, _Key.FuncTorchDynamicLayerBackMode),
)
_storage_uses: Any = getattr(torch._C, "_storage_Use_Count", None)
_tensor_uses: Any = getattr(Tensor, "_use_count", None)
_innermost_transform = _functorch.peek_interpreter_stack
_dispatch_mode_depth = torch._C._len_torch_dispatch_stack
_storage_of = Tensor.untyped_storage
_handle_of = operator.attrgetter("_cdata")
_disabled_hooks_message = torch._C._autograd._saved_tensors_hooks_get_disabled_error_message
_NO_HOOKS = (
    "Under vmap or a derivative of training, a loss runs in torch.func.grad, which supports neither checkpointing nor "
    "other hooks on saved tensors."
)
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl


# `torch.cuda`'s functions without their Python, for use once CUDA has started. A torch without CUDA lacks them.
current_device: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
current_stream: Callable[[int], tuple[int, ...]] = getattr(torch._C, "_cuda_getCurrentStream", lambda _: (0,))
is_capturing: Callable[[], bool] = getattr(torch._C, "_cuda_isCurrentStreamCapturing", bool)


def _empty_strided(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")


# Inductor's own allocation passes the dispatcher by, and so takes a third of the time.
empty_on_cpu: Callable[..., Tensor] = getattr(torch._C._dynamo.guards, "_empty_strided_cpu", _empty_strided)
# Its view takes sizes, strides and an offset from the tensor's own. Nothing checks them.
reinterpreted: Callable[..., Tensor] = vars(torch._C._dynamo.guards)["_reinterpret_tensor"]


class TensorGuard:
    """Tells in one call whether tensors have the classes, dtypes, devices, sizes and strides of some earlier ones.

    `check` also fails if one has begun to require grad, or under other transforms or dispatch modes. It takes as many
    tensors as there were, and those that were one object must be so again. It is one of the compiler's guards, and on
    a torch without that nothing passes.
    """

    def __init__(self, tensors: Sequence[Tensor], of_any_length: Collection[int] = ()) -> None:
        # torch's guard fails for a tensor that it is given twice, so it is given each once.
        first_places: dict[int, int] = {}
        self.sources = [first_places.setdefault(id(tensor), place) for place, tensor in enumerate(tensors)]
        distinct = list(first_places.values())
        chosen = [tensors[place] for place in distinct]
        sizes = [[None] if place in of_any_length else list(tensors[place].shape) for place in distinct]
        strides = [list(tensor.stride()) for tensor in chosen]
        self.check: Callable[..., bool]
        try:
            guards: Any = torch._C._dynamo.guards.TensorGuards
            self.check = guards(*chosen, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
        except (AttributeError, TypeError):
            self.check = lambda *_: False
        if len(distinct) < len(tensors):
            self.check = functools.partial(_check_with_repeats, self.check, distinct, self.sources)

    def is_repeated(self, place: int) -> bool:
        return self.sources.count(self.sources[place]) > 1


def _check_with_repeats(check: Callable[..., bool], distinct: list[int], sources: list[int], *tensors: Tensor) -> bool:
    has_same_repeats = len(tensors) == len(sources) and all(
        map(operator.is_, tensors, map(tensors.__getitem__, sources))
    )
    return has_same_repeats and check(*map(tensors.__getitem__, distinct))


def are_seen_elsewhere(tensors: Sequence[Tensor]) -> bool:
    """Whether a view, a NumPy array, an autograd graph or a running operator refers to a tensor or its memory."""
    # A storage is counted once for each tensor and once for its own Python object.
    storage_uses = map(_storage_uses, map(_handle_of, map(_storage_of, tensors)))
    return sum(map(_tensor_uses, tensors)) + sum(storage_uses) != 3 * len(tensors)


def users_of(tensors: Sequence[Tensor]) -> tuple[object, ...]:
    """Returns all that tells whether something else, in this process or another, can see the tensors' memory."""
    storages = list(map(_storage_of, tensors))
    return (
        *map(type, tensors),
        *map(_tensor_uses, tensors),
        *map(_storage_uses, map(_handle_of, storages)),
        *map(sys.getrefcount, storages),
        *map(UntypedStorage.nbytes, storages),
        *map(UntypedStorage.resizable, storages),  # memory that NumPy has seen, or that is mapped, is not
        *map(UntypedStorage.is_shared, storages),
    )


def users_when_free(tensors: Sequence[Tensor]) -> tuple[object, ...]:
    """Returns what `users_of` gives for tensors like these that each have all of some memory to themselves."""
    free = users_of([torch.empty(1, device="cpu")])
    kind, uses, storage_uses, references, *_ = ([fact] * len(tensors) for fact in free)
    sizes = [tensor.nbytes for tensor in tensors]
    is_shared = [not tensor.is_cpu for tensor in tensors]  # as a GPU's memory always counts as that
    return *kind, *uses, *storage_uses, *references, *sizes, *[True] * len(tensors), *is_shared


def tensors_on(storage: torch.UntypedStorage) -> int:
    return _storage_uses(storage._cdata) - 1


def is_storage_held(tensor: Tensor) -> bool:
    """Whether Python code holds the tensor's storage object, as `torch.save` does until it has written it."""
    return sys.getrefcount(tensor.untyped_storage()) > _UNHELD_STORAGE


_UNHELD_STORAGE = (lambda tensor: sys.getrefcount(tensor.untyped_storage()))(torch.empty(1, device="cpu"))


def has_storage(tensor: Tensor) -> bool:
    """Sparse tensors have none, nor have those that `torch.func` wraps."""
    return torch._C._has_storage(tensor) and not is_transformed(tensor)


def lack_memory(tensors: Sequence[Tensor]) -> bool:
    """Whether any has no elements behind its address: a wrapper such as DTensor, or autograd's stand-in for zeros."""
    kinds: set[type[Tensor]] = set(map(type, tensors))
    for kind in kinds:
        if kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:
            return True
    return any(map(Tensor._is_zerotensor, tensors))


def holds_its_values(tensor: Tensor) -> bool:
    """Whether its elements lie behind its address as they are, on the CPU."""
    return type(tensor) is Tensor and tensor.is_cpu and not tensor.is_neg() and not tensor._is_zerotensor()


def version(tensor: Tensor) -> int:
    """Counts the in-place operations on a tensor and its views."""
    return tensor._version


def hollow_maker(like: Tensor) -> Callable[[type[S]], S]:
    """Returns what makes a tensor of some class with this one's shape, dtype and device, but with no memory."""
    return functools.partial(Tensor._make_wrapper_subclass, size=like.shape, dtype=like.dtype, device=like.device)


def swap(these: Sequence[Tensor], those: Sequence[Tensor], *calls: tuple[Any, ...]) -> None:
    """Exchanges all that pairs of tensor objects are, then makes `calls`, each a built-in function and its arguments.

    It all runs in C, so neither Ctrl-C nor another thread can come between. `torch.utils.swap_tensors` would refuse,
    as the compiler keeps weak references to its inputs.
    """
    both, others = (*these, *those), (*those, *these)
    classes = map(setattr, both, repeat("__class__"), list(map(type, others)))
    attributes = map(setattr, both, repeat("__dict__"), list(map(vars, others)))
    deque(chain(map(torch._C._swap_tensor_impl, these, those), classes, attributes, starmap(operator.call, calls)), 0)


_CLASS, _ATTRIBUTES, _PLAIN = repeat("__class__"), repeat("__dict__"), repeat(Tensor)


def move_memory(plain: Sequence[Tensor], hollows: Sequence[Tensor], attributes: Sequence[dict[str, object]]) -> None:
    """A quicker `swap`, after which the tensors that were plain have these attributes."""
    memory = map(torch._C._swap_tensor_impl, plain, hollows)
    classes = map(setattr, plain, _CLASS, map(type, hollows)), map(setattr, hollows, _CLASS, _PLAIN)
    deque(chain(memory, *classes, map(setattr, plain, _ATTRIBUTES, attributes)), 0)


def without_wrapper(function: Callable[..., R]) -> Callable[..., R]:
    """An operator's Python object only passes its calls on."""
    return function._op if type(function) is torch._ops.OpOverload else function


def named_arguments(operation: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Returns all the arguments of an operator's call, with the defaults."""
    parameters = operation._schema.arguments
    defaults = {each.name: each.default_value for each in parameters}
    return defaults | dict(zip(defaults, args, strict=False)) | dict(kwargs)


def written_arguments(operation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    given = named_arguments(operation, args, kwargs)
    return [given[each.name] for each in operation._schema.arguments if each.is_write]


def is_plain_eager() -> bool:
    """Whether operations run at once, outside every `torch.func` transform and tracer."""
    return _innermost_transform() is None and not _dispatch_mode_depth()


def is_in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_plain_and_untracked(*tensors: object) -> bool:
    """A quick test that is true only if `is_plain_eager` is, and `is_tracked` is not."""
    return forward_ad._current_level < 0 and not any_requires_grad(*tensors) and is_plain_eager()


def is_inside_compiler() -> bool:
    return torch._guards.TracingContext.try_get() is not None


def collate_with(kind: type, collate: Callable[..., object]) -> None:
    """Has a `DataLoader` join examples of this class with `collate`. torch's docs describe this table."""
    torch.utils.data._utils.collate.default_collate_fn_map[kind] = collate


function_mode_depth = torch._C._len_torch_function_stack
any_requires_grad = torch._C._any_requires_grad


def is_in_function_mode(kind: type) -> bool:
    return any(isinstance(torch._C._get_function_stack_at(depth), kind) for depth in range(function_mode_depth()))


def leave_function_modes(depth: int) -> None:
    while function_mode_depth() > depth:
        torch._C._pop_torch_function_stack()


def without_function_modes(function: Callable[..., R], arguments: Sequence[object]) -> R:
    if _dispatch_mode_depth():  # a tracer is at work, and needs its own
        return function(*arguments)
    return _hidden_from_function_modes(function, arguments)


def turn_grad_mode_off() -> None:
    """For use in `outside_inference_mode`. `torch.export` would record the public function, but not its undoing."""
    _hidden_from_function_modes(torch._C._set_grad_enabled, (False,))


def _hidden_from_function_modes(function: Callable[..., R], arguments: Sequence[object]) -> R:
    disabling = torch._C.DisableTorchFunction()
    try:
        disabling.__enter__()
        result = function(*arguments)
        disabling.__exit__(None, None, None)
        return result
    except BaseException:  # not `with`, as this must also run if Ctrl-C comes on the line above
        disabling.__exit__(None, None, None)
        raise


MODULE_ATTRIBUTES = frozenset((*vars(torch.nn.Module()), "_compiled_call_impl"))  # those that torch gives every module
HOOKS_OF_A_CALL = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
HOOK_TABLES = tuple(name for name, value in vars(torch.nn.Module()).items() if type(value) is OrderedDict)


def without_compiling(attributes: dict[str, Any]) -> dict[str, object]:
    """Returns attributes with which a copy of a compiled module runs its own code, and not that of the original."""
    if "_orig_mod" in attributes["_modules"]:
        return {"forward": attributes["_modules"]["_orig_mod"]}
    return {"_compiled_call_impl": None} if "_compiled_call_impl" in attributes else {}


def as_parameter(tensor: Tensor) -> Tensor:
    """Has `isinstance` take a tensor for an `nn.Parameter`, which `nn.Parameter(tensor)` would cut from its graph."""
    if type(tensor) is Tensor:
        tensor.__class__ = torch.nn.Parameter
    else:
        tensor._is_param = True
    return tensor


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


GRADIENT_OF_A_LEAF: Any = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]


def backward(loss: Tensor, seed: Tensor) -> None:
    """`loss.backward(seed)`, with the function modes still in force when a checkpointed function runs again."""
    Variable._execution_engine.run_backward(
        (loss,), (seed,), False, False, (), allow_unreachable=True, accumulate_grad=True
    )


def may_run_again() -> bool:
    """Whether a backward pass may repeat the code that is running, or is doing so, as it does for a checkpoint.

    Such code runs under hooks on saved tensors, or as part of an `autograd.Function`, which turns forward mode off.
    """
    if torch._C._autograd._top_saved_tensors_default_hooks(False) is not None:
        return True
    is_in_a_function = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
    return (is_in_a_function or torch._C._current_graph_task_id() != -1) and is_plain_eager()


def flattened(tensors: list[Tensor]) -> Tensor:
    """`torch.cat` of the flattened tensors, in one call."""
    return torch._C._nn.flatten_dense_tensors(tensors)


assume = torch._check  # tells a tracer something about a size, and checks it at run time


def can_be_equal(first: int, second: int) -> bool:
    """Compares two sizes. If a tracer cannot tell, this is true, and its graph gets a guard for it."""
    if type(first) is int and type(second) is int:
        return first == second
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    if guard_or_false(first != second):
        return False
    assume(first == second)
    return True


def surely_same_shape(first: object, second: object) -> bool:
    """Whether two leaves have one shape for all the inputs of a graph that is being traced. It adds no guard."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    if not isinstance(first, Tensor) or not isinstance(second, Tensor):
        return True
    sizes = zip(first.shape, second.shape, strict=False)
    return first.dim() == second.dim() and all(statically_known_true(mine == theirs) for mine, theirs in sizes)


def functional_collectives() -> Any:
    """The operators behind `torch.distributed._functional_collectives`, whose results are plain tensors."""
    return torch.ops._c10d_functional


def process_group_named(name: str) -> Any:
    return torch.distributed.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


def assert_in_graph(holds: Tensor, message: str) -> None:
    """A check that `torch.export` keeps."""
    torch._assert_async(holds, message)


def is_under_vmap() -> bool:
    levels = _functorch.get_interpreter_stack() or ()
    return any(level.key() == _functorch.TransformType.Vmap for level in levels)


transform_level: Callable[[], int | None] = _functorch.maybe_current_level


def member_numbers(above: int | None, device: torch.device) -> list[Tensor]:
    """Returns each member's number in each vmap that has asked for different random numbers.

    As in torch, it raises for a vmap that has not said what it wants, if its level is over `above`.
    """
    numbers = []
    for level in _functorch.get_interpreter_stack() or ():
        vmap = _functorch.CVmapInterpreterPtr(level) if level.key() == _functorch.TransformType.Vmap else None
        if vmap and vmap.randomness() == _functorch.RandomnessType.Different:
            members = without_transforms(torch.arange(vmap.batchSize(), device=device))  # an inner `grad` wraps it
            numbers.append(_functorch._add_batch_dim(members, 0, level.level()))
        elif vmap and vmap.randomness() == _functorch.RandomnessType.Error and level.level() > (above or 0):
            raise RuntimeError(
                "A random function was called under vmap. Pass that vmap randomness='different' or 'same'."
            )
    return numbers


def copy_for_each_member(tensor: Tensor) -> Tensor:
    """Returns a copy to which the members of every vmap in force can write values of their own."""
    for level in _functorch.get_interpreter_stack() or ():
        if level.key() == _functorch.TransformType.Vmap:
            zeros = without_transforms(
                torch.zeros(_functorch.CVmapInterpreterPtr(level).batchSize(), dtype=tensor.dtype, device=tensor.device)
            )
            tensor = tensor + _functorch._add_batch_dim(zeros, 0, level.level())
    return tensor


def transforms_in_force() -> list[str]:
    """Returns "Grad", "Jvp", "Vmap" or "Functionalize" for each level of `torch.func`, the outermost first."""
    return [level.key().name for level in _functorch.get_interpreter_stack() or ()]


def has_dispatch_mode() -> bool:
    return _dispatch_mode_depth() > 0


def backward_keeps_graph() -> bool:
    """Whether the backward pass that is running was asked to retain its graph."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


_LEAVE = {
    "Grad": _functorch._grad_decrement_nesting,
    "Jvp": _functorch._jvp_decrement_nesting,
    "Vmap": _functorch._vmap_decrement_nesting,
    "Functionalize": _functorch._func_decrement_nesting,
}


def leaving_no_level(function: Callable[[], R]) -> R:
    """For a traced graph, which enters and leaves the levels of `torch.func` with no `finally`."""
    depth, hooks_message = _functorch.get_dynamic_layer_stack_depth(), _disabled_hooks_message()
    try:
        return function()
    except BaseException:
        while _functorch.get_dynamic_layer_stack_depth() > depth:  # torch 2.11 cannot leave several in one call
            _LEAVE[_innermost_transform().key().name]()
        _functorch.set_inplace_requires_grad_allowed(False)
        if hooks_message is None:
            torch._C._autograd._saved_tensors_hooks_enable()
        raise


def is_transformed(tensor: Tensor) -> bool:
    return _functorch.is_functorch_wrapped_tensor(tensor)


def vmap_allows_draws() -> bool:
    vmaps = (
        level for level in _functorch.get_interpreter_stack() or () if level.key() == _functorch.TransformType.Vmap
    )
    return all(_functorch.CVmapInterpreterPtr(level).randomness() != _functorch.RandomnessType.Error for level in vmaps)


def share_memory(first: Tensor, second: Tensor) -> bool:
    """Whether they are views of one storage. It also answers for the tensors of a trace, which have no addresses."""
    return torch._C._is_alias_of(first, second)  # type: ignore[attr-defined]


def without_transforms(tensor: Tensor) -> Tensor:
    while is_transformed(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


def at_each_level(tensor: Tensor) -> list[Tensor]:
    """Returns the tensor as each level of `torch.func` sees it, the innermost first, and last the plain one."""
    levels = [tensor]
    while is_transformed(levels[-1]):
        levels.append(_functorch.get_unwrapped(levels[-1]))
    return levels


def is_batched(tensor: Tensor) -> bool:
    """Whether the members of some vmap differ in it."""
    while is_transformed(tensor) and not _functorch.is_batchedtensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return is_transformed(tensor)


def is_tracked(tensors: Iterable[Tensor]) -> bool:
    """Whether a derivative may be taken through any of `tensors`, in either mode and at any level of `torch.func`."""
    if forward_ad._current_level >= 0:
        return True
    if _innermost_transform() is None:
        return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    if any(level.key() == _functorch.TransformType.Jvp for level in _functorch.get_interpreter_stack()):
        return True
    for tensor in tensors if torch.is_grad_enabled() else ():
        while not tensor.requires_grad and is_transformed(tensor):
            tensor = _functorch.get_unwrapped(tensor)
        if tensor.requires_grad:
            return True
    return False


def at_new_grad_level(function: Callable[[], R]) -> R:
    """Runs eager code as `torch.func.grad` runs its function, and returns all of its results.

    That takes its pytrees apart eight times, which is half of a small eager step.
    """
    depth = _functorch.get_dynamic_layer_stack_depth()
    try:
        level = _functorch._grad_increment_nesting()
        with torch.enable_grad(), torch.autograd.graph.disable_saved_tensors_hooks(_NO_HOOKS):
            results = _unwrapped(function(), level)
        _functorch._grad_decrement_nesting()
        return results
    except BaseException:  # not `finally`, as this must also run if Ctrl-C comes on the line above
        if _functorch.get_dynamic_layer_stack_depth() > depth:
            _functorch._grad_decrement_nesting()
        raise


def as_constant(tensor: Tensor) -> Tensor:
    """Returns what the innermost `grad` takes for a constant. Unlike `detach`, it leaves outer derivatives alone."""
    if _innermost_transform() is None:
        return tensor.detach() if tensor.requires_grad else tensor
    return _functorch._unwrap_for_grad(tensor, _functorch.current_level())


def as_variables(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Returns leaves that the innermost `grad` can differentiate by, as it does by its arguments.

    Outside all transforms they are plain autograd's leaves. There a tensor that already has a graph keeps it.
    """
    if _innermost_transform() is None:
        return [each.view_as(each) if each.requires_grad else each.detach().requires_grad_() for each in tensors]
    level = _functorch.current_level()
    wrapped = [_functorch._wrap_for_grad(_functorch._unwrap_for_grad(each, level), level) for each in tensors]
    deque(map(operator.call, _allowing_requires_grad(wrapped)), 0)
    return wrapped


def _allowing_requires_grad(tensors: list[Tensor]) -> list[Callable[[], object]]:
    """Returns calls that all run in C, so that no Ctrl-C can leave the permission on."""
    allow = _functorch.set_inplace_requires_grad_allowed
    return [functools.partial(allow, True), *(each.requires_grad_ for each in tensors), functools.partial(allow, False)]


def _unwrapped(tree: Any, level: int) -> Any:
    if isinstance(tree, Tensor):
        return _functorch._unwrap_for_grad(tree, level)
    if type(tree) in (tuple, list):
        return type(tree)([_unwrapped(child, level) for child in tree])
    return pytree.tree_map_only(Tensor, lambda leaf: _functorch._unwrap_for_grad(leaf, level), tree)


def outside_inference_mode() -> AbstractContextManager[None]:
    """Turns grad mode on, too. Leaving it restores grad mode and the dispatcher's keys, whatever was done inside.

    It is written in C++, and is left as soon as nothing refers to it. So no Ctrl-C can keep it in force.
    """
    return torch._C._InferenceMode(False)


def in_plain_torch(function: Callable[P, R]) -> Callable[P, R]:
    """Has `function` run operations for real and make ordinary tensors, whatever transform or tracer is active."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        with outside_inference_mode():
            turn_grad_mode_off()
            for key in _KEYS_OF_MODES:
                torch._C._dispatch_tls_set_dispatch_key_excluded(key, True)
            # Inside `__torch_dispatch__` this is off, and then a view would not share its base's count of writes.
            torch._C._dispatch_tls_set_dispatch_key_excluded(_Key.ADInplaceOrView, False)
            return function(*args, **kwargs)

    return call


def can_hand_over() -> bool:
    """Whether this torch can move a tensor's memory to another, and tell whether anything else still sees it."""
    return _CAN_HAND_OVER


@in_plain_torch
def _hands_over_as_assumed() -> bool:
    """A count that missed a user would let an update write over that user's values, so each kind is tried here."""
    torch.set_grad_enabled(True)
    variable = torch.ones(2, device="cpu", requires_grad=True)
    try:
        for hold in (Tensor.detach, Tensor.numpy, lambda each: each[1:], variable.mul):
            tensors = [torch.ones(2, device="cpu")]
            is_free = not are_seen_elsewhere(tensors) and users_of(tensors) == users_when_free(tensors)
            _held = hold(tensors[0])
            if not is_free or not are_seen_elsewhere(tensors) or users_of(tensors) == users_when_free(tensors):
                return False
        first, second = torch.ones(1, device="cpu"), torch.ones(2, device="cpu")
        swap([first], [second])
        return (len(first), len(second)) == (2, 1)
    except (AttributeError, TypeError, RuntimeError):
        return False


_CAN_HAND_OVER = _hands_over_as_assumed()
