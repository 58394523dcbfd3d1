"""`load_images`: chooses a reader, and matches what it read with the classes and the files."""

import re
import warnings
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from fastmlr._core import checks
from fastmlr._core.storage import PathLike
from fastmlr.data._images import arrays, coco, delimited, lists, mapping, voc
from fastmlr.data._images.image_set import ImageSet
from fastmlr.data._images.listing import (
    NEGATIVE,
    POSITIVE,
    UNKNOWN,
    UNLISTED,
    Label,
    Listing,
    blank_states,
    check_class_names,
    name_key,
)
from fastmlr.data._text.files import plain_name, read_json, read_lines

_MOST_UNNAMED_CLASSES = 100_000
_HEADINGS = ("name", "names", "class", "classes", "classname", "label", "labels", "category")
_FILES_TRIED = 20  # in each folder that may hold the images


def load_images(
    path: PathLike,
    classes: PathLike | Iterable[str] | None = None,
    unlisted: str = "unknown",
    *,
    images: PathLike | None = None,
    convention: str | None = None,
) -> ImageSet:
    r"""Reads which images have which labels. The images themselves are not opened.

    Args:
        path: A list of lines such as `a.jpg,0 5`, a CSV table, COCO or `{file: [labels]}` JSON, a
            VOC folder or split, or an .npz file.
        classes: The class names, or a file with one on each line. By default they come from the
            label file or, where that has only numbers, from a classes.txt beside it.
        unlisted: What a label is that the file does not mention: "unknown" or "negative".
        images: The folder that the file's paths start from. By default it is looked for beside
            the file.
        convention: What the values in an .npz file mean. See `ImageSet.from_array`.

    Returns:
        An `ImageSet` with a path for each image, and `Y` and `known` of [images, classes].

    Raises:
        ValueError: If the file is malformed or ambiguous. The message gives the line and the cause.

    Example:
        >>> from pathlib import Path
        >>> from fastmlr.data import load_images
        >>> _ = Path("train.csv").write_text("path,labels\na.jpg,cat;dog\nb.jpg,dog\n")
        >>> photos = load_images("train.csv")
        >>> photos.class_names, photos.Y.tolist()
        (['cat', 'dog'], [[True, True], [False, True]])
        >>> load_images("train.csv", unlisted="negative")
        ImageSet(2 images, 2 classes, 3 positive, 1 negative and 0 unknown labels)
    """
    checks.choice("unlisted", unlisted, ("unknown", "negative"))
    path = Path(path)
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist")
    names = None if classes is None else _read_classes(classes)
    listing = _read(path, names, convention)
    if not listing.files:
        raise ValueError(
            f"{path} names no image; expected lines like a.jpg,0 5 or a table with a column 'path'"
        )
    if names and not listing.declares_classes:
        listing = _split_runs_of_names(listing, names)
    names = names or _own_classes(path, listing)
    files, states = _merge_repeats(path, listing.files, _by_class(path, listing, names))
    folder = _image_folder(path, listing, files) if images is None else Path(images)
    known = [POSITIVE, NEGATIVE, UNLISTED] if unlisted == "negative" else [POSITIVE, NEGATIVE]
    paths = [folder / file for file in files]
    return ImageSet(paths, names, states == POSITIVE, np.isin(states, known))


def _read(path: Path, classes: list[str] | None, convention: str | None) -> Listing:
    suffix = plain_name(path).suffix.lower()
    if path.is_dir():
        return voc.read_folder(path)
    if suffix in (".npz", ".npy"):
        return arrays.read(path, convention)
    if voc.is_split(path):
        return voc.read_split(path)
    if suffix == ".json":
        content = read_json(path)
        is_coco = isinstance(content, dict) and "images" in content
        return (coco if is_coco else mapping).read(path, content)
    return delimited.read(path, classes) or lists.read(path, classes)


def _read_classes(classes: PathLike | Iterable[str]) -> list[str]:
    if isinstance(classes, Iterable) and not isinstance(classes, str):
        return check_class_names(classes)
    path = Path(classes)
    if plain_name(path).suffix.lower() != ".json":
        names = [name for _, name in read_lines(path)]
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


def _own_classes(path: Path, listing: Listing) -> list[str]:
    """The classes when none are given: the file's names, or for numbers a classes.txt beside it."""
    names = [label for label in listing.labels if isinstance(label, str)]
    if names and listing.declares_classes:
        return _tidy_classes(path, names)
    if not names and (beside := path.with_name("classes.txt")).is_file():
        return _read_classes(beside)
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


def _split_runs_of_names(listing: Listing, names: list[str]) -> Listing:
    """A label such as "cat, dog" or "cat dog" that is no class, but whose parts all are."""
    keys = set(map(name_key, names))

    def parts(label: Label) -> list[Label]:
        if isinstance(label, str) and name_key(label) not in keys:
            for separators in (r"[,|]", r"[,|\s]"):
                pieces = [x.strip("'\" ") for x in re.split(separators, label.strip("[]"))]
                if all(name_key(piece) in keys for piece in pieces if piece):
                    return [*filter(None, pieces)]
        return [label]

    split = [parts(label) for label in listing.labels]
    sources = [column for column, labels in enumerate(split) for _ in labels]
    labels = [label for labels in split for label in labels]
    return replace(listing, labels=labels, states=listing.states[:, sources])


def _by_class(path: Path, listing: Listing, names: list[str]) -> np.ndarray:
    """The listing's states with a column for each of `names`."""
    places = {name_key(name): place for place, name in enumerate(names)}
    numbered = all(isinstance(label, int) for label in listing.labels)
    if numbered and listing.declares_classes and 0 < len(listing.labels) != len(names):
        raise ValueError(f"{path} has {len(listing.labels)} columns for {len(names)} classes")
    if numbered and not all(str(label) in places for label in listing.labels):
        places = {str(place): place for place in range(len(names))}
    columns = [places.get(name_key(str(label))) for label in listing.labels]
    strangers = [x for x, column in zip(listing.labels, columns, strict=True) if column is None]
    if listing.declares_classes:
        if len(strangers) == len(columns):
            raise ValueError(f"{path} has none of the classes, which start with {names[:3]}")
        if repeated := [x for x, n in Counter(columns).items() if n > 1 and x is not None]:
            raise ValueError(f"{path} has the class {names[repeated[0]]!r} twice")
        if strangers:
            warnings.warn(f"{path}: left out {len(strangers)} other classes", stacklevel=3)
    elif strangers:
        file = listing.files[listing.states[:, columns.index(None)].argmax()]
        raise ValueError(
            f"{path} gives {file} the label {strangers[0]!r}, which is not among the "
            f"{len(names)} classes" + (", numbered from 0" if numbered else "")
        )
    states = blank_states(len(listing.files), len(names))
    if listing.declares_classes:  # such a file says nothing about any other class
        states[:] = UNKNOWN
    for column, values in zip(columns, listing.states.T, strict=True):
        if column is not None:  # two spellings of a name share a column
            states[:, column] = np.where(states[:, column] == POSITIVE, POSITIVE, values)
    return states


def _merge_repeats(
    path: Path, files: list[str], states: np.ndarray
) -> tuple[list[str], np.ndarray]:
    """One row for each image, with the labels of all the rows that name it."""
    rows: dict[str, int] = {}
    for row, file in enumerate(files):
        first = rows.setdefault(file.strip().replace("\\", "/"), row)
        if first != row:
            positive, negative = ((states[[first, row]] == x).any(0) for x in (POSITIVE, NEGATIVE))
            if (positive & negative).any():
                raise ValueError(f"{path} has rows for {file} that contradict each other")
            states[first, positive], states[first, negative] = POSITIVE, NEGATIVE
    return list(rows), states[list(rows.values())]


def _image_folder(path: Path, listing: Listing, files: list[str]) -> Path:
    """The likely folder that holds most of the first files."""
    home = path if path.is_dir() else path.parent
    folders = [home, home / "images", *listing.folders, Path()]
    return max(folders, key=lambda x: sum((x / file).is_file() for file in files[:_FILES_TRIED]))
