"""Decodes packed ids into rows and bags, and says what is wrong with bad ones."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ..call.counters import BAD_IDS, BAD_OFFSETS, FAULTS_WIDTH
from ..call.descriptors import FIRST_ROW, PADDED, PADDING_ID, POOLING, ROWS, UNPOOLED, feature_descriptors
from ..call.header import HEADER_WIDTH, OFFSETS, OUTPUTS, VALUES, WEIGHTS, header_length, read_header, split_by_header
from ..call.key_index import FIRST_TEMPORARY
from ..call.layout import Group
from ..call.layout_json import parse, text_of
from ..define_operator import define
from .bags import bag_numbers


class Located(NamedTuple):
    """What each position of the packed ids stands for. Where it holds no usable id, its row and bag are -1."""

    row: Tensor  # in the group's buffer. For a key it is `FIRST_TEMPORARY`, until that is found
    bag: Tensor  # the output row
    feature: Tensor
    weight: Tensor  # the position of its per-id weight, or -1
    faults: Tensor  # [features, FAULTS_WIDTH]

    def has_faults(self) -> bool:
        return bool((self.faults[..., BAD_IDS] + self.faults[..., BAD_OFFSETS]).any())


def locate(group: Group, ids: Tensor) -> Located:
    """Decodes `[members, length]` packed ids."""
    return _decode(group, ids, feature_descriptors(group).on(ids.device))


def locate_fusibly(group: Group, ids: Tensor) -> Located:
    """Does `locate` for one member, in operations that a compiler can fuse. It raises for no fault."""
    descriptors = torch.tensor(feature_descriptors(group).values, device=ids.device)
    return Located(*(field[0] for field in _decode(group, ids.unsqueeze(0), descriptors)))


def _decode(group: Group, ids: Tensor, descriptors: Tensor) -> Located:
    features, length = len(group.features), ids.shape[-1]
    header = ids[:, : header_length(features)].unflatten(-1, (-1, HEADER_WIDTH))
    position = torch.arange(length, device=ids.device).expand_as(ids).contiguous()

    def feature_at(column: int) -> tuple[Tensor, Tensor]:
        found = torch.searchsorted(header[..., column].contiguous(), position, right=True) - 1
        return found.clamp(0, features - 1), (found >= 0) & (found < features)

    def start_and_count(column: int, feature: Tensor) -> tuple[Tensor, Tensor]:
        start = header[..., column].gather(1, feature)
        return start, header[..., column].gather(1, feature + 1) - start

    # Offsets, shifted to where their feature's values lie, ascend through all features: one pass finds every bag.
    # Bad ones are clamped to their feature's values, so they change no other feature's bags.
    offset_feature, is_offset = feature_at(OFFSETS)
    values_start, values_count = start_and_count(VALUES, offset_feature)
    is_first = position == start_and_count(OFFSETS, offset_feature)[0]
    bad_offset = is_offset & (torch.where(is_first, ids != 0, ids < ids.roll(1, -1)) | (ids > values_count))
    outside = torch.where(position < header[:, :1, OFFSETS], -1, length)
    bounds = torch.where(is_offset, values_start + ids.clamp(min=0).minimum(values_count), outside)

    feature, is_value = feature_at(VALUES)
    first_value, count = start_and_count(VALUES, feature)
    first_offset, offset_count = start_and_count(OFFSETS, feature)
    first_weight, weight_count = start_and_count(WEIGHTS, feature)
    first_bag, bags = start_and_count(OUTPUTS, feature)

    def described(column: int) -> Tensor:
        return descriptors[:, column].expand(len(ids), -1).gather(1, feature)

    within, jagged = position - first_value, offset_count > 0
    jagged_bag = bag_numbers(bounds, length) - first_offset
    fixed_bag = within // (count // bags.clamp(min=1)).clamp(min=1)
    bag = torch.where(jagged & (described(POOLING) != UNPOOLED), jagged_bag, fixed_bag)
    present = is_value & ~(jagged & (jagged_bag >= offset_count - 1)) & (bag >= 0) & (bag < bags)
    present &= ~((described(PADDED) != 0) & (ids == described(PADDING_ID)))
    bad_id = present & ((ids < 0) | (ids >= described(ROWS)))
    if group.keying:
        bad_id = torch.zeros_like(present)
    usable = present & ~bad_id

    zeros, lowest = ids.new_zeros(len(ids), features), torch.iinfo(torch.int64).min
    faults = [
        zeros.scatter_add(1, feature, bad_id.long()),
        (zeros + lowest).scatter_reduce(1, feature, torch.where(bad_id, ids, lowest), "amax"),
        zeros.scatter_add(1, offset_feature, bad_offset.long()),
    ]
    return Located(
        torch.where(usable, FIRST_TEMPORARY if group.keying else described(FIRST_ROW) + ids, -1),
        torch.where(usable, first_bag + bag, -1),
        feature,
        torch.where(usable & (weight_count > 0), first_weight + within, -1),
        torch.stack(faults, -1),
    )


def bad_id_error(feature: str, table: str, rows: int, bad_id: int, count: int) -> IndexError:
    others = f" ({count} ids are out of range)" if count > 1 else ""
    return IndexError(
        f"Feature {feature!r} has id {bad_id}, outside the range [0, {rows}) of table {table!r}{others}. "
        "If it marks padding, set the table's padding_id."
    )


def raise_faults(group: Group, ids: Tensor) -> None:
    """Raises for the first fault in `[members, length]` packed ids that the feature's table does not tolerate."""
    faults = locate(group, ids).faults
    for member, index in (faults[..., BAD_IDS] + faults[..., BAD_OFFSETS]).nonzero().tolist():
        feature = group.features[index]
        table = group.tables[feature.table]
        bad_ids, worst_id, bad_offsets = faults[member, index].tolist()
        if bad_offsets:
            header = read_header(ids[member], len(group.features))
            slices = split_by_header(header, ids[member], weights=ids.new_empty(0))[index]
            fault = _offsets_fault(slices.offsets.tolist(), len(slices.values))
            raise ValueError(f"Feature {feature.name!r} has bad offsets: {fault}.")
        if not table.skip_bad_ids:
            raise bad_id_error(feature.name, table.name, table.rows, worst_id, bad_ids)


def _offsets_fault(offsets: list[int], count: int) -> str:
    for index, offset in enumerate(offsets):
        if index == 0 and offset != 0:
            return f"they must start at 0, but offsets[0] is {offset}"
        if index and offset < offsets[index - 1]:
            return f"they must not decrease, but offsets[{index}] is {offset}, after {offsets[index - 1]}"
        if offset > count:
            return f"offsets[{index}] is {offset}, past the end of its {count} ids"
    return "their packed form changed after `pack`"


def _locate(text: str, ids: Tensor) -> list[Tensor]:
    """Returns the fields of `Located`. Bad ids raise at once, as this path waits for the device anyway."""
    (group,) = parse(text).groups
    flat = ids.reshape(-1, ids.shape[-1])
    located = locate(group, flat)
    if located.has_faults():
        raise_faults(group, flat)
    return [field.view(*ids.shape[:-1], *field.shape[1:]).clone() for field in located]


def _fake_locate(text: str, ids: Tensor) -> list[Tensor]:
    by_position = [ids.new_empty(ids.shape) for _ in Located._fields[:-1]]
    features = len(parse(text).groups[0].features)
    return [*by_position, ids.new_empty((*ids.shape[:-1], features, FAULTS_WIDTH))]


_locate_operator = define("locate", "str layout, Tensor ids", _locate, _fake_locate)


def locate_one(group: Group, ids: Tensor) -> Located:
    """Does `locate` for one member, as an operator, so that it runs under any transform."""
    return Located(*_locate_operator(text_of(group), ids))
