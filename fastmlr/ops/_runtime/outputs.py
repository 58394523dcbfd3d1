"""Empty, contiguous outputs. One that was not asked for has no elements, and a null address."""

import torch
from torch import Tensor


def floats(like: Tensor, shape: tuple[int, ...], wanted: bool = True) -> Tensor:
    return like.new_empty(shape if wanted else (0,), dtype=torch.float32)


def selection(rows: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The float32 scores and the int64 indices of k choices for each of `rows`."""
    shape = rows.shape[0], k
    return floats(rows, shape), rows.new_empty(shape, dtype=torch.int64)
