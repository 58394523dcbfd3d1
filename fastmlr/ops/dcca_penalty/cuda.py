from torch import Tensor

from fastmlr.ops._runtime.cuda import launch
from fastmlr.ops._runtime.native import address, matrix
from fastmlr.ops.dcca_penalty import allocate


def dcca_penalty(
    p: Tensor, e: Tensor, alpha: float, with_p: bool, with_e: bool
) -> tuple[Tensor, Tensor, Tensor]:
    results = allocate(p, with_p, with_e)
    launch("dcca", p, alpha, matrix(p), matrix(e), *map(address, results))
    return results
