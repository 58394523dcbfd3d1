"""List files: on each line an image and then its classes, as in `a.jpg,0 5`."""

import re
from pathlib import Path

from fastmlr.data._images.cells import listed_classes
from fastmlr.data._images.files import SUFFIXES
from fastmlr.data._images.listing import Layout, Listing
from fastmlr.data._text.files import plain_name, read_lines
from fastmlr.data._text.messages import quoted, warn_left_out
from fastmlr.data._text.table import Row, TextTable

_NAME = rf".+?(?:{'|'.join(map(re.escape, SUFFIXES))})"
_LINE = re.compile(rf'"?({_NAME})"?(?:\s*+[,;|:]|\s|$)(.*)', re.IGNORECASE)
_LABELS_FIRST = re.compile(r"[\d ]*[,;\t]")
_OTHER_SUFFIX = re.compile(r"([^,;\s]+\.[A-Za-z]\w{1,4})[,;\t](.*)")
_NO_SUFFIX = re.compile(r"([^,\s]+),([\d\s]*)")
_CORNERS = r"(?:\d++(?:\.\d++)?,){4}"
_NUMBERED_BOXES = re.compile(rf"(?:{_CORNERS}\d++\s*+)*+")
_NAMED_BOX = re.compile(rf"(?:{_CORNERS}[^\W\d][^,]*+)?")


def read(path: Path, layout: Layout) -> Listing | TextTable:
    rows: list[Row] = []  # each with the image, and the rest of its line
    titles: list[Row] = []
    commented = []
    for number, text in read_lines(path):
        if not (line := text.strip(",;|\t")):
            continue
        match = _LINE.fullmatch(line) or _OTHER_SUFFIX.fullmatch(line)
        match = match or _NO_SUFFIX.fullmatch(text if rows else line)  # `Title,` is no image
        if line.startswith("#"):
            commented += [line] if match else []
        elif match:
            if _LABELS_FIRST.match(line) and not match[2] and match.re is _LINE:
                raise ValueError(
                    f"{path}, line {number}: the image must come before its labels, "
                    f"got {line[:80]!r}"
                )
            labels = match[2].strip()
            rows.append(Row(number, [match[1], _unquoted(labels)]))
        elif rows:
            raise ValueError(f"{path}, line {number}: expected IMAGE,0 5, got {line[:80]!r}")
        else:
            titles.append(Row(number, [line]))
    if not rows:
        return Listing.of_positives(path, [])
    warn_left_out(path, "comments that name an image", commented)
    above = [title.cells[0] for title in titles]
    if table := titles and _spaced_table(path, titles[-1], rows):
        above = [title for title in above[:-1] if title != str(len(rows))]  # CelebA counts its rows
    elif above and "," in above[-1] and {row.cells[1] for row in rows} == {"0", "1"}:
        raise ValueError(
            f"{path}, line {titles[-1].line}: cannot tell if {quoted(above[-1])} is a header; if "
            "it is, give path_column (--path-column), and otherwise remove it"
        )
    warn_left_out(path, "lines above the first image", above)
    if table:
        return table
    cells = _without_boxes(path, [row.cells[1] for row in rows])
    lines = {cell: row.line for cell, row in zip(cells[::-1], rows[::-1], strict=True)}
    row_per_label = len(rows) > 1.25 * len({row.cells[0] for row in rows})
    split = listed_classes(path, dict(reversed(lines.items())), layout, row_per_label)
    listed = [(row.cells[0], split[cell]) for row, cell in zip(rows, cells, strict=True)]
    return Listing.of_positives(path, listed)


def _unquoted(labels: str) -> str:
    """Without the quotes of a CSV cell. Those in a JSON list are its own."""
    if labels.startswith('"['):
        return labels.strip('"').replace('""', '"')
    return labels if labels.startswith("[") else labels.replace('"', "").strip()


def _spaced_table(path: Path, header: Row, rows: list[Row]) -> TextTable | None:
    """CelebA's layout: a line of class names, and then a value for each after every image."""
    titles, start = header.cells[0].split(), [row.cells[1].split() for row in rows[:100]]
    width = len(start[0])
    if (
        len(titles) - width not in (0, 1)
        or not all(len(values) == width and {*values} <= {"1", "0", "-1"} for values in start)
        or not any("-1" in values or len({*values}) < width for values in start)
    ):
        return None
    rows = [Row(line, [file, *values.split()]) for line, (file, values) in rows]
    if short := next((row for row in rows if len(row.cells) <= width), None):
        raise ValueError(f"{path}, line {short.line}: a row must have {width} values")
    return TextTable(path, Row(header.line, ["path", *titles[-width:]]), [], iter(rows))


def _without_boxes(path: Path, cells: list[str]) -> list[str]:
    """Detection lists put four coordinates before each class. One box alone looks like 5 classes,
    so it takes a second on some line, or Roboflow's name for the file.
    """
    are_boxes = all(map(_NAMED_BOX.fullmatch, cells)) or (
        all(map(_NUMBERED_BOXES.fullmatch, cells))
        and (plain_name(path).name == "_annotations.txt" or any(" " in cell for cell in cells))
    )
    return [re.sub(_CORNERS, "", cell) for cell in cells] if are_boxes else cells
