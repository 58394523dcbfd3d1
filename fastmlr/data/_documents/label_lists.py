"""From what a file holds for a row's labels, such as `a;b` or `['a', 'b']`, to a list of them."""

import ast
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from fastmlr.data._documents.fields import Document
from fastmlr.data._tabular.label_choice import loose
from fastmlr.data._text.cells import MISSING
from fastmlr.data._text.messages import quoted, some

Labels = list[str | int] | None

_SEPARATORS = ";|,"  # the first that any cell holds is the file's, so later ones may be in names
_STRING = r""""(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'"""
_STRINGS = re.compile(rf"[\[{{(]\s*(?:(?:{_STRING})[\s,]*)+[\]}})]")  # as Python or NumPy print
_BRACKETED = re.compile(r"\[([^\[\]]*)\]|\{([^{}]*)\}")


def label_lists(
    path: Path, documents: list[Document], separator: str | None, known: Collection[str]
) -> list[Labels]:
    """`known` are the training data's names, which settle how a cell is split and spelled."""
    cells = {row.labels: row.line for row in reversed(documents) if isinstance(row.labels, str)}
    split = _split_cells(path, cells, separator, known)
    uses = Counter(row.labels for row in documents if isinstance(row.labels, str))
    names = (name for cell, count in uses.items() for name in (split[cell] or []) * count)
    usual = _usual_spellings(path, names, known)
    split = {cell: names and [usual[name] for name in names] for cell, names in split.items()}
    return [
        _checked(f"{path}, line {line}", split[labels] if isinstance(labels, str) else labels)
        for line, _, labels in documents
    ]


def _checked(where: str, labels: Any) -> Labels:
    if labels is None:
        return None
    labels = labels if isinstance(labels, list) else [labels]
    if wrong := [label for label in labels if type(label) not in (str, int)]:
        raise ValueError(f"{where}: a label must be a name or a whole number, got {wrong[0]!r:.60}")
    if len(set(labels)) < len(labels) and set(labels) <= {0, 1, "0", "1"}:
        raise ValueError(f"{where}: list the labels that a row has, not a 0 or 1 for every label")
    tidy = (_tidy(label) if isinstance(label, str) else label for label in labels)
    return [label for label in dict.fromkeys(tidy) if label != ""]


def _tidy(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).split())


def _split_cells(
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
        elif _STRINGS.fullmatch(text):
            split[cell] = [_unquoted(path, line, name) for name in re.findall(_STRING, text)]
        else:
            joined[cell] = text[1:-1] if _BRACKETED.fullmatch(text) else text
    separator = separator or _separator(path, {joined[x]: lines[x] for x in joined}, known)
    for cell, text in joined.items():
        split[cell] = list(filter(None, map(_tidy, text.replace(separator, "\n").split("\n"))))
    return split


def _unquoted(path: Path, line: int, literal: str) -> str:
    try:
        name = ast.literal_eval(literal)
        return _tidy(name.encode("utf-16", "surrogatepass").decode("utf-16"))  # JSON's pairs
    except (SyntaxError, ValueError) as error:
        raise ValueError(f"{path}, line {line}: cannot read the label {quoted(literal)}") from error


def _separator(path: Path, lines: dict[str, int], known: Collection[str]) -> str:
    for separator in _SEPARATORS:
        if any(separator in cell for cell in lines):
            return separator
    spaced = [cell for cell in lines if "\n" not in cell and len(cell.split()) > 1]
    if not spaced or any(" " in name for name in known):
        return "\n"
    if known or all(word.isdecimal() for cell in spaced for word in cell.split()):
        return " "
    advice = "give separator (--separator) as ' ' if spaces separate labels, or else as ';'"
    for cell in sorted(spaced, key=lines.__getitem__):
        if all(word in lines for word in cell.split()):
            raise ValueError(
                f"{path}, line {lines[cell]}: cannot tell if {quoted(cell)} is one label or "
                f"several; {advice}"
            )
    warnings.warn(f"{path}: read as one label each: {some(spaced)}; {advice}", stacklevel=5)
    return "\n"


def _usual_spellings(path: Path, names: Iterable[str], known: Collection[str]) -> dict[str, str]:
    """People type cells, so `Cat` and `cat` are one label: the known one, or the more common."""
    counts = Counter(names)
    rare_first = [name for name, _ in reversed(counts.most_common())]
    usual = {loose(name): name for name in [*rare_first, *sorted(known if counts else ())]}
    meant = {name: name if name in known else usual[loose(name)] for name in counts}
    if rare := [name for name in counts if meant[name] != name]:
        warnings.warn(
            f"{path}: read {some(rare)} as other spellings of {some([meant[x] for x in rare])}; "
            "rename any that is a label of its own",
            stacklevel=4,
        )
    return meant
