"""Tables with a header: `path,labels`, or `path` and a column per class of 1, 0 or blank."""

import csv
import io
from collections.abc import Iterator
from itertools import islice, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastmlr.data._images.files import is_image_name
from fastmlr.data._images.listing import (
    NEGATIVE,
    POSITIVE,
    UNKNOWN,
    UNLISTED,
    Listing,
    name_key,
    split_clearly,
)
from fastmlr.data._text.files import plain_name

_PATH_TITLES = ("path", "filepath", "imagepath", "filename", "file", "imagename", "image", "photo")
_LABEL_TITLES = ("labels", "label", "tags", "classes")
_CELLS = {
    **dict.fromkeys(("1", "true", "yes", "x"), POSITIVE),
    **dict.fromkeys(("0", "false", "no"), NEGATIVE),
    **dict.fromkeys(("", "?", "na", "n/a", "nan", "null"), UNKNOWN),
}
_HEADER_WITHIN = 30  # rows


class Row(NamedTuple):
    line: int
    cells: list[str]


class Header(NamedTuple):
    line: int
    titles: list[str]
    separator: str
    path_column: int


def find_header(path: Path, text: str) -> Header | None:
    """The first row with a title such as `path`, or else the row above the first image."""
    starts = {mark: list(islice(_rows(path, text, mark), _HEADER_WITHIN)) for mark in ",;\t|"}
    for separator, rows in starts.items():
        for line, cells in rows:
            if any(map(is_image_name, cells)):
                break
            keys = [name_key(cell) for cell in cells]
            columns = [keys.index(title) for title in _PATH_TITLES if title in keys]
            if columns and sum(map(bool, cells)) > 1:
                return Header(line, cells, separator, columns[0])
    if plain_name(path).suffix.lower() in (".csv", ".tsv"):
        for separator, rows in starts.items():
            for (line, cells), below in pairwise(rows):
                if is_image_name(cells[0]):
                    break
                if is_image_name(below.cells[0]) and any(cells[1:]):
                    return Header(line, cells, separator, 0)
    return None


def read(path: Path, text: str, header: Header, classes: list[str] | None) -> Listing:
    width = len(header.titles)
    rows = [
        Row(line, cells + [""] * (width - len(cells)))
        for line, cells in _rows(path, text, header.separator)
        if line > header.line and cells != header.titles
    ]
    for line, cells in rows:
        if not cells[header.path_column]:
            raise ValueError(f"{path}, line {line}: the image's name is missing")
    keys = [name_key(title) for title in header.titles]
    for title in _LABEL_TITLES:
        if title in keys and title not in map(name_key, classes or ()):
            return _read_names(path, header, rows, keys.index(title), classes)
    return _read_columns(path, header, rows, classes)


def _rows(path: Path, text: str, separator: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        for raw in reader:
            if any(cells := [cell.strip() for cell in raw]):
                yield Row(reader.line_num, cells)
    except csv.Error as error:
        raise ValueError(f"{path}, line {reader.line_num}: {error}") from error


def _read_names(
    path: Path, header: Header, rows: list[Row], column: int, classes: list[str] | None
) -> Listing:
    # Names that were not quoted spill into the cells after the last title.
    last = not any(header.titles[column + 1 :])
    if not last:
        _refuse_extra_cells(path, header, rows)
    listed = []
    for line, cells in rows:
        text = ";".join(cells[column : None if last else column + 1])
        labels = split_clearly(text, classes, f"{path}, line {line}")
        listed.append((cells[header.path_column], labels))
    return Listing.of_positives(path, listed)


def _read_columns(
    path: Path, header: Header, rows: list[Row], classes: list[str] | None
) -> Listing:
    _refuse_extra_cells(path, header, rows)
    wanted = set(map(name_key, classes or header.titles))
    columns = [
        column
        for column, title in enumerate(header.titles)
        if title and column != header.path_column and name_key(title) in wanted
    ]
    states = np.zeros((len(rows), len(columns)), np.int8)
    for row, (line, cells) in enumerate(rows):
        states[row] = [_state(cells[column]) for column in columns]
        if (states[row] < 0).any():
            column = columns[states[row].argmin()]
            raise ValueError(
                f"{path}, line {line}: {header.titles[column]!r} must be 1, 0 or blank, got "
                f"{cells[column][:80]!r}. Title a column of names 'labels'; to leave out other "
                "columns, give the list of classes"
            )
    if not (states == NEGATIVE).any():  # a table of ticks lists positives only
        states[states == UNKNOWN] = UNLISTED
    files = [cells[header.path_column] for _, cells in rows]
    return Listing(files, [header.titles[column] for column in columns], states, True)


def _state(cell: str) -> int:
    """−1 for a cell that is no label."""
    if (state := _CELLS.get(cell.lower())) is not None:
        return state
    try:
        return {1.0: POSITIVE, 0.0: NEGATIVE}.get(float(cell.replace(",", ".")), -1)
    except ValueError:
        return -1


def _refuse_extra_cells(path: Path, header: Header, rows: list[Row]) -> None:
    width = max(column for column, title in enumerate(header.titles, start=1) if title)
    for line, cells in rows:
        if any(cells[width:]):
            raise ValueError(f"{path}, line {line}: more cells than the header's {width}")
