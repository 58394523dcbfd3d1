"""Labels as the readers, DCSPE and the metrics share them, at the cost of what is listed."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

_CHUNK = 1 << 22  # entries that are dense at a time


@dataclass(frozen=True, eq=False)
class Known:
    """A boolean mask [rows, labels], as the shorter of two lists: its true or its false entries."""

    listed: sparse.csr_array  # bool, sorted, with no stored False
    lists_unknown: bool

    @staticmethod
    def everything(shape: tuple[int, int]) -> "Known":
        return Known(sparse.csr_array(shape, dtype=bool), True)

    @staticmethod
    def of(marks: Any, marks_unknown: bool = False) -> "Known":
        """From a dense or sparse matrix that is non-zero at the known entries, or at the others."""
        if sparse.issparse(marks):
            marks = sparse.csr_array(marks != 0)
            marks.sort_indices()
            count = marks.nnz
        elif not any(marks.strides):  # one broadcast value, which may stand for billions
            return Known(
                sparse.csr_array(marks.shape, dtype=bool), bool(marks[0, 0]) != marks_unknown
            )
        else:
            count = np.count_nonzero(marks)
        size = marks.shape[0] * marks.shape[1]
        lists_unknown = bool(2 * (count if marks_unknown else size - count) <= size)
        if sparse.issparse(marks) and lists_unknown == marks_unknown:
            return Known(marks, lists_unknown)
        step = max(1, _CHUNK // max(marks.shape[1], 1))
        parts = (marks[top : top + step] for top in range(0, marks.shape[0], step))
        blocks = (part.toarray() if sparse.issparse(part) else part != 0 for part in parts)
        lists = [sparse.csr_array(x if lists_unknown == marks_unknown else ~x) for x in blocks]
        return Known(sparse.vstack(lists, format="csr"), lists_unknown)

    @property
    def shape(self) -> tuple[int, int]:
        return self.listed.shape

    @property
    def T(self) -> "Known":
        return Known(self.listed.T.tocsr(), self.lists_unknown)

    def __getitem__(self, index: Any) -> "Known":
        """Whole rows or whole columns."""
        return Known(self.listed[index].sorted_indices(), self.lists_unknown)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self.toarray().astype(dtype or bool, copy=False)

    def toarray(self) -> np.ndarray:
        mask = self.listed.toarray()
        return np.logical_not(mask, out=mask) if self.lists_unknown else mask

    def count(self) -> int:
        rows, labels = self.shape
        return int(rows * labels - self.listed.nnz if self.lists_unknown else self.listed.nnz)

    def all(self) -> bool:
        return self.count() == self.shape[0] * self.shape[1]

    def by_row(self) -> np.ndarray:
        """How many of each row's labels are known."""
        counts = np.diff(self.listed.indptr).astype(np.int64)
        return self.shape[1] - counts if self.lists_unknown else counts

    def by_label(self, weights: np.ndarray | None = None) -> np.ndarray:
        """In how many rows each label is known or, with `weights` [rows], what those weigh."""
        each = None if weights is None else weights.repeat(np.diff(self.listed.indptr))
        counts = np.bincount(self.listed.indices, each, self.shape[1])
        total = self.shape[0] if weights is None else weights.sum()
        return total - counts if self.lists_unknown else counts

    def at(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Whether each of these entries is known."""
        return entries_at(self.listed, rows, columns) != self.lists_unknown

    def without(self, unknown: sparse.csr_array) -> "Known":
        """With the true entries of a boolean matrix unknown too."""
        listed = self.listed + unknown if self.lists_unknown else self.listed > unknown
        return Known.of(listed, self.lists_unknown)

    def keep(self, matrix: sparse.csr_array) -> sparse.csr_array:
        """A sparse matrix of finite numbers, without its unknown entries."""
        if self.all():
            return matrix
        inside = matrix.multiply(self.listed)
        result = sparse.csr_array(matrix - inside if self.lists_unknown else inside)
        result.eliminate_zeros()
        result.sort_indices()
        return result


@dataclass(frozen=True, eq=False)
class LabelMatrix:
    """An entry is a positive, a negative where it is known and no positive, or else unknown."""

    positives: sparse.csr_array  # float32 ones, sorted, and all of them known
    known: Known

    @staticmethod
    def complete(positives: sparse.csr_array) -> "LabelMatrix":
        return LabelMatrix(positives, Known.everything(positives.shape))

    @property
    def shape(self) -> tuple[int, int]:
        return self.positives.shape

    def __getitem__(self, index: Any) -> "LabelMatrix":
        """Whole rows or whole columns."""
        return LabelMatrix(self.positives[index].sorted_indices(), self.known[index])

    def at(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Whether each of these entries is a positive."""
        return entries_at(self.positives, rows, columns) != 0

    def shares(self, weights: np.ndarray | None = None) -> np.ndarray:
        """Each label's share of positives among its known rows, kept off 0 and 1."""
        each = np.ones(self.shape[0]) if weights is None else weights
        return (each @ self.positives + 0.5) / (self.known.by_label(weights) + 1)


def entries_at(matrix: sparse.csr_array, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    # For no entries at all, SciPy would return a sparse array.
    return matrix[rows, columns] if len(rows) else np.zeros(0, matrix.dtype)
