"""Optimisers whose step costs what a gradient's rows do, however many rows its weight has."""

from fastmlr.optim._clipping import clip_grad_norm_
from fastmlr.optim._optimisers import RowAdagrad, RowAdam

__all__ = ["RowAdagrad", "RowAdam", "clip_grad_norm_"]
