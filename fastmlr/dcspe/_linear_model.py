"""One linear SVM for each label. Where single words decide, or a label has few rows, a weight of
its own for each word does what a hidden layer that all labels share cannot.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from fastmlr.dcspe._batches import affine, in_whole_tiles
from fastmlr.dcspe._training import Task
from fastmlr.encoders.base import ROW_LENGTH, Matrix
from fastmlr.ops.linear_svm import linear_svm
from fastmlr.ops.linear_svm.solution import Effort

_COST = 1.0  # C, for rows of unit length
_ALL_WEIGHTS, _FEWEST_EACH = 2**24, 256  # the labels share the first number, down to the second
# For rows of unit length: the constant feature that carries the bias, and the effort.
_THOROUGH = 0.5, Effort((4, 2), revisits=6, tolerance=0.03, least=0.02)
_QUICK = 0.3, Effort((2, 1), revisits=1, tolerance=0.15, least=0.05)
_MOST_THOROUGH = 2**30  # stored features of all rows, times labels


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
        # With the weights' type of index, or SciPy would convert all of theirs at each call.
        places = (part.astype(self.weights.indices.dtype) for part in (x.indices, x.indptr))
        x = sparse.csr_array((x.data, *places), x.shape)
        return torch.from_numpy((x @ self.weights).toarray()).add_(biases)


def fit_linear(task: Task, groups: Sequence[np.ndarray]) -> list[LinearModel]:
    """A model of the first group of rows, one of the first two groups, and so on.

    Each carries on from the one before, which costs far less than starting again.
    """
    random = np.random.default_rng([task.seed, 2])
    rows = task.subset(np.concatenate([random.permutation(group) for group in groups]))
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
    for weights in solution.weights:
        weights.data /= ROW_LENGTH
    return list(map(LinearModel, solution.weights, solution.biases.numpy()))
