"""A batch of sparse rows, and its product with a weight matrix."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn import functional

from fastmlr.ops.label_loss.labels import LabelIndices


@dataclass(frozen=True)
class SparseRows:
    """Compressed rows. Far cheaper to make and to multiply than SciPy's or torch's.

    Off the CPU it has only `to` and the product.
    """

    offsets: Tensor
    columns: Tensor
    values: Tensor
    width: int
    sparse_gradient: bool = False  # a product's weight gets only the rows that `columns` names

    @staticmethod
    def of(
        matrix: sparse.csr_array, rows: np.ndarray | None = None, sparse_gradient: bool = False
    ) -> "SparseRows":
        """Some rows of a matrix, or all."""
        parts = matrix.indptr, matrix.indices, matrix.data
        if rows is not None:
            starts = matrix.indptr[rows]
            counts = matrix.indptr[rows + 1] - starts
            offsets = np.append(0, counts.cumsum())
            places = np.arange(offsets[-1]) + (starts - offsets[:-1]).repeat(counts)
            parts = offsets, matrix.indices.take(places).astype(np.int64), matrix.data.take(places)
        row_starts, columns, values = map(torch.as_tensor, parts)
        return SparseRows(row_starts, columns, values, matrix.shape[1], sparse_gradient)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def to(self, device: torch.device) -> "SparseRows":
        offsets, columns, values = (x.to(device) for x in (self.offsets, self.columns, self.values))
        return SparseRows(offsets, columns, values, self.width, self.sparse_gradient)

    def with_values(self, values: Tensor) -> "SparseRows":
        """On the CPU the zeros among them are left out, which spares their share of a product."""
        if values is self.values or not values.is_cpu:
            return replace(self, values=values)
        kept = np.flatnonzero(values.numpy() != 0)
        offsets = torch.from_numpy(kept.searchsorted(self.offsets.numpy())).to(self.offsets.dtype)
        columns, values = (torch.from_numpy(x.numpy().take(kept)) for x in (self.columns, values))
        return replace(self, offsets=offsets, columns=columns, values=values)

    @cached_property
    def by_column(self) -> tuple[np.ndarray, "SparseRows"]:
        """The columns that hold anything, rising, and those rows of the transpose."""
        count = len(self.columns)
        keys = np.sort(self.columns.numpy().astype(np.int64) << 32 | np.arange(count))
        columns, order = keys >> 32, keys & 0xFFFFFFFF  # far quicker than a stable argsort
        starts = np.flatnonzero(columns != np.append(-1, columns[:-1]))
        parts = np.append(starts, count), self._row_numbers().take(order)
        offsets, rows = map(torch.from_numpy, parts)
        values = torch.from_numpy(self.values.numpy().take(order))
        return columns[starts], SparseRows(offsets, rows, values, len(self))

    def overlaps(self) -> Tensor:
        """The product with its own transpose, [rows, rows]."""
        used, transposed = self.by_column
        places = torch.from_numpy(used.searchsorted(self.columns.numpy())).to(self.offsets.dtype)
        compact = SparseRows(self.offsets, places, self.values, len(used))
        return compact @ transposed.to_dense() if len(used) else torch.zeros(len(self), len(self))

    def to_dense(self) -> Tensor:
        dense = np.zeros((len(self), self.width), self.values.numpy().dtype)
        dense[self._row_numbers(), self.columns.numpy()] = self.values.numpy()
        return torch.from_numpy(dense)

    def to_indices(self) -> LabelIndices:
        counts = np.diff(self.offsets.numpy())
        indices = np.full((len(self), max(counts.max(), 1)), -1)
        indices[np.arange(indices.shape[1]) < counts[:, None]] = self.columns.numpy()
        return LabelIndices(torch.from_numpy(indices))

    def _row_numbers(self) -> np.ndarray:
        return np.arange(len(self)).repeat(np.diff(self.offsets.numpy()))

    def __matmul__(self, weight: Tensor) -> Tensor:
        if weight.is_cpu and weight.requires_grad:
            if torch.is_grad_enabled():
                return _Product.apply(self, weight)
            weight = weight.detach()  # or embedding_bag would prepare for a backward pass
        return functional.embedding_bag(
            self.columns, weight.contiguous(), self.offsets, mode="sum",
            per_sample_weights=self.values, include_last_offset=True,
        )  # fmt: skip


Rows = Tensor | SparseRows


class _Product(torch.autograd.Function):
    """The backward pass is the same gather on the transpose; embedding_bag's own is far slower."""

    @staticmethod
    def forward(ctx: Any, rows: SparseRows, weight: Tensor) -> Tensor:
        ctx.rows = rows
        return rows @ weight

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, Tensor]:
        (used, transposed), height = ctx.rows.by_column, ctx.rows.width
        if not ctx.rows.sparse_gradient:  # the other columns become empty rows
            offsets = transposed.offsets.numpy()[used.searchsorted(np.arange(height + 1))]
            return None, replace(transposed, offsets=torch.from_numpy(offsets)) @ upstream
        return None, torch.sparse_coo_tensor(
            torch.from_numpy(used)[None], transposed @ upstream, (height, upstream.shape[1]),
            is_coalesced=True, check_invariants=False,
        )  # fmt: skip
