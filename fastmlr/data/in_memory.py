"""`as_dataset`: whatever is passed to `fit`, `predict` or `score`, as a data set."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from fastmlr.data.building import build
from fastmlr.data.dataset import Dataset, make_dataset
from fastmlr.data.features import features_like
from fastmlr.data.formats.parquet import frame_of_arrow
from fastmlr.data.frame import Block, Column, Frame, flattened
from fastmlr.data.label_cells import looks_like_lists
from fastmlr.data.label_columns import read_labels, under_wanted_names
from fastmlr.data.loading import make_reading
from fastmlr.data.matrices import canonical, compressed, is_instance, unchecked_labels
from fastmlr.data.messages import some
from fastmlr.data.names import are_numbers, column_names
from fastmlr.data.reading import Reading
from fastmlr.data.roles import ID_TITLES, LABEL_TITLES, Roles
from fastmlr.data.schema import Schema
from fastmlr.labels import Known, LabelMatrix, find_names, name_key

_COLLECTIONS = (list, tuple, np.ndarray, set, frozenset)


def as_dataset(
    X: Any,
    y: Any = None,
    *,
    known: Any = None,
    like: Schema | Dataset | None = None,
    feature_names: Sequence[str] | None = None,
    label_names: Sequence[str] | None = None,
    kind: str | Sequence[str] | None = None,
    labelled: bool = True,
) -> Dataset:
    """Makes a data set of arrays, texts or a frame. No row is dropped, and a matrix is not copied.

    Args:
        X: A NumPy, SciPy or torch matrix; texts; images; a `Dataset`; or a DataFrame or a Hugging
            Face data set, whose columns have the roles that they would have in a file.
        y: 0/1 [rows, labels] with NaN for unknown; each row's labels, as a list or as a cell such
            as "oil;grain"; one class per row; or the columns of `X` that hold the labels.
        known: Booleans like `y`, false where a label is unknown.
        like: The training data, or a model's schema. Named columns are matched to it by name.
        feature_names: A name for each column of a matrix.
        label_names: Likewise. Where `y` lists labels, they are the ones to keep, in order.
        kind: "table", "text" or "images", or several of them. By default, not images.
        labelled: False looks for no labels in `X`.

    Returns:
        A `Table`, `Texts` or an `ImageSet`, whose labels are None if there are none.

    Example:
        >>> import pandas as pd
        >>> from fastmlr.data import as_dataset
        >>> news = pd.DataFrame({"id": [7, 9], "text": ["Oil", "Rye"], "tags": ["oil;up", "crop"]})
        >>> data = as_dataset(news)
        >>> data.ids, data.labels.names
        ([7, 9], ['crop', 'oil', 'up'])
    """
    kinds = kind or (None if like or isinstance(X, Dataset) else ("table", "text"))
    reading = make_reading("X", kinds, like, keeps_rows=True, needs_labels=False)
    titles = _titles(X)
    if titles is not None and _chooses_columns(y, titles):
        reading.labels, reading.needs_labels, y = (
            y if isinstance(y, str | int) else list(y),
            True,
            None,
        )
    reading.labelled = labelled and y is None
    if label_names is not None and y is None:
        reading.classes, reading.new_labels = list(map(str, label_names)), "leave out"
    if isinstance(X, Dataset):
        dataset = _dataset_like(X, reading)
    elif titles is not None:
        dataset = _of_frame(X, titles, reading)
    else:
        dataset = _of_inputs(X, reading)
    schema = dataset.schema
    if feature_names is not None:
        if schema.kind != "table":
            raise ValueError("feature_names must be None for texts, whose words name them")
        names = column_names("feature_names", feature_names, len(schema.feature_names))
        dataset = dataset._with(schema=schema.model_copy(update={"feature_names": names}))
    reading.path, reading.kinds = Path("Y"), (schema.kind,)
    if y is not None:
        dataset = _with_target(dataset, y, known, label_names, reading)
    elif known is not None and dataset.labels is not None:
        dataset = dataset.with_labels(_masked(dataset.labels, known, reading))
    labels = None if like or reading.only_images or not labelled else dataset.labels
    if labels and not labels.known.all() and not 0 < labels.positives.nnz < labels.known.count():
        lacking = "negative" if labels.positives.nnz else "positive"
        raise ValueError(f"Y must have known positives and known negatives, got no {lacking}")
    reading.warn()
    return dataset


def _titles(X: Any) -> list[str] | None:
    """Of a DataFrame, an Arrow table or a Hugging Face data set."""
    if is_instance(X, "datasets", "DatasetDict"):
        raise TypeError(f"X must be one split, such as data['train'], got the splits {list(X)}")
    titles = getattr(X, "column_names", getattr(X, "columns", None))
    return None if titles is None else list(map(str, titles))


def _chooses_columns(y: Any, titles: list[str]) -> bool:
    if not isinstance(y, list | tuple) and not is_instance(y, "pandas", "Index"):
        return isinstance(y, str | int)
    return all(isinstance(x, str) for x in y) and 0 < len(y) == len(set(y).intersection(titles))


def _dataset_like(dataset: Dataset, reading: Reading) -> Dataset:
    _check_kind(dataset.schema.kind, reading)
    if (like := reading.like) is None:
        return dataset
    if like.kind == "table":
        own = dataset.schema.feature_names
        by_place = len(own) == len(like.feature_names) and are_numbers(own) != are_numbers(
            like.feature_names
        )
        block = features_like(
            Block(dataset.inputs, None if by_place else own), like.feature_names, reading
        )
        schema = dataset.schema.model_copy(update={"feature_names": like.feature_names})
        dataset = dataset._with(inputs=block.values, schema=schema)
    if not reading.labelled or dataset.labels is None:
        return dataset
    return dataset.with_labels(_matched(dataset.labels, reading))


def _check_kind(kind: str, reading: Reading) -> None:
    if kind not in reading.kinds:
        words = {"table": "features", "text": "texts", "images": "images"}
        wanted = " or ".join(words[x] for x in reading.kinds)
        cause = f"this model was fitted to {wanted}, so X" if reading.like else "X"
        raise TypeError(f"{cause} must be {wanted}, got {words[kind]}")


def _of_inputs(X: Any, reading: Reading, names: Sequence[str] | None = None) -> Dataset:
    if isinstance(X, str):
        raise TypeError("X must be a list of texts or images, got one str; pass [text]")
    like, field = reading.like, _name_of(X)
    X = canonical(X)
    if not (isinstance(X, Sequence) or sparse.issparse(X)):
        X = np.asarray(X)
    if reading.only_images:
        kind, X = "images", [Path(x) if isinstance(x, str) else x for x in X]
    elif (texts := _texts(X, reading.kinds == ("text",))) is not None:
        kind, X = "text", texts
    else:
        kind, X = "table", X if sparse.issparse(X) else np.asarray(X)
        if not X.ndim:
            raise ValueError(f"X must have a row for each sample, got the scalar {X!r}")
    _check_kind(kind, reading)
    if like is None:
        width = X.shape[1] if kind == "table" and X.ndim == 2 else 0
        like = Schema.model_validate({
            "kind": kind, "feature_names": column_names("X", names, width),
            "named_features": names is not None, "text_field": field if kind == "text" else None,
        })  # fmt: skip
    return make_dataset(X, None, like, notes=reading.notes)


def _name_of(column: Any) -> str | None:
    return name if isinstance(name := getattr(column, "name", None), str) else None


def _is_missing(value: Any) -> bool:
    return (
        value is None
        or type(value).__name__ == "NAType"
        or (isinstance(value, float) and value != value)
    )


def _texts(X: Any, expected: bool) -> list[str] | None:
    """A vector or one column of strings, in which a missing one is empty. None for all else."""
    if sparse.issparse(X) or getattr(X, "ndim", 1) not in (1, 2):
        return None
    if isinstance(X, np.ndarray):
        if X.shape[1:] not in ((), (1,)) or (
            X.dtype.kind not in "OUT" and not (expected and X.ndim == 1)
        ):
            return None
        X = X.ravel().tolist()
    if not any(isinstance(row, str) for row in X) and not (expected and all(map(_is_missing, X))):
        return None
    for number, row in enumerate(X):
        if not isinstance(row, str) and not _is_missing(row):
            raise TypeError(f"X holds texts, so row {number} must be a str, got {row!r:.60}")
    return [row if isinstance(row, str) else "" for row in X]


def _of_frame(X: Any, titles: list[str], reading: Reading) -> Dataset:
    if len(set(titles)) < len(titles):
        raise ValueError(f"X must not have two columns of one name, got {some(titles)}")
    if not is_instance(X, "pandas", "DataFrame"):
        table = X.with_format("arrow")[:] if hasattr(X, "with_format") else X
        table = table.to_arrow() if hasattr(table, "to_arrow") else table
        return build(frame_of_arrow(reading.path, table, "record"), reading)
    like, keys = reading.like, set(map(name_key, titles))
    is_numeric = all(dtype.kind in "biufc" for dtype in X.dtypes)
    if len(titles) == 1 and "text" in reading.kinds and (like or _texts(X.to_numpy(), False)):
        return _of_inputs(X.iloc[:, 0], reading)
    is_named = any(isinstance(title, str) for title in X.columns)
    if like and like.kind == "table" and is_numeric:
        wanted = like.feature_names
        places = find_names(wanted, titles) if len(wanted) == len(titles) else [None]
        if None not in places:
            return _of_inputs(
                _numbers(X if places == sorted(places) else X.iloc[:, places]), reading
            )  # type: ignore[type-var]
        if not is_named or (are_numbers(wanted) and not like.named_features):
            return _of_inputs(_numbers(X), reading)
    elif is_numeric and not like and reading.labels is None:
        if keys.isdisjoint(ID_TITLES + LABEL_TITLES * bool(reading.labelled)):
            dataset = _of_inputs(_numbers(X), reading, titles)
            return dataset._with(
                schema=dataset.schema.model_copy(update={"named_features": is_named})
            )
    columns = [
        x for at, title in enumerate(titles) for x in flattened(_column(title, X.iloc[:, at]))
    ]
    return build(Frame(reading.path, range(len(X)), columns, "record"), reading)


def _numbers(frame: Any) -> Any:
    """A DataFrame of numbers as a matrix, which shares its memory if it has one dtype."""
    if (
        all(isinstance(dtype, np.dtype) for dtype in frame.dtypes)
        and len({x.kind == "b" for x in frame.dtypes}) < 2
    ):
        return frame.to_numpy()
    if hasattr(frame, "sparse") and all(dtype.fill_value == 0 for dtype in frame.dtypes):
        return frame.sparse.to_coo().tocsr()
    return frame.to_numpy(np.float64, na_value=np.nan)


def _column(title: str, series: Any) -> Column:
    """pandas reads a blank cell as NaN, so among strings a missing value is a blank."""
    if isinstance(series.dtype, np.dtype) and series.dtype.kind in "biuf":
        return Column(title, series.to_numpy())
    return Column(title, _cells(series.tolist()))


def _cells(values: Any) -> list[Any]:
    blank = "" if any(isinstance(x, str) for x in values) else None
    return [
        blank if _is_missing(x) else x.tolist() if isinstance(x, np.ndarray) else x for x in values
    ]


def _with_target(dataset: Dataset, y: Any, known: Any, names: Any, reading: Reading) -> Dataset:
    from sklearn.utils import check_array

    like, field, titles = reading.like, _name_of(y), _titles(y)
    if isinstance(y, LabelMatrix):
        y, known, titles = y.positives, y.known if known is None else known, y.names  # type: ignore[assignment]
    is_frame = is_instance(y, "pandas", "DataFrame")
    y = _numbers(y) if is_frame and all(x.kind in "biuf" for x in y.dtypes) else canonical(y)
    if np.ma.isMaskedArray(y):
        y = np.ma.filled(y.astype(np.float32), np.nan)
    y = y if isinstance(y, Sequence) or sparse.issparse(y) else np.asarray(y)
    classes, dtype = None, np.dtype(np.int32)
    if (cells := _label_cells(y, like)) is not None:
        if names is not None:
            reading.classes, reading.new_labels = list(map(str, names)), "leave out"
        frame = Frame(reading.path, range(len(cells)), [Column("labels", cells)], "row")
        roles = Roles(reading.kinds[0], [], frame.columns)
        reading.labelled, reading.keeps_rows = True, False
        found = read_labels(frame, roles, reading, np.arange(len(cells)))
        labels = under_wanted_names(found, dataset.ids, reading).hiding(found.not_given)
        labels = labels if known is None else _masked(labels, known, reading)
    elif len(shape := y.shape if sparse.issparse(y) else (y := np.asarray(y)).shape) == 1 or (
        shape[1:] == (1,) and not sparse.issparse(y) and (y.dtype.kind in "OSU" or (y > 1).any())
    ):
        if known is not None:
            raise ValueError("known needs Y as a matrix [rows, labels], got one class per row")
        y = check_array(y, ensure_2d=False, dtype=None, input_name="y").ravel()
        (labels, classes), dtype = _one_hot(y, names, like), y.dtype
    else:
        y = check_array(y, accept_sparse="csr", ensure_all_finite="allow-nan", input_name="Y")
        own = column_names("label_names", titles if names is None else names, y.shape[1])
        labels = unchecked_labels(
            y, own, _known(known, y.shape, titles or reading.label_names or own)
        )
        if (wrong := labels.positives.data[labels.positives.data != 1]).size:
            raise ValueError(
                f"Unknown label type: Y must hold 0, 1, or NaN for an unknown label, "
                f"got {wrong[0]:g}"
            )
        is_named = (
            names is not None
            or (titles is not None and not are_numbers(own))
            or own == reading.label_names
        )
        if titles is not None and like and set(own) == set(like.label_names):
            is_named = True
        if like and not is_named and y.shape[1] != len(like.label_names):
            raise ValueError(
                f"Y must have the model's {len(like.label_names)} labels, got {y.shape[1]}"
            )
        labels = (
            _matched(labels if is_named else replace(labels, names=None), reading)
            if like
            else labels
        )
        dtype = y.dtype
    if labels.shape[0] != len(dataset):
        raise ValueError(f"Y must have X's {len(dataset)} rows, got {labels.shape[0]}")
    dataset = dataset.with_labels(labels)
    plain = None if classes is None else list(map(_plain, classes.tolist()))
    schema = dataset.schema.model_copy(
        update={} if like else {"classes": plain, "label_field": field}
    )
    return dataset._with(
        schema=schema,
        classes=classes,
        label_dtype=dtype,
        _sparse_labels=not isinstance(y, np.ndarray),
    )


def _plain(value: Any) -> bool | int | float | str:
    return value if isinstance(value, bool | int | float | str) else str(value)


def _label_cells(y: Any, like: Schema | None) -> list[Any] | None:
    """Each row's cell, if the rows list their labels. Nested lists that could be a matrix are one.

    So is a single column of names, which is one class per row, unless the model predicts sets.
    """
    expects_sets = like is not None and like.classes is None
    if not isinstance(y, Sequence) and (
        sparse.issparse(y) or y.dtype.kind not in "OUT" or not y.ndim
    ):
        return None
    if not len(y):
        return None
    if getattr(y, "ndim", 1) > 1:  # one column may hold cells, and several hold names
        if y.shape[1] > 1:
            return (
                y.tolist() if all(isinstance(x, str) and not x.isdecimal() for x in y[0]) else None
            )
        y = y[:, 0]
    rows = [row for row in y if isinstance(row, _COLLECTIONS) and getattr(row, "ndim", 1)]
    if not rows:
        cells = _cells(list(y))
        if any(isinstance(cell, dict) for cell in cells):
            return cells
        is_text = all(isinstance(cell, str) for cell in cells) and (expects_sets or like is None)
        return (
            list(map(str, cells))
            if is_text and (expects_sets or looks_like_lists(set(cells)))
            else None
        )
    for number, row in enumerate(y):
        if not isinstance(row, _COLLECTIONS):
            raise ValueError(
                f"row {number} of Y must be a list of labels, or [] for none, got {row!r:.60}"
            )
    lengths = set(map(len, rows))
    if (
        isinstance(y, np.ndarray)
        or len(lengths) > 1
        or any(type(x) not in (list, tuple, np.ndarray) for x in rows)
    ):
        return rows
    is_names = lengths == {0} or (isinstance(rows[0][0], str) and (expects_sets or lengths != {1}))
    return rows if is_names else None


def _one_hot(y: np.ndarray, names: Any, like: Schema | None) -> tuple[LabelMatrix, np.ndarray]:
    from sklearn.utils.multiclass import check_classification_targets

    check_classification_targets(y)
    classes, columns = np.unique(y, return_inverse=True)
    positives = compressed(
        sparse.coo_array((np.ones(len(y), np.float32), (np.arange(len(y)), columns)))
    )
    own = column_names("label_names", classes if names is None or like else names, len(classes))
    labels = LabelMatrix(positives, Known.everything(positives.shape), own, True)
    if like and like.classes:
        places = {_plain(value): place for place, value in enumerate(classes.tolist())}
        return labels.placed(list(map(places.get, like.classes)), like.label_names), classes
    return labels.aligned(like.label_names) if like else labels, classes


def _matched(labels: LabelMatrix, reading: Reading) -> LabelMatrix:
    """In training's columns: by name or, where either side has mere numbers, by position."""
    wanted, own = reading.label_names, labels.names
    if own is None or not wanted or own == wanted:
        return labels.aligned(wanted or own or ())
    if are_numbers(own) and not any(name.isdecimal() for name in wanted):
        columns = {int(name): column for column, name in enumerate(own)}
        return labels.placed(list(map(columns.get, range(len(wanted)))), wanted)
    if any(place is not None for place in find_names(wanted, own)) or labels.from_lists:
        return labels.aligned(wanted)
    if are_numbers(wanted) and len(own) == len(wanted):
        return replace(labels, names=wanted)
    raise ValueError(
        f"Y has none of the model's labels, which are {some(wanted)}; it has {some(own)}"
    )


def _masked(labels: LabelMatrix, known: Any, reading: Reading) -> LabelMatrix:
    """`known` covers the labels that were known beforehand, and any new one stays as it is."""
    names = reading.label_names or labels.names or ()
    mask = _known(known, (labels.shape[0], len(names)), names)
    listed = sparse.csr_array(mask.listed if mask.lists_unknown else ~mask.toarray(), copy=True)
    listed.resize(labels.shape)
    mask = labels.known.without(listed)
    return replace(labels, positives=mask.keep(labels.positives), known=mask)


def _known(known: Any, shape: tuple[int, int], names: Sequence[str]) -> Known:
    if known is None:
        return Known.everything(shape)
    titles, known = _titles(known), canonical(known)
    known = known if sparse.issparse(known) or isinstance(known, Known) else np.asarray(known)
    if known.shape != shape:
        raise ValueError(f"known must have Y's shape {shape}, got {known.shape}")
    if titles is not None and are_numbers(titles) == are_numbers(names):
        if None in (places := find_names(names, titles)):
            raise ValueError(f"known must have Y's columns {some(names)}, got {some(titles)}")
        known = known[:, places]
    if isinstance(known, Known):
        return known
    values = sparse.csr_array(known).data if sparse.issparse(known) else known
    if values.dtype != bool and not ((values == 0) | (values == 1)).all():
        raise ValueError("known must hold only true and false")
    return Known.of(known)
