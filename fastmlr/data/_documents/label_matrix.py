"""Labels that each row lists, as in [["a", "b"], ["c"]], as a 0/1 matrix."""

import numbers
import warnings
from typing import Any

import numpy as np
from scipy import sparse

from fastmlr.data._text.messages import some

_SETS = (set, frozenset)
_COLLECTIONS = (list, tuple, np.ndarray, *_SETS)


def lists_labels(y: Any, expect_sets: bool = False) -> bool:
    """Whether each row lists its labels. Nested lists that could be a matrix are one.

    So is a single column of names, which is one class per row, unless `expect_sets`.
    """
    if not isinstance(y, (list, tuple)):
        holds_objects = getattr(y, "ndim", 0) == 1 and y.dtype == object
        return holds_objects and any(isinstance(row, _COLLECTIONS) for row in y)
    rows: list[Any] = [x for x in y if isinstance(x, _COLLECTIONS) and getattr(x, "ndim", 1) > 0]
    if not rows:
        return False
    lengths = set(map(len, rows))
    if len(rows) < len(y) or len(lengths) > 1 or any(isinstance(row, _SETS) for row in rows):
        return True
    return lengths == {0} or (isinstance(rows[0][0], str) and (expect_sets or lengths != {1}))


def binarise(y: Any, names: Any = None) -> tuple[sparse.csr_array, list[str]]:
    """0/1 [rows, labels] with the columns' names: `names`, or else all that occur, sorted.

    A number is a name like any other, unless `names` are words. It is then a place among them.
    """
    rows = [_checked(number, row) for number, row in enumerate(y)]
    occurring = {label for row in rows for label in row}
    if names is None:
        names = sorted(set(map(str, occurring)), key=_numbers_first)
    if not (names := list(map(str, names))):
        raise ValueError("Y must list at least one label, got none")
    column: dict[str | int, int] = {name: place for place, name in enumerate(names)}
    if all(name.removeprefix("-").isdecimal() for name in names):
        column |= {int(name): place for place, name in enumerate(names)}
    else:
        column |= {x: column[str(x)] for x in occurring if str(x) in column}
        column = {place: place for place in range(len(names))} | column
    if unseen := sorted(map(str, occurring - column.keys())):
        warnings.warn(f"left out labels that the model lacks: {some(unseen)}", stacklevel=4)
    places = [sorted({column[label] for label in row if label in column}) for row in rows]
    indices = np.array([place for row in places for place in row], np.int32)
    entries = np.ones(len(indices), np.int32), indices, np.cumsum([0, *map(len, places)])
    return sparse.csr_array(entries, (len(rows), len(names))), names


def _checked(number: int, row: Any) -> list[str | int]:
    if not isinstance(row, _COLLECTIONS):
        raise ValueError(
            f"row {number} of Y must be a list of labels, or [] for none, got {row!r:.60}"
        )
    labels = list(row)
    for label in labels:
        if isinstance(label, bool) or not isinstance(label, (str, numbers.Integral)):
            raise ValueError(
                f"row {number} of Y must list names or whole numbers, got {label!r:.60}; the rows "
                "of a 0/1 matrix must have one length"
            )
    if len(set(labels)) < len(labels) and set(labels) <= {0, 1}:
        raise ValueError(
            f"row {number} of Y seems to hold a 0 or 1 for each label; pass such rows as one "
            "matrix [rows, labels], or list the labels that each row has"
        )
    return [str(label) if isinstance(label, str) else int(label) for label in labels]


def _numbers_first(name: str) -> tuple[int, str]:
    return (len(name) if name.isdecimal() else 1 << 30), name
