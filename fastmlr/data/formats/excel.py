"""Excel's .xlsx: the first sheet that is no mere cover, laid out as a CSV file may be."""

import zipfile
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from fastmlr.data.cells import as_text
from fastmlr.data.files import SAMPLE, Source
from fastmlr.data.formats.delimited import Row, frame_of_rows, header_by_title
from fastmlr.data.frame import Frame
from fastmlr.data.reading import Reading

KINDS = ("table", "text", "images")


def recognises(source: Source, reading: Reading) -> bool:
    return source.suffix in (".xlsx", ".xlsm")


def read(source: Source, reading: Reading) -> Frame:
    import openpyxl

    try:
        source.check_archive()
        with source.content.open("rb") as file:
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            sheets = sorted(book.worksheets, key=lambda sheet: sheet.sheet_state != "visible")
            sizes = [sum(any(row.cells) for row in islice(_rows(x), SAMPLE)) for x in sheets]
            if not any(sizes):
                raise ValueError(f"{source.path} has no rows")
            sheet = next(x for x, size in zip(sheets, sizes, strict=True) if 2 * size >= max(sizes))
            others = [x.title for x, size in zip(sheets, sizes, strict=True) if size and x != sheet]
            reading.left_out(f"the sheets other than {sheet.title!r}", others)
            start = list(islice(rows := _rows(sheet), SAMPLE))
            sample = [row for row in start if any(row.cells)]
            header = header_by_title(sample, reading)
            return frame_of_rows(chain(start, rows), sample, header and header[1], reading, "row")
    except (zipfile.BadZipFile, KeyError, OSError, SyntaxError, EOFError) as error:
        raise ValueError(
            f"{source.path} cannot be read as .xlsx; save it as CSV: {error}"
        ) from error


def _rows(sheet: Any) -> Iterator[Row]:
    """A sheet leaves out a row's last cells where they are blank."""
    sheet.reset_dimensions()  # which some programs write wrongly
    width = 0
    for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
        cells = list(map(as_text, values))
        width = max(width, len(cells))
        yield Row(number, cells + [""] * (width - len(cells)) if any(cells) else [])
