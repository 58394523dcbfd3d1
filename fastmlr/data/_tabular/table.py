"""What every tabular reader returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from scipy import sparse

from fastmlr.data._tabular.numbered import listed
from fastmlr.labels import Known

Matrix = Any  # np.ndarray or sparse.csr_array

MAX_COLUMNS = 5_000_000  # features, and labels


class _DenseOnDemand:
    """A field that may be given a `Known`, and always reads as an array."""

    def __get__(self, table: Any, owner: type) -> np.ndarray:
        if table is None:
            raise AttributeError("known")  # which tells `dataclass` that there is no default
        if isinstance(known := vars(table)["known"], Known):
            known = vars(table)["known"] = np.broadcast_to(known.toarray(), known.shape)
        return known

    def __set__(self, table: Any, known: np.ndarray | Known) -> None:
        vars(table)["known"] = known


@dataclass(frozen=True, eq=False, repr=False)
class Table:
    r"""Rows of features and their labels, as `load_tabular` returns them.

    `X` and `Y` are SciPy `csr_array`s where the file is sparse, and NumPy arrays otherwise.

    Args:
        X: float32 [rows, features], NaN where a value is missing.
        Y: int32 [rows, labels]: 1 for a positive, 0 for a negative or unknown label.
        known: Read-only bool [rows, labels]. It takes no memory where all labels are known.
        feature_names: A name for each column of `X`. It is a list, except that more than
            100,000 mere numbers are a read-only sequence, which takes no memory.
        label_names: A name for each column of `Y`.

    Example:
        >>> from pathlib import Path
        >>> from fastmlr.data import load_tabular
        >>> _ = Path("pets.csv").write_text("size,cat,dog\n1.5,1,0\n4,,1\n")
        >>> table = load_tabular("pets.csv", labels=-2)
        >>> table
        Table(2 rows, 1 features, 2 labels)
        >>> table.Y.tolist(), table.known.tolist()
        ([[1, 0], [0, 1]], [[True, True], [False, True]])
    """

    __module__ = "fastmlr.data"

    X: Matrix
    Y: Matrix
    known: _DenseOnDemand = _DenseOnDemand()
    feature_names: Sequence[str]  # type: ignore[misc]  # `known` has no default
    label_names: list[str]  # type: ignore[misc]

    @property
    def sparse_known(self) -> Known:
        """`known` as a list of the known entries or of the unknown ones, whichever is shorter.

        DCSPE and the metrics take it as `known=`. For a sparse file, nothing of [rows, labels] is
        then ever made.
        """
        known = vars(self)["known"]
        return known if isinstance(known, Known) else Known.of(known)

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
    listed_known: Known | None = None,
) -> Table:
    """Checks the values and builds the table. `where` names a row's place in its file.

    `labels` holds NaN where unknown. `present` is false for the labels that the file lacks.
    `listed_known` is a file's own mask, which covers both; `labels` must be 0 outside it.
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
    cells = cells if listed_known is None else listed_known.count()
    wrong = ~(unknown | positive | (values == 0) | (minus & (np.count_nonzero(values) == cells)))
    if (cell := first_cell(labels, wrong)) is not None:
        hint = "; -1 counts only where no label is 0. Write 0 if negative, or NaN if unknown"
        hint = hint if labels[cell] == -1 else ""
        raise ValueError(
            f"{where(cell[0])}: label {label_names[cell[1]]!r} must be 0, 1 or missing, got "
            f"{labels[cell]:g}{hint}"
        )
    known = np.asarray(present if np.any(present) != np.all(present) else np.all(present))
    y = _holding(labels, positive.astype(np.int32))
    mask: np.ndarray | Known
    if listed_known is not None:
        mask = listed_known
    elif unknown.any() and sparse.issparse(labels) and known.all():
        mask = Known.of(_holding(labels, unknown), marks_unknown=True)
    else:
        known = known & ~dense(_holding(labels, unknown)) if unknown.any() else known
        mask = np.broadcast_to(known, y.shape)
    return Table(_tidy(x), _tidy(y), mask, listed(feature_names), list(label_names))


def place_columns(matrix: Matrix, places: np.ndarray, width: int) -> Matrix:
    """Moves column j to `places[j]`, or drops it where that is -1. The other columns are 0."""
    if np.array_equal(places, np.arange(width)):
        return matrix
    shape = matrix.shape[0], width
    if sparse.issparse(matrix):
        cells = matrix.tocoo()
        kept = places[cells.col] >= 0
        return sparse.csr_array(
            (cells.data[kept], (cells.row[kept], places[cells.col[kept]])), shape
        )
    placed = np.zeros(shape, matrix.dtype)
    placed[:, places[places >= 0]] = matrix[:, places >= 0]
    return placed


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
    return sparse.csr_array((values, matrix.indices, matrix.indptr), matrix.shape, copy=True)


def _tidy(matrix: Matrix) -> Matrix:
    """Sorted, with no stored zeros, and with the 32-bit indices that scikit-learn asks for."""
    if sparse.issparse(matrix):
        matrix.eliminate_zeros()
        matrix.sort_indices()
        if matrix.nnz < 2**31:
            matrix.indices = matrix.indices.astype(np.int32, copy=False)
            matrix.indptr = matrix.indptr.astype(np.int32, copy=False)
    return matrix
