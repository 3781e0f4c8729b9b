"""Makes a state, and puts given weights into one."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from pure_embed_kernels.call.layout import Group
from pure_embed_kernels.call.named_buffers import KEYS, LAST_USED, WEIGHTS, RowValues
from pure_embed_kernels.call.row_format import FIRST_VALUES, INITIAL_ACCUMULATOR, is_accumulator
from pure_embed_kernels.memory.allocation import CPU, duplicate
from pure_embed_kernels.memory.streams import device_constant
from pure_embed_kernels.private_torch.modes import is_compiling
from pure_embed_kernels.private_torch.transforms import is_plain_eager, is_tracked, is_transformed

from .._base.derivative_ends import as_initial_value
from .._base.errors import described, unknown
from .._base.from_arrays import as_tensor
from .._base.numbers import as_number, whole_number
from .._base.torch_modes import never_in_inference_mode
from .._history.pickling import pinned_alias
from .._optim.algorithm import Optimizer
from .allocate import fill_first, link_keys, new_buffers, new_counters
from .config import Feature, Table, init_scale_of
from .extents import Occupancy, layout_now, table_views
from .placement import Where, checked_places, split_by_place
from .read_shards import held_ids, require_equal
from .spec import Distribution, Spec, TableGroup, intern
from .state import Embeddings, WithTables, embeddings_of, with_embeddings
from .write_rows import values_to_write

MAX_NAMES = 100_000


def init(
    tables: Mapping[str, Table],
    features: Mapping[str, Feature],
    optimizer: Optimizer | None = None,
    *,
    seed: int = 0,
    device: torch.device | str = "cpu",
    weights: Mapping[str, Tensor] | None = None,
    place: Where | None = None,
) -> Embeddings:
    """A new state.

    Args:
        tables: A `Table` for each name.
        features: A `Feature` for each name of an input.
        optimizer: For the tables that name none of their own.
        seed: Of the random weights, and of all later randomness. A weight depends only on the seed, the table's name,
            its row and its column.
        device: Where the state lies.
        weights: Tables to start from in place of random ones. They are copied, and a module's are detached. Arrays of
            NumPy and pandas will do. A keyed table stores them under the keys from 0 on.
        place: Where some tables and their slots are to lie, by name, if not in the device's memory: "host" for a GPU's
            tables, or on the CPU a folder for scratch files. It changes no result. Their copies lie there too.

    Returns:
        An `Embeddings` at step 0.

    Example:
        >>> emb = pe.init({"item": pe.Table(1000, 16)}, {"seen": pe.Feature("item")}, pe.rowwise_adagrad(0.05))
        >>> emb.table("item").shape
        torch.Size([1000, 16])
    """
    return build(tables, features, optimizer, seed, device, weights, place)


@never_in_inference_mode
def build(
    tables: Mapping[str, Table],
    features: Mapping[str, Feature],
    optimizer: Optimizer | None,
    seed: int,
    device: torch.device | str,
    weights: Mapping[str, Tensor] | None,
    place: Where | None,
    distribution: Distribution | None = None,
) -> Embeddings:
    optimizers = checked_optimizers(tables, features, optimizer)
    seed = whole_number("The seed", seed, -(2**63), 2**63 - 1)
    places = checked_places(place, tables, device)
    usages = split_by_place(tables, {name: optimizers[name]._algorithm for name in tables}, places)
    spec = intern(tables, features, usages, distribution)
    given = _checked_weights(spec, {} if weights is None else weights, stored={})
    given_keys = {name: held_ids(spec, name, tables[name].rows, CPU) for name in given if tables[name].keyed}
    stored = {name: len(given_keys.get(name, ())) for name in spec.key_counts_at}
    occupied = {name: Occupancy(max(len(spec.span(name)[0]), count), count) for name, count in stored.items()}
    counters = new_counters(spec, seed, torch.device(device), occupied=occupied)
    hyper = tuple(_hyper(group, tables, optimizers, counters.device) for group in spec.groups)
    emb = Embeddings(spec, new_buffers(spec, counters.device, occupied=occupied, places=places), hyper, counters)
    for name, views in table_views(spec, emb._buffers, occupied).items():
        first = first_values_of(tables[name], optimizers[name])
        if name not in given:
            fill_first(spec, name, views, seed, device_constant(first, counters.device, torch.float64))
            continue
        for slot, values in zip(spec.group_of(name).layout.rows.learned[1:], list(views.values())[1:], strict=False):
            values.fill_(first[INITIAL_ACCUMULATOR] if is_accumulator(slot) else 0)
        if name in given_keys:
            views[KEYS][:, 0] = given_keys[name]
        if not is_transformed(given[name]):
            advice = "Detach it, or put it in with pe.with_weights."
            whole = as_initial_value(given[name], f"The first weight of table {name!r}", advice)
            shard = whole[given_keys[name]] if spec.ranks and name in given_keys else spec.share(name, whole)
            views[WEIGHTS].copy_(shard)
    link_keys(emb, occupied)
    # Under torch.func, the weights are what is being differentiated or mapped over.
    return _with_weights(emb, {name: tensor for name, tensor in given.items() if is_transformed(tensor)}, occupied)


def with_weights(emb: WithTables, weights: Mapping[str, Tensor]) -> WithTables:
    """`emb` with copies of `weights` as those tables. Derivatives flow back to them. It costs O(table).

    Args:
        emb: Its slots, hyperparameters and step are kept.
        weights: `[rows, dim]` for any of the tables, by name. For a keyed table, a row for each of its `keys`.

    Returns:
        A state of the same type as `emb`.

    Example:
        >>> emb = pe.init({"t": pe.Table(9, 4)}, {"f": pe.Feature("t")}, pe.sgd(0.1))
        >>> float(pe.with_weights(emb, {"t": torch.ones(9, 4)}).table("t").sum())
        36.0
    """
    return with_embeddings(emb, _with_checked_weights(embeddings_of(emb), weights))


def _with_checked_weights(emb: Embeddings, weights: Mapping[str, Tensor]) -> Embeddings:
    _require_dict(weights)
    spec = emb._spec
    occupied = emb._occupancies() if any(name in spec.key_counts_at for name in weights) else {}
    stored = {name: occupancy.stored for name, occupancy in occupied.items()}
    weights = _checked_weights(spec, weights, stored)
    if spec.ranks and not is_compiling() and is_plain_eager():
        copies = [weights[name] for name in spec.tables if name in weights and spec.placement(name) == "replicated"]
        require_equal(spec.ranks, emb.device, {"the weights of their replicated tables": copies})
    return _with_weights(emb, weights, occupied)


def _with_weights(emb: Embeddings, weights: Mapping[str, Tensor], occupied: Mapping[str, Occupancy]) -> Embeddings:
    spec, buffers = emb._spec, list(emb._buffers)
    for group in spec.groups:
        names = [table.name for table in group.layout.tables if table.name in weights]
        if not names:
            continue
        layout = layout_now(group, occupied)
        by_table = {name: _new_values_of_table(emb, name, weights[name]) for name in names}
        for buffer_name in by_table[names[0]]:
            if buffer_name != LAST_USED:  # no key has been used
                index = group.position(buffer_name)
                new = {name: by_buffer[buffer_name].to(buffers[index].device) for name, by_buffer in by_table.items()}
                buffers[index] = _with_first_rows(layout, buffers[index], new)
    return Embeddings(emb._spec, tuple(buffers), emb._hyper, emb._counters)


def _new_values_of_table(emb: Embeddings, name: str, weights: Tensor) -> RowValues:
    """Returns what to write to each buffer. A keyed table is given the rows of this rank's keys, any other whole."""
    spec = emb._spec
    shard = weights if spec.ranks is None or spec.tables[name].keyed else spec.share(name, weights)
    return values_to_write(spec, name, range(spec.span(name)[0].start, len(weights)), shard, emb.step)


def _with_first_rows(layout: Group, buffer: Tensor, new: Mapping[str, Tensor]) -> Tensor:
    """Returns a copy of a group's buffer in which each table in `new` starts with the rows given there."""
    if not is_compiling() and is_plain_eager() and not is_tracked([buffer, *new.values()]):
        result = duplicate(pinned_alias(buffer))
        for table in (table for table in layout.tables if table.name in new):
            result.narrow(-2, table.first_row, new[table.name].shape[-2]).copy_(new[table.name])
        return result
    pieces = []
    for table in layout.tables:
        replaced = new[table.name].shape[0] if table.name in new else 0
        pieces += [new[table.name]] if table.name in new else []
        pieces.append(buffer.narrow(-2, table.first_row + replaced, table.rows - replaced))
    return torch.cat(pieces).contiguous()


def first_values_of(table: Table, optimizer: Optimizer) -> tuple[float, float]:
    """Returns the last two of a table's hyperparameters, which set the values of its new rows."""
    return init_scale_of(table), optimizer._initial_accumulator


def check_description(tables: Mapping[str, Table], features: Mapping[str, Feature]) -> None:
    for cls, what, given in ((Table, "tables", tables), (Feature, "features", features)):
        if not isinstance(given, Mapping):
            raise TypeError(f"{what} must be a dict from names to pe.{cls.__name__}, not {described(given)}.")
        whole_number(f"The number of {what}", len(given), 1, MAX_NAMES)
        for name, value in given.items():
            if not isinstance(name, str) or not isinstance(value, cls):
                raise TypeError(f"{what} must map names to pe.{cls.__name__}, not {name!r} to {described(value)}.")
    for name, feature in features.items():
        if feature.table not in tables:
            raise unknown("table", feature.table, tables, f" for feature {name!r}")


def checked_optimizers(
    tables: Mapping[str, Table], features: Mapping[str, Feature], optimizer: Optimizer | None
) -> dict[str, Optimizer]:
    check_description(tables, features)
    optimizers = {}
    for name, table in tables.items():
        chosen = table.optimizer or optimizer
        if not isinstance(chosen, Optimizer):
            raise TypeError(f"Table {name!r} needs an optimizer, such as pe.adam(lr=0.001), not {chosen!r}.")
        optimizers[name] = chosen
    return optimizers


def _require_dict(weights: object) -> None:
    if not isinstance(weights, Mapping):
        raise TypeError(f"weights must be a dict from table names to tensors, not {described(weights)}.")


def _checked_weights(spec: Spec, weights: Mapping[str, Tensor], stored: Mapping[str, int]) -> Mapping[str, Tensor]:
    _require_dict(weights)
    weights = {name: as_tensor(given, f"The weights of table {name!r}") for name, given in weights.items()}
    for name, given in weights.items():
        spec.index(name)  # raises if there is no such table
        shape = (stored.get(name, spec.tables[name].rows), spec.tables[name].dim)
        if not isinstance(given, Tensor) or given.is_complex() or given.shape != shape:
            raise ValueError(f"Table {name!r} needs real weights of shape {list(shape)}, not {described(given)}.")
    return weights


def _hyper(
    group: TableGroup, tables: Mapping[str, Table], optimizers: Mapping[str, Optimizer], device: torch.device
) -> Tensor:
    names = [table.name for table in group.layout.tables]
    return torch.stack([hyper_of_table(name, tables[name], optimizers[name], device) for name in names])


def hyper_of_table(name: str, table: Table, optimizer: Optimizer, device: torch.device) -> Tensor:
    names = ("frozen", *optimizer._algorithm.hyper, *FIRST_VALUES)
    given = zip(names, (bool(table.frozen), *optimizer._values, *first_values_of(table, optimizer)), strict=True)
    return torch.stack([as_number(value, f"The {hyper_name} of table {name!r}", device) for hyper_name, value in given])
