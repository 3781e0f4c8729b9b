"""Describes a group's features and tables as rows of integers, called *descriptors*, which kernels read."""

from __future__ import annotations

from ..memory.streams import SharedConstant
from ..noise import salt
from .header import FeatureSizes, write_header
from .key_index import UnseenKeys
from .layout import FeatureLayout, Group, Pooling, kept_with_group

# The columns of a feature's descriptor.
FIRST_ROW, ROWS, PADDED, PADDING_ID, POOLING, TABLE, SKIPS, COUNTER, MATRIX_COLUMN, JOINED_COLUMN = range(10)
DESCRIPTOR_WIDTH = 10
# The columns of a table's descriptor.
SALT, FIRST_ID, TABLE_START, TABLE_WIDTH = range(4)
# The columns of a keyed table's descriptor. A key is admitted if its 32-bit draw is below the threshold.
INDEX_START, INDEX_ROWS, COUNTS_AT, THRESHOLD, KEY_SALT, KEYED_WIDTH = range(6)
ADMISSION_SALT = salt("admission")  # keeps those draws apart from the table's others
_DRAWS = 2**32
# The values in the column POOLING.
SUM, MEAN, SQRTN, MAX, UNPOOLED = (int(pooling) for pooling in Pooling)


def describe(group: Group, feature: FeatureLayout) -> tuple[int, ...]:
    table = group.tables[feature.table]
    return (
        table.first_row,
        table.rows,
        int(feature.padding_id is not None),
        -1 if feature.padding_id is None else feature.padding_id,
        int(feature.pooling),
        feature.table,
        int(table.skip_bad_ids),
        feature.counter,
        feature.matrix_column,
        feature.joined_column,
    )


@kept_with_group
def feature_descriptors(group: Group) -> SharedConstant:
    """Returns the descriptors of the features, `[features, DESCRIPTOR_WIDTH]`."""
    return SharedConstant([describe(group, feature) for feature in group.features])


@kept_with_group
def table_descriptors(group: Group) -> SharedConstant:
    """Returns the descriptors of the tables, `[tables, TABLE_WIDTH]`."""
    return SharedConstant([(table.salt, table.first_id, table.first_row) for table in group.tables])


@kept_with_group
def keyed_descriptors(group: Group) -> SharedConstant:
    """Returns the descriptors of keyed tables, `[tables + 1, KEYED_WIDTH]`. The last stands for no table."""
    assert group.keying is not None
    rows = []
    for table, counts_at, chance in zip(group.tables, group.keying.counts_at, group.keying.admit, strict=True):
        threshold = _DRAWS if group.keying.unseen_keys is UnseenKeys.NUMBERED else round(chance * _DRAWS)
        rows.append((table.first_row, table.rows, counts_at, threshold, table.salt))
    return SharedConstant([*rows, (0,) * KEYED_WIDTH])


def matrix_header(group: Group, bags: int, length: int) -> list[int]:
    """Returns the header of ids that come as a matrix, `[bags, features, length]`."""
    pooled = FeatureSizes(values=bags * length, offsets=0, weights=0, outputs=bags)
    unpooled = pooled._replace(outputs=bags * length)
    return write_header([unpooled if feature.pooling is Pooling.NONE else pooled for feature in group.features])
