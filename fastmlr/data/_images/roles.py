"""Which of a table's columns names the images, and which hold their labels."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from fastmlr.data._images.files import is_image_name
from fastmlr.data._images.listing import Layout, name_key
from fastmlr.data._tabular.label_choice import choose
from fastmlr.data._text.cells import MISSING, label_value
from fastmlr.data._text.messages import some

PATH_TITLES = ("path", "filepath", "imagepath", "filename", "file", "imagename", "image", "photo")
ID_TITLES = ("imageid", "imgid", "img", "id")  # only where no column has the files' names
LABEL_TITLES = ("labels", "label", "tags", "classes")
_LABEL_WORD = re.compile(r"(label|tag|class|categor(y|ie)|target|genre|attribute)(e?s)?(names?)?")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")  # of `Finding Labels` or `LabelName`
_VERDICT_TITLES = ("confidence", "present", "presence", "value")
_GIVE_LABELS = "give labels (--labels)"


@dataclass(frozen=True, eq=False)
class Column:
    place: int
    title: str
    cells: list[str]
    counts: Counter[str]  # of the cells that are not missing

    @property
    def key(self) -> str:
        return name_key(self.title)

    @property
    def share_of_ticks(self) -> float:
        """Of 1, 0, -1 and the words for yes and no. It is 1 for an empty column."""
        others = sum(n for cell, n in self.counts.items() if label_value(cell) not in (-1, 0, 1))
        return 1 - others / max(self.counts.total(), 1)

    @property
    def names_images(self) -> bool:
        return any(map(is_image_name, self.cells[:100]))


class Roles(NamedTuple):
    """Columns that list names, and columns of ticks. With both, the one of ticks is a verdict on
    each row's names; alone, each is a class.
    """

    names: list[Column]
    ticks: list[Column]


def column_of(place: int, title: str, cells: list[str]) -> Column:
    counts = Counter({x: n for x, n in Counter(cells).items() if x.lower() not in MISSING})
    return Column(place, title, cells, counts)


def image_column(path: Path, columns: list[Column], layout: Layout) -> Column:
    titled = [column for column in columns if column.title]
    if layout.path_column is not None:
        found = _titled(titled, name_key(layout.path_column))
    else:
        with_files = [column for column in columns if column.names_images]
        found = _titled(titled, *PATH_TITLES)
        if with_files:  # `photo` may be a class
            found = [column for column in found if column.share_of_ticks < 1]
        found = found[:1] or with_files or _titled(titled, *ID_TITLES)[:1]
        if not found and len(titled) == 2 and _titled(titled, *LABEL_TITLES):
            found = [column for column in titled if column.key not in LABEL_TITLES]
    if len(found) != 1:
        wrong = "" if layout.path_column is None else f", got {layout.path_column!r}"
        raise ValueError(
            f"{path}: cannot tell which column names the images; give path_column (--path-column) "
            f"as one of {some([column.title for column in found or titled])}{wrong}"
        )
    return found[0]


def label_columns(path: Path, columns: list[Column], images: Column, layout: Layout) -> Roles:
    titled = [column for column in columns if column.title]
    others = [column for column in titled if column is not images]
    if layout.labels is None:
        names, ticks = _unaided(path, images, others, layout)
    else:
        chosen = [titled[x] for x in choose(path, [x.title for x in titled], layout.labels)]
        names, ticks = _sorted_out(path, [x for x in chosen if x is not images], layout)
    if len(names) == 1 and not ticks:
        rest = [column for column in others if column is not names[0]]
        ticks = _verdict(path, images, names[0], rest, layout)
    return Roles(names, ticks)


def _sorted_out(path: Path, chosen: list[Column], layout: Layout) -> Roles:
    names = [x for x in chosen if x.key in LABEL_TITLES or not _mostly_ticks(x)]
    only_ticks = all(column.share_of_ticks == 1 for column in chosen)
    if only_ticks and (chosen[1:] or _are_classes(chosen, layout)):  # `label` may be a class
        names = names if _titled(chosen, *_VERDICT_TITLES) else []
    elif names:  # the last of several columns may hold few names, which look like ticks by chance
        seen = {cell for column in names for cell in column.counts} if chosen[2:] else set()
        names = [x for x in chosen if x in names or x.counts.keys() <= seen]
    ticks = [column for column in chosen if column not in names]
    if not chosen or (names and ticks and chosen[2:]):
        raise ValueError(
            f"{path}: labels must choose columns of names, columns of 1 and 0, or one of each; "
            f"got names in {some([x.title for x in names]) or 'none'} and 1 and 0 in "
            f"{some([x.title for x in ticks]) or 'none'}"
        )
    return Roles(names, ticks)


def _unaided(path: Path, images: Column, others: list[Column], layout: Layout) -> Roles:
    classes = _are_classes(others, layout)
    if names := [column for column in _titled(others, *LABEL_TITLES) if column not in classes]:
        return Roles(names[:1], [])
    if classes:
        return Roles([], classes)
    names = [
        column
        for column in others
        if any(_LABEL_WORD.fullmatch(word.lower()) for word in _WORD.findall(column.title))
        and not _mostly_ticks(column)
    ]
    ticks = [] if names else [column for column in others if _mostly_ticks(column)]
    if len(names) != 1 and not ticks:
        raise ValueError(
            f"{path}: cannot tell which columns hold the labels; {_GIVE_LABELS} as one or more of "
            f"{some([column.title for column in names or others]) or 'a column that you add'}"
        )
    worded = [column.title for column in others if column not in ticks]
    repeats = len(set(images.cells)) < len(images.cells)
    if worded and len(ticks) == 1 and (repeats or ticks[0].key in _VERDICT_TITLES):
        raise ValueError(
            f"{path}: cannot tell if {ticks[0].title!r} is a class; {_GIVE_LABELS} as that if it "
            f"is, or as 'NAMES,{ticks[0].title}' if it says whether a row's label applies, where "
            f"NAMES is one of {some(worded)}"
        )
    return Roles(names, ticks)


def _verdict(
    path: Path, images: Column, names: Column, rest: list[Column], layout: Layout
) -> list[Column]:
    """In a table with a row for each image and class, the column that says if the class applies."""
    for column in _titled(rest, *_VERDICT_TITLES):
        if column.counts and (column.share_of_ticks == 1 or column.key == "confidence"):
            return [column]
    for column in rest if layout.labels is None else ():
        pairs = set(zip(images.cells, column.cells, strict=True))
        if column.share_of_ticks == 1 < len(column.counts) and len(pairs) > len(set(images.cells)):
            raise ValueError(
                f"{path}: cannot tell if {column.title!r} says whether each row's label applies; "
                f"{_GIVE_LABELS} as '{names.title},{column.title}' if it does, or else as "
                f"{names.title!r}"
            )
    return []


def _titled(columns: list[Column], *keys: str) -> list[Column]:
    return [column for key in keys for column in columns if column.key == key]


def _are_classes(columns: list[Column], layout: Layout) -> list[Column]:
    given = set(map(name_key, layout.classes or ()))
    return [column for column in columns if column.key in given]


def _mostly_ticks(column: Column) -> bool:
    """A stray cell in such a column is an error, and no reason to read it otherwise."""
    return column.share_of_ticks > 0.5
