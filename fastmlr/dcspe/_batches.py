"""A matrix as a source of batches on a device."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn import functional

from fastmlr.dcspe._arrays import Matrix
from fastmlr.dcspe._sparse import Rows, SparseRows

Source = Callable[[Tensor], Rows]  # from row numbers to those rows

_CHUNK = 2**22  # entries of the widest array that a chunk of rows may need
_RARELY_TOUCHED = 0.25  # of a weight's rows per batch; below it, only those are updated
_TILE_ROWS = 24  # a multiple of the rows in MKL's register tiles: 4, 6, 8 or 12


def source(matrix: Matrix, device: torch.device, batch_size: int) -> Source:
    if not sparse.issparse(matrix):
        dense = torch.from_numpy(matrix).to(device)
        return lambda rows: dense.index_select(0, rows)
    if device.type != "cpu":
        return DenseBatches(matrix, device)
    shares = np.bincount(matrix.indices, minlength=matrix.shape[1]) / matrix.shape[0]
    touched = (1 - (1 - shares) ** batch_size).mean()
    return lambda rows: SparseRows.of(matrix[rows.numpy()], touched < _RARELY_TOUCHED)


class DenseBatches:
    """Sparse rows, made dense a batch at a time with fixed shapes, as a CUDA graph needs."""

    def __init__(self, matrix: sparse.csr_array, device: torch.device) -> None:
        self._width = matrix.shape[1]
        self._offsets = torch.tensor(matrix.indptr, dtype=torch.int64, device=device)
        # Slots past a row's end read one extra entry, which lies in one extra column.
        self._columns = torch.tensor(np.append(matrix.indices, self._width), device=device).long()
        self._values = torch.tensor(np.append(matrix.data, np.float32(0)), device=device)
        self._slots = torch.arange(np.diff(matrix.indptr).max(), device=device)

    def __call__(self, rows: Tensor) -> Tensor:
        places = self._offsets[rows, None] + self._slots
        places.masked_fill_(places >= self._offsets[rows + 1, None], len(self._values) - 1)
        dense = self._values.new_zeros(len(rows), self._width + 1)
        return dense.scatter_(1, self._columns[places], self._values[places])[:, :-1]


def in_whole_tiles(x: Rows) -> Rows:
    """With rows of zeros added. BLAS sums the rows of a partial tile in another order, so a row's
    last bits would depend on its place among the others. A single row has no place.
    """
    if len(x) == 1 or not (missing := -len(x) % _TILE_ROWS):
        return x
    if isinstance(x, SparseRows):
        return replace(x, offsets=functional.pad(x.offsets, (0, missing), value=len(x.values)))
    return functional.pad(x, (0, 0, 0, missing))


def chunks(matrix: Matrix, device: torch.device, width: int) -> Iterator[tuple[slice, Rows]]:
    """All rows in order, few enough at a time for results of `width` columns."""
    gathered = sparse.issparse(matrix) and device.type == "cpu"
    step = max(1, _CHUNK // max(width, 1 if gathered else matrix.shape[1]))
    for top in range(0, matrix.shape[0], step):
        part = matrix[top : top + step]
        rows = slice(top, top + part.shape[0])
        if gathered:
            yield rows, SparseRows.of(part)
        else:
            yield (
                rows,
                torch.from_numpy(part.toarray() if sparse.issparse(part) else part).to(device),
            )
