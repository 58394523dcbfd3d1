"""The objective as it is written, minimised by SciPy in float64."""

import numpy as np
import torch
from scipy import optimize, sparse
from torch import Tensor

from fastmlr.labels import Known
from fastmlr.ops.linear_svm.solution import Effort, Solution

_ENTRIES = 2**18  # of the weights or the margins of the labels that are solved together


def linear_svm(
    x: Tensor | sparse.csr_array, positives: sparse.csr_array, costs: Tensor, known: Known,
    ends: list[int], intercept: float, effort: Effort,
) -> Solution:  # fmt: skip
    features = sparse.csr_array(x.double().numpy() if isinstance(x, Tensor) else x, dtype=float)
    features = sparse.hstack([features, np.full((x.shape[0], 1), intercept)], "csr")
    step, biases, weights = max(1, _ENTRIES // max(features.shape)), [], []
    for end in ends:
        parts = []
        for first in range(0, positives.shape[1], step):
            block = slice(end), slice(first, first + step)
            signs = np.where(positives[block].toarray(), 1, -1)
            own_costs = costs.double().numpy()[:end, None] * known[block].toarray()
            w = _minimise(features[:end], signs, own_costs, effort.tolerance)
            biases.append(torch.tensor(w[-1] * intercept - 1, dtype=torch.float32))
            ranks = (-abs(w[:-1])).argsort(axis=0).argsort(axis=0)
            kept = (abs(w[:-1]) > effort.least) & (ranks < effort.most)
            parts.append(sparse.csr_array(w[:-1] * kept, dtype=np.float32))
        weights.append(sparse.hstack(parts, "csr"))
    return Solution(torch.cat(biases).view(len(ends), -1), weights)


def _minimise(
    x: sparse.csr_array, signs: np.ndarray, costs: np.ndarray, tolerance: float
) -> np.ndarray:
    shape = x.shape[1], signs.shape[1]

    def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        gaps = np.maximum(1 - signs * (x @ flat.reshape(shape) - 1), 0)
        value = (flat**2).sum() / 2 + (costs * gaps**2).sum()
        return value, flat - 2 * (x.T @ (costs * gaps * signs)).ravel()

    start, options = np.zeros(shape).ravel(), {"ftol": 0, "gtol": tolerance / 10}
    found = optimize.minimize(objective, start, jac=True, method="L-BFGS-B", options=options)
    return found.x.reshape(shape)
