"""What every reader of image labels returns, and the handling of class names that they share."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fastmlr.data._tabular.label_choice import Labels

# A label that a file leaves out is unlisted. The user says whether that means negative or unknown.
UNLISTED, POSITIVE, NEGATIVE, UNKNOWN = range(4)

_MOST_LABELS = 2**31  # they are held densely

Label = str | int  # a class name, or a place in the list of classes


@dataclass(frozen=True)
class Layout:
    """What the caller of `load_images` says of a file, in the arguments of the same names."""

    classes: list[str] | None
    convention: str | None
    path_column: str | None
    labels: Labels | None
    separator: str | None


@dataclass(frozen=True)
class Listing:
    files: list[str]
    labels: list[Label]
    states: np.ndarray  # int8 [files, labels]
    declares_classes: bool = False  # `labels` is the file's own list, in its own order
    folders: Sequence[Path] = ()  # where the format's layout keeps the images

    @staticmethod
    def of_positives(path: Path, rows: Sequence[tuple[str, Sequence[Label]]]) -> "Listing":
        labels = list(dict.fromkeys(label for _, named in rows for label in named))
        if set(labels) <= {0, 1} and (
            any(len(set(named)) < len(named) for _, named in rows)
            or {tuple(named) for _, named in rows} == {(0, 1), (1, 0)}
        ):
            raise ValueError(
                f"{path} seems to give a value per class, not class numbers; list the positives, "
                "or make it a table and add a header such as path,cat,dog"
            )
        column = {label: place for place, label in enumerate(labels)}
        states = blank_states(len(rows), len(labels))
        for row, (_, named) in enumerate(rows):
            states[row, [column[label] for label in named]] = POSITIVE
        return Listing([file for file, _ in rows], labels, states)


def blank_states(images: int, classes: int) -> np.ndarray:
    if images * classes > _MOST_LABELS:
        raise ValueError(
            f"images × classes must be at most {_MOST_LABELS:,}, got {images:,} × {classes:,}"
        )
    return np.full((images, classes), UNLISTED, np.int8)


def is_open_images_id(label: Label) -> bool:
    return str(label).startswith(("/m/", "/g/"))


def name_key(name: str) -> str:
    """Equal for two spellings of a name that differ only in letter case, spaces, _ and -."""
    if is_open_images_id(name):  # in which _ is a digit
        return name
    plain = unicodedata.normalize("NFKC", name)
    return re.sub(r"[\s_]|(?<=[^\W\d])-(?=[^\W\d])", "", plain).lower()


def check_class_names(class_names: Iterable[str]) -> list[str]:
    if isinstance(class_names, str) or not isinstance(class_names, Iterable):
        raise TypeError(f"class_names must be a list of names, got {type(class_names).__name__}")
    seen: dict[str, str] = {}
    for name in class_names:
        if not isinstance(name, str):
            raise TypeError(f"class_names must hold strings, got {name!r}")
        if not name.strip():
            raise ValueError(f"class_names must not hold a blank name, got one at {len(seen)}")
        if (key := name_key(name)) in seen:
            raise ValueError(f"class_names must differ, got {seen[key]!r} and {name!r}")
        seen[key] = str(name)
    if not seen:
        raise ValueError("class_names must hold at least one name, got none")
    return list(seen.values())
