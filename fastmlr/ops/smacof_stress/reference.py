from collections.abc import Iterator

import torch
from torch import Tensor

from fastmlr.ops._runtime.reference_math import distances, precise, result_dtype

_ROWS = 512  # of the n × n terms at a time


def smacof_stress(z: Tensor, dissimilarity: Tensor, weights: Tensor | None = None) -> Tensor:
    """Σ_{i≠j} w_ij (‖z_i − z_j‖ − δ_ij)², as `fastmlr.smacof_stress` defines it.

    Args:
        z: [n, m] or [batch, n, m].
        dissimilarity: δ, [n, n] or [batch, n, n].
        weights: w, shaped likewise.

    Returns:
        A scalar, or [batch].

    Example:
        >>> import torch, fastmlr
        >>> fastmlr.reference.smacof_stress(torch.tensor([[0.0], [5.0]]), torch.full((2, 2), 4.0))
        tensor(2.)
    """
    parts = list(stress_by_rows(precise(z), dissimilarity, weights))
    return torch.stack(parts).sum(dim=0).to(result_dtype(z))


def stress_by_rows(z: Tensor, dissimilarity: Tensor, weights: Tensor | None) -> Iterator[Tensor]:
    numbers = torch.arange(z.shape[-2], device=z.device)
    for start in range(0, len(numbers), _ROWS):
        rows = slice(start, start + _ROWS)
        diagonal = numbers[rows, None] == numbers
        squares = _square_distances(z[..., rows, :], z)
        together = diagonal | (squares == 0)  # the root has no derivative there
        lengths = squares.masked_fill(together, 1).sqrt().masked_fill(together, 0)
        terms = (lengths - precise(dissimilarity[..., rows, :])).masked_fill(diagonal, 0).square()
        if weights is not None:
            terms = terms * precise(weights[..., rows, :]).masked_fill(diagonal, 0)
        yield terms.sum(dim=(-2, -1))


def _square_distances(a: Tensor, b: Tensor) -> Tensor:
    """‖a_i − b_j‖², with derivatives of every order and in either mode, which `cdist` lacks.

    Autograd would keep all n² × m differences. So they give only the value, and the derivatives
    come from ‖a‖² + ‖b‖² − 2a·b: the same function, whose cancellation float64 has room for.
    """
    if a.dtype != torch.float64:
        return (a[..., :, None, :] - b[..., None, :, :]).square().sum(dim=-1)
    value = distances(a.detach(), b.detach()).square()
    centre = b.detach().mean(dim=-2, keepdim=True).nan_to_num(0, 0, 0)
    a, b = a - centre, b - centre
    expanded = a.square().sum(-1)[..., :, None] + b.square().sum(-1)[..., None, :] - 2 * a @ b.mT
    return value + (expanded - expanded.detach())
