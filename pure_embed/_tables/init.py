"""Makes a state, and puts given weights into one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pure_embed_kernels import noise
from pure_embed_kernels.torch_private import is_transformed

from .._base.arrays import as_tensor
from .._base.errors import described, unknown
from .._base.modes import making_leaves
from .._base.numbers import as_number, whole_number
from .._optim.method import Optimizer
from .blank import new_buffers, new_counters
from .config import Feature, Table
from .spec import Distribution, Spec, TableGroup, intern
from .state import Embeddings, require_embeddings

MAX_NAMES = 100_000
_CHUNK = {"cpu": 1 << 17}  # elements drawn at a time, so that the temporaries stay in cache
_DEVICE_CHUNK = 1 << 23


def init(
    tables: Mapping[str, Table],
    features: Mapping[str, Feature],
    optimizer: Optimizer | None = None,
    *,
    seed: int = 0,
    device: torch.device | str = "cpu",
    weights: Mapping[str, Tensor] | None = None,
) -> Embeddings:
    """A new state.

    Args:
        tables: A `Table` for each name.
        features: A `Feature` for each name of an input.
        optimizer: For the tables that name none of their own.
        seed: Of the random weights, and of all later randomness. A weight depends only on the seed, the table's name,
            its row and its column.
        device: Where the state lies.
        weights: Tables to start from in place of random ones. They are copied, and detached from autograd. Arrays of
            NumPy and pandas will do.

    Returns:
        An `Embeddings` at step 0.

    Example:
        >>> emb = pe.init({"item": pe.Table(1000, 16)}, {"seen": pe.Feature("item")}, pe.rowwise_adagrad(0.05))
        >>> emb.table("item").shape
        torch.Size([1000, 16])
    """
    return build(tables, features, optimizer, seed, device, weights)


@making_leaves
def build(
    tables: Mapping[str, Table],
    features: Mapping[str, Feature],
    optimizer: Optimizer | None,
    seed: int,
    device: torch.device | str,
    weights: Mapping[str, Tensor] | None,
    distribution: Distribution | None = None,
) -> Embeddings:
    optimizers = checked_optimizers(tables, features, optimizer)
    seed, given = whole_number("The seed", seed, -(2**63), 2**63 - 1), {} if weights is None else weights
    spec = intern(tables, features, {name: each._method for name, each in optimizers.items()}, distribution)
    given = _checked_weights(spec, given)
    counters = new_counters(spec, seed, torch.device(device))
    hyper = tuple(_hyper(group, tables, optimizers, counters.device) for group in spec.groups)
    emb = Embeddings(spec, new_buffers(spec, counters.device), hyper, counters)
    for name, table in tables.items():
        if name not in given:
            _draw(emb.table(name), table, noise.absorb(noise.step_key(seed, 0), noise.salt(name)), *spec.span(name))
        elif not is_transformed(given[name]):
            emb.table(name).copy_(spec.share(name, given[name].detach()))
        for slot, values in emb.slots(name).items():
            values.fill_(optimizers[name]._initial_accumulator if slot == "accumulator" else 0)
    # Under torch.func, the weights are what is being differentiated or mapped over.
    return with_weights(emb, {name: each for name, each in given.items() if is_transformed(each)})


def with_weights(emb: Embeddings, weights: Mapping[str, Tensor]) -> Embeddings:
    """`emb` with copies of `weights` as those tables. Derivatives flow back to them. It costs O(table).

    Args:
        emb: Its slots, hyperparameters and step are kept.
        weights: `[rows, dim]` for any of the tables, by name.

    Returns:
        A new `Embeddings`.

    Example:
        >>> emb = pe.init({"t": pe.Table(9, 4)}, {"f": pe.Feature("t")}, pe.sgd(0.1))
        >>> float(pe.with_weights(emb, {"t": torch.ones(9, 4)}).table("t").sum())
        36.0
    """
    require_embeddings(emb)
    spec, buffers = emb._spec, list(emb._buffers)
    weights = _checked_weights(spec, weights)
    for group in spec.groups:
        names, old = [table.name for table in group.layout.tables], buffers[group.buffers.start]
        if any(name in weights for name in names):
            spec.require_whole("given new weights")
            if group.layout.rows.bits:
                raise ValueError(f"Table {names[0]!r} is quantized. Change the weights first, and then quantize.")
            tables = [weights[name].to(old.device, old.dtype) if name in weights else emb.table(name) for name in names]
            buffers[group.buffers.start] = torch.cat(tables).contiguous()
    return Embeddings(emb._spec, tuple(buffers), emb._hyper, emb._counters)


def checked_optimizers(tables: Any, features: Any, optimizer: Any) -> dict[str, Optimizer]:
    for kind, what, given in ((Table, "tables", tables), (Feature, "features", features)):
        if not isinstance(given, Mapping):
            raise TypeError(f"{what} must be a dict from names to pe.{kind.__name__}, not {described(given)}.")
        whole_number(f"The number of {what}", len(given), 1, MAX_NAMES)
        for name, value in given.items():
            if not isinstance(name, str) or not isinstance(value, kind):
                raise TypeError(f"{what} must map names to pe.{kind.__name__}, not {name!r} to {described(value)}.")
    for name, feature in features.items():
        if feature.table not in tables:
            raise unknown("table", feature.table, tables, f" for feature {name!r}")
    optimizers = {name: table.optimizer or optimizer for name, table in tables.items()}
    for name, each in optimizers.items():
        if not isinstance(each, Optimizer):
            raise TypeError(f"Table {name!r} needs an optimizer, such as pe.adam(lr=0.001), not {each!r}.")
    return optimizers


def _checked_weights(spec: Spec, weights: Any) -> Mapping[str, Tensor]:
    if not isinstance(weights, Mapping):
        raise TypeError(f"weights must be a dict from table names to tensors, not {described(weights)}.")
    weights = {name: as_tensor(given, f"The weights of table {name!r}") for name, given in weights.items()}
    for name, given in weights.items():
        spec.index(name)
        shape = (spec.tables[name].rows, spec.tables[name].dim)
        if not isinstance(given, Tensor) or given.is_complex() or given.shape != shape:
            raise ValueError(f"Table {name!r} needs real weights of shape {list(shape)}, not {described(given)}.")
    return weights


def _hyper(
    group: TableGroup, tables: Mapping[str, Table], optimizers: Mapping[str, Optimizer], device: torch.device
) -> Tensor:
    values = []
    for name in (table.name for table in group.layout.tables):
        given = zip(("frozen", *group.mode.hyper), (bool(tables[name].frozen), *optimizers[name]._values), strict=True)
        values += [as_number(value, f"The {each} of table {name!r}", device) for each, value in given]
    return torch.stack(values).view(len(group.layout.tables), -1)


def _draw(weights: Tensor, table: Table, key: int, rows: range, columns: range) -> None:
    scale = table.dim**-0.5 if table.init_scale is None else table.init_scale
    chunk = _CHUNK.get(weights.device.type, _DEVICE_CHUNK) // table.dim
    dtype = torch.promote_types(table.dtype, torch.float32)
    for start in range(0, len(rows), chunk):
        ids = torch.arange(rows[start], min(rows[start] + chunk, rows.stop), device=weights.device)
        weights[start : start + chunk] = noise.row_noise(key, ids, columns, dtype).sub_(0.5).mul_(2 * scale)
    if table.padding_id is not None and table.padding_id in rows:
        weights[table.padding_id - rows.start] = 0
