"""Each op in plain PyTorch, written to be read beside its formula.

The twins take the ops' arguments, unchecked, and compute in float64 wherever the device has it.
Autograd supplies their gradients. They are the standard of truth, not of speed or memory.
"""

from fastmlr.reference._dcca import dcca_penalty
from fastmlr.reference._nearest import nearest
from fastmlr.reference._prior import topk_prior
from fastmlr.reference._propagate import propagate, sasc
from fastmlr.reference._smacof import smacof
from fastmlr.reference._stress import smacof_stress

__all__ = ["dcca_penalty", "nearest", "propagate", "sasc", "smacof", "smacof_stress", "topk_prior"]
