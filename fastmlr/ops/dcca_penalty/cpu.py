from torch import Tensor

from fastmlr.ops._runtime.cpu import floats, launch
from fastmlr.ops._runtime.native import address, batched_shape
from fastmlr.ops.dcca_penalty import allocate


def dcca_penalty(
    p: Tensor, e: Tensor, alpha: float, with_p: bool, with_e: bool
) -> tuple[Tensor, Tensor, Tensor]:
    p, e = floats(p), floats(e)
    results = allocate(p, with_p, with_e)
    launch("dcca", *batched_shape(p), alpha, *map(address, (p, e, *results)))
    return results
