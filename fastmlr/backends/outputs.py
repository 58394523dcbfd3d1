"""Every kernel's outputs, allocated in one place for the launchers and for the fake kernels.

They are contiguous. One that was not asked for is empty, and its address is null.
"""

import torch
from torch import Tensor


def floats(like: Tensor, shape: tuple[int, ...], wanted: bool = True) -> Tensor:
    return like.new_empty(shape if wanted else (0,), dtype=torch.float32)


def stress(z: Tensor, with_gradient: bool) -> tuple[Tensor, Tensor]:
    """The value, and its gradient."""
    return floats(z, z.shape[:-2]), floats(z, z.shape, with_gradient)


def dcca(p: Tensor, with_p: bool, with_e: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The value, and its gradients for P and E."""
    return floats(p, p.shape[:-2]), floats(p, p.shape, with_p), floats(p, p.shape, with_e)


def nearest(queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Distances and indices."""
    shape = queries.shape[0], k
    return floats(queries, shape), queries.new_empty(shape, dtype=torch.int64)


def prior(source: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
    """Values, indices, and the similarities that were kept (0 in slot 0)."""
    values, indices = nearest(source, k)
    return values, indices, torch.empty_like(values)


def transpose(indices: Tensor) -> tuple[Tensor, Tensor]:
    """Offsets [n + 1] and edges [n·k].

    `edges[offsets[j]:offsets[j + 1]]` are the flat positions in `indices` that hold j, ascending.
    """
    return indices.new_empty(indices.shape[0] + 1), indices.new_empty(indices.numel())


def signs(h: Tensor, wanted: bool) -> Tensor:
    """int32 [batch, ceil(d / 32), n]: bit c % 32 of word c // 32 is set where (A·H)[:, c] > 0."""
    n, d = h.shape[-2:]
    shape = (h.shape[0] if h.ndim == 3 else 1), (d + 31) // 32, n
    return h.new_empty(shape if wanted else (0,), dtype=torch.int32)
