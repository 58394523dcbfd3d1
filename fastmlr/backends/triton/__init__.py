"""Launchers of the Triton kernels in kernels/."""

from fastmlr.backends.triton._graph import edge_gradient, propagate, propagate_backward, transpose
from fastmlr.backends.triton._nearest import nearest
from fastmlr.backends.triton._prior import prior, prior_backward

__all__ = [
    "edge_gradient",
    "nearest",
    "prior",
    "prior_backward",
    "propagate",
    "propagate_backward",
    "transpose",
]
