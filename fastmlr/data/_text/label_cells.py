"""The names in a cell that lists a row's labels, such as `a;b` or `['a', 'b']`."""

import ast
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Collection
from pathlib import Path

from fastmlr.data._text.cells import MISSING
from fastmlr.data._text.messages import quoted, some

SEPARATORS = ";|,"  # the first that any cell holds is the file's, so later ones may be in names
_STRING = r""""(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'"""
PRINTED_LIST = re.compile(rf"[\[{{(]\s*(?:(?:{_STRING})[\s,]*)+[\]}})]")  # as Python or NumPy print
_BRACKETED = re.compile(r"\[([^\[\]]*)\]|\{([^{}]*)\}")


def check_separator(separator: object) -> None:
    if separator is not None and not (isinstance(separator, str) and separator):
        raise ValueError(f"separator must be a character such as ';', got {separator!r}")


def tidy_name(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).split())


def split_cells(
    path: Path, lines: dict[str, int], separator: str | None, known: Collection[str]
) -> dict[str, list[str] | None]:
    """The names in each distinct cell. `lines` has the line where each first occurs."""
    split: dict[str, list[str] | None] = {}
    joined = {}  # the cells that a separator has to split, without their brackets
    for cell, line in lines.items():
        if (text := cell.strip()) in known:
            split[cell] = [text]
        elif text and text.lower() in MISSING:
            split[cell] = None
        elif PRINTED_LIST.fullmatch(text):
            split[cell] = [_unquoted(path, line, name) for name in re.findall(_STRING, text)]
        else:
            joined[cell] = text[1:-1] if _BRACKETED.fullmatch(text) else text
    separator = separator or _separator(path, {joined[x]: lines[x] for x in joined}, known)
    for cell, text in joined.items():
        split[cell] = list(filter(None, map(tidy_name, text.replace(separator, "\n").split("\n"))))
    return split


def _unquoted(path: Path, line: int, literal: str) -> str:
    try:
        name = ast.literal_eval(literal)
        return tidy_name(name.encode("utf-16", "surrogatepass").decode("utf-16"))  # JSON's pairs
    except (SyntaxError, ValueError) as error:
        raise ValueError(f"{path}, line {line}: cannot read the label {quoted(literal)}") from error


def _separator(path: Path, lines: dict[str, int], known: Collection[str]) -> str:
    for separator in SEPARATORS:
        if any(separator in cell for cell in lines):
            return separator
    spaced = [cell for cell in lines if "\n" not in cell and len(cell.split()) > 1]
    if not spaced or any(" " in name for name in known):
        return "\n"
    if known or all(word.isdecimal() for cell in spaced for word in cell.split()):
        return " "
    advice = "give separator (--separator) as ' ' if spaces separate labels, or else as ';'"
    cells_with = Counter(word for cell in lines for word in set(cell.split()))
    of_names = [cell for cell in spaced if all(word in lines for word in cell.split())]
    recombined = [cell for cell in spaced if all(cells_with[word] > 1 for word in cell.split())]
    if of_names or 2 * len(recombined) > len(spaced):
        cell = min(of_names or recombined, key=lines.__getitem__)
        raise ValueError(
            f"{path}, line {lines[cell]}: cannot tell if {quoted(cell)} is one label or "
            f"several; {advice}"
        )
    warnings.warn(f"{path}: read as one label each: {some(spaced)}; {advice}", stacklevel=5)
    return "\n"
