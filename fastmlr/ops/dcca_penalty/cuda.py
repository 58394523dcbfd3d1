from functools import reduce

import torch
from torch import Tensor

from fastmlr.ops._runtime import vendor
from fastmlr.ops._runtime.cuda import launch
from fastmlr.ops.dcca_penalty import allocate

_LONGEST_SUM = 2**14  # rows in one product: a sum's error grows with its length


def dcca_penalty(
    p: Tensor, e: Tensor, alpha: float, with_p: bool, with_e: bool
) -> tuple[Tensor, Tensor, Tensor]:
    (n, m), size = p.shape[-2:], min(p.shape[-2:])
    if not vendor.is_chosen("dcca_penalty", p, p.numel() * size):
        value, p_gradient, e_gradient = launch("dcca_penalty", p, e, alpha, with_p, with_e)
        return value, p_gradient, e_gradient

    # T is P or E, transposed if that makes it taller, and R = TᵀT − I.
    value, p_gradient, e_gradient = allocate(p, with_p, with_e)
    sides = p.new_empty((2, *p.shape), dtype=torch.promote_types(p.dtype, e.dtype))
    sides[0], sides[1] = p, e
    sides = sides.view(-1, n, m)
    slices = (sides.mT if n < m else sides).split(max(_LONGEST_SUM, size), dim=1)
    residuals = reduce(Tensor.add_, (vendor.product(x.mT, x) for x in slices))
    residuals.diagonal(dim1=1, dim2=2).sub_(1)
    gap = p.float() - e
    # For n < m, PᵀP and EᵀE each have m − n more eigenvalues of 0 than the small Gram matrices.
    whitening = residuals.square().view(2, *value.shape, -1).sum(dim=(0, -1)) + 2 * (m - size)
    torch.add(gap.square().sum(dim=(-2, -1)), whitening, alpha=alpha, out=value)
    if with_p or with_e:
        factor: Tensor | float = 4 * alpha
        if sides.dtype != torch.float32:  # R has to fit the half type
            largest = residuals.abs().amax(dim=(1, 2), keepdim=True).clamp_min(1e-30)
            residuals, factor = (residuals / largest).to(sides.dtype), factor * largest
        turned = vendor.product(residuals, sides) if n < m else vendor.product(sides, residuals)
        turned = turned.mul_(factor).view(2, *p.shape)
        if with_p:
            torch.add(turned[0], gap, alpha=2, out=p_gradient)
        if with_e:
            torch.sub(turned[1], gap, alpha=2, out=e_gradient)
    return value, p_gradient, e_gradient
