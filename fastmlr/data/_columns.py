"""From the named columns of an ARFF or CSV file to features and labels."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import sparse

from fastmlr.data._label_choice import Finder, loose
from fastmlr.data._source import quoted, some, warn_left_out
from fastmlr.data._table import Matrix, Names, Table, assemble, first_cell, stored

_LABEL_WORDS = {
    **dict.fromkeys(("true", "t", "yes", "y"), 1.0),
    **dict.fromkeys(("false", "f", "no", "n"), 0.0),
}


class Output(NamedTuple):
    """A column of X or Y."""

    name: str
    source: int
    by_level: Sequence[float] = ()  # its value for each level of a nominal source


@dataclass(frozen=True)
class Columns:
    path: Path
    names: list[str]
    levels: dict[int, list[str]]  # the values of each nominal column
    unusable: set[int]  # free text and dates
    values: Matrix  # float32 [rows, columns]: a number, a place among the levels, or NaN
    lines: Sequence[int]  # of each row

    def where(self, row: int) -> str:
        return f"{self.path}, line {self.lines[row]}"


def to_table(columns: Columns, label_columns: list[int], like: Names | None) -> Table:
    """With `like`, the labels are the columns that it names, and `label_columns` only warns."""
    path, names = columns.path, columns.names
    places: Sequence[int | None] = label_columns
    if like is None:
        label_names = [names[column] for column in label_columns]
        others = sorted(set(range(len(names))) - set(label_columns))
        free_text = [names[column] for column in others if column in columns.unusable]
        warn_left_out(path, "columns of free text or dates", free_text)
        features = [x for column in others for x in _features(columns, column)]
        if not features:
            raise ValueError(f"{path} has no feature: every usable column is a label")
        _check_distinct(path, [x.name for x in features] + label_names)
    else:
        label_names = list(like.label_names)
        places = Finder(names).each(label_names)
        features = _features_like(columns, like.feature_names)
        unseen = [names[column] for column in sorted(set(label_columns) - set(places))]
        warn_left_out(path, "labels that the training data lacks", unseen)
    present = np.array([place is not None for place in places])
    labels = [_label(columns, place) for place in places if place is not None]
    y = _spread(_gather(columns, labels, "label", "0, 1 or missing"), present)
    x = _gather(columns, features, "feature", "a number, as in the training data")
    return assemble(x, y, [x.name for x in features], label_names, columns.where, present)


def as_number(text: str) -> float:
    """Infinity for what is no number: no reader accepts it."""
    try:
        number = float(text)
    except ValueError:
        return math.inf
    return number if abs(number) <= 3.4e38 else math.inf


def _features(columns: Columns, column: int) -> list[Output]:
    name, levels = columns.names[column], columns.levels.get(column)
    if column in columns.unusable:
        return []
    if levels is None:
        return [Output(name, column)]
    if len(levels) <= 2 and math.inf not in (numbers := list(map(as_number, levels))):
        return [Output(name, column, numbers)]
    return [
        Output(f"{name}={level}", column, _one_hot(len(levels), place))
        for place, level in enumerate(levels)
    ]


def _features_like(columns: Columns, wanted: Sequence[str]) -> list[Output]:
    find = Finder(columns.names)
    find_level = {column: Finder(levels) for column, levels in columns.levels.items()}
    spelled = set(wanted)
    features, missing = [], []
    for name, column in zip(wanted, find.each(wanted), strict=True):
        if column is not None and column not in columns.unusable:
            levels = columns.levels.get(column, [])
            features.append(Output(name, column, list(map(as_number, levels))))
            continue
        for head, level in splits(name):
            if (column := find(head)) is not None and column in find_level:
                levels, place = columns.levels[column], find_level[column](level)
                if place is not None and levels[place] != level:
                    place = None if f"{head}={levels[place]}" in spelled else place
                features.append(Output(name, column, _one_hot(len(levels), place)))
                break
        else:
            missing.append(name)
    if missing:
        raise ValueError(f"{columns.path} lacks features of the training data: {some(missing)}")
    return features


def splits(name: str) -> list[tuple[str, str]]:
    """The ways to read a feature's name as column=level."""
    return [(name[:at], name[at + 1 :]) for at, mark in enumerate(name) if mark == "="]


def _one_hot(size: int, place: int | None) -> list[float]:
    values = [0.0] * size
    if place is not None:
        values[place] = 1.0
    return values


def _label(columns: Columns, column: int) -> Output:
    name, levels = columns.names[column], columns.levels.get(column)
    if column in columns.unusable:
        raise ValueError(f"{columns.path}: label {name!r} must hold 0 and 1, got text or dates")
    if levels is None:
        return Output(name, column)
    return Output(name, column, [_LABEL_WORDS.get(loose(x), as_number(x)) for x in levels])


def _check_distinct(path: Path, names: list[str]) -> None:
    if len(set(names)) < len(names):
        twice = Counter(names).most_common(1)[0][0]
        raise ValueError(f"{path}: a column and a nominal value both give the name {twice!r}")


def _gather(columns: Columns, outputs: list[Output], kind: str, expected: str) -> Matrix:
    """float32 [rows, outputs], with each level replaced by its value."""
    matrix = columns.values[:, np.array([output.source for output in outputs], int)]
    tables = [output.by_level for output in outputs]
    sizes = np.array(list(map(len, tables)), int)
    if not sizes.any():
        return matrix
    values = np.array([value for table in tables for value in table], np.float32)
    starts = np.cumsum(sizes) - sizes
    if sparse.issparse(matrix):
        matrix = _store_omitted(matrix, [bool(table) and table[0] != 0 for table in tables])
        output = matrix.indices
    else:
        output = np.broadcast_to(np.arange(len(outputs)), matrix.shape)
    cells = stored(matrix)
    coded = (sizes > 0)[output] & ~np.isnan(cells)
    cells[coded] = values[starts[output[coded]] + cells[coded].astype(int)]
    if (cell := first_cell(matrix, coded & np.isinf(cells))) is not None:
        name, source, _ = outputs[cell[1]]
        level = columns.levels[source][int(columns.values[cell[0], source])]
        raise ValueError(
            f"{columns.where(cell[0])}: {kind} {name!r} must be {expected}, got {quoted(level)}"
        )
    return matrix


def _store_omitted(matrix: Matrix, wanted: list[bool]) -> Matrix:
    """An omitted nominal cell is the first level. Stores it in the columns where that is not 0."""
    if any(wanted):
        chosen = np.flatnonzero(wanted)
        rows, places = np.nonzero(matrix[:, chosen].toarray() == 0)
        matrix.eliminate_zeros()
        cells = matrix.tocoo()
        data = np.concatenate([cells.data, np.zeros(len(rows), np.float32)])
        coordinates = np.hstack([cells.coords, [rows, chosen[places]]]).astype(cells.row.dtype)
        matrix = sparse.csr_array((data, tuple(coordinates)), matrix.shape)
    matrix.sort_indices()
    return matrix


def _spread(matrix: Matrix, present: np.ndarray) -> Matrix:
    """Puts the columns at the true places of `present`."""
    if present.all():
        return matrix
    places, shape = np.flatnonzero(present), (matrix.shape[0], len(present))
    if sparse.issparse(matrix):
        indices = places.astype(matrix.indices.dtype)[matrix.indices]
        return sparse.csr_array((matrix.data, indices, matrix.indptr), shape)
    spread = np.zeros(shape, np.float32)
    spread[:, places] = matrix
    return spread
