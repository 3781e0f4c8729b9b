"""Redirects torch's random functions, such as dropout and `rand`, so that they draw from a key."""

from __future__ import annotations

import contextlib
import contextvars
import inspect
import math
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from pure_embed_kernels.operators.ops import checked_chances
from pure_embed_kernels.private_torch.autograd import may_run_again
from pure_embed_kernels.private_torch.modes import is_in_function_mode
from pure_embed_kernels.private_torch.tracer import random_operators, show_to_modes
from pure_embed_kernels.private_torch.transforms import (
    is_under_vmap,
    member_numbers,
    transform_level,
    transforms_in_force,
)

from .._base.numbers import is_on_the_host
from .._base.tracing import is_in_a_subgraph, opaque, static
from . import distributions
from .keys import Key, Stream, stream_for_draws
from .seed_torch import seeded

R = TypeVar("R")


def using(key: Key) -> AbstractContextManager[object]:
    """A context in which torch's dropout, attention dropout and `rand*` draw from `key`, and so are pure.

    `make_step` puts the loss in one. Each draw gets different numbers, according to how many came before it. A call
    with a `generator` is left alone. Any other draw, such as the dropout in `nn.LSTM`, a scripted module or a
    checkpointed function, gets torch's global generator seeded from `key`. That is refused in a compiled function.

    Args:
        key: From `pe.random.key`, or a state's `key`.

    Returns:
        A context manager, to be entered once.

    Example:
        >>> def noisy(key):
        ...     with pe.random.using(key):
        ...         return torch.nn.Dropout(0.5)(torch.rand(9))
        >>> torch.equal(noisy(1), noisy(1))
        True
    """
    return _redirecting(lambda: key) if is_dynamo_compiling() else _using_eagerly(key)


@contextlib.contextmanager
def _redirecting(key: Callable[[], Key]) -> Iterator[object]:
    """Redirects the draws that can be. In a trace, it then refuses any other."""
    mode = DrawingFrom(key)
    with mode:
        yield mode
    mode.refuse_unseen_draws()


@contextlib.contextmanager
def _using_eagerly(key: Key) -> Iterator[object]:
    with seeded(key), DrawingFrom(lambda: key) as mode:
        yield mode


def with_default_key(function: Callable[[], R], key: Callable[[], Key]) -> R:
    """Runs `function`, whose draws come from `key` unless the caller is inside `using`."""
    if is_in_function_mode(DrawingFrom):
        return function()
    with _redirecting(key):
        return function()


class DrawingFrom(TorchFunctionMode):
    """The function mode that redirects draws. It asks for the key at the first draw, as most losses make none."""

    stream: Stream | None = None
    traced_stream: Stream | None = None  # a graph must not read `stream`, whose words may be Python integers
    count = 0

    def __init__(self, key: Callable[[], Key]) -> None:
        self.key = key
        self.level = _transform_level()
        self.draws_before = _start_watching_trace() if is_dynamo_compiling() else 0

    def next(self, device: torch.device | str | None) -> Stream:
        """Returns the stream for the next draw."""
        self.count += 1
        target = device if isinstance(device, torch.device) else torch.empty(0, device=device).device
        if is_dynamo_compiling():
            if self.traced_stream is None:
                self.traced_stream = stream_for_draws(self.key())
            return Stream(*_for_each_member(*self.traced_stream.child(self.count), self.level)).to(target)
        if self.stream is None:
            self.stream = stream_for_draws(self.key())
        return _of_this_member(self.stream.child(self.count), self.level).to(target)

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") not in _WATCHED:
            return func(*args, **kwargs)
        return self._draw(func, args, kwargs)

    def refuse_unseen_draws(self) -> None:
        """Raises if the traced code has drawn in a way that this mode did not see. Call it after that code.

        The tracer shows a mode only some functions, and a later torch may have new ones.
        """
        if is_dynamo_compiling():
            _refuse_draws_since(self.draws_before)

    def _draw(self, func: Callable[..., object], args: Sequence[object], kwargs: dict[str, object]) -> object:
        name = _WATCHED[func.__name__]
        if name == "unflatten":  # the tracer cannot follow the method's call of `super`
            if is_dynamo_compiling() and func is Tensor.unflatten:
                func = torch.unflatten
            return func(*args, **kwargs)
        # In a backward pass, only the global generator repeats its draws.
        may_be_repeated = is_in_a_subgraph() if is_dynamo_compiling() else may_run_again()
        if kwargs.get("generator") is not None or may_be_repeated:
            return func(*args, **kwargs)
        options = {keyword: value for keyword, value in kwargs.items() if keyword != "generator"}
        if name in _REPLACEMENTS and "out" not in options:
            result = _REPLACEMENTS[name](self, *args, **options)
            return func(*args, **kwargs) if result is None else result
        if is_dynamo_compiling() and _draws_anything(name, args, kwargs):
            _refuse_global_generator(name)
        return func(*args, **kwargs)


@static
def _transform_level() -> int | None:
    return transform_level()


@opaque
def _for_each_member(first: Tensor, second: Tensor, level: int | None) -> list[Tensor]:
    return list(_of_this_member(Stream(first, second), level))


def _of_this_member(stream: Stream, level: int | None) -> Stream:
    for number in member_numbers(level, stream.device()):
        stream = stream.child(number)
    return stream


def _drop(mode: DrawingFrom, x: Tensor, p: float, shape: Sequence[int], inplace: bool) -> Tensor:
    is_kept = ~distributions.booleans(mode.next(x.device), p, shape)
    # On the CPU, torch converts bytes several times as quickly as booleans.
    flags = is_kept.view(torch.uint8) if is_on_the_host(is_kept) else is_kept
    factors = flags.to(torch.promote_types(x.dtype, torch.float32)) * (0.0 if p == 1 else 1 / (1 - p))
    kept = (x * factors).to(x.dtype)
    return x.copy_(kept) if inplace else kept


# Each replacement takes the mode and the arguments of torch's function. It returns None if that would draw nothing.
def _dropout(
    mode: DrawingFrom, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False, train: bool = True
) -> Tensor | None:
    return _drop(mode, input, p, input.shape, inplace) if training and train and p != 0 else None


def _channel_dropout(channel_axes: Callable[[int], int]) -> Callable[..., Tensor | None]:
    """`channel_axes` says how many of an input's axes the mask varies along."""

    def replacement(
        mode: DrawingFrom, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
    ) -> Tensor | None:
        axes = channel_axes(input.dim())
        shape = (*input.shape[:axes], *[1] * (input.dim() - axes))
        return _drop(mode, input, p, shape, inplace) if training and p != 0 else None

    return replacement


def _attention(
    mode: DrawingFrom,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    if dropout_p == 0 and _torch_can_attend(attn_mask):
        return None
    if attn_mask is not None and _overrides_torch(attn_mask):
        return None  # A mask such as `causal_upper_left` has no values, and only its class knows what it means.
    if enable_gqa:
        key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
        value = value.repeat_interleave(query.shape[-3] // value.shape[-3], -3)
    scores = query * (query.shape[-1] ** -0.5 if scale is None else scale) @ key.transpose(-2, -1)
    if is_causal:
        scores = scores + torch.full(scores.shape[-2:], -math.inf, dtype=scores.dtype, device=scores.device).triu(1)
    if attn_mask is None:
        return _dropped_attention(mode, scores, dropout_p, value)
    if attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0, -math.inf).to(scores.dtype)
    scores = scores + attn_mask
    # As in torch, a query that may attend to nothing gives zeros, and not NaN.
    is_fully_masked = scores.detach().amax(-1, keepdim=True) == -math.inf
    if is_on_the_host(is_fully_masked) and not is_fully_masked.any():
        return _dropped_attention(mode, scores, dropout_p, value)
    return torch.where(
        is_fully_masked, 0, _dropped_attention(mode, torch.where(is_fully_masked, 0, scores), dropout_p, value)
    )


def _overrides_torch(tensor: Tensor) -> bool:
    """Whether its class has a `__torch_function__`. A subclass that turns that off has a built-in function there."""
    return type(tensor) is not Tensor and inspect.ismethod(tensor.__torch_function__)


def _dropped_attention(mode: DrawingFrom, scores: Tensor, p: float, value: Tensor) -> Tensor:
    weights = scores.softmax(-1).to(value.dtype)
    return (_drop(mode, weights, p, scores.shape, inplace=False) if p else weights) @ value


def _torch_can_attend(mask: Tensor | None) -> bool:
    """Whether torch's fused attention kernels will do.

    They have no second derivative, and those for CUDA in torch 2.11 take no mask under vmap. An eager loss runs under
    `torch.func` only if its step is mapped over or differentiated.
    """
    if is_dynamo_compiling():
        return mask is None or not mask.is_cuda or not _is_under_vmap()
    return not transforms_in_force()


@static
def _is_under_vmap() -> bool:
    return is_under_vmap()


def _with_inner_calls_visible(function: Callable[..., object], **replaced: Callable[..., object]) -> types.FunctionType:
    """Copies a function of `torch.nn.functional`, so that a mode sees the calls inside it.

    The original hands itself to the mode whole, and then runs with the mode turned off.
    """
    scope = {**function.__globals__, "has_torch_function": lambda _: False, **replaced}
    del scope["__name__"]  # or the tracer would look the names up in that module
    return types.FunctionType(function.__code__.replace(), scope, "seen_through", function.__defaults__)


_attention_mode: contextvars.ContextVar[DrawingFrom] = contextvars.ContextVar("attending")


def _redirected(function: Callable[..., object]) -> Callable[..., object]:
    return lambda *args, **kwargs: _attention_mode.get().__torch_function__(function, (), args, kwargs)


def _check_key_padding_mask(mask: Tensor, keys: int, examples: int) -> None:
    """Does what torch's function of this name does, whose message the tracer cannot follow."""
    if mask.shape[0] != examples or mask.shape[1] != keys:
        raise AssertionError("The key_padding_mask must have a row for each example, and a column for each key.")


_multi_head_attention = _with_inner_calls_visible(
    F.multi_head_attention_forward, _check_key_padding_mask=_check_key_padding_mask
)
_eager_multi_head_attention = _with_inner_calls_visible(
    F.multi_head_attention_forward,
    dropout=_redirected(F.dropout),
    scaled_dot_product_attention=_redirected(F.scaled_dot_product_attention),
)


def _multi_head(mode: DrawingFrom, *args: object, **kwargs: object) -> object:
    if is_dynamo_compiling():
        with mode:
            return _multi_head_attention(*args, **kwargs)
    # Entering the mode would slow each of the function's many calls, so only the two that draw are redirected.
    token = _attention_mode.set(mode)
    try:
        return _eager_multi_head_attention(*args, **kwargs)
    finally:
        _attention_mode.reset(token)


def _shape_argument(positional: tuple[Any, ...], keyword: Sequence[int] | None) -> tuple[int, ...]:
    if keyword is not None:
        return tuple(keyword)
    return tuple(positional[0]) if len(positional) == 1 and isinstance(positional[0], Sequence) else positional


def _draw_floats(stream: Stream, shape: Sequence[int], dtype: torch.dtype | None, is_normal: bool) -> Tensor:
    dtype = dtype or torch.get_default_dtype()
    if dtype.is_complex:
        pairs = _draw_floats(stream, (*shape, 2), dtype.to_real(), is_normal)
        return torch.view_as_complex(pairs * math.sqrt(0.5) if is_normal else pairs)
    return distributions.standard_normal(stream, shape, dtype) if is_normal else stream.unit(shape, dtype)


def _rand_replacement(is_normal: bool) -> Callable[..., Tensor]:
    def replacement(
        mode: DrawingFrom,
        *sizes: int | Sequence[int],
        size: Sequence[int] | None = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> Tensor:
        drawn = _draw_floats(mode.next(options.get("device")), _shape_argument(sizes, size), dtype, is_normal)
        return drawn.requires_grad_() if options.get("requires_grad") else drawn

    return replacement


def _like_replacement(factory: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def replacement(mode: DrawingFrom, input: Tensor, *args: object, **options: object) -> Tensor:
        like = {"dtype": options.get("dtype") or input.dtype, "device": options.get("device") or input.device}
        return factory(mode, *args, **{**options, **like, "size": input.shape})

    return replacement


def _randint(
    mode: DrawingFrom,
    *args: Any,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    **named: Any,
) -> Tensor:
    given = list(args)
    size = named["size"] if "size" in named else given.pop()
    high = named["high"] if "high" in named else given.pop()
    low = given.pop() if given else named.get("low", 0)
    return distributions.integers(mode.next(device), tuple(size), low, high).to(dtype or torch.int64)


def _randperm(
    mode: DrawingFrom, n: int, dtype: torch.dtype | None = None, device: torch.device | str | None = None, **_: object
) -> Tensor:
    return distributions.random_order(mode.next(device), n).to(dtype or torch.int64)


def _bernoulli(mode: DrawingFrom, input: Tensor, p: float | Tensor | None = None) -> Tensor:
    return distributions.booleans(mode.next(input.device), input if p is None else p, input.shape).to(input.dtype)


def _normal(
    mode: DrawingFrom,
    mean: float | Tensor = 0.0,
    std: float | Tensor = 1.0,
    size: Sequence[int] | None = None,
    **options: Any,
) -> Tensor:
    tensors = [parameter for parameter in (mean, std) if isinstance(parameter, Tensor)]
    if size is not None:
        return mean + std * _draw_floats(mode.next(options.get("device")), tuple(size), options.get("dtype"), True)
    shape = torch.broadcast_shapes(*[tensor.shape for tensor in tensors])
    return (mean + std * _draw_floats(mode.next(tensors[0].device), shape, tensors[0].dtype, True)).detach()


def _filled(tensor: Tensor, values: Tensor) -> Tensor:
    with torch.no_grad():  # `nn.init` has functions of the same names, for parameters
        return tensor.copy_(values)


def _uniform_(mode: DrawingFrom, tensor: Tensor, a: float = 0.0, b: float = 1.0, **named: float) -> Tensor:
    low, high = named.get("from", a), named.get("to", b)
    return _filled(
        tensor, low + (high - low) * _draw_floats(mode.next(tensor.device), tensor.shape, tensor.dtype, False)
    )


def _normal_(mode: DrawingFrom, tensor: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor:
    return _filled(tensor, mean + std * _draw_floats(mode.next(tensor.device), tensor.shape, tensor.dtype, True))


def _bernoulli_(mode: DrawingFrom, tensor: Tensor, p: float | Tensor = 0.5) -> Tensor:
    return _filled(tensor, _bernoulli(mode, tensor, p))


@opaque
def _checked(chances: Tensor) -> Tensor:
    return checked_chances(chances)[0]


def _multinomial(mode: DrawingFrom, input: Tensor, num_samples: int, replacement: bool = False) -> Tensor | None:
    if input.dim() not in (1, 2) or not input.is_floating_point() or not input.shape[-1] or num_samples < 1:
        return None  # torch raises its own error
    if not replacement and num_samples > input.shape[-1]:
        return None
    stream = mode.next(input.device)
    chances = _checked(input.detach())
    if replacement:
        return distributions.choices(stream, chances, num_samples)
    # Each category waits for an exponential time at its own rate, and the first to arrive are drawn.
    waits = -(-stream.unit(input.shape, torch.float64)).log1p() / chances
    return waits.topk(num_samples, largest=False).indices


_REPLACEMENTS: dict[str, Callable[..., object]] = {
    "dropout": _dropout,
    "dropout1d": _channel_dropout(lambda axes: 2 if axes == 3 else 1),
    "dropout2d": _channel_dropout(lambda _: 2),
    "dropout3d": _channel_dropout(lambda axes: 2 if axes == 5 else 1),
    "scaled_dot_product_attention": _attention,
    "multi_head_attention_forward": _multi_head,
    "rand": _rand_replacement(is_normal=False),
    "randn": _rand_replacement(is_normal=True),
    "randint": _randint,
    "rand_like": _like_replacement(_rand_replacement(is_normal=False)),
    "randn_like": _like_replacement(_rand_replacement(is_normal=True)),
    "randint_like": _like_replacement(_randint),
    "randperm": _randperm,
    "bernoulli": _bernoulli,
    "bernoulli_": _bernoulli_,
    "normal": _normal,
    "normal_": _normal_,
    "uniform_": _uniform_,
    "multinomial": _multinomial,
}
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_DRAW_WHILE_TRAINING = (
    *("alpha_dropout", "alpha_dropout_", "feature_alpha_dropout", "feature_alpha_dropout_", "rrelu", "rrelu_"),
    *("dropout_", "feature_dropout", "feature_dropout_", "native_dropout"),
)
_DRAW_ALWAYS = (
    *("binomial", "poisson", "cauchy_", "exponential_", "geometric_", "log_normal_", "random_", "gumbel_softmax"),
    *("_standard_gamma", "_sample_dirichlet", "kaiming_uniform_", "svd_lowrank", "pca_lowrank"),
    *(f"fractional_max_pool{axes}d{suffix}" for axes in (2, 3) for suffix in ("", "_with_indices")),
)
_RANDOM_FUNCTIONS = (*_REPLACEMENTS, *_RECURRENT, *_DRAW_WHILE_TRAINING, *_DRAW_ALWAYS)
_OVERLOADS = (
    "default",
    "input",
    "data",
    "low",
    "low_dtype",
    "p",
    "float",
    "Tensor",
    "Tensor_Tensor",
    "Tensor_float",
    "float_Tensor",
    "float_float",
)
# An exported program calls operators by names such as "dropout.default".
_WATCHED = {"unflatten": "unflatten"} | {
    called: name for name in _RANDOM_FUNCTIONS for called in (name, *(f"{name}.{overload}" for overload in _OVERLOADS))
}


def _draws_anything(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if name in _RECURRENT:  # their first float is the chance of dropout, and `training` follows it
        chance_index = [type(argument) for argument in args].index(float)
        return args[chance_index] > 0 and args[chance_index + 1]
    if name in _DRAW_WHILE_TRAINING:
        flags = [argument for argument in args if isinstance(argument, bool)]
        return kwargs.get("training", kwargs.get("train", bool(flags) and flags[0]))
    return True


@static
def _refuse_global_generator(name: str) -> None:
    raise ValueError(
        f"{name} draws from torch's global generator, which a compiled function cannot seed from its key. "
        "Draw with pe.random, from the key that make_step(..., with_key=True) passes."
    )


@static
def _start_watching_trace() -> int:
    """Returns the number of draws so far. From now on the tracer shows a mode every random function."""
    show_to_modes(getattr(torch, name) for name in _RANDOM_FUNCTIONS if hasattr(torch, name))
    return len(random_operators())


@static
def _refuse_draws_since(draws_before: int) -> None:
    for name in random_operators()[draws_before:]:
        _refuse_global_generator(name)
