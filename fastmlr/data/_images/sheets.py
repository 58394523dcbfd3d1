"""Tables of image labels: with columns of names, a column for each class, or a row for each."""

import math
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np

from fastmlr.data._images.arrays import CONVENTION_CHOICES, meanings_in
from fastmlr.data._images.cells import listed_classes
from fastmlr.data._images.listing import (
    NEGATIVE,
    POSITIVE,
    UNKNOWN,
    UNLISTED,
    Label,
    Layout,
    Listing,
    blank_states,
    name_key,
)
from fastmlr.data._images.roles import Column, column_of, image_column, label_columns
from fastmlr.data._text.cells import LABEL_WORDS, label_value
from fastmlr.data._text.messages import quoted, warn_left_out
from fastmlr.data._text.table import Row, TextTable

_PLAIN = {1: POSITIVE, 0: NEGATIVE}


def read(table: TextTable, layout: Layout) -> Listing:
    path, titles, rows = table.path, table.header.cells, list(table.body)
    if not rows:
        raise ValueError(f"{path} names no image: it has no rows below its header")
    for row in rows:
        row.cells.extend([""] * (len(titles) - len(row.cells)))
    columns = [column_of(x, name, [row.cells[x] for row in rows]) for x, name in enumerate(titles)]
    images = image_column(path, columns, layout)
    for row, file in zip(rows, images.cells, strict=True):
        if not any(map(str.isalnum, file)):
            raise ValueError(f"{path}, line {row.line}: the image's name is missing")
    names, ticks = label_columns(path, columns, images, layout)

    # Names that were not quoted spill into the cells after the last title.
    end = max(column.place for column in columns if column.title or column is images)
    last = next((column for column in names if column.place == end), None)
    header = Row(table.header.line, [x.title or ("path" if x is images else "") for x in columns])
    rows = list(replace(table, header=header, body=iter(rows)).rows(open_ended=last is not None))
    unused = [x.title for x in columns if x.title and x not in (images, *names, *ticks)]
    warn_left_out(path, "columns", unused, ". To choose others, give labels (--labels)")

    lines = [row.line for row in rows]
    if not names:
        states = _states(path, lines, ticks, layout.convention)
        return Listing(images.cells, [column.title for column in ticks], states, True)
    cells = [
        [_rejoined(row.cells[x.place :], layout) for row in rows] if x is last else x.cells
        for x in names
    ]
    first_lines: dict[str, int] = {}
    for line, *texts in zip(lines, *cells, strict=True):
        first_lines |= {text: line for text in texts if text not in first_lines}
    # One that lists classes on a single row seldom names an image twice.
    row_per_label = bool(ticks or names[1:]) or len(rows) > 1.25 * len(set(images.cells))
    split = listed_classes(path, first_lines, layout, row_per_label)
    listed = [[x for text in texts for x in split[text]] for texts in zip(*cells, strict=True)]
    if not ticks:
        return Listing.of_positives(path, list(zip(images.cells, listed, strict=True)))
    verdicts = _states(path, lines, ticks, layout.convention)[:, 0]
    return _of_verdicts(path, lines, images.cells, listed, verdicts)


def _rejoined(cells: list[str], layout: Layout) -> str:
    between = "," if cells[0].startswith("[") else layout.separator or ";"
    return between.join(filter(None, cells))


def _of_verdicts(
    path: Path, lines: list[int], files: list[str], listed: list[list[Label]], verdicts: np.ndarray
) -> Listing:
    rows = {file: row for row, file in enumerate(dict.fromkeys(files))}
    keys = {label: name_key(str(label)) for labels in listed for label in labels}
    spellings = {key: label for label, key in reversed(keys.items())}
    columns = {key: column for column, key in enumerate(sorted(spellings))}
    states = blank_states(len(rows), len(columns))
    for line, file, labels, verdict in zip(lines, files, listed, verdicts.tolist(), strict=True):
        for label in labels:
            place = rows[file], columns[keys[label]]
            if states[place] not in (POSITIVE, NEGATIVE):
                states[place] = verdict
            elif {states[place], verdict} == {POSITIVE, NEGATIVE}:
                raise ValueError(f"{path}, line {line}: the rows for {file} contradict each other")
    are_names = all(isinstance(label, str) for label in keys)
    return Listing(list(rows), [spellings[key] for key in columns], states, are_names)


def _states(
    path: Path, lines: list[int], columns: list[Column], convention: str | None
) -> np.ndarray:
    """int8 [rows, columns]."""
    meanings = _PLAIN if convention is None else meanings_in(convention)
    states = blank_states(len(lines), len(columns))
    for place, column in enumerate(columns):
        by_cell = {cell: _state(cell, meanings) for cell in dict.fromkeys(column.cells)}
        if wrong := next((cell for cell, state in by_cell.items() if state is None), None):
            where = f"{path}, line {lines[column.cells.index(wrong)]}"
            raise ValueError(f"{where}: {_not_a_tick(column.title, wrong, meanings)}")
        states[:, place] = list(map(by_cell.get, column.cells))
    values = {label_value(cell) for column in columns for cell in column.counts}
    if values <= {1} or convention == "positives":  # a table of ticks lists positives only
        states[states == UNKNOWN] = UNLISTED
    elif meanings[0] == UNKNOWN and not (states == NEGATIVE).any():
        warnings.warn(f"{path} has no negative, since 0 is unknown in {convention!r}", stacklevel=4)
    return states


def _state(cell: str, meanings: dict[int, int]) -> int | None:
    value = label_value(cell)
    if math.isnan(value):
        return UNKNOWN
    meanings = _PLAIN if cell.lower() in LABEL_WORDS else meanings
    return meanings[int(value)] if value in meanings else None


def _not_a_tick(title: str, cell: str, meanings: dict[int, int]) -> str:
    value = label_value(cell)
    advice = "Correct it, or give labels (--labels) without this column"
    if value == -1:
        advice = f"Give convention (--convention) as {CONVENTION_CHOICES}"
    elif 0 < value < 1 or name_key(title) == "confidence":
        advice = "Round each to 1 or 0, or leave it blank for unknown"
    values = ", ".join(map(str, meanings))
    return f"{title!r} must be {values} or blank, got {quoted(cell)}. {advice}"
