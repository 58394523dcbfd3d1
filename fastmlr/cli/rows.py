"""The rows that DCSPE's commands read: texts or features, whichever the model takes."""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import fastmlr


class Columns(NamedTuple):
    """What training saw, by which another file is read. As the estimator's attributes."""

    feature_names: Sequence[str]
    label_names: list[str]
    text_fields: tuple[str | None, str | None] | None = None


class Labelled(NamedTuple):
    X: Any
    Y: Any
    known: Any = None


class Training(NamedTuple):
    X: Any
    Y: Any
    known: Any
    columns: Columns
    summary: str

    @property
    def names(self) -> dict[str, Any]:
        """Arguments for `fit`, which finds the names in texts and their lists by itself."""
        features, labels, text_fields = self.columns
        return {} if text_fields else {"feature_names": features, "label_names": labels}


class Incomplete(NamedTuple):
    X: Any
    candidates: Callable[[slice], np.ndarray]  # for those rows, a mask of what may be missing


def for_training(
    path: Path, text: str | None, labels: str | None, separator: str | None, categories: str | None
) -> Training:
    if text and categories:
        raise ValueError("choose one of --text and --categories")
    layout: dict[str, Any] = {"labels": labels, "separator": separator, "categories": categories}
    table = fastmlr.data.load(path, kind=("table", "text"), text=text, **layout)
    if isinstance(table, fastmlr.data.Table):
        columns = Columns(table.feature_names, table.label_names)
        summary = "{:,} rows of {:,} features".format(*table.X.shape)
        return Training(table.X, table.Y, table.sparse_known, columns, summary)
    x, y = table  # type: ignore[misc]
    names = list(table.schema.label_names)
    columns = Columns([], names, (x.name, y.name))
    return Training(x, y, None, columns, f"{len(x):,} texts")


def to_measure(path: Path, columns: Columns, **layout: str | None) -> Labelled:
    if columns.text_fields is None:
        table = fastmlr.data.load_tabular(path, labels=layout.get("labels"), like=columns)
        if not table.sparse_known.count():
            raise ValueError(f"{path} has no known label to measure on")
        return Labelled(table.X, table.Y, table.sparse_known)
    x, y = _texts(path, columns, True, **layout)
    if len(unknown := y.index[y.isna()]):
        warnings.warn(
            f"{path}: left out {len(unknown)} of {len(y)} rows, whose labels are not given; the "
            f"first is row {unknown[0]}",
            stacklevel=2,
        )
    return Labelled(x.drop(unknown), y.drop(unknown))


def to_predict(path: Path, columns: Columns, **layout: str) -> Any:
    if columns.text_fields is None:
        return fastmlr.data.load_tabular(path, like=columns).X
    return _texts(path, columns, False, **layout)[0].to_numpy()


def to_complete(path: Path, columns: Columns, **layout: str) -> Incomplete:
    """The candidates are the unknown labels or, if there are none, all that are not positive."""
    from fastmlr.data.matrices import dense

    if columns.text_fields is None:
        table = fastmlr.data.load_tabular(path, labels=layout.get("labels"), like=columns)
        if not (known := table.sparse_known).all():
            return Incomplete(table.X, lambda part: ~known[part].toarray())
        x, positives = table.X, table.Y
    else:
        texts, lists = _texts(path, columns, True, **layout)
        x = texts.to_numpy()
        listed = [set(row or ()) for row in lists]
        positives = fastmlr.data.as_dataset(
            x, listed, label_names=columns.label_names
        ).labels.positives
    return Incomplete(x, lambda part: dense(positives[part]) == 0)


def _texts(
    path: Path,
    columns: Columns,
    labelled: bool,
    text: str | None = None,
    labels: str | None = None,
    separator: str | None = None,
) -> tuple[Any, Any]:
    """A field has the name that the user gives, or else training's, or else a usual one."""

    def names(trained: str | None, *usual: str) -> list[str]:
        return list(dict.fromkeys([trained, *usual] if trained else usual))

    trained_text, trained_labels = columns.text_fields or (None, None)
    return fastmlr.data.load_text(
        path,
        text=text or names(trained_text, "text"),
        labels=(labels or names(trained_labels, "labels", "label", "tags")) if labelled else None,
        separator=separator,
        label_names=columns.label_names,
    )
