import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from fastmlr._core import checks
from fastmlr.backends import cpu


def hamming_radii(sets: sparse.csr_array, k: int) -> Tensor:
    """int32 [n]: in how many labels each row of `sets` differs from its k-th nearest other row."""
    n, labels = sets.shape
    k = checks.integer("k", k, 1, n - 1)
    rows, columns = sets.nonzero()
    bits = np.zeros(((labels + 63) // 64, n), np.int64)  # word-major, as the kernel streams it
    np.bitwise_or.at(bits, (columns // 64, rows), np.int64(1) << (columns % 64).astype(np.int64))
    return cpu.radii(torch.from_numpy(bits), k)
