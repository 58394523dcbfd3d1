"""A batch of sparse rows on the CPU, and its product with a weight matrix."""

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

    def transposed(self) -> "SparseRows":
        return SparseRows.of(self._scipy().T.tocsr())

    def to_dense(self) -> Tensor:
        return torch.from_numpy(self._scipy().toarray())

    def _scipy(self) -> sparse.csr_array:
        parts = self.values.numpy(), self.columns.numpy(), self.offsets.numpy()
        return sparse.csr_array(parts, (len(self), self.width))

    def __matmul__(self, weight: Tensor) -> Tensor:
        if weight.requires_grad and torch.is_grad_enabled():
            return _Product.apply(self, weight)
        return functional.embedding_bag(
            self.columns, weight.detach().contiguous(), self.offsets, mode="sum",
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
        transposed = ctx.rows.transposed()
        if not ctx.rows.sparse_gradient:
            return None, transposed @ upstream
        offsets = transposed.offsets.numpy()
        touched = np.flatnonzero(np.diff(offsets))
        compact = replace(transposed, offsets=torch.from_numpy(offsets[np.append(touched, -1)]))
        return None, torch.sparse_coo_tensor(
            torch.from_numpy(touched)[None], compact @ upstream,
            (ctx.rows.width, upstream.shape[1]), is_coalesced=True, check_invariants=False,
        )  # fmt: skip
