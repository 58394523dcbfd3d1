"""From the named columns of an ARFF or CSV file to features and labels."""

import math
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import sparse

from fastmlr.data._tabular.label_choice import Finder
from fastmlr.data._tabular.table import (
    Matrix,
    Names,
    Table,
    assemble,
    dense,
    first_cell,
    place_columns,
    stored,
)
from fastmlr.data._text.cells import as_number, label_value
from fastmlr.data._text.messages import quoted, some, warn_left_out

MAX_LEVELS = 1000
_MOST_DENSE_CELLS = 2**22  # past this, features that are mostly one-hot are sparse


class Output(NamedTuple):
    """A column of X or Y."""

    name: str
    source: int
    by_level: Sequence[float] | np.ndarray = ()  # its value for each level of a nominal source
    hot: Sequence[int] | None = None  # or else the levels at which it is 1, of a one-hot source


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


def to_table(columns: Columns, label_columns: list[int]) -> Table:
    path, names = columns.path, columns.names
    crowded = {column for column, levels in columns.levels.items() if len(levels) > MAX_LEVELS}
    others = sorted(set(range(len(names))) - set(label_columns))
    left_out = (columns.unusable | crowded).intersection(others)
    what = f"columns of identifiers, free text, dates or over {MAX_LEVELS} values"
    warn_left_out(path, what, [names[column] for column in sorted(left_out)])
    features = [
        x for column in others if column not in left_out for x in _features(columns, column)
    ]
    if not features:
        raise ValueError(f"{path} has no feature: every usable column is a label")
    twice, count = Counter(feature.name for feature in features).most_common(1)[0]
    if count > 1:
        raise ValueError(f"{path}: two columns give a feature named {twice!r}")
    return _build(columns, features, label_columns, [names[column] for column in label_columns])


def to_table_like(columns: Columns, like: Names) -> Table:
    sources = feature_sources(columns.path, columns.names, like.feature_names)
    features = _features_like(columns, like.feature_names, sources)
    label_columns = Finder(columns.names).each(like.label_names)
    used = {*label_columns, *(feature.source for feature in features), *columns.unusable}
    unseen = [name for column, name in enumerate(columns.names) if column not in used]
    warn_left_out(columns.path, "columns that the training data lacks", unseen)
    return _build(columns, features, label_columns, like.label_names)


def _build(
    columns: Columns,
    features: list[Output],
    label_columns: Sequence[int | None],
    label_names: Sequence[str],
) -> Table:
    present = np.array([column is not None for column in label_columns], bool)
    labels = [_label(columns, column) for column in label_columns if column is not None]
    y = _gather(columns, labels, "label", "0, 1 or missing")
    y = place_columns(y, np.flatnonzero(present), len(present))
    x = _feature_matrix(columns, features)
    return assemble(x, y, [x.name for x in features], label_names, columns.where, present)


def _features(columns: Columns, column: int) -> list[Output]:
    name, levels = columns.names[column], columns.levels.get(column)
    if levels is None:
        return [Output(name, column)]
    if len(levels) <= 2 and math.inf not in (numbers := list(map(as_number, levels))):
        return [Output(name, column, numbers)]
    return [Output(f"{name}={level}", column, hot=[place]) for place, level in enumerate(levels)]


def feature_sources(
    path: Path, names: Sequence[str], wanted: Sequence[str]
) -> list[tuple[int, str | None]]:
    """Each wanted feature's column, and its level if it is named column=level."""
    find = Finder(names)
    sources: list[tuple[int, str | None]] = []
    missing = []
    for name, whole in zip(wanted, find.each(wanted), strict=True):
        ways = [(find(name[:at]), name[at + 1 :]) for at, mark in enumerate(name) if mark == "="]
        found = [(x, level) for x, level in [(whole, None), *ways[::-1]] if x is not None]
        sources += found[:1]
        missing += [] if found else [name]
    if missing:
        raise ValueError(f"{path} lacks features of the training data: {some(missing)}")
    return sources


def _features_like(
    columns: Columns, wanted: Sequence[str], sources: list[tuple[int, str | None]]
) -> list[Output]:
    trained: dict[int, list[str]] = {}
    for column, level in sources:
        if column in columns.unusable or (level is not None and column not in columns.levels):
            raise ValueError(
                f"{columns.path}: {columns.names[column]!r} must be "
                f"{'numeric' if level is None else 'nominal'}, as in the training data"
            )
        if level is not None:
            trained.setdefault(column, []).append(level)
    # This file's levels that stand for each of training's. An unseen one sets no column.
    hot: dict[tuple[int, str | None], list[int]] = {}
    for column, levels in trained.items():
        for place, meant in enumerate(map(Finder(levels), columns.levels[column])):
            if meant is not None:
                hot.setdefault((column, levels[meant]), []).append(place)
    return [
        Output(name, column, list(map(as_number, columns.levels.get(column, ()))))
        if level is None
        else Output(name, column, hot=hot.get((column, level), []))
        for name, (column, level) in zip(wanted, sources, strict=True)
    ]


def _label(columns: Columns, column: int) -> Output:
    name, levels = columns.names[column], columns.levels.get(column)
    if column in columns.unusable:
        raise ValueError(f"{columns.path}: label {name!r} must hold 0 and 1, got text or dates")
    if levels is None:
        return Output(name, column)
    return Output(name, column, list(map(label_value, levels)))


def _feature_matrix(columns: Columns, features: list[Output]) -> Matrix:
    plain = [place for place, feature in enumerate(features) if feature.hot is None]
    expected = "a number, as in the training data"
    x = _gather(columns, [features[place] for place in plain], "feature", expected)
    if len(plain) == len(features):
        return x
    one_hot = _one_hot(columns, features)
    large = math.prod(one_hot.shape) > _MOST_DENSE_CELLS and len(features) > 8 * len(columns.names)
    if large or sparse.issparse(x):
        return place_columns(sparse.csr_array(x), np.array(plain, int), len(features)) + one_hot
    whole = one_hot.toarray()
    whole[:, plain] = x
    return whole


def _one_hot(columns: Columns, features: list[Output]) -> sparse.csr_array:
    """[rows, features], and 0 in the other features. A missing value is NaN at all its levels."""
    places: dict[int, list[int]] = {}
    for place, feature in enumerate(features):
        if feature.hot is not None:
            places.setdefault(feature.source, []).append(place)
    values = columns.values.tocsc() if sparse.issparse(columns.values) else columns.values
    entries = []
    for source, outputs in places.items():
        target = np.full(len(columns.levels[source]) + 1, -1, np.int32)  # the last is for NaN
        for place in outputs:
            target[list(features[place].hot or ())] = place
        codes = dense(values[:, [source]]).ravel()  # a cell that a sparse row omits is level 0
        found = target[np.nan_to_num(codes, nan=-1).astype(int)]
        rows, missing = (np.flatnonzero(x).astype(np.int32) for x in (found >= 0, np.isnan(codes)))
        entries.append((np.ones(len(rows), np.float32), rows, found[rows]))
        if len(missing) * len(outputs) > _MOST_DENSE_CELLS:
            warnings.warn(
                f"{columns.path}: read the {len(missing):,} missing values of "
                f"{columns.names[source]!r} as none of its {len(outputs)} categories",
                stacklevel=2,
            )
            continue
        blanks = np.full(len(missing) * len(outputs), np.nan, np.float32)
        everywhere = np.tile(np.array(outputs, np.int32), len(missing))
        entries.append((blanks, missing.repeat(len(outputs)), everywhere))
    data, *coordinates = map(np.concatenate, zip(*entries, strict=True))
    return sparse.csr_array((data, tuple(coordinates)), (values.shape[0], len(features)))


def _gather(columns: Columns, outputs: list[Output], kind: str, expected: str) -> Matrix:
    """float32 [rows, outputs], with each level replaced by its value."""
    sources = np.array([output.source for output in outputs], int)
    is_sparse = sparse.issparse(columns.values)
    matrix = columns.values[:, sources] if is_sparse else columns.values.take(sources, axis=1)
    tables = [output.by_level for output in outputs]
    sizes = np.array(list(map(len, tables)), int)
    if not sizes.any():
        return matrix
    values = np.concatenate(tables, dtype=np.float32)
    starts = np.cumsum(sizes) - sizes
    if is_sparse:
        matrix = _store_omitted(matrix, [len(table) > 0 and table[0] != 0 for table in tables])
        output = matrix.indices
    else:
        output = np.broadcast_to(np.arange(len(outputs)), matrix.shape)
    cells = stored(matrix)
    coded = (sizes > 0)[output] & ~np.isnan(cells)
    cells[coded] = values[starts[output[coded]] + cells[coded].astype(int)]
    if (cell := first_cell(matrix, coded & np.isinf(cells))) is not None:
        name, source, *_ = outputs[cell[1]]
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
    return matrix
