"""Where the names of the classes come from."""

import csv
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from fastmlr.data._images.listing import Listing, check_class_names, is_open_images_id, name_key
from fastmlr.data._text.files import opened, plain_name, read_json, read_lines
from fastmlr.store import PathLike

_MOST_UNNAMED_CLASSES = 100_000
_HEADINGS = ("name", "names", "class", "classes", "classname", "label", "labels", "category")


def read_classes(classes: PathLike | Iterable[str]) -> list[str]:
    if isinstance(classes, Iterable) and not isinstance(classes, str):
        return check_class_names(classes)
    path = Path(classes)
    if plain_name(path).suffix.lower() != ".json":
        lines = read_lines(path)
        names = [name for _, name in lines]
        if blank := next((x for x, (number, _) in enumerate(lines, 1) if x != number), None):
            raise ValueError(
                f"{path}, line {blank}: a blank line leaves the later classes' numbers in doubt; "
                "remove it, or name its class"
            )
        # Read as names, a heading would shift every class number, and numbers would enter prompts.
        numbers = [re.match(r"(\d+)[\s,;:.]+\S", name) for name in names[-3:]]
        steps = [int(b[1]) - int(a[1]) for a, b in pairwise(numbers) if a and b]
        if names and (name_key(names[0]) in _HEADINGS or steps == [1, 1]):
            raise ValueError(
                f"{path} must hold one class name on each line, with no heading and no numbering; "
                f"it starts with {names[:2]}. For names that look like those, use a JSON list"
            )
    elif not isinstance(names := read_json(path), list):
        raise ValueError(f"{path} must hold a list of class names, got a {type(names).__name__}")
    return _tidy_classes(path, names)


def _tidy_classes(path: Path, names: list[str]) -> list[str]:
    try:
        return [" ".join(name.split()) for name in check_class_names(names)]
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from error


def own_classes(path: Path, listing: Listing) -> list[str]:
    """The classes when none are given: the file's names, or for numbers a classes.txt beside it."""
    names = [label for label in listing.labels if isinstance(label, str)]
    if names and listing.declares_classes:
        return _tidy_classes(path, names)
    for beside in () if names else ("classes.txt", "_classes.txt"):  # Roboflow writes the second
        if (path.parent / beside).is_file():
            return read_classes(path.parent / beside)
    if names:  # a number among names is a name too
        spellings = {name_key(str(label)): str(label) for label in reversed(listing.labels)}
        return _tidy_classes(path, [spellings[key] for key in sorted(spellings)])
    if not listing.labels:
        raise ValueError(f"{path} gives no image a label, and no list of classes is given")
    count = max(map(int, listing.labels)) + 1
    if not 0 < count <= _MOST_UNNAMED_CLASSES:
        raise ValueError(
            f"{path} must have from 1 to {_MOST_UNNAMED_CLASSES} classes when no list of classes "
            f"is given, got {count}"
        )
    return [str(number) for number in range(count)]


def in_words(path: Path, listing: Listing, classes: list[str] | None) -> Listing:
    """Open Images' ids, such as /m/01yrx, as the class-descriptions file beside them names them."""
    wants_ids = any(map(is_open_images_id, classes or ()))
    if wants_ids or not any(map(is_open_images_id, listing.labels)):
        return listing
    words: dict[str, str] = {}
    for descriptions in sorted(path.parent.glob("*class-descriptions*.csv")):
        with opened(descriptions) as file:
            words |= {row[0]: row[1] for row in csv.reader(file) if len(row) > 1}
    uses = Counter(map(name_key, words.values()))
    words = {key: x if uses[name_key(x)] == 1 else f"{x} ({key})" for key, x in words.items()}
    return replace(listing, labels=[words.get(str(label), label) for label in listing.labels])
