from torch import Tensor

from fastmlr.ops._runtime.cuda import launch
from fastmlr.ops._runtime.native import address, matrix
from fastmlr.ops.smacof_stress import allocate


def smacof_stress(
    z: Tensor, dissimilarity: Tensor, weights: Tensor | None, with_gradient: bool
) -> tuple[Tensor, Tensor]:
    results = allocate(z, with_gradient)
    launch("stress", z, *map(matrix, (z, dissimilarity, weights)), *map(address, results))
    return results
