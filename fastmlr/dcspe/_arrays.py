"""Users' arrays as the trainer holds them."""

import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy import sparse
from sklearn.utils import check_array
from sklearn.utils.multiclass import check_classification_targets

from fastmlr.labels import Known, LabelMatrix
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
    labels: LabelMatrix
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
    positives, mask = compressed(y), read_known(known, y.shape)
    if (missing := np.isnan(positives.data)).any():
        entries = missing, positives.indices, positives.indptr
        mask = mask.without(sparse.csr_array(entries, y.shape))
        positives.data[missing] = 0
        positives.eliminate_zeros()
    positives = mask.keep(positives)
    if (wrong := positives.data[positives.data != 1]).size:
        raise ValueError(
            f"Unknown label type: Y must hold 0, 1, or NaN for an unknown label, got {wrong[0]:g}"
        )
    if training and not mask.all() and not 0 < positives.nnz < mask.count():
        lacking = "negative" if positives.nnz else "positive"
        raise ValueError(f"Y must have known positives and known negatives, got no {lacking}")
    return Targets(LabelMatrix(positives, mask), None, y.dtype)


def read_known(known: Any, shape: tuple[int, int]) -> Known:
    if known is None:
        return Known.everything(shape)
    known = canonical(known)
    known = known if sparse.issparse(known) or isinstance(known, Known) else np.asarray(known)
    if known.shape != shape:
        raise ValueError(f"known must have Y's shape {shape}, got {known.shape}")
    if isinstance(known, Known):
        return known
    values = sparse.csr_array(known).data if sparse.issparse(known) else known
    if values.dtype != bool and not ((values == 0) | (values == 1)).all():
        raise ValueError("known must hold only true and false")
    return Known.of(known)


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
    return Targets(LabelMatrix.complete(compressed(sparse.coo_array(entries))), classes, y.dtype)
