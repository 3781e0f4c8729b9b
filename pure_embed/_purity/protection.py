"""Lets a loss or a module use tensors whose memory belongs to a state, without a way to write to that memory.

A function of torch that is known only to read gets the tensor itself. Any other gets a copy, which stands for the
tensor from then on. Afterwards the copies show what was written to.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from pure_embed_kernels.private_torch import pytree
from pure_embed_kernels.private_torch.modes import (
    function_mode_depth,
    has_dispatch_mode,
    is_in_function_mode,
    is_inside_compiler,
    leave_function_modes,
    outside_inference_mode,
    without_function_modes,
)
from pure_embed_kernels.private_torch.tensors import has_storage, share_memory, version
from pure_embed_kernels.private_torch.tracer import count_foreach_writes
from pure_embed_kernels.private_torch.transforms import without_transforms

from .._base.pytrees import PyTree
from .._base.tracing import is_in_a_subgraph, opaque, static
from . import norm_layers
from .read_only_functions import GET_DATA, SET_DATA, BagCall, EmbeddingCall, TorchFunction, running_statistics, use_of

R = TypeVar("R")
Arguments: TypeAlias = Sequence[Any]
Keywords: TypeAlias = dict[str, Any]
Path: TypeAlias = str | pytree.KeyPath
_SEQUENCES = list, tuple
# TorchScript, C++ extensions and compiled functions bypass the mode, so only a copy protects a tensor from them.
# A copy of this size costs as much as a few calls of torch.
_COPIED_AT_ONCE_BYTES = 1 << 20


def unobserved(function: Callable[..., R], *arguments: object) -> R:
    """Runs library code in the middle of a loss without the function modes, which would slow each call of torch."""
    return function(*arguments) if is_dynamo_compiling() else without_function_modes(function, arguments)


def copy_of(tensor: Tensor) -> Tensor:
    """Returns a copy that passes gradients on and counts writes, even if it is first needed in inference mode."""
    with outside_inference_mode():
        return tensor.clone()


def is_cheap_to_copy(tensor: Tensor) -> bool:
    return tensor.numel() * tensor.itemsize <= _COPIED_AT_ONCE_BYTES


def _write_count(tensor: Tensor) -> int:
    plain = without_transforms(tensor)
    return 0 if plain.is_inference() else version(plain)


class Protected:
    """A tensor that the code has been given, and the copy of it if one was needed."""

    copy: Tensor | None = None
    is_read = False  # whether the code has used its elements
    is_writable = False  # true of a module's buffer, whose copy becomes part of the next state
    has_uncounted_write = False
    has_row_lookup = False  # whether a subclass implements `rows`
    writes = 0  # the tensor's count of writes when it was handed out

    def __init__(self, tensor: Tensor, what: str, path: Path) -> None:
        self.tensor = tensor
        self.what = what  # what error messages call the tensor, such as "parameter"
        self.path = path

    def current(self) -> Tensor:
        return self.tensor if self.copy is None else self.copy

    def for_reading(self) -> Tensor:
        self.is_read = True
        return self.current()

    def for_writing(self) -> Tensor:
        tensor = self.for_reading()
        if self.copy is None:
            self.copy = copy_of(tensor)
        return self.copy

    def root(self) -> Protected:
        return self

    def rows(self, function: TorchFunction, args: Arguments, kwargs: Keywords) -> Tensor | None:
        """Returns the result of a call that takes some rows of the tensor, if there is a quicker way than torch's."""
        return None

    def is_written(self) -> bool:
        if self.has_uncounted_write or _write_count(self.tensor) != self.writes:
            return True
        return self.copy is not None and (_write_count(self.copy) > 0 or _values_differ(self.copy, self.tensor))


def _values_differ(copy: Tensor, tensor: Tensor) -> bool:
    """Detects writes that torch does not count, such as NumPy's. It skips GPUs, where the host would have to wait."""
    if not copy.is_cpu or not has_storage(copy) or has_dispatch_mode():
        return False
    return not torch.equal(copy, tensor) and not torch.allclose(copy, tensor, rtol=0, atol=0, equal_nan=True)


class Private(Protected):
    """A tensor that is a copy from the start, so that the mode need not look at its uses."""

    is_writable = True

    def __init__(self, tensor: Tensor, what: str, path: Path) -> None:
        super().__init__(tensor, what, path)
        self.copy = tensor


class CopiedViews(Protected):
    """Watches `Private` views of some copies on the CPU, with one comparison for each copy."""

    def __init__(
        self, views: Sequence[Private], copies: Sequence[Tensor], sources: Sequence[Tensor], what: str
    ) -> None:
        super().__init__(copies[0], what, views[0].path)
        self.views = views
        self.pairs = list(zip(copies, sources, strict=True))
        self.addresses = [view.tensor.data_ptr() for view in views]

    def is_written(self) -> bool:
        for view, address in zip(self.views, self.addresses, strict=True):
            if view.tensor.data_ptr() != address:  # its `data` has been set
                self.path = view.path
                return True
        for copy, source in self.pairs:
            if version(copy) or _values_differ(copy, source):
                self.path = self._first_changed_view(copy, source).path
                return True
        return False

    def _first_changed_view(self, copy: Tensor, source: Tensor) -> Protected:
        element = int((copy != source).flatten().int().argmax())
        address = copy.data_ptr() + element * copy.itemsize
        view_at = dict(zip(self.addresses, self.views, strict=True))
        return view_at[max(start for start in view_at if start <= address)]


class _View(Protected):
    """A view of a protected tensor. Once the base has a copy, this stands for the same view of that copy."""

    is_writable = True  # a write is detected on the base instead

    def __init__(self, tensor: Tensor, base: Protected, make: Callable[[Tensor], Tensor]) -> None:
        super().__init__(tensor, base.what, base.path)
        self.base = base
        self.make = make

    def root(self) -> Protected:
        return self.base.root()

    def current(self) -> Tensor:
        return self.tensor if self.root().copy is None else self.for_writing()

    def for_writing(self) -> Tensor:
        if self.copy is None:
            base = self.base.for_writing()
            with outside_inference_mode():
                self.copy = self.make(base if self.tensor.requires_grad else base.detach())
        return self.copy


class Protection(TorchFunctionMode):
    """The function mode that protects tensors in eager code."""

    key: Callable[[Any], Hashable] = staticmethod(id)  # gives a tensor's key in `protected`
    is_traced = False

    def __init__(self, beneath: TorchFunctionMode | None) -> None:
        """Calls pass on to `beneath`. That is quicker than having it on torch's stack of modes."""
        self.beneath = beneath
        self.protected: dict[Hashable, Protected] = {}
        self.used: dict[Hashable, None] | None = None  # if set, it collects the tensors whose elements the code uses

    def handed_out(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Returns the tensors to give the code in place of these. The caller must then `add` each of them."""
        return tensors

    def add(self, protected: Protected) -> Tensor:
        self.watch(protected)
        self.protected[self.key(protected.tensor)] = protected
        return protected.tensor

    def watch(self, protected: Protected) -> None:
        """Records the tensor's count of writes, because code that bypasses the mode can write to the tensor itself."""
        protected.writes = _write_count(protected.tensor)

    def protected_tree(self, tree: PyTree, what: str) -> PyTree:
        """Returns a new pytree to give the code, in which every tensor is protected."""
        found, structure = pytree.tree_flatten_with_path(tree)
        leaves = [
            self.add(Protected(self.handed_out([leaf])[0], what, path)) if isinstance(leaf, Tensor) else leaf
            for path, leaf in found
        ]
        return pytree.tree_unflatten(leaves, structure)

    def observing(self, function: Callable[[], R]) -> R:
        """Runs `function` in this mode. Ctrl-C can come while torch has taken the mode off its stack for a moment."""
        depth = function_mode_depth()
        try:
            self.__enter__()
            return function()
        finally:
            leave_function_modes(depth)

    def redirecting(self, aliases: Mapping[Hashable, Protected], function: Callable[[], R]) -> R:
        """Runs `function` while each alias stands for a protected tensor. Meanwhile `used` collects nothing."""
        used, protected = self.used, self.protected
        shadowed = [(key, protected[key]) for key in aliases if key in protected] if protected else []
        protected.update(aliases)
        self.used = None
        try:
            return function()
        finally:
            self.used = used
            for key in aliases:
                del protected[key]
            protected.update(shadowed)

    def find(self, tensor: Tensor) -> Protected | None:
        return self.protected.get(self.key(tensor))

    def current(self, tensor: Tensor) -> Tensor:
        """Returns the tensor that holds what the code has written to this one: its copy, if it has one."""
        protected = self.find(tensor)
        return tensor if protected is None else protected.current()

    def refuse_writes(self, writer: str, among: Iterable[Protected]) -> None:
        for protected in among:
            if not protected.is_writable and protected.is_written():
                raise _write_error(writer, protected.what, _path_text(protected.path))

    def _keys(self, values: Collection[object]) -> list[Hashable]:
        keys: list[Hashable] = []
        for value in values:
            if isinstance(value, Tensor):
                keys.append(self.key(value))
            elif isinstance(value, _SEQUENCES):
                keys += self._keys(value)
        return keys

    def __torch_function__(
        self, func: TorchFunction, types: Sequence[type], args: Arguments = (), kwargs: Keywords | None = None
    ) -> object:
        kwargs = kwargs or {}
        if is_dynamo_compiling() and not self.is_traced:  # eager code has called a compiled function
            return self._call(func, args, kwargs)
        keys = self._keys((*args, *kwargs.values()) if kwargs else args)
        if self.used is not None and use_of(func) != "describes":
            self.used.update(dict.fromkeys(keys))
        for key in keys:
            if key in self.protected:
                return self._call_with_protected(func, args, kwargs, keys)
        return self._call(func, args, kwargs)

    def _call_with_protected(
        self, func: TorchFunction, args: Arguments, kwargs: Keywords, keys: list[Hashable]
    ) -> object:
        for protected in [self.protected[key] for key in keys if key in self.protected]:
            if protected.has_row_lookup:
                rows = unobserved(protected.rows, func, *self._replaced(args, kwargs, _for_row_lookup))
                if rows is not None:
                    return rows
        if use_of(func) == "describes":
            return self._call(func, *self._replaced(args, kwargs, _for_describing))
        return self._call_on_whole_tensors(func, args, kwargs)

    def _call(self, func: TorchFunction, args: Arguments, kwargs: Keywords) -> object:
        if func is F.batch_norm:
            return norm_layers.batch_norm(*args, **kwargs)
        if func is F.instance_norm:
            return norm_layers.instance_norm(*args, **kwargs)
        if self.beneath is None:
            return func(*args, **kwargs)
        return self.beneath.__torch_function__(func, (), args, kwargs)

    def for_reading(self, value: R) -> R | Tensor:
        """Returns what library code should read in place of a value, because the mode does not see that code."""
        protected = self.protected.get(self.key(value))
        return value if protected is None else protected.for_reading()

    def _call_on_whole_tensors(self, func: TorchFunction, args: Arguments, kwargs: Keywords) -> object:
        if func is F.embedding or func is F.embedding_bag:
            call = EmbeddingCall(*args, **kwargs) if func is F.embedding else BagCall(*args, **kwargs)
            # The optimizers take dense gradients, which have the same values.
            args, kwargs = (), {**call._asdict(), "sparse": False}
            is_reading = call.max_norm is None
        else:
            is_reading = use_of(func) == "reads" and "out" not in kwargs
        if is_reading:
            return self._call(func, *self._replaced(args, kwargs, _for_reading))
        if use_of(func) == "views" and args:
            return self._view(func, args, kwargs)
        self._record_uncounted_writes(func, args, kwargs)
        return self._call(func, *self._replaced(args, kwargs, self._for_writing))

    def _for_writing(self, protected: Protected) -> Tensor:
        return unobserved(protected.for_writing)

    def _view(self, func: TorchFunction, args: Arguments, kwargs: Keywords) -> object:
        base = self.find(args[0])
        (first, *others), kwargs = self._replaced(args, kwargs, _for_reading)
        if base is not None and func == GET_DATA and not base.root().is_writable:
            func = Tensor.detach  # it does the same, but shares its count of writes with the base
        result = func(first, *others, **kwargs)
        if base is not None and result is first:
            return base.tensor
        if base is None or base.root().copy is not None:
            return result
        unobserved(self._protect_view, result, base, functools.partial(_call_on_base, func, others, kwargs))
        return result

    def _protect_view(self, view: Tensor, base: Protected, make: Callable[[Tensor], Tensor]) -> None:
        if view.layout != torch.strided or share_memory(without_transforms(view), without_transforms(base.tensor)):
            self.add(_View(view, base, make))

    def _record_uncounted_writes(self, func: TorchFunction, args: Arguments, kwargs: Keywords) -> None:
        written = running_statistics(*args, **kwargs) if func is F.batch_norm else []
        if not self.is_traced and func == SET_DATA:
            written = [args[0]]
        for tensor in written:
            protected = self.find(tensor)
            if protected is not None:
                protected.root().has_uncounted_write = True

    def _replaced(
        self, args: Arguments, kwargs: Keywords, use: Callable[[Protected], Tensor]
    ) -> tuple[Arguments, Keywords]:
        """Returns the arguments with `use(protected)` in place of each protected tensor."""
        return self._replaced_in(args, use), dict(zip(kwargs, self._replaced_in(kwargs.values(), use), strict=True))

    def _replaced_in(self, values: Iterable[object], use: Callable[[Protected], Tensor]) -> list[object]:
        results = []
        for value in values:
            if isinstance(value, Tensor):
                protected = self.protected.get(self.key(value))
                value = value if protected is None else use(protected)
            elif isinstance(value, _SEQUENCES) and not isinstance(value, torch.Size):
                items = self._replaced_in(value, use)
                value = items if isinstance(value, list) else tuple(items)
            results.append(value)
        return results


def _call_on_base(func: TorchFunction, others: Arguments, kwargs: Keywords, first: Tensor) -> Tensor:
    return func(first, *others, **kwargs)


def _for_describing(protected: Protected) -> Tensor:
    return protected.current() if protected.is_writable else protected.tensor


def _for_row_lookup(protected: Protected) -> Tensor:
    return protected.tensor if protected.has_row_lookup else protected.for_reading()


def _for_reading(protected: Protected) -> Tensor:
    return protected.for_reading()


def _path_text(path: Path) -> str:
    return path if isinstance(path, str) else pytree.keystr(path)


def _write_error(writer: str, what: str, path: str) -> ValueError:
    advice = {
        "attribute": "Make it a buffer, which becomes part of the state.",
        "extra": "Write to a clone, and return that with pe.with_extra.",
    }.get(what, "Compute the new values without writing, or set them between steps, with pe.with_rows or pe.lerp.")
    named = what + path if path[:1] in ("", "[") else f"{what} {path!r}"
    return ValueError(f"The {writer} writes to its {named}, but it may change nothing that it is given. {advice}")


def _itself(tensor: Tensor) -> Tensor:
    return tensor


class TracedProtection(Protection):
    """The function mode that protects tensors under torch.compile's tracer.

    The tracer does not show a mode views such as `.T` or `.data`, so the code gets copies from the start. Those cost
    nothing, as the compiler drops them. A write is refused while tracing, before anything has run.
    """

    is_traced = True

    def __init__(self, beneath: TorchFunctionMode | None) -> None:
        super().__init__(beneath)
        self.key = _itself
        self.exposed: list[Tensor] = []  # every tensor that a function may have written to

    def handed_out(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return _copies(list(tensors))

    def watch(self, protected: Protected) -> None:
        pass

    def observing(self, function: Callable[[], R]) -> R:
        with self:
            return function()

    def __torch_function__(
        self, func: TorchFunction, types: Sequence[type], args: Arguments = (), kwargs: Keywords | None = None
    ) -> object:
        if not is_in_a_subgraph():
            return super().__torch_function__(func, types, args, kwargs)
        # In a subgraph torch allows no change to an outer object, and no write to a tensor either.
        args, kwargs = self._replaced(args, kwargs or {}, Protected.current)
        return Protection._call(self, torch.unflatten if func is Tensor.unflatten else func, args, kwargs)

    def refuse_writes(self, writer: str, among: Iterable[Protected]) -> None:
        read_only = [protected for protected in among if not protected.is_writable]
        for protected in read_only:
            if protected.has_uncounted_write:
                raise _write_error(writer, protected.what, _path_text(protected.path))
        suspects = self.exposed + ([protected.tensor for protected in read_only] if _count_foreach_writes() else [])
        if suspects and read_only:
            names = [[protected.what, _path_text(protected.path)] for protected in read_only]
            _refuse_traced_writes(writer, names, [protected.tensor for protected in read_only], suspects)

    def _call(self, func: TorchFunction, args: Arguments, kwargs: Keywords) -> object:
        if "out" in kwargs or use_of(func) == "may write":
            self.exposed += self._keys((*args, *kwargs.values()))  # type: ignore[arg-type]
        if func is Tensor.unflatten:  # the tracer cannot follow the method's call of `super`
            return torch.unflatten(*args, **kwargs)
        return super()._call(func, args, kwargs)

    def _for_writing(self, protected: Protected) -> Tensor:
        return protected.for_reading()

    def _view(self, func: TorchFunction, args: Arguments, kwargs: Keywords) -> object:
        return self._call(func, *self._replaced(args, kwargs, _for_reading))


@static
def _count_foreach_writes() -> bool:
    return count_foreach_writes()


def new_protection(beneath: TorchFunctionMode | None = None) -> Protection:
    return TracedProtection(beneath) if is_dynamo_compiling() else Protection(beneath)


def is_protecting() -> bool:
    """Whether this thread is inside an eager loss or an eager call of a module."""
    return function_mode_depth() > 0 and is_in_function_mode(Protection)


@opaque
def _copies(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor.clone() for tensor in tensors]


@opaque
def _refuse_traced_writes(writer: str, names: list[list[str]], protected: list[Tensor], exposed: list[Tensor]) -> None:
    """Raises if a protected tensor was written to.

    Tables are views of one buffer, so a write belongs to the last table that starts before it.
    """
    if not is_inside_compiler():  # the traced graph is running on real tensors, whose counts have earlier writes
        return
    for written in [without_transforms(suspect) for suspect in exposed if _write_count(suspect)]:
        name_at = {
            tensor.storage_offset(): name
            for name, tensor in zip(names, map(without_transforms, protected), strict=True)
            if share_memory(tensor, written) and tensor.storage_offset() <= written.storage_offset()
        }
        if name_at:
            raise _write_error(writer, *name_at[max(name_at)])
