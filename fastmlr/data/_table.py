"""What every tabular reader returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from scipy import sparse

Matrix = Any  # np.ndarray or sparse.csr_array


@dataclass(frozen=True, eq=False, repr=False)
class Table:
    """Rows of features and their labels. `X` and `Y` are `csr_array`s where the file is sparse."""

    X: Matrix  # float32 [rows, features]; NaN where missing
    Y: Matrix  # int32 [rows, labels]: 1 for a positive, 0 for a negative or unknown label
    known: np.ndarray  # bool [rows, labels], read-only; takes no memory where all rows agree
    feature_names: list[str]
    label_names: list[str]

    def __repr__(self) -> str:
        rows, features = self.X.shape
        return f"Table({rows} rows, {features} features, {len(self.label_names)} labels)"


class Names(Protocol):
    @property
    def feature_names(self) -> Sequence[str]: ...

    @property
    def label_names(self) -> Sequence[str]: ...


def assemble(
    features: Matrix,
    labels: Matrix,
    feature_names: Sequence[str],
    label_names: Sequence[str],
    where: Callable[[int], str],
    present: np.ndarray | bool = True,
) -> Table:
    """Checks the values and builds the table. `where` names a row's place in its file.

    `labels` holds NaN where unknown. `present` is false for the labels that the file lacks.
    """
    with np.errstate(over="ignore"):
        x = features.astype(np.float32, copy=False)
    if (cell := first_cell(x, np.isinf(stored(x)))) is not None:
        raise ValueError(
            f"{where(cell[0])}: feature {feature_names[cell[1]]!r} must be finite in float32, "
            f"got {features[cell]}"
        )
    values = stored(labels)
    unknown, positive, minus = np.isnan(values), values == 1, values == -1
    # -1 is a negative where it stands in for 0. Beside 0 it could as well mean unknown.
    cells = labels.shape[0] * np.broadcast_to(present, labels.shape[1]).sum()
    wrong = ~(unknown | positive | (values == 0) | (minus & (np.count_nonzero(values) == cells)))
    if (cell := first_cell(labels, wrong)) is not None:
        raise ValueError(
            f"{where(cell[0])}: label {label_names[cell[1]]!r} must be 0, 1 or missing, got "
            f"{labels[cell]:g}" + ("; -1 counts only where no label is 0" * (labels[cell] == -1))
        )
    known = np.asarray(present)
    if unknown.any():
        known = known & ~dense(_holding(labels, unknown))
    y = _holding(labels, positive.astype(np.int32))
    if sparse.issparse(x):
        x.eliminate_zeros()
    return Table(x, y, np.broadcast_to(known, y.shape), list(feature_names), list(label_names))


def stored(matrix: Matrix) -> np.ndarray:
    return matrix.data if sparse.issparse(matrix) else matrix


def dense(matrix: Matrix) -> np.ndarray:
    return matrix.toarray() if sparse.issparse(matrix) else matrix


def first_cell(matrix: Matrix, marked: np.ndarray) -> tuple[int, int] | None:
    """The row and column of the first marked one among `stored(matrix)`."""
    if not marked.any():
        return None
    place = int(marked.argmax())
    if sparse.issparse(matrix):
        return int(np.searchsorted(matrix.indptr, place, "right")) - 1, int(matrix.indices[place])
    return divmod(place, matrix.shape[1])


def _holding(matrix: Matrix, values: np.ndarray) -> Matrix:
    if not sparse.issparse(matrix):
        return values
    result = sparse.csr_array((values, matrix.indices, matrix.indptr), matrix.shape, copy=True)
    result.eliminate_zeros()
    return result
