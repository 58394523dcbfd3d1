"""NumPy's .npz and MATLAB's .mat: named arrays, of which one holds features and one labels."""

import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse
from scipy.io import loadmat

from fastmlr.data._tabular.label_choice import Finder, Labels
from fastmlr.data._tabular.numbered import numbered
from fastmlr.data._tabular.table import (
    MAX_COLUMNS,
    Matrix,
    Names,
    Table,
    assemble,
    dense,
    place_columns,
    stored,
)
from fastmlr.data._text.files import plain_name, read_bytes
from fastmlr.data._text.messages import some, warn_left_out
from fastmlr.labels import Known

_FEATURE_WORDS = {"x", "data", "features", "feature"}
_LABEL_WORDS = {"y", "target", "targets", "labels", "label"}
_CSR_PARTS = "data", "indices", "indptr", "shape"


def read(path: Path, labels: Labels | None, like: Names | None) -> Table:
    arrays = _load(path)
    x_key, y_key = _choose(path, arrays, labels, like is not None)
    x = _matrix(path, x_key, arrays[x_key])
    rows = x.shape[0]
    if y_key is None:
        y = sparse.csr_array((rows, 0), dtype=np.float32)
    else:
        y = _by_rows(path, y_key, arrays[y_key], rows)
    listed = None  # the mask, where it and the labels can both stay sparse
    if "known" in arrays and y_key is not None:
        known = _by_rows(path, "known", arrays["known"], rows)
        if known.shape != y.shape or not np.isin(stored(known), (0, 1)).all():
            raise ValueError(f"{path}: 'known' must hold 0 and 1, in the shape of {y_key!r}")
        if sparse.issparse(y) and np.isfinite(y.data).all():
            y, listed = sparse.csr_array(y.multiply(known)), known
        elif not (known := dense(known)).all():
            y = np.where(known, dense(y), np.nan)
    if max(x.shape[1], y.shape[1]) > MAX_COLUMNS:
        raise ValueError(f"{path} has over {MAX_COLUMNS:,} features or labels")
    features = _names(path, arrays, "feature_names", x.shape[1])
    names = _names(path, arrays, "label_names", y.shape[1]) if y_key is not None else []
    present: Any = True
    if like is not None:
        x, found, _ = _aligned(path, "features", x, features, like.feature_names)
        if not found.all():
            missing = [like.feature_names[column] for column in np.flatnonzero(~found).tolist()]
            raise ValueError(f"{path} lacks features of the training data: {some(missing)}")
        y, present, places = _aligned(path, "labels", y, names, like.label_names)
        if listed is not None:
            listed = place_columns(listed, places, y.shape[1])
        columns = like.feature_names, like.label_names
    else:
        columns = features or numbered(x.shape[1]), names or numbered(y.shape[1])
    mask = None if listed is None else Known.of(listed)
    return assemble(x, y, *columns, lambda row: f"{path}, row {row + 1}", present, mask)


def _load(path: Path) -> dict[str, Any]:
    content = read_bytes(path)
    is_mat = plain_name(path).suffix.lower() == ".mat"
    if not is_mat and not content.startswith(b"PK"):
        raise ValueError(f"{path} is not an archive of arrays, as numpy.savez writes")
    try:
        if is_mat:
            arrays = loadmat(io.BytesIO(content))
            return {key: x for key, x in arrays.items() if not key.startswith("__")}
        with np.load(io.BytesIO(content), allow_pickle=False) as archive:
            if {"format", "shape", "data"} <= set(archive):
                return {"X": sparse.load_npz(io.BytesIO(content))}
            arrays = dict(archive)
        for key in [key.removesuffix("_indptr") for key in arrays if key.endswith("_indptr")]:
            *parts, shape = (arrays.pop(f"{key}_{part}") for part in _CSR_PARTS)
            arrays[key] = sparse.csr_array(tuple(parts), tuple(shape))
        return arrays
    except Exception as error:  # these libraries raise every kind of error for a damaged file
        cause = f"{type(error).__name__}: {error}"
        if "allow_pickle" in cause:
            cause = (
                "it holds Python objects, which are never unpickled. Save names as arrays of str, "
                "and a CSR matrix X as X_data, X_indices, X_indptr and X_shape"
            )
        elif "v7.3" in cause:
            cause = "it is in MATLAB's format 7.3; save it with -v7"
        raise ValueError(f"{path} cannot be read: {cause}") from error


def _choose(
    path: Path, arrays: dict[str, Any], labels: Labels | None, labels_optional: bool
) -> tuple[str, str | None]:
    """By name: X_train goes with Y_train, and train_data with train_target."""
    words = {
        key: set(re.findall(r"[a-z]+|\d+", re.sub("^([XY])", r"\1_", key).lower()))
        for key, array in arrays.items()
        if getattr(array, "ndim", 0) and array.dtype.kind in "biuf" and key != "known"
    }
    if labels is None:
        y_keys = [key for key in words if words[key] & _LABEL_WORDS]
        y_keys = [key for key in y_keys if words[key] <= _LABEL_WORDS] or y_keys
    else:
        y_keys = [key for key in words if key == labels or [key] == labels]
    if len(y_keys) > 1 or not (y_keys or labels_optional):
        raise ValueError(
            f"{path}: cannot tell which array holds the labels. Name it Y, or give labels as one "
            f"of these names: {some(list(words))}"
        )
    y_key = y_keys[0] if y_keys else None
    rest = words[y_key] - _LABEL_WORDS if y_key is not None else set()
    x_keys = [key for key in words if key != y_key and not words[key] & _LABEL_WORDS]
    x_keys = [key for key in x_keys if words[key] & _FEATURE_WORDS] or x_keys
    x_keys = [key for key in x_keys if words[key] - _FEATURE_WORDS == rest] or x_keys
    if len(x_keys) != 1:
        raise ValueError(
            f"{path}: cannot tell which array holds the features; name it X. "
            f"The numeric arrays are {some(list(words))}"
        )
    used = (x_keys[0], y_key, "known", "feature_names", "label_names")
    warn_left_out(path, "arrays", [key for key in arrays if key not in used])
    return x_keys[0], y_key


def _matrix(path: Path, key: str, array: Any) -> Matrix:
    if getattr(array, "ndim", 0) != 2 or 0 in array.shape or array.dtype.kind not in "biuf":
        raise ValueError(
            f"{path}: {key!r} must be a matrix of numbers, got shape {np.shape(array)}"
        )
    if not sparse.issparse(array):
        return np.ascontiguousarray(array, array.dtype.newbyteorder("="))
    if max(array.shape) > 20 * MAX_COLUMNS:
        raise ValueError(
            f"{path}: {key!r} claims the shape {array.shape}, which is past the limits"
        )
    try:
        if hasattr(array, "check_format"):
            array.check_format()  # a wrong index would be followed out of bounds
            if (np.diff(array.indptr) < 0).any():
                raise ValueError("indptr must not decrease")
        matrix = sparse.csr_array(array.astype(np.promote_types(array.dtype, np.float32)))
    except ValueError as error:
        raise ValueError(f"{path}: {key!r} is a damaged sparse matrix: {error}") from error
    matrix.sum_duplicates()
    return matrix


def _by_rows(path: Path, key: str, array: Any, rows: int) -> Matrix:
    """MATLAB's multi-label files usually hold [labels, rows]."""
    matrix = _matrix(path, key, array)
    if rows not in matrix.shape:
        raise ValueError(
            f"{path}: {key!r} must have the {rows} rows of the features, got shape {matrix.shape}"
        )
    return matrix if matrix.shape[0] == rows else _matrix(path, key, matrix.T)


def _names(path: Path, arrays: dict[str, Any], key: str, count: int) -> list[str] | None:
    if key not in arrays:
        return None
    cells = [np.ravel(cell) for cell in np.ravel(arrays[key])]  # MATLAB nests the cells
    texts = [cell.item() for cell in cells if cell.size == 1]
    names = [
        (x.decode(errors="replace") if isinstance(x, bytes) else str(x)).strip() for x in texts
    ]
    if not len(set(names)) == len(cells) == count:
        raise ValueError(f"{path}: {key!r} must hold {count} distinct names, got {some(names)}")
    return names


def _aligned(
    path: Path, kind: str, matrix: Matrix, names: list[str] | None, wanted: Sequence[str]
) -> tuple[Matrix, np.ndarray, np.ndarray]:
    """The wanted columns, by name or else by position; which the file has; and where each went."""
    width, found = matrix.shape[1], np.ones(len(wanted), bool)
    places = np.full(width, -1)
    if names is not None:
        for place, column in enumerate(Finder(names).each(wanted)):
            found[place] = column is not None
            if column is not None:
                places[column] = place
    elif width == len(wanted) or (sparse.issparse(matrix) and all(map(str.isdecimal, wanted))):
        places[: len(wanted)] = np.arange(min(width, len(wanted)))
    else:
        raise ValueError(f"{path} must have the training data's {len(wanted)} {kind}, got {width}")
    unseen = [names[column] if names else str(column) for column in np.flatnonzero(places < 0)]
    warn_left_out(path, f"{kind} that the training data lacks", unseen)
    return place_columns(matrix, places, len(wanted)), found, places
