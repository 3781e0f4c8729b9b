"""Runs a split module's code as a pure function, on a copy of the module that holds the state's tensors."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from pure_embed_kernels.private_torch import pytree
from pure_embed_kernels.private_torch.autograd import has_gradient_hooks
from pure_embed_kernels.private_torch.modules import BUFFERS, PARAMETERS, buffers_of, parameters_of
from pure_embed_kernels.private_torch.transforms import is_transformed

from .._base.errors import described
from .._base.pytrees import PyTree
from .._base.torch_modes import cleans_up_after_errors
from .._dense.state import assembled
from .._purity.norm_layers import STATISTICS, writable_statistic
from .._purity.protection import Private, Protected, copy_of, is_cheap_to_copy, new_protection, unobserved
from .._random.redirect_torch import using
from .._tables.state import Taped
from .._training.loss_tape import LossTape, TapedDense, protected_parameters
from .._training.train_state import TrainState
from .dropped_values import (
    USE_A_BUFFER,
    AssignedValues,
    Unreadable,
    attribute_of,
    outdated_attribute_error,
    record_kept_value,
    refuse_running_values,
    replaces_a_python_value,
)
from .module_attributes import Assignment
from .module_copy import ModuleCopy
from .table_weights import ModuleTable, TableWeight, as_parameters, with_attributes, with_weight_on_demand
from .traced_module_copy import TracedModuleCopy

ModuleMethod: TypeAlias = str | Callable[..., object] | None


class ModuleParameter(NamedTuple):
    """Describes a parameter as it was when `apply` was made."""

    table: ModuleTable | None  # None for a dense parameter
    requires_grad: bool
    attributes: Mapping[str, object]  # those that the user has set on it


class ModuleLayout(NamedTuple):
    """Says where the tensors of a state belong in a module, by path."""

    parameters: dict[str, ModuleParameter]
    buffers: dict[str, str]  # the name of each in `extra`


class ModuleCall:
    """One call of `apply`. It fills a copy of the module from the state, runs it, and checks what has changed."""

    def __init__(self, module: nn.Module, layout: ModuleLayout, state: TrainState) -> None:
        self.layout = layout
        self.emb = state.embeddings
        tape = self.emb._tape if isinstance(self.emb, Taped) else None
        self.tape = tape if isinstance(tape, LossTape) else None
        if self.tape is not None:
            self.tape.require_loss_level()
        self.protection = new_protection() if self.tape is None else self.tape.protection
        self.extra = state.extra
        self.dense = self._dense_parameters(state)
        self.tables: dict[str, TableWeight] = {}
        self.buffers: dict[str, Protected] = {}  # by their names in `extra`
        self.carried_buffers: list[str] = []  # the names of those that go into the next state
        self.shared_buffers: list[str] = []  # the names of those that several submodules have
        self.aliases: dict[Hashable, Protected] = {}  # what stands for each tensor of the original module
        self.attributes: dict[Hashable, Protected] = {}  # the aliases of tensors that are not in the state
        self.new_attributes: list[str] = []  # those that had no value before this call in a loss
        self.module_copy = TracedModuleCopy(module) if is_dynamo_compiling() else ModuleCopy(module)
        tensors = {prefix: self._tensors_of(each, prefix) for prefix, each in self.module_copy.modules.items()}
        self.aliases_in_state = dict(self.aliases)
        self.module_copy.fill(self._replacement, tensors)

    def _dense_parameters(self, state: TrainState) -> Mapping[str, Protected]:
        """Returns the state's dense parameters by path, protected against writes."""
        dense = state.dense
        if dense is None:
            return {}
        if not isinstance(dense, TapedDense):
            _, parameters = protected_parameters(self.protection, dense, as_trained=list)
        elif dense._tape is self.tape:
            parameters = dense._tape.parameters
        else:  # The loss has paired them with another state's tables. The loss's mode already sees their uses.
            parameters = [Private(each.tensor, each.what, each.path) for each in dense._tape.parameters]
        for each, tensor in zip(parameters, as_parameters([each.tensor for each in parameters]), strict=True):
            each.tensor = tensor
        by_path = assembled(dense, parameters, ())  # type: ignore[arg-type]
        return by_path if isinstance(by_path, dict) else {}

    def _tensors_of(self, module: nn.Module, prefix: str) -> dict[str, object]:
        """Returns the attributes through which a submodule's copy has its parameters and buffers."""
        buffers = {}
        for name, original in buffers_of(module).items():
            buffers[name] = self._buffer(original, prefix + name, is_statistic=module.training and name in STATISTICS)
        parameters = {}
        for name, original in parameters_of(module).items():
            parameters[name] = self._parameter(original, prefix + name)
        attributes: dict[str, object] = {PARAMETERS: parameters, BUFFERS: buffers}
        if type(parameters.get("weight")) is TableWeight and not is_dynamo_compiling():
            on_demand = with_weight_on_demand(module, self.module_copy.copies[id(module)], parameters)
            if on_demand is not None:
                return attributes | on_demand
        for name, parameter in list(parameters.items()):
            if type(parameter) is TableWeight:
                parameters[name] = parameter.tensor
        return attributes

    def _parameter(self, original: Tensor | None, path: str) -> Tensor | TableWeight | None:
        if original is None:
            return None
        if path not in self.layout.parameters:
            raise ValueError(f"The module has got the parameter {path!r} since it was split, so no state has it.")
        table, requires_grad, attributes = self.layout.parameters[path]
        if self.tape is not None:
            _require_unchanged_since_split(original, path, requires_grad)
        if table is not None:
            if table.name not in self.tables:
                self.tables[table.name] = TableWeight(self.emb, self.tape, self.protection, table, path)
            self.aliases[self.protection.key(original)] = self.tables[table.name]
            return self.tables[table.name]
        if path not in self.dense:
            raise ValueError(f"This state is not from this module: it has no parameter {path!r}.")
        self.aliases[self.protection.key(original)] = self.dense[path]
        tensor = self.dense[path].tensor
        if tensor.shape != original.shape:
            raise ValueError(
                f"{path!r} has shape {list(original.shape)} in the module, but {list(tensor.shape)} in the state."
            )
        return with_attributes(tensor, attributes)

    def _buffer(self, original: Tensor | None, path: str, is_statistic: bool) -> Tensor | None:
        if original is None:
            return None
        if path not in self.layout.buffers:
            raise ValueError(f"The module has got the buffer {path!r} since it was split, so no state has it.")
        name = self.layout.buffers[path]
        if name in self.buffers:
            self.shared_buffers.append(name)
        else:
            value = self._value_of_buffer(name)
            self.buffers[name] = self._protected_buffer(writable_statistic(value) if is_statistic else value, name)
        self.aliases[self.protection.key(original)] = self.buffers[name]
        return self.buffers[name].tensor

    def _value_of_buffer(self, name: str) -> Tensor:
        if not isinstance(self.extra, Mapping) or name not in self.extra:
            raise ValueError(f"This state is not from this module: it has no buffer {name!r}.")
        if self.tape is None or not isinstance(self.tape.as_handed, Mapping) or name not in self.tape.as_handed:
            return self.extra[name]
        # As in torch, a second call in one loss goes on from the buffers that the first has left.
        is_as_handed = self.extra[name] is self.tape.as_handed[name]
        if is_as_handed or self.extra[name] is self.tape.handed_extra.get(name):
            self.carried_buffers.append(name)
        return self.tape.extra[name] if is_as_handed else self.extra[name]

    def _protected_buffer(self, value: Tensor, name: str) -> Protected:
        """Copies a small buffer now, and a large one if the module may write to it. A sparse one is read-only."""
        if value.layout != torch.strided:
            protected = Protected(value, "sparse buffer", name)
        elif is_dynamo_compiling():
            return Private(value.clone(), "buffer", name)
        elif is_cheap_to_copy(value):
            return Private(copy_of(value), "buffer", name)
        else:
            protected = Protected(value.view_as(value), "buffer", name)
            protected.is_writable = True
        self.protection.add(protected)
        return protected

    def _replacement(self, tensor: Tensor, path: str) -> Tensor:
        """Returns what the copy holds in place of a tensor in one of the module's attributes."""
        key = self.protection.key(tensor)
        if key not in self.aliases:
            is_computed = not is_dynamo_compiling() and not tensor.is_leaf and not is_transformed(tensor)
            (handed_out,) = self.protection.handed_out([tensor])
            protected = (Unreadable if is_computed or tensor.is_meta else Protected)(handed_out, "attribute", path)
            self.protection.watch(protected)
            self.aliases[key] = self.aliases[self.protection.key(handed_out)] = self.attributes[key] = protected
        return self.aliases[key].tensor

    def run(self, method: ModuleMethod, args: tuple[object, ...], kwargs: dict[str, object]) -> tuple[PyTree, PyTree]:
        """Returns the output and the next `extra`."""
        call = functools.partial(self._function(method), *args, **kwargs)
        if self.tape is not None:
            self.tape.cleanups.append(self.release)
            output = self.protection.redirecting(self.aliases, call)
            return output, unobserved(self._finish, _gets_the_module(method))
        if is_dynamo_compiling():
            return self._run_outside_a_loss(call)
        try:
            output, extra = self._run_outside_a_loss(call)
        except BaseException:
            self.release()
            raise
        finally:
            self.protection.protected.clear()  # its tables refer back to it, which would be a cycle
        if self.module_copy.may_have_cycles and not pytree.tree_any_only(Tensor, lambda x: x.requires_grad, output):
            self.module_copy.release()
        return output, extra

    def release(self) -> None:
        """Drops the views of the tables. If a cycle or a traceback kept one, the next step would copy its table."""
        self.module_copy.release()
        for table in self.tables.values():
            table.release()

    def _run_outside_a_loss(self, call: Callable[[], object]) -> tuple[PyTree, PyTree]:
        output = self.protection.observing(functools.partial(self.protection.redirecting, self.aliases, call))
        for table in self.tables.values():
            if table.stand_in is not None:
                output = _with_whole_table(output, table)
        return output, unobserved(self._finish, True)

    def compare_two_calls(self, method: ModuleMethod, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        """Raises if a second call on the same copy reads what the first has assigned, and assigns something else."""
        call = functools.partial(self._function(method), *args, **kwargs)
        inputs = set(map(id, pytree.tree_leaves((args, kwargs))))
        try:
            first = self._values_assigned_by(call)
            for path, values in first.items():
                for tensor in [each for each in values if isinstance(each, Tensor) and id(each) not in inputs]:
                    self._replacement(tensor, path)
            second = self._values_assigned_by(call)
        finally:
            self.release()
            self.protection.protected.clear()
        refuse_running_values(first, second, read={key for key, each in self.attributes.items() if each.is_read})

    def _values_assigned_by(self, call: Callable[[], object]) -> AssignedValues:
        with using(0):
            self.protection.observing(functools.partial(self.protection.redirecting, self.aliases, call))
        assigned: AssignedValues = {}
        for path, _, new in self.module_copy.changes():
            if path not in self.layout.buffers:
                assigned.setdefault(attribute_of(path), []).extend(pytree.tree_leaves(new))
        return assigned

    def _function(self, method: ModuleMethod) -> Callable[..., object]:
        """Returns what `method=` asks to call, bound to the copy."""
        root = self.module_copy.root
        if method is None:
            return root
        if isinstance(method, str):
            return _attribute_at(root, method)
        if not callable(method):
            raise TypeError(f"apply's method must be a name or a function, not {described(method)}.")
        if _gets_the_module(method):
            return functools.partial(method, root)
        owner = method if isinstance(method, nn.Module) else method.__self__  # type: ignore[attr-defined]
        if id(owner) not in self.module_copy.copies:
            raise ValueError(f"apply's method belongs to {described(owner)} that is no part of the module.")
        owner_copy = self.module_copy.copies[id(owner)]
        return owner_copy if owner is method else functools.partial(method.__func__, owner_copy)  # type: ignore[attr-defined]

    def _finish(self, can_read_the_copy: bool) -> PyTree:
        """Checks what the call has changed in the copy, and returns the next `extra`."""
        # A loss checks for writes to the state once it has returned, so in a loss only attributes are checked here.
        watched = self.protection.protected if self.tape is None else {}
        self.protection.refuse_writes("module", [*watched.values(), *self.attributes.values()])
        self.module_copy.refuse_changes_to_the_module()
        buffers = {name: each.current() for name, each in self.buffers.items() if each.copy is not None}
        for change in self.module_copy.changes():
            if change.path in self.layout.buffers:
                buffers[self.layout.buffers[change.path]] = self._new_buffer(change)
            else:
                self._check_dropped_change(change, can_read_the_copy)
        if self.tape is not None:
            self.tape.aliases.update(self.aliases)
            self.tape.stale.update(self.aliases_in_state)
            carried = {name: buffers[name] for name in self.carried_buffers if name in buffers}
            if carried:
                self.tape.replace_extra({**self.tape.extra, **carried})
        return {**self.extra, **buffers} if buffers else self.extra

    def _new_buffer(self, change: Assignment) -> Tensor:
        path, old, new = change
        assert isinstance(old, Tensor)
        is_alike = isinstance(new, Tensor) and new.shape == old.shape and new.dtype == old.dtype
        if not isinstance(new, Tensor) or (self.tape is not None and not is_alike):
            raise ValueError(
                f"The module sets its buffer {path!r} to {described(new)}, but the state's is {described(old)}, and a "
                "step keeps the shapes and dtypes of a state."
            )
        if self.layout.buffers[path] in self.shared_buffers:
            raise ValueError(f"The module replaces its buffer {path!r}, which it shares. Write to it in place.")
        return self.protection.current(new).clone()  # it may be a view of the batch or of a table

    def _check_dropped_change(self, change: Assignment, can_read_the_copy: bool) -> None:
        """A change to anything but a buffer is dropped with the copy. This raises where it would be missed."""
        path, old, new = change
        if path in self.layout.parameters:
            raise ValueError(f"The module replaces its parameter {path!r} in forward, but a state cannot change.")
        if isinstance(old, Tensor):
            self._check_replaced_tensor(path, old, new)
        elif replaces_a_python_value(change):
            raise ValueError(
                f"The module changes its attribute {path!r} in forward. {USE_A_BUFFER} If another method resets it, "
                "call both in a function that you pass as method=."
            )
        elif self.tape is not None:
            record_kept_value(self.tape, change, can_read_the_copy)
            self.new_attributes.append(attribute_of(path))

    def _check_replaced_tensor(self, path: str, old: Tensor, new: object) -> None:
        if new is None:  # the call resets a cache, which other calls would still read
            raise outdated_attribute_error(path)
        if isinstance(new, Tensor) and (new.device != old.device or new.dtype != old.dtype):
            return  # as in `self.graph = self.graph.to(device)`, which each call can do again
        for key, protected in self.attributes.items():
            if protected.tensor is old and protected.is_read:
                raise ValueError(f"The module reads and then replaces its attribute {path!r}. {USE_A_BUFFER}")
            if protected.tensor is old and self.tape is not None:
                self.tape.stale[key] = protected


def _gets_the_module(method: ModuleMethod) -> bool:
    """Whether it is a free function, which takes the module first, and not a submodule or a module's method."""
    return callable(method) and not isinstance(getattr(method, "__self__", method), nn.Module)


def _attribute_at(module: nn.Module, path: str) -> Callable[..., object]:
    found: object = module
    for name in path.split("."):
        found = getattr(found, name, None)
    if not callable(found):
        raise ValueError(f"The module has no method {path!r}.")
    return found


def _require_unchanged_since_split(parameter: Tensor, path: str, required_grad: bool) -> None:
    if parameter.requires_grad != required_grad:
        raise ValueError(
            f"Parameter {path!r} has had requires_grad_({parameter.requires_grad}) since the module was split, but the "
            "state says what trains. Split the module again, or undo that and freeze it in the state."
        )
    if not is_dynamo_compiling() and has_gradient_hooks(parameter):
        raise ValueError(f"Parameter {path!r} has got hooks since the module was split, which no step would call.")


def _with_whole_table(output: PyTree, table: TableWeight) -> PyTree:
    """Puts the table's values into the output, if the module has returned the stand-in for its weight."""
    stand_in = table.stand_in
    if not any([leaf is stand_in for leaf in pytree.tree_leaves(output)]):  # noqa: C419
        return output
    return pytree.tree_map(lambda leaf: table.for_reading() if leaf is stand_in else leaf, output)


class Apply:
    """`apply(state, *args, method=None, with_buffers=False, **kwargs)`, as `split` describes it."""

    def __init__(self, module: nn.Module, layout: ModuleLayout) -> None:
        self.module = module
        self.layout = layout
        self.dropped_safely: set[str] = set()  # attributes that a call sets, and that no later one would need
        keywords = inspect.signature(module.forward).parameters
        self.forward_has_method = "method" in keywords
        self.forward_takes_any_keyword = any(each.kind is each.VAR_KEYWORD for each in keywords.values())

    @cleans_up_after_errors
    def __call__(self, state: TrainState, /, *args: object, with_buffers: bool = False, **kwargs: Any) -> Any:
        if not isinstance(state, TrainState):
            raise TypeError(
                f"apply takes the TrainState that split made, and then the module's inputs, not {described(state)}."
            )
        if is_dynamo_compiling() and isinstance(state.embeddings, Taped) and state.embeddings._tape.is_eager:
            return torch.compiler.disable(self)(state, *args, with_buffers=with_buffers, **kwargs)
        method = kwargs.pop("method") if "method" in kwargs and self._selects_what_to_call(kwargs["method"]) else None
        call = unobserved(ModuleCall, self.module, self.layout, state)
        output, extra = call.run(method, args, kwargs)
        if (
            call.new_attributes
            and not is_dynamo_compiling()
            and not self.dropped_safely.issuperset(call.new_attributes)
        ):
            self._refuse_carried_values(call, method, args, kwargs)
        return (output, extra) if with_buffers else output

    def _refuse_carried_values(
        self, call: ModuleCall, method: ModuleMethod, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> None:
        """Only a later call shows whether a new attribute is a running value, so this tries two calls in a row."""
        assert call.tape is not None
        args, kwargs = pytree.tree_map_only(Tensor, lambda each: each.detach().clone(), (args, kwargs))
        # A forward that itself takes a gradient cannot run outside its loss, and raises RuntimeError.
        with torch.no_grad(), contextlib.suppress(RuntimeError):
            unobserved(ModuleCall, self.module, self.layout, call.tape.given).compare_two_calls(method, args, kwargs)
        self.dropped_safely.update(call.new_attributes)

    def _selects_what_to_call(self, method: object) -> bool:
        """Whether `method=` says what to call, and is not an argument of `forward`."""
        if self.forward_has_method:
            return False
        if not self.forward_takes_any_keyword or callable(method):
            return True
        return isinstance(method, str) and hasattr(self.module, method.partition(".")[0])
