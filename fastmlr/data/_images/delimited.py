"""Tables with a header: `path,labels`, or `path` and a column per class of 1, 0 or blank."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path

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
from fastmlr.data._text.cells import MISSING, label_value
from fastmlr.data._text.files import opened, plain_name
from fastmlr.data._text.messages import quoted, warn_left_out
from fastmlr.data._text.table import Key, Row, TextTable, read_table

_PATH_TITLES = ("path", "filepath", "imagepath", "filename", "file", "imagename", "image", "photo")
_LABEL_TITLES = ("labels", "label", "tags", "classes")
_IMAGES = Key(lambda title: name_key(title) in _PATH_TITLES, is_image_name)


def read(path: Path, classes: list[str] | None) -> Listing | None:
    """None for a file with no header, which is a list."""
    with opened(path) as file:
        if (table := read_table(path, file, _IMAGES)) is None:
            return None
        keys = list(map(name_key, table.header.cells))
        if paths := [keys.index(title) for title in _PATH_TITLES if title in keys]:
            images = paths[0]
        elif plain_name(path).suffix.lower() in (".csv", ".tsv"):
            images = int(np.argmax(list(map(is_image_name, table.sample[0].cells))))
        else:
            return None
        others = [column for column, key in enumerate(keys) if key and column != images]
        given = set(map(name_key, classes or ()))
        if names := [keys.index(x) for x in _LABEL_TITLES if x in keys and x not in given]:
            used, listing = {names[0]}, _read_names(table, images, names[0], classes)
        else:
            columns = [column for column in others if classes is None or keys[column] in given]
            used, listing = set(columns), _read_columns(table, images, columns)
    warn_left_out(path, "columns", [table.header.cells[x] for x in others if x not in used])
    return listing


def _named_rows(table: TextTable, images: int, open_ended: bool = False) -> Iterator[Row]:
    for row in table.rows(pad=True, open_ended=open_ended):
        if images >= len(row.cells) or not any(map(str.isalnum, row.cells[images])):
            raise ValueError(f"{table.path}, line {row.line}: the image's name is missing")
        yield row


def _read_names(table: TextTable, images: int, column: int, classes: list[str] | None) -> Listing:
    # Names that were not quoted spill into the cells after the last title.
    last = not any(table.header.cells[column + 1 :])
    missing = MISSING - {""} - {name.lower() for name in classes or ()}
    listed, skipped = [], set()
    for line, cells in _named_rows(table, images, open_ended=last):
        text = ";".join(cells[column : None if last else column + 1]).rstrip(";")
        if text.lower() in missing:
            skipped.add(text)
            text = ""
        listed.append((cells[images], split_clearly(text, classes, f"{table.path}, line {line}")))
    warn_left_out(table.path, "labels that mean a missing value", sorted(skipped))
    return Listing.of_positives(table.path, listed)


def _read_columns(table: TextTable, images: int, columns: list[int]) -> Listing:
    titles, rows = table.header.cells, list(_named_rows(table, images))
    states, state = np.empty((len(rows), len(columns)), np.int8), cache(_state)
    for row, (line, cells) in enumerate(rows):
        states[row] = found = [state(cells[column]) for column in columns]
        if -1 in found:
            column = columns[found.index(-1)]
            raise ValueError(
                f"{table.path}, line {line}: {titles[column]!r} must be 1, 0 or blank, got "
                f"{quoted(cells[column])}. Title a column of names 'labels'; to leave out other "
                "columns, give the list of classes"
            )
    if not (states == NEGATIVE).any():  # a table of ticks lists positives only
        states[states == UNKNOWN] = UNLISTED
    files = [cells[images] for _, cells in rows]
    return Listing(files, [titles[column] for column in columns], states, True)


def _state(cell: str) -> int:
    """-1 for a cell that is no label."""
    value = label_value(cell)
    return UNKNOWN if np.isnan(value) else {1.0: POSITIVE, 0.0: NEGATIVE}.get(value, -1)
