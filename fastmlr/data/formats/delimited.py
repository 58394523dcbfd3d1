"""CSV and TSV as people save them: any separator, titles above the header, empty rows."""

import csv
import re
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain
from operator import length_hint
from pathlib import Path
from statistics import median_high
from typing import NamedTuple

from fastmlr.data.cells import is_value
from fastmlr.data.columns import Column
from fastmlr.data.files import Source
from fastmlr.data.frame import Frame
from fastmlr.data.image_paths import is_image_name
from fastmlr.data.messages import quoted
from fastmlr.data.names import is_number
from fastmlr.data.reading import ID_TITLES, IMAGE_ID_TITLES, LABEL_TITLES, PATH_TITLES, Reading
from fastmlr.labels import name_key

KINDS = ("table", "text", "images")
_SEPARATORS = "\t;|,"  # in a tie the first wins, since it is the least likely inside a cell
_MOST_COLUMNS = 1_000_000
_MOST_COLUMNS_OF_A_LONE_LINE = 100_000  # more than that is a file that has lost its line ends
_BATCH = 1 << 16  # cells that are Python objects at a time
_NO_HEADER = -1


class Row(NamedTuple):
    line: int  # where it starts, from 1
    cells: list[str]


def recognises(source: Source, reading: Reading) -> bool:
    return True


def read(source: Source, reading: Reading) -> Frame:
    separator, sample, place = find_header(source.path, source.head, reading)
    if place is None and sample and name_key(",".join(sample[0].cells)) in key_titles(reading):
        separator, place = "\x1f", 0  # one column, whose texts may hold any separator
    has_texts = separator == "\t" and "text" in reading.kinds
    rows = _all_rows(source.path, source.lines(), separator, has_texts)
    return frame_of_rows(rows, sample, place, reading, "line")


def key_titles(reading: Reading) -> set[str]:
    """Titles that show which row is the header, where rows need not be equally full."""
    if reading.only_images:
        given = reading.path_column or reading.trained("path_field") or "path"
        return {name_key(given), *PATH_TITLES, *IMAGE_ID_TITLES, *LABEL_TITLES}
    titles = reading.text_titles if "text" in reading.kinds else ()
    return {name_key(x) for title in titles for x in (title, *title.split(",")) if not is_number(x)}


def find_header(
    path: Path, lines: list[str], reading: Reading
) -> tuple[str, list[Row], int | None]:
    """The separator, the first rows, and the header's place among them if a title shows it.

    Prose can hold any separator, so that title, and not the rows' widths, shows which one it is.
    """
    separators, found = _separators(path, lines), []
    for separator in separators if key_titles(reading) else ():
        rows = [row for row in _rows(path, lines, separator) if any(row.cells)]
        if header := header_by_title(rows, reading):
            found.append((header[0], (separator, rows, header[1])))
    if found:
        return min(found, key=lambda pair: pair[0])[1]
    return separators[0], [x for x in _rows(path, lines, separators[0]) if any(x.cells)], None


def header_by_title(rows: list[Row], reading: Reading) -> tuple[float, int] | None:
    """The line that shows the header, and its place: the row with a key title or, for images, the
    one above the first file's name.
    """
    titles, widths = key_titles(reading), Counter[int]()
    for place, (line, cells) in enumerate(rows if titles else ()):
        if reading.only_images and any(is_image_name(x) for cell in cells for x in cell.split()):
            return line, place - 1 if place and any(rows[place - 1].cells[1:]) else _NO_HEADER
        if _filled(cells) > 1 and not titles.isdisjoint(name_key(x[:100]) for x in cells):
            return None if widths[_filled(cells)] > 2 else (line + 0.5, place)
        widths[_filled(cells)] += 1
    return None


def frame_of_rows(
    rows: Iterator[Row], sample: list[Row], place: int | None, reading: Reading, unit: str
) -> Frame:
    """`sample` has the first rows that are not empty, and `place` the header's, if it is known."""
    import pyarrow as pa

    titles, start, header = _titles(sample, place, reading)
    titled = [column for column, title in enumerate(titles) if title]
    end = titled[-1] + 1
    untitled = sorted(set(range(titled[0], end)).difference(titled))
    has_ids = any(name_key(title) in ID_TITLES for title in titles)
    keeps_empty = not (reading.labelled or reading.only_images or has_ids)  # lest rows renumber
    frame = Frame(reading.path, lines := array("q"), [], unit)
    chunks: list[list[object]] = [[] for _ in range(end)]
    batch: list[str] = []

    def store() -> None:
        for column, arrays in enumerate(chunks):
            arrays.append(pa.array(batch[column::end], pa.string()))
        batch.clear()

    for line, cells in rows:
        if line < start or (cells == header and end > 1):
            continue
        if not any(cells) and not (keeps_empty and (end == 1 or len(cells) >= end)):
            continue
        if reading.only_images or not any(cells):
            cells += [""] * (end - len(cells))
        is_stray = bool(untitled) and any(cells[x] for x in untitled if x < len(cells))
        if len(cells) < end or any(cells[end:]) or is_stray:
            error = ValueError(
                f"{reading.path}, {unit} {line}: {'fewer' if len(cells) < end else 'more'} cells "
                f"than titles; a row must have one cell under each of the {len(titled)} titles, "
                f"got {len(cells)} cells: {quoted(', '.join(cells))}"
            )
            if is_stray or not reading.only_images:
                raise error
            # Names that were not quoted spill into the cells after the last title.
            between = "," if cells[end - 1].startswith("[") else reading.separator or ";"
            cells[end - 1] = between.join(filter(None, cells[end - 1 :]))
            frame.overflow = frame.overflow or error
        batch += cells if len(cells) == end else cells[:end]
        lines.append(line)
        if len(batch) >= _BATCH and len(batch) >= 64 * end:
            store()
    store()
    columns = list(map(Column, titles, map(pa.chunked_array, chunks)))
    frame.columns = [columns[x] for x in titled]
    frame.row_names = next((x for x in columns[: titled[0]][::-1] if x.sample), None)
    twice = [title for title, count in Counter(frame.titles).items() if count > 1]
    if twice and not reading.only_images:
        where = f"{reading.path}, {unit} {start - 1}"
        raise ValueError(f"{where}: two columns are named {quoted(twice[0])}")
    return frame


def _titles(
    sample: list[Row], place: int | None, reading: Reading
) -> tuple[list[str], int, list[str]]:
    """The columns' titles, the line where the rows start, and the header as it is written."""
    if place == _NO_HEADER:
        return ["path", "labels"], 1, []
    is_titled = place is not None
    if (place := place if is_titled else _first_full(sample)) is None:
        raise ValueError(f"{reading.path} has no rows")
    (line, cells), below = sample[place], sample[place + 1 :]
    above = [", ".join(filter(None, row.cells)) for row in sample[:place]]
    above = [text for text in above if not text.startswith("sep=")]  # Excel's hint holds no data
    reading.left_out(f"rows above the header in line {line}", above)
    by_number = reading.kinds == ("text",) and is_number(reading.text_titles[0])
    if not is_titled and (by_number or _are_values(cells, below)):
        titles = list(map(str, range(len(cells))))  # pandas writes these very titles
        is_header = by_number and not {"text", *LABEL_TITLES}.isdisjoint(map(name_key, cells))
        reading.left_out(f"line {line}, as the header", cells if is_header else [])
        return titles, line + (is_header or cells == titles), []
    titles = [cells[0].removeprefix("# "), *cells[1:]]  # as numpy.savetxt writes it
    titles = ["" if re.fullmatch(r"Unnamed: [\d.]+", x) else x for x in titles]  # and pandas
    if not any(titles):
        raise ValueError(f"{reading.path}, line {line}: the header has no titles")
    return titles, line + 1, cells


def _are_values(cells: list[str], below: list[Row]) -> bool:
    return all(
        is_value(x, [row.cells[at] for row in below[:20] if at < len(row.cells)])
        for at, x in enumerate(cells)
    )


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
        if _filled(cells[1:]) + 1 >= usual or _are_values(cells, below):
            return place
    return None


def _filled(cells: list[str]) -> int:
    return len(cells) - cells.count("")


def _rows(path: Path, lines: Iterable[str], separator: str) -> Iterator[Row]:
    """Without their cells' quotes and padding."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            yield Row(line, list(map(str.strip, cells)))
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{path}, line {line}: {error}; is a quote left open?") from error


def _all_rows(path: Path, lines: Iterable[str], separator: str, has_texts: bool) -> Iterator[Row]:
    """`_rows` of a whole file, where a stray quote would swallow later rows."""
    past_the_end = iter([""])  # the parser asks for this line early only from inside a quote
    for row in _rows(path, chain(lines, past_the_end), separator):
        if (
            has_texts
            and "\n" in "".join(row.cells)
            and any({"\t", "\n"} <= {*x} for x in row.cells)
        ):
            raise ValueError(
                f"{path}, line {row.line}: a quote at the start of this text swallows the next "
                'rows; put the text in quotes, and write its own as ""'
            )
        is_last = not length_hint(past_the_end)
        swallows = is_last and row.cells and "\n" in row.cells[-1]
        if row.cells or not is_last:
            yield row
        if swallows:
            raise ValueError(f"{path}, line {row.line}: a quote is opened and never closed")
