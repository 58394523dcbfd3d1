"""The classes that a cell lists, by number or by name."""

import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

from fastmlr.data._images.listing import Label, Layout
from fastmlr.data._text.cells import MISSING
from fastmlr.data._text.label_cells import PRINTED_LIST, SEPARATORS, split_cells, tidy_name
from fastmlr.data._text.messages import quoted, warn_left_out

_NUMBERS = re.compile(r"(?:\d++(?:\.0++)?+|[\s,;|\[\]])*+")  # with any separator
_EXPONENT = re.compile(r"\d(\.\d+)?[eE]\+0\d")  # as NumPy and spreadsheets may write a number


def listed_classes(
    path: Path, lines: dict[str, int], layout: Layout, row_per_label: bool = False
) -> dict[str, list[Label]]:
    """Those of each distinct cell. `lines` has the line where each first occurs."""
    missing = MISSING - {name.lower() for name in layout.classes or ()}
    split: dict[str, list[Label]] = {}
    worded, skipped = {}, []
    for cell, line in lines.items():
        if "\n" in cell and cell[0] != "[":
            raise ValueError(
                f"{path}, line {line}: cannot tell if {quoted(cell)} lists classes, or if a quote "
                "has swallowed rows; keep each row to one line"
            )
        if _NUMBERS.fullmatch(cell):
            split[cell] = _split_plainly(cell)
        elif _EXPONENT.fullmatch(cell) and float(cell).is_integer():
            split[cell] = [int(float(cell))]
        elif cell.lower() in missing:
            split[cell] = []
            skipped.append(cell)
        elif (items := _json_list(cell)) is not None:
            split[cell] = from_json(f"{path}, line {line}: a row", items)
        elif layout.classes and not layout.separator:  # the classes will show where names end
            split[cell] = _split_plainly(cell)
        else:
            worded[cell] = line
    warn_left_out(path, "labels that mean a missing value", sorted(skipped))
    numbered = sum(any(isinstance(x, int) for x in labels) for labels in split.values())
    if 0 < len(worded) < numbered and not layout.separator:  # one slip would turn all into names
        cell, line = next(iter(worded.items()))
        raise ValueError(
            f"{path}, line {line}: most rows give class numbers, but this has {quoted(cell)}; "
            "correct it or, if the numbers are names, give separator (--separator)"
        )
    plain = {cell: line for cell, line in worded.items() if not PRINTED_LIST.fullmatch(cell)}
    separator = layout.separator or _separator(path, plain, row_per_label)
    for cell, names in split_cells(path, worded, separator, layout.classes or ()).items():
        split[cell] = [int(x) if _is_number(x) else x for x in names or [cell]]
    return split


def from_json(where: str, items: list[Any]) -> list[Label]:
    labels: list[Label] = []
    for item in items:
        if isinstance(item, str):
            labels += _split_plainly(item)
        elif type(item) in (int, float) and item % 1 == 0:
            labels.append(int(item))
        else:
            raise ValueError(
                f"{where} must have a list of class names or numbers, got {str(item)[:80]}"
            )
    return labels


def _split_plainly(text: str) -> list[Label]:
    if _NUMBERS.fullmatch(text):
        return [int(number[:19]) for number in re.findall(r"(\d+)(?:\.0+)?", text)]
    return [*filter(None, map(tidy_name, text.split(";")))]


def _is_number(name: str) -> bool:
    return name.isdecimal() and len(name) < 19


def _json_list(cell: str) -> list[Any] | None:
    try:
        return list(json.loads(cell)) if cell[0] == "[" else None
    except (ValueError, RecursionError):
        return None


def _separator(path: Path, lines: dict[str, int], row_per_label: bool) -> str | None:
    """None where only spaces could separate names. Refuses a file that leaves room for doubt."""
    used = [mark for mark in SEPARATORS if any(mark in cell for cell in lines)]
    for cell, line in lines.items():
        if re.fullmatch(r"[-\d.\s,;|]+", cell):
            raise ValueError(
                f"{path}, line {line}: cannot tell what {quoted(cell)} means; list class numbers "
                "from 0, or make it a table and add a header such as path,cat,dog"
            )
    # A name may well hold a comma. It is a separator if the parts also occur in other company.
    if used[1:] or (used == [","] and not _parts_recur(lines)):
        cell = next(cell for cell in lines if used[-1] in cell)
        raise ValueError(
            f"{path}, line {lines[cell]}: cannot tell if {quoted(cell)} is one class or several; "
            f"give separator (--separator) as {used[-1]!r} if that separates classes, or else as "
            f"{used[0] if used[1:] else ';'!r}. The list of classes settles it too"
        )
    return used[0] if used else ";" if row_per_label else None


def _parts_recur(cells: dict[str, int]) -> bool:
    parts = [set(map(tidy_name, cell.split(","))) - {""} for cell in cells]
    uses = Counter(part for row in parts for part in row)
    joined = {part for row in parts if len(row) > 1 for part in row}
    return 2 * sum(uses[part] > 1 for part in joined) >= len(joined)
