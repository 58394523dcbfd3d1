"""From a frame's columns of labels, as lists or as 1 and 0, to a `LabelMatrix`."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
from scipy import sparse

from fastmlr.data.cells import LABEL_WORDS, label_value, tidy_name
from fastmlr.data.class_names import classes_beside, open_images_words, tidy_classes
from fastmlr.data.features import gather
from fastmlr.data.frame import Block, Column, Frame, Where
from fastmlr.data.label_cells import Row, Verdicts, as_vectors, read_cells
from fastmlr.data.matrices import (
    CONVENTION_CHOICES,
    decoded,
    first_cell,
    meanings_in,
    tidied,
    unchecked_labels,
)
from fastmlr.data.messages import quoted, some
from fastmlr.data.names import are_numbers, is_number, numbered
from fastmlr.data.reading import Reading
from fastmlr.data.roles import ANSWERS, LABEL_TITLES, Roles
from fastmlr.labels import Known, LabelMatrix, find_names, name_key

_MOST_UNNAMED_CLASSES = 100_000


@dataclass
class FileLabels:
    """A file's labels under its own names."""

    matrix: LabelMatrix
    not_given: np.ndarray  # bool [rows]; `matrix` has no positive there, but may call them known
    declared: bool  # the file names its labels, and says nothing of any other
    lists: list[Row] | None = None  # as the file spells them, where they say all that it does


def read_labels(frame: Frame, roles: Roles, reading: Reading, groups: np.ndarray) -> FileLabels:
    """`groups` has each row's place in the result, where rows with the same input are merged."""
    if not roles.lists:
        block = frame.labels or _tick_columns(frame, roles.ticks, reading)
        return _of_values(block, frame.where, reading, groups)
    one_each = bool(roles.ticks or roles.lists[1:]) or len(groups) > 1.25 * (groups.max() + 1)
    count, declared = len(groups), roles.lists[0].label_names
    cells = [cell for column in roles.lists for cell in _named_cells(column, frame.where)]
    if reading.only_images:  # an image with no label keeps its row
        cells = ["" if cell is None else cell for cell in cells]
    rows = read_cells(cells, lambda at: frame.where(at % count), reading, one_each)
    if roles.lists[1:]:
        parts = ([x for x in rows[row::count] if x is not None] for row in range(count))
        rows = [list(dict.fromkeys(chain(*row))) if row else None for row in parts]
    elif (
        not (declared or frame.kind == "text")
        and (vectors := as_vectors(rows, frame.where)) is not None
    ):
        return _of_values(Block(vectors), frame.where, reading, groups)
    if roles.ticks:
        verdicts = _tick_columns(frame, roles.ticks, reading)
        marks = _plain_values(verdicts, frame.where, reading, True)[:, 0].tolist()
        rows = [row and _judged(row, mark) for row, mark in zip(rows, marks, strict=True)]
    labels = _of_lists(rows, frame.where, reading, groups, declared)
    title = roles.lists[0].title
    if frame.unit != "record" and name_key(title) not in LABEL_TITLES and roles.kind == "text":
        [row] = read_cells([title], frame.where, replace(reading, separator=None, notes=[]), True)
        if row and len(row) > 1 and set(row) <= set(labels.matrix.names or ()):
            raise ValueError(
                f"{frame.path} seems to have no header, since {quoted(title)} lists labels; give "
                "text (--text) and labels (--labels) as the columns' numbers, from 0"
            )
    return labels


def _judged(row: list[Any], mark: float) -> Verdicts:
    return Verdicts(row if mark == 1 else [], row if mark == 0 else [], row if mark != mark else [])


def _named_cells(column: Column, where: Where) -> list[Any]:
    """Where the file declares its labels, a number is a place among them, and -1 is not given."""
    if not (names := column.label_names):
        return column.cells
    rows = [[cell] if isinstance(cell, int) else cell for cell in column.cells]
    for at, row in enumerate(rows):
        if row == [-1]:
            rows[at] = "?"
        elif type(row) is list:
            if wrong := [x for x in row if isinstance(x, int) and not 0 <= x < len(names)]:
                raise ValueError(
                    f"{where(at)}: label {wrong[0]} is not among the {len(names)} named"
                )
            rows[at] = [names[x] if isinstance(x, int) else x for x in row]
    return rows


def _tick_columns(frame: Frame, columns: list[Column], reading: Reading) -> Block:
    titles = [column.title for column in columns]
    if coded := frame.coded:
        places = {title: place for place, title in enumerate(coded.titles)}
        sources = [places[title] for title in titles]
        if worded := [coded.titles[source] for source in sources if source in coded.unusable]:
            raise ValueError(
                f"{frame.path}: label {worded[0]!r} must hold 0 and 1, got text or dates"
            )
        return Block(
            gather(coded, sources, label_value, frame.where, "label", "0, 1 or missing"), titles
        )
    no = -1 if reading.convention in ("cole", "sarb") else 0  # a word means the same in all of them
    values = np.empty((len(frame.lines), len(columns)), np.float32, order="F")
    for place, column in enumerate(columns):
        cells, codes = column.distinct
        marks = [
            ANSWERS.get(x.lower(), no if LABEL_WORDS.get(x.lower()) == 0 else label_value(x))
            for x in cells
        ]
        values[:, place] = np.array(marks)[codes]
        if math.inf in marks:
            row = int(np.isinf(values[:, place]).argmax())
            raise _not_a_tick(frame.where(row), column.title, cells[codes[row]], reading)
    return Block(values, titles)


def _not_a_tick(place: str, name: str, cell: str | float, reading: Reading) -> ValueError:
    advice = "Correct it, or give labels (--labels) without this column"
    if cell == -1 and reading.only_images:
        advice = f"Give convention (--convention) as {CONVENTION_CHOICES}"
    elif cell == -1:
        advice = "-1 counts only where no label is 0. Write 0 if negative, or NaN if unknown"
    elif not isinstance(cell, str) and 0 < cell < 1:
        advice = "Round each to 1 or 0, or leave it blank for unknown"
    got = quoted(cell) if isinstance(cell, str) else f"{cell:g}"
    return ValueError(f"{place}: label {name!r} must be 0, 1 or missing, got {got}. {advice}")


def _plain_values(block: Block, where: Where, reading: Reading, are_verdicts: bool) -> np.ndarray:
    """Dense values as 1, 0 and NaN. Where there is no 0, a blank is a label that is not listed."""
    values, convention = block.values, reading.convention
    given = ~np.isnan(values)
    if convention is None and not reading.only_images and not (values == 0).any():
        values = np.where(values == -1, 0, values)
    allowed = list(meanings_in(convention)) if convention else [0, 1]
    if (cell := first_cell(values, given & ~np.isin(values, allowed))) is not None:
        name = block.names[cell[1]] if block.names else str(cell[1])
        raise _not_a_tick(where(cell[0]), name, values[cell], reading)
    lists_positives = convention == "positives" or (values[given] == 1).all()
    values = decoded(values, convention) if convention else values
    if lists_positives and not are_verdicts:
        return np.nan_to_num(values) if _unlisted(reading) == "negative" and given.any() else values
    if convention in ("cole", "sarb") and not (values == 0).any():
        reading.note(f"it has no negative, since 0 is unknown in {convention!r}")
    return values


def _of_values(block: Block, where: Where, reading: Reading, groups: np.ndarray) -> FileLabels:
    values, count, is_table = block.values, int(groups.max()) + 1, reading.kinds == ("table",)
    if not is_table or (reading.unlisted == "negative" and not sparse.issparse(values)):
        values = _plain_values(block, where, reading, False)
    if count < len(groups):
        high, low = np.full((2, count, values.shape[1]), np.nan, np.float32)
        np.fmax.at(high, groups, values)
        np.fmin.at(low, groups, values)
        _settle(groups, np.flatnonzero((high > low).any(axis=1)), where, reading)
        values = np.where(high > low, np.nan, high)
    labels = unchecked_labels(values, block.names, block.known)
    entries = labels.positives
    if entries.nnz == labels.known.count():  # -1 is a negative where it stands in for 0
        entries.data[entries.data == -1] = 0
    if (cell := first_cell(entries, (entries.data != 0) & (entries.data != 1))) is not None:
        name = block.names[cell[1]] if block.names else str(cell[1])
        raise _not_a_tick(where(cell[0]), name, entries[cell], reading)
    tidied(entries)
    if is_table and not reading.like and not labels.known.all():
        if entries.nnz == labels.known.count():
            reading.note("no label is 0, and a blank one is unknown; write 0 for a negative")
        if block.names and block.names[-1].isdecimal() and not labels.known.by_label()[-1]:
            reading.note(f"label {block.names[-1]!r} has no value; if each row ends with a "
                         "separator, remove it")  # fmt: skip
    not_given = (labels.known.by_row() == 0) & (reading.kinds == ("text",))
    return FileLabels(replace(labels, from_lists=block.from_lists), not_given, True)


def _settle(groups: np.ndarray, torn: np.ndarray, where: Where, reading: Reading) -> None:
    """For the merged rows that call a label both positive and negative."""
    if len(torn):
        place = where(int(np.flatnonzero(groups == torn[0])[-1]))
        if reading.only_images:
            raise ValueError(f"{place}: the rows for this image contradict each other")
        reading.note(f"left out labels on which rows contradict each other, for {len(torn):,} "
                     f"texts; the first is at {place.rpartition(', ')[2]}")  # fmt: skip


def _unlisted(reading: Reading, has_verdicts: bool = False) -> str:
    if reading.unlisted:
        return reading.unlisted
    if reading.labelled == "partly" or has_verdicts:
        return "unknown"
    return "unknown" if reading.only_images and not reading.like else "negative"


def _of_lists(
    rows: list[Row], where: Where, reading: Reading, groups: np.ndarray, names: Sequence[str] | None
) -> FileLabels:
    judged = any(isinstance(row, Verdicts) for row in rows)
    parts = [[row or () for row in rows]]
    for name in ("negatives", "unknown") if judged else ():
        parts.append([getattr(row, name, ()) for row in rows])
    uses = Counter(chain.from_iterable(chain.from_iterable(zip(*parts, strict=True))))
    for label in uses:
        if type(label) not in (str, int) and not (type(label) is float and label.is_integer()):
            at = next(at for part in parts for at, row in enumerate(part) if label in row)
            raise ValueError(f"{where(at)}: labels must be names or whole numbers, got {label!r}")
    spelled = _usual_spellings(uses, names or reading.label_names, reading)
    declared = bool(names)
    own = {*spelled.values()} - {"", *(names or ())}
    names = [*(names or ()), *sorted(own, key=name_key if reading.only_images else _numbers_first)]
    places = {name: place for place, name in enumerate(names)}
    columns = {label: places.get(name, len(names)) for label, name in spelled.items()}
    count = int(groups.max()) + 1

    def marks(part: Sequence[Sequence[Any]]) -> sparse.csr_array:
        """bool [merged rows, labels]. A blank name has a last column, which is cut off."""
        at = groups.astype(np.int32).repeat(list(map(len, part)))
        found = np.fromiter(map(columns.__getitem__, chain.from_iterable(part)), np.int32, len(at))
        matrix = sparse.csr_array((np.ones(len(at), bool), (at, found)), (count, len(names) + 1))
        return matrix[:, :-1]

    nothing = sparse.csr_array((count, len(names)), dtype=bool)
    positive, negative, unknown = (
        map(marks, parts) if judged else (marks(parts[0]), nothing, nothing)
    )
    torn = sparse.csr_array(positive.multiply(negative))
    _settle(groups, np.flatnonzero(np.diff(torn.indptr)), where, reading)
    unknown, positive = (unknown > positive + negative) + torn, positive > torn
    declared = declared or (negative.nnz > 0 and not are_numbers(names))
    is_complete = _unlisted(reading, negative.nnz > 0) == "negative"
    known = Known(unknown, True) if is_complete else Known(positive + (negative > torn), False)
    not_given = np.bincount(groups, [row is not None for row in rows], count) == 0
    if judged and not reading.only_images:
        not_given |= known.by_row() == 0
    matrix = LabelMatrix(
        tidied(positive.astype(np.float32)), known, names, is_complete and not declared
    )
    lists = None
    if reading.keeps_rows and reading.kinds == ("text",) and not judged and count == len(rows):
        kept = {x: x if type(x) is int else name for x, name in spelled.items()}
        lists = [row and [x for x in dict.fromkeys(map(kept.get, row)) if x != ""] for row in rows]
    return FileLabels(matrix, not_given, declared, lists)


def _usual_spellings(uses: Counter[Any], known: Sequence[str], reading: Reading) -> dict[Any, str]:
    """`Cat` and `cat` are one label: the known one, or else the more common."""
    written = {
        x: tidy_name(x) if isinstance(x, str) else str(int(x)) for x, _ in uses.most_common()
    }
    exact = set(known)
    if exact.issuperset(written.values()) or all(map(is_number, written.values())):
        return written
    usual = {name_key(name): name for name in [*reversed(written.values()), *reversed(known)]}
    meant = {x: name if name in exact else usual[name_key(name)] for x, name in written.items()}
    if rare := [x for x in written if written[x] != meant[x] and meant[x] not in exact]:
        reading.note(
            f"read {some([written[x] for x in rare])} as other spellings of "
            f"{some([meant[x] for x in rare])}; rename any that is a label of its own"
        )
    return meant


def _numbers_first(name: str) -> tuple[int, str]:
    return (len(name) if name.isdecimal() else 1 << 30), name


def under_wanted_names(labels: FileLabels, inputs: Sequence[Any], reading: Reading) -> LabelMatrix:
    """In the columns of training or of the given classes, or else in the file's own."""
    matrix, path, wanted = labels.matrix, reading.path, reading.label_names
    width, own, is_images = matrix.shape[1], matrix.names, reading.only_images
    new_labels = reading.new_labels
    if is_images and own and not are_numbers(own):
        own = open_images_words(path, own, wanted)
        matrix = replace(matrix, names=(own := tidy_classes(path, own)))
    elif is_images and not wanted and (beside := classes_beside(path)):
        wanted, new_labels = beside, "refuse"
    if own is None:
        if wanted and width != len(wanted):
            raise ValueError(
                f"{path} has {width} columns for {len(wanted)} classes, and does not name them"
            )
        return matrix.aligned(wanted or numbered(width))
    if not wanted:
        if not own:
            raise ValueError(f"{path} has no labels: it gives none to any row")
        if labels.declared or not are_numbers(own):
            return matrix
        count = max(map(int, own)) + 1
        if is_images and count > _MOST_UNNAMED_CLASSES:
            raise ValueError(
                f"{path} must have from 1 to {_MOST_UNNAMED_CLASSES} classes when no list of "
                f"classes is given, got {count}"
            )
        # A label's number is its column, unless the numbers are years or codes, and not a count.
        are_codes = count > max(1000, 20 * width) or any(x != str(int(x)) for x in own)
        if are_codes and not is_images:
            return matrix
        return _at_numbers(matrix, numbered(count))
    if own == wanted:
        return matrix
    columns = find_names(wanted, own)
    found = len(columns) - columns.count(None)
    if found < width and are_numbers(own) and (is_images or not any(map(is_number, wanted))):
        matrix = _at_numbers(matrix, wanted)
    elif labels.declared and not found and is_images:
        raise ValueError(f"{path} has none of the classes, which start with {list(wanted[:3])}")
    else:
        matrix = matrix.placed(columns, wanted)
        if labels.declared and new_labels != "keep":
            others = set(
                labels.matrix.positives.indices.tolist() if matrix.from_lists else range(width)
            ).difference(columns)
            what = (
                f"{len(others)} other classes"
                if is_images
                else "labels that the training data lacks"
            )
            reading.left_out(what, [own[column] for column in sorted(others)])
            return matrix[:, : len(wanted)]
    if new_labels == "keep" or not (new := list(matrix.names or ())[len(wanted) :]):
        return matrix
    if new_labels == "refuse":
        row = int(matrix.positives[:, [len(wanted)]].nonzero()[0][0])
        raise ValueError(
            f"{path} gives {inputs[row] if is_images else f'row {row + 1}'} the label "
            f"{new[0] if is_number(new[0]) else repr(new[0])}, which is not among the "
            f"{len(wanted)} "
            + (
                "classes, numbered from 0"
                if is_number(new[0])
                else "classes; correct it, or add it"
            )
        )
    reading.left_out("labels that the training data lacks", new)
    return matrix[:, : len(wanted)]


def _at_numbers(matrix: LabelMatrix, names: Sequence[str]) -> LabelMatrix:
    """Each label, whose name is a number, in the column of that number."""
    columns = {int(name): column for column, name in enumerate(matrix.names or ())}
    return matrix.placed(list(map(columns.get, range(len(names)))), names)
