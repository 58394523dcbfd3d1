"""`load_images`: chooses a reader, and matches what it read with the classes and the files."""

import re
import warnings
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from fastmlr._core import checks
from fastmlr.data._images import arrays, coco, delimited, lists, records, sheets, voc, yolo
from fastmlr.data._images.classes import in_words, own_classes, read_classes
from fastmlr.data._images.folders import image_folder, with_suffixes
from fastmlr.data._images.image_set import ImageSet
from fastmlr.data._images.listing import (
    NEGATIVE,
    POSITIVE,
    UNKNOWN,
    UNLISTED,
    Label,
    Layout,
    Listing,
    blank_states,
    name_key,
)
from fastmlr.data._tabular.label_choice import Labels, checked_labels
from fastmlr.data._text.files import UNREAD_SUFFIXES, plain_name
from fastmlr.data._text.label_cells import check_separator
from fastmlr.data._text.messages import warn_left_out
from fastmlr.data._text.table import TextTable
from fastmlr.store import PathLike

# What Hugging Face and Roboflow call the file of labels in a folder of images.
_USUAL_FILES = ("metadata.jsonl", "metadata.csv", "_classes.csv", "_annotations.coco.json")


def load_images(
    path: PathLike,
    classes: PathLike | Iterable[str] | None = None,
    unlisted: str = "unknown",
    *,
    images: PathLike | None = None,
    convention: str | None = None,
    path_column: str | None = None,
    labels: Labels | None = None,
    separator: str | None = None,
) -> ImageSet:
    r"""Reads which images have which labels. The images themselves are not opened.

    Args:
        path: A list of lines such as `a.jpg,0 5`, a CSV table, JSONL, COCO or
            `{file: [labels]}` JSON, a VOC or YOLO folder, a VOC split, or an .npz file.
        classes: The class names, or a file with one on each line. By default they come from the
            label file or, where that has only numbers, from a classes.txt beside it.
        unlisted: What a label is that the file does not mention: "unknown" or "negative".
        images: The folder that the file's paths start from. By default it is looked for beside
            the file.
        convention: What 1, 0 and -1 mean in a table or an .npz file. See `ImageSet.from_array`.
        path_column: The column or field that names the images, where that is not plain.
        labels: Likewise those of the labels: names, a glob or a count, as for `load_tabular`.
            They hold names of classes, or else 1 and 0 for a class each. One of each kind gives
            a name, and whether it applies.
        separator: What stands between the names in a cell, such as " " or ",".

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
    check_separator(separator)
    if convention is not None:
        arrays.meanings_in(convention)
    names = None if classes is None else read_classes(classes)
    if path.is_dir() and not voc.annotations_in(path):
        path = next((path / name for name in _USUAL_FILES if (path / name).is_file()), path)
    layout = Layout(names, convention, path_column, checked_labels(labels), separator)
    if isinstance(listing := _read(path, layout), TextTable):
        listing = sheets.read(listing, layout)
    elif path_column is not None or labels is not None:
        warnings.warn(f"{path} has no header, so path_column and labels are unused", stacklevel=2)
    if not listing.files:
        raise ValueError(
            f"{path} names no image; expected lines like a.jpg,0 5, or a table with a header. "
            "Give path_column (--path-column) if its column of images has an unusual title"
        )
    listing = in_words(path, listing, names)
    if names and not (listing.declares_classes or separator):
        listing = _split_runs_of_names(listing, names)
    names = names or own_classes(path, listing)
    states = _by_class(path, listing, names)
    files = [file.strip().replace("\\", "/") for file in listing.files]
    folder = image_folder(path, files, listing.folders) if images is None else Path(images)
    files, states = _merge_repeats(path, with_suffixes(folder, files), states)
    known = [POSITIVE, NEGATIVE, UNLISTED] if unlisted == "negative" else [POSITIVE, NEGATIVE]
    paths = [folder / file for file in files]
    return ImageSet(paths, names, states == POSITIVE, np.isin(states, known))


def _read(path: Path, layout: Layout) -> Listing | TextTable:
    suffix = plain_name(path).suffix.lower()
    if path.is_dir():
        return yolo.read(path) if yolo.is_folder(path) else voc.read_folder(path)
    if suffix in (".npz", ".npy"):
        return arrays.read(path, layout.convention)
    if suffix in UNREAD_SUFFIXES:
        way_on = "name the folder of VOC's files" if suffix == ".xml" else "save it as CSV"
        raise ValueError(f"{path}: {suffix} files are not read; {way_on}")
    if voc.is_split(path):
        return voc.read_split(path)
    if not records.is_json(path):
        return delimited.read(path, layout) or lists.read(path, layout)
    if (content := records.lone_object(path, layout)) is None:
        return records.read_rows(path)
    if "images" in content:
        return coco.read(path, content, layout.classes)
    return records.read_mapping(path, layout)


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
        warn_left_out(path, f"{len(strangers)} other classes", [*map(str, strangers)])
    elif strangers:
        file = listing.files[listing.states[:, columns.index(None)].argmax()]
        raise ValueError(
            f"{path} gives {file} the label {strangers[0]!r}, which is not among the "
            f"{len(names)} classes"
            + (", numbered from 0" if numbered else "; correct it, or add it to the classes")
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
        first = rows.setdefault(file, row)
        if first != row:
            positive, negative = ((states[[first, row]] == x).any(0) for x in (POSITIVE, NEGATIVE))
            if (positive & negative).any():
                raise ValueError(f"{path} has rows for {file} that contradict each other")
            states[first, positive], states[first, negative] = POSITIVE, NEGATIVE
    return list(rows), states[list(rows.values())]
