import torch
from torch import Tensor

from fastmlr._core import compat


def rows_and_values(gradient: Tensor) -> tuple[Tensor | None, Tensor]:
    """The rows that a gradient names, or None if it is dense, and its values in those rows."""
    if gradient.layout == torch.strided:
        return None, gradient
    if not gradient.is_sparse or gradient.sparse_dim() != 1:
        kind = (
            f"{gradient.sparse_dim()} sparse dimensions" if gradient.is_sparse else gradient.layout
        )
        raise ValueError(
            "a gradient must be dense, or sparse COO with one sparse dimension as `to_sparse(1)` "
            f"gives, got {kind} for a weight of shape {list(gradient.shape)}"
        )
    indices, values = compat.sparse_parts(gradient)
    return indices[0], values
