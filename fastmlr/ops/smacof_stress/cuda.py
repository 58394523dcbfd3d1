import torch
from torch import Tensor

from fastmlr.ops._runtime import outputs, vendor
from fastmlr.ops._runtime.cuda import launch

_PRODUCT_BYTES = 60 * 10**6


def smacof_stress(
    z: Tensor, dissimilarity: Tensor, weights: Tensor | None, with_gradient: bool
) -> tuple[Tensor, Tensor]:
    if not vendor.is_chosen("smacof_stress", z, z.numel() * z.shape[-2]):
        value, gradient = launch("smacof_stress", z, dissimilarity, weights, with_gradient)
        return value, gradient

    # Two float64 products around one fused step, a few rows at a time.
    centred = z.double().contiguous()
    centred = centred - centred.mean(dim=-2, keepdim=True)
    norms = centred.square().sum(dim=-1)
    gradient, total = outputs.floats(z, z.shape, with_gradient), norms.new_zeros(z.shape[:-2])
    step = max(1, _PRODUCT_BYTES // norms.nbytes)
    for first in range(0, z.shape[-2], step):
        pulls = centred[..., first : first + step, :] @ centred.mT
        total += launch("stress_pulls", z, dissimilarity, weights, norms, first, pulls).sum(dim=-1)
        if with_gradient:
            gradient[..., first : first + step, :] = pulls @ centred
    return total.to(torch.float32), gradient
