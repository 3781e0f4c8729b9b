"""Converts tables from `torch.nn` and TorchRec, and to `torch.nn`.

TorchRec is never imported. Its objects are read through their attributes.
"""

from __future__ import annotations

import collections
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from torch import Tensor, nn

from pure_embed_kernels.private_torch.autograd import has_gradient_hooks
from pure_embed_kernels.private_torch.modules import HOOKS_OF_A_CALL

from .._base.errors import described
from .._dense.ties import sources_of
from .._optim.algorithm import Optimizer
from .._serving.freeze import freeze_tables
from .._tables.config import Feature, Table
from .._tables.init import init
from .._tables.state import Embeddings, HasTables, embeddings_of, require_unstacked

if TYPE_CHECKING:
    from torchrec import EmbeddingBagCollection, EmbeddingCollection

EmbeddingModule: TypeAlias = nn.Embedding | nn.EmbeddingBag


class _FeatureSource(NamedTuple):
    """Names the module that a feature reads."""

    table: str
    ignore_weights: bool = False


def require_stock_behaviour(module: nn.Module, package: str, label: str) -> None:
    """Raises if the user has added code to the module. Only weights and options are copied, so it would be lost."""
    for method in (module.forward, type(module).__call__):
        function = getattr(method, "__func__", method)
        if not str(getattr(function, "__module__", "")).startswith((package, "torch.nn.modules.module")):
            raise ValueError(
                f"{label} is a {type(module).__name__} with a forward of its own, which cannot be converted. "
                "Convert a plain module with its weights, and do the rest in the loss."
            )
    if any(getattr(module, hooks) for hooks in HOOKS_OF_A_CALL):
        raise ValueError(f"{label} has hooks, which cannot be converted. Remove them, and do their work in the loss.")


def from_torch(modules: Mapping[str, EmbeddingModule], optimizer: Optimizer, *, seed: int = 0) -> Embeddings:
    """A copy of `nn.Embedding` and `nn.EmbeddingBag` modules, with a feature and a table under the name of each.

    Modules whose weights are tied share one table, and frozen ones stay frozen. What cannot be copied is refused: a
    subclass with its own `forward`, hooks, and weights that are computed.

    Args:
        modules: By name.
        optimizer: For all the tables.
        seed: Of later randomness.

    Returns:
        A state at step 0.

    Example:
        >>> bag, ids = torch.nn.EmbeddingBag(9, 4), torch.tensor([[1, 2]])
        >>> emb = pe.convert.from_torch({"seen": bag}, pe.adagrad())
        >>> torch.allclose(pe.lookup(emb, {"seen": ids})["seen"], bag(ids))
        True
    """
    if not isinstance(modules, Mapping | nn.ModuleDict) or not len(modules):
        raise TypeError(f"from_torch takes a dict from feature names to embedding modules, not {described(modules)}.")
    feature_sources = {name: _FeatureSource(name) for name in modules}
    return _state_from_modules(dict(modules.items()), feature_sources, "Feature", optimizer, seed)


def from_torchrec(
    collection: EmbeddingBagCollection | EmbeddingCollection, optimizer: Optimizer, *, seed: int = 0
) -> Embeddings:
    """A copy of an unsharded TorchRec `EmbeddingBagCollection` or `EmbeddingCollection`.

    The state takes the collection's own batches. A feature that reads several tables gives a result for each, named
    `feature@table`. Those of an `EmbeddingCollection` are not pooled: they are its `JaggedTensor.values()`.

    Args:
        collection: With its weights, so not on the meta device.
        optimizer: For all the tables.
        seed: Of later randomness.

    Returns:
        A state at step 0.

    Example:
        >>> import torchrec
        >>> tables = [torchrec.EmbeddingBagConfig(9, 4, "item", feature_names=["seen"])]
        >>> list(pe.convert.from_torchrec(torchrec.EmbeddingBagCollection(tables), pe.sgd()).features)
        ['seen']
    """
    if hasattr(collection, "embedding_bag_configs") and hasattr(collection, "embedding_bags"):
        configs, modules = collection.embedding_bag_configs(), collection.embedding_bags
        ignore_weights = not collection.is_weighted()
    elif hasattr(collection, "embedding_configs") and hasattr(collection, "embeddings"):
        configs, modules = collection.embedding_configs(), collection.embeddings
        ignore_weights = True
    else:
        raise TypeError(
            f"from_torchrec takes an EmbeddingBagCollection or an EmbeddingCollection, not {described(collection)}."
        )
    require_stock_behaviour(collection, "torchrec.modules.embedding_modules", "The collection")
    table_counts = collections.Counter(name for config in configs for name in config.feature_names)
    feature_sources = {
        name if table_counts[name] == 1 else f"{name}@{config.name}": _FeatureSource(config.name, ignore_weights)
        for config in configs
        for name in config.feature_names
    }
    by_table = {config.name: modules[config.name] for config in configs}
    return _state_from_modules(by_table, feature_sources, "Table", optimizer, seed)


def _state_from_modules(
    modules: Mapping[str, EmbeddingModule],
    feature_sources: Mapping[str, _FeatureSource],
    noun: str,
    optimizer: Optimizer,
    seed: int,
) -> Embeddings:
    names = list(modules)
    configs = {name: _table_of_stock_module(module, f"{noun} {name!r}") for name, module in modules.items()}
    weights: list[Tensor] = [module.weight for module in modules.values()]
    sources = sources_of(weights, [f"{noun} {name!r}" for name in names])
    owners = {name: names[source] for name, source in zip(names, sources, strict=True)}
    for name, owner in owners.items():
        if configs[name] != configs[owner]:
            raise ValueError(f"{noun}s {owner!r} and {name!r} share their weights, but not their options.")
    features = {
        name: feature_of(modules[source.table], owners[source.table], source.ignore_weights)
        for name, source in feature_sources.items()
    }
    tables = {name: configs[name] for name in owners.values()}
    initial_weights = {name: modules[name].weight for name in tables}
    return init(tables, features, optimizer, seed=seed, device=weights[-1].device, weights=initial_weights)


def feature_of(module: EmbeddingModule, table: str, ignore_weights: bool = False) -> Feature:
    pooling: Any = module.mode if isinstance(module, nn.EmbeddingBag) else None
    include_last_offset = getattr(module, "include_last_offset", True)
    return Feature(table, pooling=pooling, ignore_weights=ignore_weights, include_last_offset=include_last_offset)


def _table_of_stock_module(module: object, label: str) -> Table:
    if not isinstance(module, nn.Embedding | nn.EmbeddingBag):
        raise TypeError(f"{label} needs an nn.Embedding or nn.EmbeddingBag, not {described(module)}.")
    require_stock_behaviour(module, "torch.nn.modules.sparse", label)
    table = table_of(module, label)
    require_values(module.weight, label)
    if isinstance(module, nn.Embedding) and module.padding_idx is not None and module.weight[module.padding_idx].any():
        raise ValueError(f"{label} has a padding row that is not zero, but here padding always reads as zero.")
    return table


def require_plain_weight(weight: Tensor, label: str) -> None:
    if has_gradient_hooks(weight):
        raise ValueError(f"{label} has hooks on its weights, which cannot be converted. Remove them first.")


def require_values(weight: Tensor, label: str) -> None:
    if weight.is_meta:
        raise ValueError(f"{label} is on the meta device, so it has no weights to copy.")


def table_of(module: EmbeddingModule, label: str) -> Table:
    weight, padding = module.weight, module.padding_idx
    if isinstance(getattr(type(module), "weight", None), property) or weight.grad_fn is not None:
        raise ValueError(f"{label} computes its weights, as a parametrization does, which cannot be converted.")
    require_plain_weight(weight, label)
    if module.max_norm is not None and module.norm_type != 2:
        raise ValueError(f"{label} has norm_type {module.norm_type}, but max_norm limits only the 2-norm.")
    if padding is not None and padding < 0:
        padding += len(weight)
    return Table(
        *weight.shape,
        dtype=weight.dtype,
        padding_id=padding,
        max_norm=module.max_norm,
        frozen=not weight.requires_grad,
        scale_grad_by_freq=module.scale_grad_by_freq,
    )


def to_torch(emb: HasTables, feature: str) -> nn.Embedding | nn.EmbeddingBag:
    """A module with a copy of a feature's table: `Embedding` for no pooling, or else `EmbeddingBag`.

    The bag takes B + 1 offsets, as `Jagged` does, unless the feature was converted from a bag that takes B.

    Args:
        emb: Any state whose tables are whole.
        feature: Its name.

    Returns:
        A new module.

    Example:
        >>> emb = pe.init({"t": pe.Table(9, 4)}, {"f": pe.Feature("t")}, pe.sgd(0.1))
        >>> pe.convert.to_torch(emb, "f")
        EmbeddingBag(9, 4, mode='sum')
    """
    emb = embeddings_of(emb)
    require_unstacked(emb)
    emb._spec.require_whole("converted to a module")
    config = emb._spec.feature(feature)
    table = emb._spec.tables[config.table]
    if table.keyed:
        raise ValueError(f"Table {config.table!r} is keyed, which no torch module is. See emb.keys and emb.table.")
    if config.pooling == "sqrtn" or table.bad_ids == "skip" or not 0 <= (table.padding_id or 0) < max(table.rows, 1):
        raise ValueError(
            f"Feature {feature!r} has no torch module: those lack sqrtn pooling, skipping of bad ids and padding ids "
            f"outside the table. Its weights are emb.table({config.table!r})."
        )
    weights = freeze_tables(emb).table(config.table).clone()
    options: dict[str, Any] = {"padding_idx": table.padding_id, "max_norm": table.max_norm}
    options |= {"scale_grad_by_freq": table.scale_grad_by_freq, "freeze": bool(emb.frozen(config.table))}
    if config.pooling is not None:
        return nn.EmbeddingBag.from_pretrained(
            weights, mode=config.pooling, include_last_offset=config.include_last_offset, **options
        )
    if table.padding_id is not None:
        weights[table.padding_id] = 0
    return nn.Embedding.from_pretrained(weights, **options)
