"""The public readers. Each checks its arguments, and then takes the one way through."""

from collections.abc import Iterable, Sequence
from typing import Any

from fastmlr.data import formats
from fastmlr.data.building import build
from fastmlr.data.dataset import Dataset, ImageSet, Table, Texts
from fastmlr.data.files import PathLike
from fastmlr.data.names import MAX_COLUMNS, Choice, FirstOf, Numbered, checked_choice, checked_names
from fastmlr.data.reading import Reading, checked_reading
from fastmlr.data.schema import Schema

_USUAL_LABELS = ("labels", "label", "tags")


def load(
    path: PathLike,
    *,
    like: Schema | Dataset | None = None,
    kind: str | Sequence[str] | None = None,
    labelled: bool | str = True,
    text: str | int | None = None,
    labels: Choice | None = None,
    separator: str | None = None,
    categories: Choice | None = None,
    classes: PathLike | Iterable[str] | None = None,
    unlisted: str | None = None,
    images: PathLike | None = None,
    convention: str | None = None,
    path_column: str | None = None,
    id_column: str | None = None,
) -> Dataset:
    r"""Reads features, texts or images with their labels, from a file or folder of any format.

    Args:
        path: The file or folder. docs/data.md lists the formats.
        like: The training data, or a model's schema. The result has its features, and its labels
            followed by any new ones.
        kind: "table", "text" or "images", or several of them. By default the data decides.
        labelled: True leaves out texts whose labels are not given. "partly" keeps them, and takes
            what a list omits as unknown. False reads no labels, and keeps every row.
        text: The column or field of the texts; several, with commas between; its number from 0,
            in a file with no header; or "" if none is.
        labels: That of the labels, or columns of 1 and 0 as for `load_tabular`.
        separator: What stands between the labels in a cell.
        categories: Columns of categories that look like numbers or dates.
        classes: The labels' names, or a file with one on each line. A number is a place in them.
        unlisted: What a label is that a row does not mention: "unknown" or "negative". By default
            it is unknown for training images, and in a file that also lists negatives.
        images: The folder that the images' paths start from.
        convention: What 1, 0 and -1 mean for images. See `ImageSet.from_array`.
        path_column: The column or field that names the images.
        id_column: That of the rows' ids, or "" if none is. By default it is found.

    Returns:
        A `Table`, `Texts` or an `ImageSet`.

    Raises:
        ValueError: If the file is malformed or ambiguous. The message gives the line and the cause.

    Example:
        >>> from pathlib import Path
        >>> from fastmlr.data import load
        >>> _ = Path("a.csv").write_text("id,text,tags\n7,Oil or rye,<oil><grain>\n9,Rye,<grain>")
        >>> news = load("a.csv")
        >>> news.inputs, news.ids, news.labels.names
        (['Oil or rye', 'Rye'], ['7', '9'], ['grain', 'oil'])
    """
    if labelled not in (True, False, "partly"):
        raise ValueError(f"labelled must be True, False or 'partly', got {labelled!r}")
    like = like.schema if isinstance(like, Dataset) else like
    reading = checked_reading(
        path, kind, like, labelled=labelled, text=text, labels=labels, separator=separator,
        categories=categories, classes=classes, unlisted=unlisted, images=images,
        convention=convention, path_column=path_column, id_column=id_column,
        keeps_rows=labelled is not True, needs_labels=labelled is True,
    )  # fmt: skip
    return _read(reading)


def load_tabular(
    path: PathLike,
    *,
    labels: Choice | None = None,
    like: Any = None,
    categories: Choice | None = None,
    id_column: str | None = None,
) -> Table:
    r"""Reads rows of features and their labels from a file.

    The file is ARFF, CSV, Parquet, .xlsx, JSONL, LIBSVM, Extreme Classification, .npz or .mat, and
    may be compressed. A column of categories becomes one feature for each of its values.

    Args:
        path: The file. Its suffix picks the format or, for .txt and the like, its first lines do.
        labels: Which columns are labels, where the file does not say: names (a list, or separated
            by commas), a glob such as `tag_*`, a Mulan XML file, or a count (n for the first n
            columns, -n for the last). For .npz and .mat, the name of an array. For a file of
            sparse features alone, the file of their labels.
        like: The training `Table`, or anything with its `feature_names` and `label_names`. The
            result has those columns in that order, `labels` is not needed, and a label that the
            file lacks is unknown.
        categories: Columns that hold categories though they look like numbers or dates, such as
            `36 months` or a postal code. They are chosen as `labels` are.
        id_column: The column of the rows' ids, or "" to take even a running number as a feature.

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
    reading = checked_reading(
        path, "table", _table_schema(like), labels=labels, categories=categories,
        id_column=id_column, keeps_rows=True, needs_labels=like is None,
        new_labels="keep" if like is None else "leave out",
    )  # fmt: skip
    return _read(reading)


def load_text(
    path: PathLike,
    *,
    text: str | int | Sequence[str] = "text",
    labels: Choice | None = _USUAL_LABELS,
    separator: str | None = None,
    label_names: Iterable[str] = (),
    id_column: str | None = None,
) -> Texts:
    r"""Reads texts and their labels from a file, as `DCSPE.fit` takes them.

    The file is JSONL, CSV, TSV, Parquet or .xlsx, or has a text on each line with fastText's
    `__label__NAME` for each label. It may be compressed.

    Args:
        path: The file. Its suffix picks the format or, for .txt and the like, its first lines do.
        text: The field or column of the texts. Of several names, the first that the file has.
        labels: Likewise of the labels, or None to read no labels. In a table, "a,b", a glob or a
            count such as -6 chooses columns of 1 and 0, one for each label.
        separator: What stands between the names in a cell. By default it is the first of `;`, `|`
            and `,` that any cell holds.
        label_names: For test data, those of training. They settle how a cell is split and spelled.
        id_column: The field or column of the rows' ids. By default it is found.

    Returns:
        `Texts`, which unpack as two Series of [rows]: the texts, and a list of labels for each. A
        row of which the file does not say has None for its list.

    Raises:
        ValueError: If the file is malformed or ambiguous. The message gives the line and the cause.

    Example:
        >>> from pathlib import Path
        >>> from fastmlr.data import load_text
        >>> _ = Path("news.csv").write_text("text,tags\nOil and wheat rise,oil;grain\nNo news,\n")
        >>> X, Y = load_text("news.csv")
        >>> X.tolist(), Y.tolist()
        (['Oil and wheat rise', 'No news'], [['oil', 'grain'], []])
    """
    choice = None if labels == _USUAL_LABELS else checked_choice("labels", labels)
    names = checked_names("label_names", label_names)
    reading = checked_reading(
        path, "text", Schema(kind="text", label_names=names) if names else None,
        labelled=bool(labels) or labels == 0, text=None if text == "text" else text,
        separator=separator, id_column=id_column, keeps_rows=True, needs_labels=bool(labels),
        labels=FirstOf(choice) if choice and isinstance(choice, list) else choice, keeps_lists=True,
    )  # fmt: skip
    return _read(reading)


def load_images(
    path: PathLike,
    classes: PathLike | Iterable[str] | None = None,
    unlisted: str = "unknown",
    *,
    images: PathLike | None = None,
    convention: str | None = None,
    path_column: str | None = None,
    labels: Choice | None = None,
    separator: str | None = None,
) -> ImageSet:
    r"""Reads which images have which labels. The images themselves are not opened.

    Args:
        path: A list of lines such as `a.jpg,0 5`, a table, JSONL, COCO or `{file: [labels]}` JSON,
            an export of CVAT or Label Studio, a VOC or YOLO folder, a VOC split, or an .npz file.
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
    reading = checked_reading(
        path, "images", None, classes=classes, unlisted=unlisted, images=images, keeps_rows=True,
        convention=convention, path_column=path_column, labels=labels, separator=separator,
    )  # fmt: skip
    return _read(reading)


def _read(reading: Reading) -> Any:
    dataset = build(formats.read(reading), reading)
    reading.warn()
    return dataset


def _table_schema(like: Any) -> Schema | None:
    if like is None or isinstance(like, Dataset | Schema):
        return like.schema if isinstance(like, Dataset) else like
    fields = "feature_names", "label_names"
    if not all(hasattr(like, name) for name in fields):
        raise TypeError(
            f"like must be a Table or have feature_names and label_names, got {type(like).__name__}"
        )
    lists = {name: checked_names(f"like.{name}", getattr(like, name)) for name in fields}
    for name, names in lists.items():
        if len(names) > MAX_COLUMNS:
            raise ValueError(f"like.{name} must hold at most {MAX_COLUMNS:,}, got {len(names):,}")
        if not isinstance(names, Numbered) and not 0 < len(names) == len(set(names)):
            raise ValueError(f"like.{name} must hold at least one name, and none twice")
    return Schema.model_validate({"kind": "table"} | lists)
