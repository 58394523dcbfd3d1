"""`load_tabular`: checks the arguments and picks the reader."""

import os
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from fastmlr.data._tabular import arff, arrays, delimited, libsvm, repository
from fastmlr.data._tabular.label_choice import Labels, checked_labels, checked_names
from fastmlr.data._tabular.numbered import Numbered
from fastmlr.data._tabular.table import MAX_COLUMNS, Names, Table
from fastmlr.data._text.files import (
    JSON_SUFFIXES,
    UNREAD_SUFFIXES,
    content_lines,
    opened,
    plain_name,
)
from fastmlr.store import PathLike

_FORMATS = {".arff": "arff", ".csv": "csv", ".tsv": "csv", ".npz": "arrays", ".mat": "arrays"}


class _Like(NamedTuple):
    feature_names: Sequence[str]
    label_names: Sequence[str]


def load_tabular(
    path: PathLike,
    *,
    labels: Labels | None = None,
    like: Names | None = None,
    categories: Labels | None = None,
) -> Table:
    r"""Reads rows of features and their labels from a file.

    The file is ARFF, CSV, LIBSVM, Extreme Classification, .npz or .mat, and may be compressed as
    .gz, .bz2 or .xz. A column of categories becomes one feature for each of its values.

    Args:
        path: The file. Its suffix picks the format or, for .txt and the like, its first lines do.
        labels: Which columns are labels, where the file does not say: names (a list, or separated
            by commas), a glob such as `tag_*`, a Mulan XML file, or a count (n for the first n
            columns, -n for the last). For .npz and .mat, the name of an array. For a file of
            sparse features alone, the file of their labels.
        like: The training `Table`, or anything with its `feature_names` and `label_names`. The
            result has those columns in that order, `labels` is not needed, and a label that the
            file lacks is unknown.
        categories: Columns of a CSV file that hold categories though they look like numbers or
            dates, such as `36 months` or a postal code. They are chosen as `labels` are.

    Returns:
        A `Table` with `X` of [rows, features], and `Y` and `known` of [rows, labels].

    Raises:
        ValueError: If the file is malformed or ambiguous. The message gives the line and the cause.

    Example:
        >>> from pathlib import Path
        >>> from fastmlr.data import load_tabular
        >>> _ = Path("train.csv").write_text("size,coat,cat,dog\n1.5,red,1,0\n4,grey,no,yes\n")
        >>> train = load_tabular("train.csv", labels=["cat", "dog"])
        >>> train.feature_names, train.Y.tolist()
        (['size', 'coat=grey', 'coat=red'], [[1, 0], [0, 1]])
        >>> _ = Path("test.csv").write_text("coat;size;dog\nred;2,5;1\n")
        >>> test = load_tabular("test.csv", like=train)
        >>> test.X.tolist(), test.known.tolist()
        ([[2.5, 0.0, 1.0]], [[False, True]])
    """
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"path must be a str or a Path, got {type(path).__name__}")
    path, labels, like = Path(path), checked_labels(labels), _checked_like(like)
    kind = _format(path)
    if kind == "csv":
        return delimited.read(path, labels, like, checked_labels(categories, "categories"))
    if categories is not None:
        raise ValueError(f"{path} is no CSV file, so categories must not be given")
    read = {"arff": arff.read, "libsvm": libsvm.read, "arrays": arrays.read}[kind]
    return read(path, labels, like)


def _checked_like(like: Any) -> Names | None:
    if like is None:
        return None
    if not all(hasattr(like, name) for name in _Like._fields):
        raise TypeError(
            f"like must be a Table or have feature_names and label_names, got {type(like).__name__}"
        )
    lists = [checked_names(f"like.{name}", getattr(like, name), "names") for name in _Like._fields]
    for name, names in zip(_Like._fields, lists, strict=True):
        if len(names) > MAX_COLUMNS:
            raise ValueError(f"like.{name} must hold at most {MAX_COLUMNS:,}, got {len(names):,}")
        if not isinstance(names, Numbered) and not 0 < len(names) == len(set(names)):
            raise ValueError(f"like.{name} must hold at least one name, and none twice")
    return _Like(*lists)


def _format(path: Path) -> str:
    """By the suffix or, for .txt and the like, by the first lines."""
    suffix = plain_name(path).suffix.lower()
    if suffix in _FORMATS:
        return _FORMATS[suffix]
    if suffix in JSON_SUFFIXES:
        raise ValueError(
            f"{path}: {suffix} files are not read as features; save it as CSV or .npz. Only "
            "`load_text`, and a model that was trained on texts, take JSONL"
        )
    if suffix in UNREAD_SUFFIXES:
        raise ValueError(
            f"{path}: {suffix} files are not read; unpack it, or save it as CSV or .npz"
        )
    if repository.data_of_split(path):
        return "libsvm"
    with opened(path) as file:
        texts = [text for _, text in islice(content_lines(file, ("#", "%")), 50)]
    if not texts:
        raise ValueError(f"{path} has no rows")
    if texts[0].startswith("@"):
        return "arff"
    rows = [libsvm.ROW.fullmatch(text) for text in texts]
    with_features = sum(bool(row and row[2]) for row in rows)
    header = libsvm.HEADER.fullmatch(texts[0])  # two numbers may as well be a row of a table
    is_libsvm = (header and (header[3] or all(rows[1:]))) or with_features >= max(
        1, rows.count(None)
    )
    return "libsvm" if is_libsvm else "csv"
