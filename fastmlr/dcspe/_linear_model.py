"""One linear SVM for each label. Where single words decide, or a label has few rows, a weight of
its own for each word does what a hidden layer that all labels share cannot.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from fastmlr.data.matrices import compressed
from fastmlr.dcspe._batches import affine, in_whole_tiles
from fastmlr.dcspe._training import Task
from fastmlr.encoders.base import ROW_LENGTH, Matrix
from fastmlr.labels import LabelMatrix
from fastmlr.ops.linear_svm import linear_svm
from fastmlr.ops.linear_svm.solution import Effort

_COST = 1.0  # C, for rows of unit length
_ALL_WEIGHTS, _FEWEST_EACH = 2**24, 256  # the labels share the first number, down to the second
# For rows of unit length: the constant feature that carries the bias, and the effort.
_THOROUGH = 0.5, Effort((4, 2), revisits=6, tolerance=0.03, least=0.02)
_QUICK = 0.3, Effort((2, 1), revisits=1, tolerance=0.15, least=0.05)
_MOST_THOROUGH = 2**30  # stored features of all rows, times labels
_NAME_COST = 2.0  # a label's name is a row of its own, which counts as so many
# A text's cosine to the name is also added to the margin, less so the more rows the label has.
_NAME_MARGIN, _NAME_FADING = 2.0, 0.4


@dataclass(frozen=True)
class LinearModel:
    weights: Matrix  # float32 [features, labels]; CSR as it is fitted and saved
    biases: np.ndarray  # float32 [labels]

    def suited_to(self, x: Matrix) -> "LinearModel":
        """With weights that are dense if `x` is, as `margins` needs them."""
        return self if sparse.issparse(x) else LinearModel(self.weights.toarray(), self.biases)

    def margins(self, x: Matrix) -> Tensor:
        """[rows, labels], on the CPU."""
        biases = torch.from_numpy(self.biases)
        if not sparse.issparse(x):
            rows = cast(Tensor, in_whole_tiles(torch.from_numpy(x)))
            with torch.autocast("cpu", enabled=False):
                return affine(rows, torch.from_numpy(self.weights), biases)[: len(x)]
        return torch.from_numpy(product(x, self.weights)).add_(biases)


def product(x: Matrix, weights: sparse.csr_array) -> np.ndarray:
    if not sparse.issparse(x):
        return np.ascontiguousarray(x @ weights)
    if x.shape[0] == 1:  # SciPy's checks would be most of the time
        starts = weights.indptr[x.indices]
        counts = weights.indptr[x.indices + 1] - starts
        places = np.arange(counts.sum()) + (starts + counts - counts.cumsum()).repeat(counts)
        result = np.zeros(weights.shape[1], np.float32)
        np.add.at(result, weights.indices[places], weights.data[places] * x.data.repeat(counts))
        return result[None]
    # With the weights' type of index, or SciPy would convert all of theirs at each call.
    if x.indices.dtype != weights.indices.dtype:
        places = (part.astype(weights.indices.dtype) for part in (x.indices, x.indptr))
        x = sparse.csr_array((x.data, *places), x.shape)
    return (x @ weights).toarray()


def name_weights(names: Matrix, named: np.ndarray, positives: np.ndarray) -> sparse.csr_array:
    """What names add to margins, [features, labels]. `positives` counts each label's rows."""
    shares = _NAME_MARGIN * (1 + positives[named]) ** -_NAME_FADING / np.bincount(named)[named]
    marks = (shares / ROW_LENGTH**2).astype(np.float32), (np.arange(len(named)), named)
    return compressed(names.T @ sparse.csr_array(marks, (len(named), len(positives))))


def fit_linear(task: Task, groups: Sequence[np.ndarray]) -> list[LinearModel]:
    """A model of the first group of rows, one of the first two groups, and so on.

    Each carries on from the one before, which costs far less than starting again.
    """
    random = np.random.default_rng([task.seed, 2])
    ends, whole = np.cumsum([len(group) for group in groups]), task
    if task.named is not None:
        whole = _with_names_as_rows(task)
        groups = [np.append(groups[0], whole.rows[len(task.rows) :]), *groups[1:]]
    order = np.concatenate([random.permutation(group) for group in groups])
    rows = whole.subset(order)
    x, labels, (count, n_labels) = rows.x, rows.labels, rows.labels.shape
    values = torch.from_numpy(x.data if sparse.issparse(x) else x).div_(ROW_LENGTH)  # of a copy
    costs = _COST * (torch.ones(count) if rows.weights is None else torch.tensor(rows.weights))
    intercept, effort = _THOROUGH if values.numel() * n_labels <= _MOST_THOROUGH else _QUICK
    solution = linear_svm(
        x if sparse.issparse(x) else values, labels.positives, costs, known=labels.known,
        ends=np.cumsum([len(group) for group in groups]).tolist(), intercept=intercept,
        effort=effort._replace(most=max(_ALL_WEIGHTS // n_labels, _FEWEST_EACH)),
        backend=task.settings.backend,
    )  # fmt: skip
    models = []
    for end, weights, biases in zip(ends, solution.weights, solution.biases.numpy(), strict=True):
        weights.data /= ROW_LENGTH
        if task.named is not None:
            positives = task.labels.positives[order[order < len(task.rows)][:end]].sum(axis=0)
            weights = weights + name_weights(task.names, task.named, positives)
        models.append(LinearModel(weights, biases))
    return models


def _with_names_as_rows(task: Task) -> Task:
    assert task.named is not None
    marks = sparse.eye_array(task.labels.shape[1], dtype=np.float32, format="csr")[task.named]
    weights = np.ones(len(task.rows)) if task.weights is None else task.weights
    return replace(
        task,
        x=sparse.vstack([task.x, task.names], format="csr"),
        labels=task.labels.followed_by(LabelMatrix.complete(marks)),
        weights=np.append(weights, np.full(len(task.named), _NAME_COST)),
    )
