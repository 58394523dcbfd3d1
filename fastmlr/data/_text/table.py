"""The separator, header and rows of a delimited file, as spreadsheets and scripts write them."""

import csv
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from statistics import median_high
from typing import IO, NamedTuple

from fastmlr.data._tabular.columns import as_number
from fastmlr.data._tabular.table import numbered

_SAMPLE = 60  # lines


class Row(NamedTuple):
    line: int
    cells: list[str]


def header_and_rows(path: Path, file: IO[str]) -> tuple[Row, Iterator[Row]]:
    """Titles above the header, empty rows and repeats of the header are skipped.

    A file of numbers with no header gets the titles 0, 1, 2...
    """
    start = list(islice(file, _SAMPLE))
    samples = {separator: _sample(start, separator) for separator in "\t;|,"}
    separator = max(samples, key=lambda mark: _agreeing(samples[mark]))
    if not _agreeing(samples[separator]):
        separator = ","  # a single column
    filled = [count for cells in samples[separator] if (count := sum(map(bool, cells))) > 1]
    usual = median_high(filled or [1])
    rows = _rows(path, chain(start, file), separator)
    header = next((row for row in rows if not _is_title(row.cells, usual)), None)
    if header is None:
        raise ValueError(f"{path} has no rows")
    titles = header.cells
    if all(map(_is_value, titles)):
        numbers = numbered(len(titles))
        return Row(header.line, numbers), rows if titles == numbers else chain([header], rows)
    clean = [titles[0].removeprefix("# "), *titles[1:]]  # as numpy.savetxt writes it
    clean = ["" if re.fullmatch(r"Unnamed: [\d.]+", title) else title for title in clean]
    return Row(header.line, clean), (row for row in rows if row.cells != titles)


def _is_title(cells: list[str], usual: int) -> bool:
    """Text in fewer cells than rows usually fill. A header may leave only its first one blank."""
    return sum(map(bool, cells[1:])) + 1 < usual and not all(map(_is_value, cells))


def _is_value(cell: str) -> bool:
    return cell.lower() in ("", "?", "nan") or as_number(cell.replace(",", ".")) != math.inf


def _sample(lines: list[str], separator: str) -> list[list[str]]:
    # A quoted cell counts as one, whatever it holds.
    text = re.sub(r'"([^"]*)"', lambda cell: "x" * bool(cell[1]), "".join(lines))
    return [
        list(map(str.strip, line.split(separator))) for line in text.split("\n") if line.strip()
    ]


def _agreeing(rows: list[list[str]]) -> int:
    """How many rows have the most common width above 1."""
    return max(Counter(len(cells) for cells in rows if len(cells) > 1).values(), default=0)


def _rows(path: Path, lines: Iterable[str], separator: str) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    line = 1
    try:
        for raw in reader:
            if any(cells := list(map(str.strip, raw))):
                yield Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{path}, line {line}: {error}; is a quote left open?") from error
