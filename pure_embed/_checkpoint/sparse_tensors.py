"""Stores sparse tensors as dense ones. torch trusts a sparse tensor's indices, so those in a file are checked."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pure_embed_kernels.private_torch.tensors import indices_and_values

LAYOUTS = {
    "coo": torch.sparse_coo,
    "csr": torch.sparse_csr,
    "csc": torch.sparse_csc,
    "bsr": torch.sparse_bsr,
    "bsc": torch.sparse_bsc,
}
_NAMES = {layout: name for name, layout in LAYOUTS.items()}


def fields_of_sparse(tensor: Tensor, path: str) -> dict[str, Any]:
    """Returns the arguments of `checked_sparse`, and raises now if that would refuse them."""
    tensor = tensor.detach()
    is_coo = tensor.layout == torch.sparse_coo
    if is_coo:
        coordinates, values = indices_and_values(tensor)
        indices = [coordinates]
    elif tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        indices, values = [tensor.crow_indices(), tensor.col_indices()], tensor.values()
    else:
        indices, values = [tensor.ccol_indices(), tensor.row_indices()], tensor.values()
    fields: dict[str, Any] = {
        "layout": _NAMES[tensor.layout],
        "shape": list(tensor.shape),
        "indices": [each.contiguous() for each in indices],
        "values": values.contiguous(),
        "coalesced": is_coo and tensor.is_coalesced(),
    }
    try:
        checked_sparse(**fields)
    except (RuntimeError, ValueError) as error:
        raise ValueError(
            f"{path} is a sparse tensor with invalid indices, which could not be loaded: {error}"
        ) from None
    return fields


def checked_sparse(layout: str, shape: list[int], indices: Sequence[Tensor], values: Tensor, coalesced: bool) -> Tensor:
    """Builds the tensor on the CPU, where a bad index raises. It copies, as a mapped file could change later."""
    if not all(each.is_contiguous() for each in (*indices, values)):
        raise ValueError("the parts of a sparse tensor are not contiguous")
    *indices, values = (each.to("cpu", copy=True) for each in (*indices, values))
    if layout == "coo":
        (coordinates,) = indices
        return torch.sparse_coo_tensor(
            coordinates, values, shape, device="cpu", check_invariants=True, is_coalesced=coalesced
        )
    offsets, positions = indices
    # torch's own check reads the positions at these offsets before it has seen all of them.
    if bool(((offsets < 0) | (offsets > positions.shape[-1])).any()):
        raise ValueError("the offsets of a sparse tensor pass the end of its values")
    return torch.sparse_compressed_tensor(
        offsets, positions, values, shape, layout=LAYOUTS[layout], device="cpu", check_invariants=True
    )
