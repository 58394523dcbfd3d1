"""LIBSVM multi-label, `0,4 3:0.5 9:1`, and the Extreme Classification format.

The latter adds a first line `rows features labels` and always counts from 0. Split in two files,
each starts with `rows columns`.
"""

import io
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from scipy import sparse

from fastmlr.data._tabular import repository
from fastmlr.data._tabular.label_choice import Labels
from fastmlr.data._tabular.numbered import Numbered, numbered
from fastmlr.data._tabular.table import (
    MAX_COLUMNS,
    Matrix,
    Names,
    Table,
    assemble,
    first_cell,
    place_columns,
)
from fastmlr.data._text.files import Line, batches, opened, parse_batch
from fastmlr.data._text.messages import quoted, warn_left_out

HEADER = re.compile(r"(\d{1,99})\s+(\d{1,99})(?:\s+(\d{1,99}))?")
_LABEL = r"(?:\+?\d++|-1)(?:\.0*+)?+(?![:.\d])"
# The labels end where the first index:value starts.
ROW = re.compile(rf"((?:{_LABEL}(?:\s*+,\s*+{_LABEL})*+,?)?)\s*+((?:\d++:|qid:).*)?")
_MAX_ROWS = 2**31 - 1
_MINUS_ONE = MAX_COLUMNS  # the column that holds this label while the rows are read

Where = Callable[[int], str]  # a row's place in its file


class _Parsed(NamedTuple):
    x: Matrix
    y: Matrix
    sizes: list[int]  # as many of rows, features and labels as a header declares
    where: Where


def read(path: Path, labels: Labels | None, like: Names | None) -> Table:
    if (data := repository.data_of_split(path)) is not None:
        table = read(data, labels, like)
        rows = repository.rows_of_split(path, table.X.shape[0])
        known = np.broadcast_to(table.known[0, 0], (len(rows), table.Y.shape[1]))
        return replace(table, X=table.X[rows], Y=table.Y[rows], known=known)
    repository.check_holds_features(path)
    x, y, sizes, where = _parse(path)
    width, n_labels = [*sizes[1:], None, None][:2]
    has_labels, source, where_labels = bool(y.nnz if n_labels is None else n_labels), path, where
    if len(sizes) == 2 and not has_labels:
        if partner := repository.file_of_labels(path, labels, required=like is None):
            y, n_labels, where_labels = _labels_apart(partner, path, x.shape[0])
            has_labels, source = True, partner
    elif labels is not None and like is None:
        raise ValueError(f"{path} starts each row with its labels, so labels must not be given")
    feature_names, label_names = (like.feature_names, like.label_names) if like else (None, None)
    x, feature_names = _columns(path, "feature", x, width, feature_names, where)
    y, label_names = _columns(source, "label", y, n_labels, label_names, where_labels)
    return assemble(x, y, feature_names, label_names, where, has_labels)


def _parse(path: Path) -> _Parsed:
    with opened(path) as file:
        lines = _lines(file)
        first = next((line for line in lines if line[1]), (1, ""))
        sizes = _sizes(path, first)
        blocks, blank, numbers, has_queries = [], [], [], False
        for batch in batches(lines if sizes else chain([first], lines)):
            blocks.append(parse_batch(path, batch, _rows))
            numbers += [number for number, _ in batch]
            blank += [not text for _, text in batch]
            has_queries = has_queries or any("qid:" in text for _, text in batch)
    warn_left_out(path, "the numbers of queries", ["qid"] * has_queries)
    rows = _kept_rows(path, first[0], sizes[0] if sizes else None, np.array(blank, bool))
    x, y = (sparse.vstack(parts, format="csr")[rows] for parts in zip(*blocks, strict=True))

    def where(row: int) -> str:
        return f"{path}, line {numbers[rows[row]]}"

    if (cell := first_cell(y, minus := y.indices == _MINUS_ONE)) is not None:
        if (y.indices[~minus] != 1).any() or (np.diff(y.indptr) != 1).any():
            raise ValueError(
                f"{where(cell[0])}: the label -1 counts only where each row has +1 or -1; start a "
                "row that has no label with a space"
            )
        y.data[minus], y.indices[minus] = 0, 1
    return _Parsed(x, y, sizes, where)


def _labels_apart(path: Path, features: Path, rows: int) -> tuple[Matrix, int, Where]:
    """From a file whose rows are like `3:1 7:1`, or `3,7`."""
    valued, listed, sizes, where = _parse(path)
    if len(sizes) != 2 or sizes[0] != rows:
        raise ValueError(
            f"{path} must start with 'rows labels', and have the {rows} rows of {features.name}"
        )
    y = valued.maximum(listed[:, :MAX_COLUMNS]) if listed.nnz else valued
    if (cell := first_cell(y, (y.data != 0) & (y.data != 1))) is not None:
        raise ValueError(f"{where(cell[0])}: label {cell[1]} must be 0 or 1, got {y[cell]:g}")
    return y, sizes[1], where


def _columns(
    path: Path,
    kind: str,
    matrix: Matrix,
    declared: int | None,
    names: Sequence[str] | None,
    where: Where,
) -> tuple[Matrix, Sequence[str]]:
    """The features or the labels with their names, which are the training data's if given."""
    end = int(matrix.indices.max(initial=-1)) + 1 if declared is None else declared
    if (cell := first_cell(matrix, matrix.indices >= end)) is not None:
        raise ValueError(
            f"{where(cell[0])}: {kind} {cell[1]} is past the header's {end} {kind}s, "
            "which count from 0"
        )
    matrix.resize(matrix.shape[0], end)
    if names is not None:
        return _aligned(path, kind, matrix, names, declared is not None), names
    if end == 0:
        raise ValueError(f"{path} has no {kind}s")
    start = 1 if declared is None and matrix.indices.all() else 0
    return matrix[:, start:], numbered(end - start, start)


def _lines(file: IO[str]) -> Iterator[Line]:
    """Blank lines stay, since a header may count them as rows."""
    for number, line in enumerate(file, start=1):
        text, comment, _ = line.partition("#")
        if (text := text.strip()) or not comment:
            yield number, text


def _sizes(path: Path, line: Line) -> list[int]:
    if not (match := HEADER.fullmatch(line[1])):
        return []
    rows, *columns = map(int, filter(None, match.groups()))
    if rows > _MAX_ROWS or max(columns) > MAX_COLUMNS:
        raise ValueError(
            f"{path}, line {line[0]}: the header claims {rows} rows and {max(columns)} columns; "
            f"the limits are {_MAX_ROWS:,} rows and {MAX_COLUMNS:,} features or labels"
        )
    return [rows, *columns]


def _kept_rows(path: Path, line: int, declared: int | None, blank: np.ndarray) -> np.ndarray:
    """A blank line is a row with no label and no feature only if the header's count needs it."""
    rows = np.flatnonzero(~blank)
    if declared is not None and declared != len(rows):
        if declared > len(blank) or not blank[declared:].all():
            raise ValueError(
                f"{path}, line {line}: the header claims {declared} rows, but {len(rows)} follow"
            )
        rows = np.arange(declared)
    if not len(rows):
        raise ValueError(f"{path} has no rows")
    return rows


def _rows(texts: list[str]) -> tuple[Matrix, Matrix]:
    """Features and labels, each as wide as it may be."""
    labels: list[int] = []
    features, ends = [], [0]
    for text in texts:
        if not (match := ROW.fullmatch(text)):
            raise ValueError(f"a row must be like '0,4 3:0.5 9:1', got {quoted(text)}")
        labels += {int(label.partition(".")[0]) for label in match[1].replace(",", " ").split()}
        ends.append(len(labels))
        features.append(match[2] or "")
    try:
        x = _features(features)
    except (ValueError, OverflowError):
        x = _features(list(map(_sorted, features)))
    _check_index(max(x.indices.max(initial=0), max(labels, default=0)))
    shape, columns = (len(texts), MAX_COLUMNS), np.array(labels, np.int32)
    columns[columns == -1] = _MINUS_ONE
    return (
        sparse.csr_array((x.data, x.indices.astype(np.int32), x.indptr.astype(np.int32)), shape),
        sparse.csr_array(
            (np.ones(len(labels), np.float32), columns, ends), (len(texts), _MINUS_ONE + 1)
        ),
    )


def _features(texts: list[str]) -> Matrix:
    from sklearn.datasets import load_svmlight_file  # slow to import

    content = io.BytesIO("".join(f"0 {text}\n" for text in texts).encode())
    return load_svmlight_file(content, dtype=np.float32, zero_based=True)[0]


def _sorted(text: str) -> str:
    """Scikit-learn needs ascending indices, and its errors do not show the entry at fault."""
    entries: dict[int, float] = {}
    for entry in text.split()[text.startswith("qid:") :]:
        digits, _, number = entry.partition(":")
        try:
            index, value = int(digits), float(number)
        except ValueError:
            raise ValueError(f"a feature must be index:number, got {quoted(entry)}") from None
        _check_index(index)
        if index in entries:
            raise ValueError(f"feature {index} is given twice")
        entries[index] = value
    return " ".join(f"{index}:{value}" for index, value in sorted(entries.items()))


def _check_index(index: int) -> None:
    if not 0 <= index < MAX_COLUMNS:
        raise ValueError(f"an index must be between 0 and {MAX_COLUMNS - 1:,}, got {index}")


def _aligned(path: Path, kind: str, matrix: Matrix, names: Sequence[str], sized: bool) -> Matrix:
    """Index i goes to the column named i, so the training file decides where counting starts."""
    width = matrix.shape[1]
    if isinstance(names, Numbered):
        indices = np.arange(names.numbers.start, min(names.numbers.stop, width))
    elif all(name.isdecimal() and len(name) < 10 for name in names):
        indices = np.fromiter(map(int, names), int, len(names))
    else:
        if width and not (sized and width == len(names)):
            raise ValueError(
                f"{path} numbers its {kind}s, but the training data names them; they can be "
                f"matched only if a header 'rows features labels' declares {len(names)} {kind}s"
            )
        return place_columns(matrix, np.arange(width), len(names))
    places = np.full(width, -1)
    places[indices[indices < width]] = np.flatnonzero(indices < width)
    unseen = np.unique(matrix.indices[places[matrix.indices] < 0])
    warn_left_out(path, f"{kind}s that the training data lacks", list(map(str, unseen)))
    return place_columns(matrix, places, len(names))
