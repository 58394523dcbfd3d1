"""Which of a file's named columns are its labels."""

import numbers
import os
import unicodedata
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from fastmlr.data._tabular.numbered import Numbered
from fastmlr.data._text.files import plain_name, read_xml
from fastmlr.data._text.messages import quoted, some

Labels = int | str | os.PathLike[str] | Sequence[str]


class Finder:
    """Finds a name as it is spelled or else, if only one fits, in a loose spelling."""

    def __init__(self, names: Sequence[str]) -> None:
        self._exact = {name: place for place, name in enumerate(names)}
        self._loose: dict[str, int | None] = {}
        for place, name in enumerate(names):
            key = loose(name)
            self._loose[key] = None if key in self._loose else place

    def __call__(self, name: str) -> int | None:
        return self._exact[name] if name in self._exact else self._loose.get(loose(name))

    def each(self, names: Sequence[str]) -> list[int | None]:
        """No column serves a name in a loose spelling if it is itself one of `names`."""
        taken = {self._exact.get(name) for name in names}
        return [
            place if (place := self(name)) not in taken or name in self._exact else None
            for name in names
        ]


def loose(name: str) -> str:
    """Equal for spellings that differ in letter case, Unicode form, or spaces and underscores."""
    return " ".join(unicodedata.normalize("NFKC", name).replace("_", " ").split()).casefold()


def checked_labels(labels: Any, argument: str = "labels") -> Labels | None:
    if labels is None or isinstance(labels, (str, os.PathLike)):
        return labels
    if isinstance(labels, numbers.Integral) and not isinstance(labels, bool):
        return int(labels)
    return checked_names(argument, labels, "names, a glob, an XML file or a count")


def checked_names(name: str, value: object, expected: str) -> Sequence[str]:
    if isinstance(value, Numbered):
        return value
    if isinstance(value, Iterable) and not isinstance(value, str):
        items = list(value)
        if all(isinstance(item, str) for item in items):
            return list(map(str, items))
    raise TypeError(f"{name} must be {expected}, got {value!r:.60}")


def choose(path: Path, names: Sequence[str], labels: Labels, argument: str = "labels") -> list[int]:
    """The label columns: in the order of a list, and in the file's order for all else."""
    if isinstance(labels, os.PathLike) or (isinstance(labels, str) and _is_xml(Path(labels))):
        return sorted(_named(path, names, _xml_labels(Path(labels)), f"{labels} names"))
    if isinstance(labels, str):
        text = labels.strip()
        if text not in names and text.removeprefix("-").isdecimal():
            return choose(path, names, int(text), argument)
        labels = [text] if text in names else [part.strip() for part in text.split(",")]
    if isinstance(labels, int):
        if not 0 < abs(labels) < len(names):
            raise ValueError(
                f"{path} has {len(names)} columns, so the count of {argument} must be between 1 "
                f"and {len(names) - 1} (the first ones) or its negative (the last ones), "
                f"got {labels}"
            )
        return list(range(len(names))[:labels] if labels > 0 else range(len(names))[labels:])
    find = Finder(names)
    wanted = []
    for pattern in filter(None, labels):
        if find(pattern) is None:
            exact = [name for name in names if fnmatchcase(name, pattern)]
            loosely = [name for name in names if fnmatchcase(loose(name), loose(pattern))]
            wanted += exact or loosely or [pattern]
        else:
            wanted.append(pattern)
    return _named(path, names, wanted, f"{argument} names")


def _named(path: Path, names: Sequence[str], wanted: Sequence[str], source: str) -> list[int]:
    places = list(map(Finder(names), wanted))
    if missing := [name for name, place in zip(wanted, places, strict=True) if place is None]:
        raise ValueError(
            f"{source} {some(missing)}, but {path} has no such column; it has {some(names)}"
        )
    if not places:
        raise ValueError(f"{source} no column of {path}")
    return [place for place in dict.fromkeys(places) if place is not None]


def _xml_labels(path: Path) -> list[str]:
    """The labels of a Mulan XML file, at any depth of its hierarchy."""
    nodes = [x for x in read_xml(path).iter() if x.tag.rpartition("}")[2].lower() == "label"]
    if not all("name" in node.attrib for node in nodes):
        raise ValueError(f"{path}: every <label> must have a name")
    return [node.attrib["name"] for node in nodes]


def xml_beside(path: Path) -> Path | None:
    """The XML file whose name is the longest start of this one's: a.xml for a-train.arff."""
    stem = plain_name(path).stem.lower()
    found = {plain_name(xml).stem.lower(): xml for xml in path.parent.iterdir() if _is_xml(xml)}
    starts = [name for name in found if stem.startswith(name)]
    return found[max(starts, key=len)] if starts else None


def _is_xml(path: Path) -> bool:
    return bool(path.name) and plain_name(path).suffix.lower() == ".xml"


def check_unique(path: Path, names: Sequence[str], lines: Sequence[int]) -> None:
    seen = set()
    for name, line in zip(names, lines, strict=True):
        if name in seen:
            raise ValueError(f"{path}, line {line}: two columns are named {quoted(name)}")
        seen.add(name)
