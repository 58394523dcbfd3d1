"""Users' arrays as the trainer holds them."""

import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy import sparse
from sklearn.utils import check_array
from sklearn.utils.multiclass import check_classification_targets

from fastmlr.metrics._arrays import as_vector

Matrix = Any  # np.ndarray or sparse.csr_array


def from_torch(array: Any) -> Any:
    """A tensor as a NumPy or SciPy array; anything else as it is."""
    if not isinstance(array, torch.Tensor):
        return array
    tensor = array.detach().cpu()
    if tensor.dtype in (torch.float16, torch.bfloat16):
        tensor = tensor.float()
    if tensor.layout == torch.strided:
        return tensor.numpy()
    tensor = tensor.to_sparse_coo().coalesce()
    return sparse.csr_array(
        (tensor.values().numpy(), tuple(tensor.indices().numpy())), tensor.shape
    )


def canonical(array: Any) -> Any:
    """`from_torch`, with a copy of a sparse matrix that SciPy would otherwise sort in place."""
    if sparse.issparse(array) and not getattr(array, "has_canonical_format", True):
        array = array.copy()
        array.sum_duplicates()
    return from_torch(array)


def read_weights(sample_weight: Any, rows: int) -> np.ndarray | None:
    """float64 [rows], or None where all rows weigh the same."""
    if sample_weight is None:
        return None
    if isinstance(sample_weight, numbers.Real):
        sample_weight = np.full(rows, sample_weight)
    weights = as_vector("sample_weight", sample_weight, rows)
    if not weights.any():
        raise ValueError("sample_weight must hold a non-zero number, but all weights are zero")
    return weights / weights.max() if weights.min() < weights.max() else None


def compressed(matrix: Matrix) -> sparse.csr_array:
    """A float32 copy with sorted indices, and neither repeated entries nor stored zeros."""
    if not sparse.issparse(matrix):
        rows, columns = matrix.nonzero()  # SciPy's own conversion refuses float16
        matrix = sparse.coo_array(
            (matrix[rows, columns].astype(np.float32), (rows, columns)), matrix.shape
        )
    result = sparse.csr_array(matrix, dtype=np.float32, copy=True)
    result.sum_duplicates()
    result.eliminate_zeros()
    return result


def binary_rows(name: str, array: Any) -> sparse.csr_array:
    rows = compressed(check_array(canonical(array), accept_sparse="csr", input_name=name))
    if (wrong := rows.data[rows.data != 1]).size:
        raise ValueError(f"{name} must hold only 0 and 1, got {wrong[0]:g}")
    return rows


@dataclass(frozen=True)
class Targets:
    # [rows, labels]. An unknown entry holds its label's share of positives, which lies strictly
    # between 0 and 1: that marks it, and in the label geometry it leans neither way.
    labels: sparse.csr_array
    classes: np.ndarray | None  # of a one-dimensional target, which `labels` holds one-hot
    dtype: np.dtype  # of predictions


def read_targets(y: Any, known: Any, training: bool = True) -> Targets:
    y = canonical(y)
    if np.ma.isMaskedArray(y):
        y = np.ma.filled(y.astype(np.float32), np.nan)
    shape = y.shape if hasattr(y, "shape") else np.asarray(y).shape
    if len(shape) == 1 or (shape[1:] == (1,) and _names_classes(y)):
        if known is not None:
            raise ValueError("known needs Y as a matrix [rows, labels], got one class per row")
        return _one_hot(y)
    y = check_array(y, accept_sparse="csr", ensure_all_finite="allow-nan", input_name="Y")
    labels = compressed(y)
    unknown = labels.copy()
    unknown.data = np.isnan(labels.data).astype(np.float32)
    if known is not None:
        unknown = unknown.maximum(_hidden(known, y.shape))
    unknown.eliminate_zeros()
    if unknown.nnz:
        labels.data[np.isnan(labels.data)] = 0
        labels = compressed(labels - labels.multiply(unknown))
    if (wrong := labels.data[labels.data != 1]).size:
        raise ValueError(
            f"Unknown label type: Y must hold 0, 1, or NaN for an unknown label, got {wrong[0]:g}"
        )
    if unknown.nnz:
        if training and not 0 < labels.nnz < y.shape[0] * y.shape[1] - unknown.nnz:
            lacking = "negative" if labels.nnz else "positive"
            raise ValueError(f"Y must have known positives and known negatives, got no {lacking}")
        shares = (labels.sum(axis=0) + 0.5) / (y.shape[0] - unknown.sum(axis=0) + 1)
        unknown.data = shares.clip(1e-6, 1 - 1e-6).astype(np.float32)[unknown.indices]
        labels = compressed(labels + unknown)
    return Targets(labels, None, y.dtype)


def split_known(labels: sparse.csr_array) -> tuple[sparse.csr_array, sparse.csr_array]:
    """0/1 matrices of the positive and of the unknown entries of `Targets.labels`."""
    parts = (labels.data == 1, labels.data != 1)
    positive, unknown = (
        compressed(sparse.csr_array((part, labels.indices, labels.indptr), labels.shape))
        for part in parts
    )
    return positive, unknown


def _hidden(known: Any, shape: tuple[int, int]) -> sparse.csr_array:
    known = from_torch(known)
    known = known.toarray() if sparse.issparse(known) else np.asarray(known)
    if known.shape != shape:
        raise ValueError(f"known must have Y's shape {shape}, got {known.shape}")
    if known.dtype != bool and not np.isin(known, (0, 1)).all():
        raise ValueError("known must hold only true and false")
    return sparse.csr_array(shape, dtype=np.float32) if known.all() else compressed(known == 0)


def _names_classes(column: Any) -> bool:
    """Whether a single column is a class per row, rather than one 0/1 label."""
    if sparse.issparse(column):
        return False
    values = np.asarray(column)
    return values.dtype.kind in "OSU" or bool((values > 1).any())


def _one_hot(y: Any) -> Targets:
    y = check_array(y, ensure_2d=False, dtype=None, input_name="y").ravel()
    check_classification_targets(y)
    classes, columns = np.unique(y, return_inverse=True)
    entries = np.ones(len(y), np.float32), (np.arange(len(y)), columns)
    return Targets(compressed(sparse.coo_array(entries)), classes, y.dtype)
