from torch import Tensor

from fastmlr.ops._runtime.cpu import floats, launch
from fastmlr.ops._runtime.native import address, batched_shape, matrix
from fastmlr.ops.smacof_stress import allocate


def smacof_stress(
    z: Tensor, dissimilarity: Tensor, weights: Tensor | None, with_gradient: bool
) -> tuple[Tensor, Tensor]:
    z = floats(z)
    value, gradient = allocate(z, with_gradient)
    launch(
        "stress", *batched_shape(z), address(z), matrix(dissimilarity), matrix(weights),
        address(value), address(gradient),
    )  # fmt: skip
    return value, gradient
