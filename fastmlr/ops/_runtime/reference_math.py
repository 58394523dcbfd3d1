"""What the references share."""

import torch
from torch import Tensor


def precise(x: Tensor) -> Tensor:
    """The working precision. Neither autocast nor TF32 touches float64; Apple GPUs lack it."""
    return x.float() if x.device.type == "mps" else x.double()


def result_dtype(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def unit_rows(x: Tensor) -> Tensor:
    """Rows of length 1. The zero vector stays 0 and gets no gradient."""
    squares = x.square().sum(dim=-1, keepdim=True)
    zero = squares == 0
    return (x / squares.masked_fill(zero, 1).sqrt()).masked_fill(zero, 0)


def distances(a: Tensor, b: Tensor) -> Tensor:
    """‖a_i − b_j‖ by direct differences, which do not cancel. Not for derivatives."""
    return torch.cdist(a, b, compute_mode="donot_use_mm_for_euclid_dist")


def highest_first(scores: Tensor) -> Tensor:
    """Each row's columns: NaN first, then by descending score, ties to the lower index."""
    return scores.detach().argsort(dim=1, descending=True, stable=True)


def first_equal_rows(rows: Tensor) -> Tensor:
    """For each row, the first one equal to it.

    A matrix product may round equal columns differently, yet equal rows must tie exactly.
    """
    numbers = torch.arange(rows.shape[0], device=rows.device)
    weights = torch.linspace(1, 2, rows.shape[1], dtype=rows.dtype, device=rows.device).sqrt()
    fingerprints = (rows * weights).sum(dim=1).nan_to_num()
    ordered, order = fingerprints.sort(stable=True)
    first = order[torch.searchsorted(ordered, fingerprints)]
    return torch.where((rows[first] == rows).all(dim=1), first, numbers)
