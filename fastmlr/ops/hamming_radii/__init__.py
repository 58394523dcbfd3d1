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
    if not sets.data.all():
        sets = sets.copy()
        sets.eliminate_zeros()
    offsets, members = (torch.from_numpy(x.astype(np.int64)) for x in (sets.indptr, sets.indices))
    chosen = routing.choose(backend, None, "sets", members)
    if chosen == "reference":
        return reference.hamming_radii(sets, k)
    return routing.launchers(__name__, chosen).hamming_radii(offsets, members, labels, k)
