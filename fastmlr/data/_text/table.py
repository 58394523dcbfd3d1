"""The one reader of delimited text: its separator, header and rows, as people save them."""

import csv
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from operator import length_hint
from pathlib import Path
from statistics import median_high
from typing import NamedTuple

from fastmlr.data._text.cells import LABEL_WORDS, cell_number
from fastmlr.data._text.messages import quoted, warn_left_out

_SEPARATORS = "\t;|,"  # in a tie the first wins, since it is the least likely inside a cell
_SAMPLE = 100  # the lines from which the layout is judged
_MOST_COLUMNS = 1_000_000
_MOST_COLUMNS_OF_A_LONE_LINE = 100_000  # more than that is a file that has lost its line ends


class Row(NamedTuple):
    line: int  # where it starts, from 1
    cells: list[str]


class Key(NamedTuple):
    """Knows the column that names each row, such as an image's file, by its title or its cells."""

    is_title: Callable[[str], bool]
    is_cell: Callable[[str], bool]


@dataclass(frozen=True)
class TextTable:
    path: Path
    header: Row  # its titles are 0, 1, 2... where the file has none
    sample: list[Row]  # the first rows below the header
    body: Iterator[Row]  # all of them, unchecked

    def rows(self, *, pad: bool = False, open_ended: bool = False) -> Iterator[Row]:
        """Rows with one cell under each title, and with no other but row names before the first.

        `pad` fills a short row with blanks. `open_ended` lets a row go on past the last title.
        """
        titled = [column for column, title in enumerate(self.header.cells) if title]
        end = titled[-1] + 1
        untitled = sorted(set(range(titled[0], end)).difference(titled))
        names = [x for row in self.sample for x in row.cells[: titled[0]] if x.strip("0123456789")]
        warn_left_out(self.path, "the first column, which has no title", names)
        for row in self.body:
            cells = row.cells
            if pad:
                cells += [""] * (end - len(cells))
            short = len(cells) < end
            if short or (not open_ended and any(cells[end:])) or any(cells[x] for x in untitled):
                raise ValueError(
                    f"{self.path}, line {row.line}: {'fewer' if short else 'more'} cells than "
                    f"titles; a row must have one cell under each of the {len(titled)} titles of "
                    f"line {self.header.line}, got {len(cells)} cells: {quoted(', '.join(cells))}"
                )
            yield row


def read_table(path: Path, file: Iterator[str], key: Key | None = None) -> TextTable | None:
    """Skips what stands above the header, empty rows and repeats of the header.

    The header is the first row about as full as the rest. Rows that list labels differ in length,
    so their reader gives a `key`, which finds the header instead. None if there is no such row.
    """
    start = list(islice(file, _SAMPLE))
    separators = _separators(path, start)
    if key is None:
        separator = separators[0]
        sample = list(_rows(path, start, separator))
        place = _first_full(sample)
    else:
        separator, sample, place = _by_key(path, start, separators, key)
    if place is None:
        return None
    (line, cells), below = sample[place], sample[place + 1 :]
    above = [", ".join(filter(None, x.cells)) for x in sample[:place]]
    above = [text for text in above if not text.startswith("sep=")]  # Excel's hint holds no data
    warn_left_out(path, f"rows above the header in line {line}", above)
    rows = (row for row in _all_rows(path, chain(start, file), separator) if row.line >= line)
    if key is None and are_values(cells, below):
        titles = list(map(str, range(len(cells))))
        first = int(cells == titles)  # pandas writes these very titles
        return TextTable(
            path, Row(line, titles), sample[place + first :], islice(rows, first, None)
        )
    titles = [cells[0].removeprefix("# "), *cells[1:]]  # as numpy.savetxt writes it
    titles = ["" if re.fullmatch(r"Unnamed: [\d.]+", x) else x for x in titles]  # and pandas
    if not any(titles):
        raise ValueError(f"{path}, line {line}: the header has no titles")
    return TextTable(path, Row(line, titles), below, (row for row in rows if row.cells != cells))


def are_values(cells: list[str], below: list[Row], columns: Iterable[int] | None = None) -> bool:
    """Whether these cells of a row are data rather than titles.

    Numbers and missing values are. `No` or `y` is only above its like: another word for yes or no,
    or another such letter.
    """

    def is_value(column: int) -> bool:
        if (word := cells[column].lower()) not in LABEL_WORDS:
            return cell_number(word) != math.inf
        others = (row.cells[column].lower() for row in below if column < len(row.cells))
        return any(x in LABEL_WORDS and (len(x) > 1) == (len(word) > 1) for x in others)

    return all(map(is_value, range(len(cells)) if columns is None else columns))


def _separators(path: Path, lines: list[str]) -> list[str]:
    """Those that occur, starting with the one that gives the most lines the same width."""
    unquoted = re.sub(r'"[^"]*"', "x", "".join(lines)).split("\n")  # whatever a quoted cell holds
    agreeing = {}
    for separator in _SEPARATORS:
        if counts := Counter(x.count(separator) for x in unquoted if separator in x and x.strip()):
            agreeing[separator] = max(counts.values())
            wide = sum(n for width, n in counts.items() if width >= _MOST_COLUMNS_OF_A_LONE_LINE)
            limit = _MOST_COLUMNS if wide > 1 else _MOST_COLUMNS_OF_A_LONE_LINE
            if max(counts) >= limit:
                raise ValueError(
                    f"{path} has a line of {max(counts) + 1:,} cells, and the limit is {limit:,}; "
                    "end each row with a line break, or save so wide a table as .npz"
                )
    return sorted(agreeing, key=lambda separator: -agreeing[separator]) or [","]


def _first_full(rows: list[Row]) -> int | None:
    """A title fills fewer cells than rows usually do. A header may leave only its first blank."""
    usual = median_high([count for row in rows if (count := _filled(row.cells)) > 1] or [1])
    for place, (_, cells) in enumerate(rows):
        below = rows[place + 1 :] if _filled(cells) > 1 else []  # a lone word is a title
        if _filled(cells[1:]) + 1 >= usual or are_values(cells, below):
            return place
    return None


def _by_key(
    path: Path, lines: list[str], separators: list[str], key: Key
) -> tuple[str, list[Row], int | None]:
    """The separator that shows the key soonest, its rows, and the header's place among them.

    The header is the row with the key's title, or else the one above its first cell.
    """
    found = []
    for separator in separators:
        rows = list(_rows(path, lines, separator))
        for place, (line, cells) in enumerate(rows):
            if any(map(key.is_cell, cells)):
                above = place - 1 if place and any(rows[place - 1].cells[1:]) else None
                found.append(((line, 0), (separator, rows, above)))
                break
            if _filled(cells) > 1 and any(map(key.is_title, cells)):
                found.append(((line, 1), (separator, rows, place)))
                break
    return min(found, key=lambda pair: pair[0])[1] if found else (separators[0], [], None)


def _filled(cells: list[str]) -> int:
    return len(cells) - cells.count("")


def _rows(path: Path, lines: Iterable[str], separator: str) -> Iterator[Row]:
    """Those that are not empty, without their cells' quotes and padding."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    line = 1
    try:
        for raw in reader:
            if any(cells := list(map(str.strip, raw))):
                yield Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{path}, line {line}: {error}; is a quote left open?") from error


def _all_rows(path: Path, lines: Iterable[str], separator: str) -> Iterator[Row]:
    """`_rows` of a whole file, where a quote that is never closed would swallow all later rows."""
    past_the_end = iter([""])  # the parser asks for this line early only from inside a quote
    for row in _rows(path, chain(lines, past_the_end), separator):
        yield row
        if "\n" in row.cells[-1] and not length_hint(past_the_end):
            raise ValueError(f"{path}, line {row.line}: a quote is opened and never closed")
