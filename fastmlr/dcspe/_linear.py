"""One linear SVM for each label. Where single words decide, or a label has few rows, a weight of
its own for each word does what a hidden layer that all labels share cannot.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from fastmlr.dcspe._arrays import Matrix
from fastmlr.dcspe._batches import affine, in_whole_tiles
from fastmlr.dcspe._scaling import ROW_LENGTH
from fastmlr.labels import LabelMatrix
from fastmlr.ops._runtime.cpu import module

_COST = 1.0  # C, for rows of unit length
_ALL_WEIGHTS, _FEWEST_EACH = 2**24, 256  # the labels share the first number, down to the second
_LABELS_A_CALL = 1024


class _Effort(NamedTuple):
    """For rows of unit length. csrc/cpu/ops/linear_svm/plan.h explains each."""

    rounds: tuple[int, int]  # from the start, and when carrying on
    revisits: int
    intercept: float
    tolerance: float
    least: float


_THOROUGH = _Effort((4, 2), revisits=6, intercept=0.5, tolerance=0.03, least=0.02)
_QUICK = _Effort((2, 1), revisits=1, intercept=0.3, tolerance=0.15, least=0.05)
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


def fit_linear(
    x: Matrix,
    labels: LabelMatrix,
    weights: np.ndarray | None,
    groups: Sequence[np.ndarray],
    seed: int,
) -> list[LinearModel]:
    """A model of the first group of rows, one of the first two groups, and so on.

    Each carries on from the one before, which costs far less than starting again.
    """
    random = np.random.default_rng([seed, 2])
    order = np.concatenate([random.permutation(rows) for rows in groups])
    ends = torch.tensor([len(rows) for rows in groups]).cumsum(0)
    x, (features, n_labels) = x[order], (x.shape[1], labels.shape[1])
    rows = (*_lists(x), x.data) if sparse.issparse(x) else (None, None, x)
    values = torch.from_numpy(rows[2]).div_(ROW_LENGTH)
    costs = _COST * (torch.ones(len(order)) if weights is None else torch.tensor(weights[order]))
    by_label = [part[order].T.tocsr() for part in (labels.positives, labels.known.listed)]
    most = min(features, max(_ALL_WEIGHTS // n_labels, _FEWEST_EACH))
    effort = _THOROUGH if values.numel() * n_labels <= _MOST_THOROUGH else _QUICK
    rounds = torch.tensor([effort.rounds[number > 0] for number in range(len(groups))])

    parts: list[list[tuple[sparse.csr_array, np.ndarray]]] = [[] for _ in groups]
    for first in range(0, n_labels, _LABELS_A_CALL):
        positives, listed = (_lists(part[first : first + _LABELS_A_CALL]) for part in by_label)
        results = module.linear_svm(
            *rows[:2], values, features, costs, *positives, *listed,
            labels.known.lists_unknown, ends, effort.intercept, effort.tolerance, rounds,
            effort.revisits, effort.least, most,
        )  # fmt: skip
        for found, *arrays in zip(parts, *(part.numpy() for part in results), strict=True):
            counts, biases, kept, slopes = arrays
            filled = np.arange(most) < counts[:, None]
            offsets = np.insert(counts.cumsum(dtype=np.int32), 0, 0)
            entries = slopes[filled] / np.float32(ROW_LENGTH), kept[filled], offsets
            found.append((sparse.csr_array(entries, (len(counts), features)), biases))
    return [
        LinearModel(sparse.vstack(matrices, format="csr").T.tocsr(), np.concatenate(biases))
        for matrices, biases in (zip(*found, strict=True) for found in parts)
    ]


def _lists(matrix: sparse.csr_array) -> tuple[Tensor, Tensor]:
    return torch.from_numpy(matrix.indptr).long(), torch.from_numpy(matrix.indices).int()
