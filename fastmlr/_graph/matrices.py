"""Users' torch, NumPy and SciPy matrices as one kind of sparse tensor."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


def sparse_entries(name: str, matrix: Any, layout: str) -> Tensor:
    """A coalesced COO tensor of rank 2, which passes gradients on. `layout` is for messages."""
    if hasattr(matrix, "tocoo"):  # SciPy
        coo = matrix.tocoo()
        positions, values = torch.from_numpy(np.stack(coo.coords)), _from_numpy(name, coo.data)
        matrix = torch.sparse_coo_tensor(
            positions, values, coo.shape, device="cpu", check_invariants=True
        )
    elif not isinstance(matrix, Tensor):
        if not hasattr(matrix, "__array__"):
            raise TypeError(
                f"{name} must be a torch, NumPy or SciPy matrix, got {type(matrix).__name__}"
            )
        matrix = _dense_entries(name, matrix.__array__())
    check_matrix(name, matrix, layout)
    entries: Tensor = matrix.to_sparse_coo()
    if entries.sparse_dim() != 2:
        entries = entries.to_dense().to_sparse_coo()
    entries = entries.coalesce()
    return entries if entries.is_floating_point() else entries.float()


def check_matrix(name: str, matrix: Tensor, layout: str) -> None:
    if matrix.ndim != 2 or 0 in matrix.shape:
        raise ValueError(f"{name} must have a non-empty shape {layout}, got {list(matrix.shape)}")
    if matrix.is_complex():
        raise TypeError(f"{name} must be real, got {matrix.dtype}")


def _dense_entries(name: str, array: Any) -> Tensor:
    """Without a copy of the whole array, which may be read-only or have negative strides."""
    if array.ndim != 2:
        return _from_numpy(name, array)
    axes = array.nonzero()
    positions = torch.from_numpy(np.stack(axes))
    return torch.sparse_coo_tensor(
        positions, _from_numpy(name, array[axes]), array.shape,
        device="cpu", check_invariants=False, is_coalesced=True,
    )  # fmt: skip


def _from_numpy(name: str, array: Any) -> Tensor:
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must be real, got {array.dtype}")
    return torch.from_numpy(array.astype(array.dtype.name if array.dtype.kind in "bf" else "f4"))
