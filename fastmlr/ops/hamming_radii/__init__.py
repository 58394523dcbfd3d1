import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from fastmlr._core import checks
from fastmlr.ops._runtime import routing
from fastmlr.ops._runtime.routing import Backend
from fastmlr.ops.hamming_radii import reference


def hamming_radii(sets: sparse.csr_array, k: int, *, backend: Backend = "auto") -> Tensor:
    """In how many labels each label set differs from its k-th nearest other: DCSPE's radii.

    Args:
        sets: [n, labels], non-zero where a set has a label.
        k: From 1 to n − 1.
        backend: "auto", "cpu" or "reference".

    Returns:
        int32 [n], on the CPU.
    """
    n, labels = sets.shape
    k = checks.integer("k", k, 1, n - 1)
    rows, columns = sets.nonzero()
    words = np.zeros(((labels + 63) // 64, n), np.int64)  # word-major, as the kernel streams it
    np.bitwise_or.at(words, (columns // 64, rows), np.int64(1) << (columns % 64).astype(np.int64))
    bits = torch.from_numpy(words)
    chosen = routing.choose(backend, None, "sets", bits)
    if chosen == "reference":
        return reference.hamming_radii(sets, k)
    return routing.launchers(__name__, chosen).hamming_radii(bits, k)
