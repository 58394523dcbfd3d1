"""A batch of sparse rows, and its product with a weight matrix."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True)
class SparseRows:
    """Compressed rows. Far cheaper to make and to multiply than torch's sparse tensors."""

    offsets: Tensor
    columns: Tensor
    values: Tensor
    width: int
    sparse_gradient: bool = False  # a product's weight gets only the rows that `columns` names

    @staticmethod
    def of(matrix: sparse.csr_array, sparse_gradient: bool = False) -> "SparseRows":
        offsets, columns, values = map(
            torch.as_tensor, (matrix.indptr, matrix.indices, matrix.data)
        )
        return SparseRows(offsets, columns, values, matrix.shape[1], sparse_gradient)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def to(self, device: torch.device) -> "SparseRows":
        offsets, columns, values = (x.to(device) for x in (self.offsets, self.columns, self.values))
        return SparseRows(offsets, columns, values, self.width, self.sparse_gradient)

    def compact(self) -> tuple[np.ndarray, "SparseRows"]:
        """The columns that hold anything, and the rows with those columns alone."""
        used, places = np.unique(self.columns.numpy(), return_inverse=True)
        columns = torch.from_numpy(places).to(self.columns.dtype)
        return used, SparseRows(self.offsets, columns, self.values, len(used))

    def transposed(self) -> "SparseRows":
        return SparseRows.of(self._scipy().T.tocsr())

    def to_dense(self, columns: np.ndarray | None = None) -> Tensor:
        matrix = self._scipy()
        return torch.from_numpy((matrix if columns is None else matrix[:, columns]).toarray())

    def _scipy(self) -> sparse.csr_array:
        parts = self.values.numpy(), self.columns.numpy(), self.offsets.numpy()
        return sparse.csr_array(parts, (len(self), self.width))

    def __matmul__(self, weight: Tensor) -> Tensor:
        if weight.is_cpu and weight.requires_grad and torch.is_grad_enabled():
            return _Product.apply(self, weight)
        return functional.embedding_bag(
            self.columns, weight.contiguous(), self.offsets, mode="sum",
            per_sample_weights=self.values, include_last_offset=True,
        )  # fmt: skip


Rows = Tensor | SparseRows


def _in_rows(rows: Tensor, gradient: Tensor, height: int) -> Tensor:
    """A gradient that is 0 outside `rows`, which rise."""
    shape = height, gradient.shape[1]
    return torch.sparse_coo_tensor(
        rows[None], gradient, shape, is_coalesced=True, check_invariants=False
    )


class SomeRows(torch.autograd.Function):
    """weight[rows], for rising `rows`, with a gradient that holds those rows alone."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, rows: Tensor) -> Tensor:
        ctx.rows, ctx.height = rows, len(weight)
        return weight.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return _in_rows(ctx.rows, upstream, ctx.height), None


class _Product(torch.autograd.Function):
    """The backward pass is the same gather on the transpose; embedding_bag's own is far slower."""

    @staticmethod
    def forward(ctx: Any, rows: SparseRows, weight: Tensor) -> Tensor:
        ctx.rows = rows
        return rows @ weight

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, Tensor]:
        transposed = ctx.rows.transposed()
        if not ctx.rows.sparse_gradient:
            return None, transposed @ upstream
        offsets = transposed.offsets.numpy()
        touched = np.flatnonzero(np.diff(offsets))
        compact = replace(transposed, offsets=torch.from_numpy(offsets[np.append(touched, -1)]))
        return None, _in_rows(torch.from_numpy(touched), compact @ upstream, ctx.rows.width)
