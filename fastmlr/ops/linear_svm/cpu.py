import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from fastmlr.labels import Known
from fastmlr.ops._runtime.cpu import module
from fastmlr.ops.linear_svm.solution import Effort, Solution

_LABELS_A_CALL = 1024  # the kernel's results have room for each one's `most` weights


def linear_svm(
    x: Tensor | sparse.csr_array, positives: sparse.csr_array, costs: Tensor, known: Known,
    ends: list[int], intercept: float, effort: Effort,
) -> Solution:  # fmt: skip
    rows = (*_lists(x), torch.from_numpy(x.data)) if sparse.issparse(x) else (None, None, x)
    by_label = [part.T.tocsr() for part in (positives, known.listed)]
    features, most = x.shape[1], min(effort.most, x.shape[1])
    rounds = torch.tensor([effort.rounds[stage > 0] for stage in range(len(ends))])

    biases, stages = [], list[list[sparse.csr_array]]([] for _ in ends)
    for first in range(0, positives.shape[1], _LABELS_A_CALL):
        own, listed = (_lists(part[first : first + _LABELS_A_CALL]) for part in by_label)
        counts, some_biases, kept, weights = module.linear_svm(
            *rows, features, costs, *own, *listed, known.lists_unknown, torch.tensor(ends),
            intercept, effort.tolerance, rounds, effort.revisits, effort.least, most,
        )  # fmt: skip
        biases.append(some_biases)
        for stage, count in enumerate(counts.numpy()):
            filled = np.arange(most) < count[:, None]
            offsets = np.insert(count.cumsum(dtype=np.int32), 0, 0)
            entries = weights.numpy()[stage][filled], kept.numpy()[stage][filled], offsets
            stages[stage].append(sparse.csr_array(entries, (len(count), features)))
    return Solution(torch.cat(biases, 1), [sparse.vstack(x, "csr").T.tocsr() for x in stages])


def _lists(matrix: sparse.csr_array) -> tuple[Tensor, Tensor]:
    return torch.from_numpy(matrix.indptr).long(), torch.from_numpy(matrix.indices).int()
