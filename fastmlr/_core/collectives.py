"""Exchanges between processes of tensors whose shapes differ."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fastmlr._core import compat


def gather(x: Tensor, group: Any, padding: float = 0) -> list[Tensor]:
    """Each process's `x`. Their first axes keep their lengths, and the others are padded alike."""
    shapes = [x.new_empty(x.ndim, dtype=torch.int64) for _ in range(dist.get_world_size(group))]
    dist.all_gather(shapes, shapes[0].new_tensor(x.shape), group)
    sizes = torch.stack(shapes).cpu()
    padded = x.new_full(sizes.amax(dim=0).tolist(), padding)
    padded[tuple(map(slice, x.shape))] = x.detach()
    parts = [torch.empty_like(padded) for _ in shapes]
    dist.all_gather(parts, padded, group)
    return [part[:rows] for part, rows in zip(parts, sizes[:, 0].tolist(), strict=True)]


def gather_entries(x: Tensor, group: Any) -> tuple[list[Tensor], Tensor]:
    """Of each process's sparse COO `x`: the places [entries, sparse axes], and all the values."""
    indices, values = compat.sparse_parts(x)
    return gather(indices.T, group), torch.cat(gather(values, group))
