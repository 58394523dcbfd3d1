"""Tensors as the C++ and CUDA modules take them: addresses, sizes and strides."""

import torch
from torch import Tensor

Matrix = tuple[int, int, int, int, int]

# As csrc/matrix.h numbers them.
_DTYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.float64: 3}


def address(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()


def matrix(x: Tensor | None) -> Matrix:
    """A [rows, columns] or [batch, rows, columns] tensor, to be read in place."""
    if x is None:
        return 0, 0, 0, 0, 0
    strides = x.stride()
    return x.data_ptr(), _DTYPES[x.dtype], strides[0] if x.ndim == 3 else 0, *strides[-2:]  # type: ignore[return-value]


def batched_shape(x: Tensor) -> tuple[int, ...]:
    return x.shape if x.ndim == 3 else (1, *x.shape)
