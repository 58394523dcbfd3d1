from collections.abc import Iterator

import torch
from torch import Tensor

from fastmlr.reference._common import distances, precise, result_dtype

_ROWS = 512  # on a GPU, the backward pass of `distances` holds rows × n × m numbers


def smacof_stress(z: Tensor, dissimilarity: Tensor, weights: Tensor | None = None) -> Tensor:
    """Σ_{i≠j} w_ij (‖z_i − z_j‖ − δ_ij)²"""
    parts = list(stress_by_rows(precise(z), dissimilarity, weights))
    return torch.stack(parts).sum(dim=0).to(result_dtype(z))


def stress_by_rows(z: Tensor, dissimilarity: Tensor, weights: Tensor | None) -> Iterator[Tensor]:
    numbers = torch.arange(z.shape[-2], device=z.device)
    for start in range(0, len(numbers), _ROWS):
        rows = slice(start, start + _ROWS)
        diagonal = numbers[rows, None] == numbers
        errors = distances(z[..., rows, :], z) - precise(dissimilarity[..., rows, :])
        terms = errors.masked_fill(diagonal, 0).square()
        if weights is not None:
            terms = terms * precise(weights[..., rows, :]).masked_fill(diagonal, 0)
        yield terms.sum(dim=(-2, -1))
