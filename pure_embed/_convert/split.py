"""Takes a module apart into a state and a pure function, and puts a state back into a module."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from pure_embed_kernels.private_torch.modules import has_backward_hooks

from .._base.errors import described, listed
from .._base.overlapping_tensors import regions
from .._dense.init import Choice
from .._dense.init import init as init_dense
from .._dense.ties import overlap, sources_of
from .._optim.algorithm import Optimizer
from .._optim.tensor_optimizers import TensorOptimizer
from .._serving.freeze import freeze_tables
from .._tables.config import Feature, Table
from .._tables.init import init
from .._tables.state import embeddings_of, require_unstacked
from .._training.train_state import TrainState
from .apply_module import Apply, ModuleLayout, ModuleParameter
from .from_torch import EmbeddingModule, feature_of, require_plain_weight, require_values, table_of
from .module_attributes import PLAIN_VALUES
from .module_copy import ModuleCopy
from .table_weights import ModuleTable

Module = TypeVar("Module", bound=nn.Module)
_ROOT_TABLE = "embedding"  # the name of the table of a module that is itself an embedding


class _Contents(NamedTuple):
    """What `split` finds in a module."""

    tables: dict[str, Table]
    features: dict[str, Feature]
    weights: dict[str, Tensor]  # by table
    dense: dict[str, Tensor]
    buffers: dict[str, Tensor]
    layout: ModuleLayout


def split(
    module: nn.Module,
    optimizer: Optimizer,
    dense_optimizer: Optimizer | TensorOptimizer | Callable[[str], Choice] | None = None,
    *,
    seed: int = 0,
) -> tuple[TrainState, Apply]:
    """A module as a state, and the pure function `apply(state, *args, **kwargs)` that runs its `forward` on one.

    Each `nn.Embedding` and `nn.EmbeddingBag` becomes a table and a feature, named by its path. The other parameters
    are dense, and the buffers are `extra`. Tied and frozen weights stay so. The module is left as it was.

    Each call of `apply` runs on a fresh copy of the module, which follows its `train()` and `eval()`. In a loss, the
    buffers that it changes become the next state's. With `with_buffers=True` it returns `(output, extra)`. With
    `method=` it calls the method of that name in place of `forward`, or a function that gets the copy first.

    Args:
        module: With at least one embedding in it.
        optimizer: For the tables.
        dense_optimizer: For the other parameters, as `dense.init` takes it. By default `optimizer`.
        seed: Of later randomness, such as dropout.

    Returns:
        `(state, apply)`.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.EmbeddingBag(9, 4), torch.nn.Linear(4, 1))
        >>> state, apply = pe.convert.split(model, pe.adagrad(0.1), pe.adam(0.01))
        >>> step = pe.make_step(lambda state, ids: apply(state, ids).square().mean(), takes_state=True)
        >>> state, loss = step(state, torch.tensor([[1, 2]]))
        >>> list(state.embeddings.tables), list(state.dense.params)
        (['0'], ['1.weight', '1.bias'])
    """
    contents = _contents_of(module, "split")
    if not contents.tables:
        raise ValueError("This module has no nn.Embedding or nn.EmbeddingBag. For its parameters, see pe.dense.init.")
    for path, parameter in module.named_parameters():
        require_values(parameter, f"Parameter {path!r}")
    device = next(iter(contents.weights.values())).device
    emb = init(contents.tables, contents.features, optimizer, seed=seed, device=device, weights=contents.weights)
    dense = init_dense(contents.dense, dense_optimizer or optimizer) if contents.dense else None
    extra = {name: buffer.detach().clone() for name, buffer in contents.buffers.items()}
    return TrainState(emb, dense, extra or None), Apply(module, contents.layout)


def functional(module: nn.Module) -> Apply:
    """The `apply` that `split` gives, for a state that was loaded or made elsewhere. It copies no weights.

    Args:
        module: As for `split`, but it need have no embedding. It may be on the meta device, so that a server builds no
            tables for it.

    Returns:
        `apply(state, *args, **kwargs)`.

    Example:
        >>> state, _ = pe.convert.split(torch.nn.Embedding(9, 4), pe.sgd())
        >>> apply = pe.convert.functional(torch.nn.Embedding(9, 4, device="meta"))
        >>> apply(state, torch.tensor([1, 2])).shape
        torch.Size([2, 4])
    """
    return Apply(module, _contents_of(module, "functional").layout)


def _contents_of(module: object, caller: str) -> _Contents:
    if not isinstance(module, nn.Module) or isinstance(module, torch.jit.ScriptModule):
        raise TypeError(f"{caller} takes an nn.Module that is not scripted, not {described(module)}.")
    _require_convertible(module)
    embeddings = {path: each for path, each in module.named_modules() if isinstance(each, EmbeddingModule)}
    configs = {path: _table_at(path, each) for path, each in embeddings.items()}

    # The embeddings come first, so that the source of a tied parameter is one of them.
    by_path = {f"{path}.weight".lstrip("."): each.weight for path, each in embeddings.items()}
    table_of_weight = {weight: path or _ROOT_TABLE for weight, path in zip(by_path, embeddings, strict=True)}
    by_path |= dict(module.named_parameters(remove_duplicate=False))
    names = list(by_path)
    sources = [names[index] for index in sources_of(list(by_path.values()), [f"Parameter {name!r}" for name in names])]
    table_of_parameter = {
        name: table_of_weight[source] for name, source in zip(names, sources, strict=True) if source in table_of_weight
    }

    tables: dict[str, Table] = {}
    features = {}
    for (path, each), weight in zip(embeddings.items(), table_of_weight, strict=True):
        owner = table_of_parameter[weight]
        if tables.setdefault(owner, configs[path]) != configs[path]:
            raise ValueError(f"Modules {owner!r} and {path!r} share their weights, but not their options.")
        features[path or _ROOT_TABLE] = feature_of(each, owner)
    for name, table in table_of_parameter.items():
        is_a_head = not isinstance(module.get_submodule(name.rpartition(".")[0]), EmbeddingModule)
        if is_a_head and tables[table].max_norm is not None:
            raise ValueError(f"{name!r} is tied to {table!r}, whose max_norm would then limit rows that no id names.")

    first_names: dict[int, str] = {}
    buffers = dict(module.named_buffers(remove_duplicate=False))
    buffer_sources = {name: first_names.setdefault(id(buffer), name) for name, buffer in buffers.items()}
    _require_no_views(module, by_path)
    weights = {table: by_path[weight] for weight, table in table_of_weight.items() if table in tables}
    by_pooling: dict[str, dict[str | None, str]] = {name: {} for name in tables}
    for name, feature in features.items():
        by_pooling[feature.table].setdefault(feature.pooling, name)
    module_tables = {
        name: ModuleTable(name, table, by_pooling[name], _attributes_of(weights[name]))
        for name, table in tables.items()
    }
    parameters = {
        path: ModuleParameter(
            module_tables.get(table_of_parameter.get(path, "")), each.requires_grad, _attributes_of(each)
        )
        for path, each in by_path.items()
    }
    return _Contents(
        tables=tables,
        features=features,
        weights=weights,
        dense={name: each for name, each in by_path.items() if name not in table_of_parameter},
        buffers={name: buffers[name] for name in first_names.values()},
        layout=ModuleLayout(parameters, buffer_sources),
    )


def _attributes_of(parameter: Tensor) -> dict[str, object]:
    """Returns the plain attributes that a user has set on a parameter, such as `no_decay`."""
    return {
        name: value
        for name, value in vars(parameter).items()
        if not name.startswith("_") and type(value) in PLAIN_VALUES
    }


def _tensors_of(module: nn.Module) -> dict[str, Tensor]:
    """Returns by path every tensor that a call can reach through attributes, parameters and buffers included."""
    found: dict[str, Tensor] = {}
    ModuleCopy(module).fill(lambda tensor, path: found.setdefault(path, tensor), attributes={})
    return found


def _require_no_views(module: nn.Module, parameters: Mapping[str, Tensor]) -> None:
    """A state has a copy of each parameter and buffer, so any other view of their memory would go out of date."""
    found = _tensors_of(module)
    paths = {id(tensor): path for path, tensor in reversed(found.items())}
    tensors = [each for each in found.values() if each.layout == torch.strided and not each.is_meta]
    parameter_ids, buffer_ids = set(map(id, parameters.values())), set(map(id, module.buffers()))
    for region in regions({id(each): each for each in tensors if each.numel()}.values()):
        for first, second in itertools.combinations(region.tensors, 2):
            pair = {id(first), id(second)}
            if pair <= parameter_ids or not pair & (parameter_ids | buffer_ids) or not overlap(first, second):
                continue
            if not all(_is_set_by_a_hook(paths[each], parameters) or each in parameter_ids for each in pair):
                raise ValueError(
                    f"{paths[id(first)]!r} and {paths[id(second)]!r} are views of one memory, and would come apart in "
                    "a state. Keep one, and take the other from it in forward."
                )


def _is_set_by_a_hook(path: str, parameters: Mapping[str, Tensor]) -> bool:
    """torch's `spectral_norm` leaves a view of the parameter, which its hook replaces before each call."""
    return f"{path}_orig" in parameters


def _require_convertible(module: nn.Module) -> None:
    for path, each in module.named_modules():
        if isinstance(each, torch.jit.ScriptModule):
            if each.state_dict():
                raise ValueError(f"Module {path!r} is scripted, so it cannot run on a state. Pass it unscripted.")
            continue
        if hasattr(each, "__del__"):
            raise ValueError(f"Module {path!r} has a __del__, which would run for the copy that each call makes.")
        # Gradients are values here, so code that waits for `.backward()` would never run.
        if has_backward_hooks(each):
            raise ValueError(f"Module {path!r} has backward hooks, which cannot be carried over. Remove them first.")
    for path, parameter in module.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise ValueError(f"Parameter {path!r} is lazy, and has no values yet. Call the module once first.")
        require_plain_weight(parameter, f"Parameter {path!r}")


def _table_at(path: str, module: EmbeddingModule) -> Table:
    if module.scale_grad_by_freq:
        raise ValueError(f"Module {path!r} has scale_grad_by_freq, which torch offers only with dense gradients.")
    if not isinstance(module.weight, nn.Parameter):
        raise ValueError(f"Module {path!r} computes its weights, or has them as a buffer, so they cannot be a table.")
    return table_of(module, f"Module {path!r}")


def merge(module: Module, state: TrainState) -> Module:
    """A copy of `module` with the values of a state that `split` made of it. Its options and ties are as they were.

    Args:
        module: It is left as it is.
        state: Whole, and not a stack. A table may have been resized.

    Returns:
        A new module.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.EmbeddingBag(9, 4), torch.nn.Linear(4, 1))
        >>> state, apply = pe.convert.split(model, pe.adagrad(0.1))
        >>> torch.equal(pe.convert.merge(model, state)[0].weight, state.embeddings.table("0"))
        True
    """
    contents = _contents_of(module, "merge")
    emb = embeddings_of(state)
    if not isinstance(state, TrainState):
        raise TypeError(f"merge takes the TrainState that split made, not {described(state)}.")
    require_unstacked(emb)
    emb._spec.require_whole("merged into a module")
    params = {} if state.dense is None else state.dense.params
    extra = state.extra or {}
    _require_names("table", contents.tables, emb.tables)
    _require_names("parameter", contents.dense, params)
    _require_names("buffer", contents.buffers, extra)

    frozen = freeze_tables(emb)
    for name, table in emb.tables.items():
        if table.keyed or table.dim != contents.tables[name].dim:
            raise ValueError(f"Table {name!r} is keyed or has another width, so the module's embedding cannot hold it.")
    tables = {path: each.table.name for path, each in contents.layout.parameters.items() if each.table is not None}
    values = {path: frozen.table(table) for path, table in tables.items()} | params
    copies: dict[int, Tensor] = {}  # by the address of the old weight, so that ties are kept
    replacements: dict[int, Tensor] = {
        id(old): _copy_like(old, extra[name], name) for name, old in contents.buffers.items()
    }
    for path, old in module.named_parameters():
        new = copies.setdefault(
            old.data_ptr() or id(old), _copy_like(old, values[path], path, may_resize=path in tables)
        )
        replacements[id(old)] = type(old)(new, requires_grad=old.requires_grad)
    # `deepcopy` refuses a tensor with a graph, such as the one that the hook of `weight_norm` leaves.
    replacements |= {id(old): old.detach().clone() for old in _tensors_of(module).values() if not old.is_leaf}
    merged = copy.deepcopy(module, replacements)
    for each in merged.modules():
        if isinstance(each, EmbeddingModule):
            each.num_embeddings = len(each.weight)
    return merged


def _require_names(noun: str, wanted: Mapping[str, object], given: object) -> None:
    missing = [name for name in wanted if not isinstance(given, Mapping) or name not in given]
    if missing:
        raise ValueError(f"This state is not from this module: it has no {noun} {listed(missing)}.")


def _copy_like(old: Tensor, value: Tensor, path: str, may_resize: bool = False) -> Tensor:
    """Returns a copy of `value` with the dtype of `old`, and on its device unless that is the meta device."""
    if value.shape != old.shape and not may_resize:
        raise ValueError(f"{path!r} has shape {list(old.shape)} in the module, but {list(value.shape)} in the state.")
    return value.detach().to(value.device if old.is_meta else old.device, old.dtype, copy=True)
