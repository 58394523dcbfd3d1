"""Each op in plain PyTorch, written to be read beside its formula.

The twins take the ops' arguments, unchecked, and compute in float64 wherever the device has it.
Autograd supplies their gradients. They are the standard of truth, not of speed or memory.
"""

from fastmlr.ops.best_region.reference import best_region
from fastmlr.ops.cooccurrence_prior.reference import cooccurrence_prior
from fastmlr.ops.dcca_penalty.reference import dcca_penalty
from fastmlr.ops.linear_loss.reference import linear_loss
from fastmlr.ops.linear_topk.reference import linear_topk
from fastmlr.ops.nearest.reference import nearest
from fastmlr.ops.propagate.reference import propagate
from fastmlr.ops.sasc.reference import sasc
from fastmlr.ops.smacof.reference import smacof
from fastmlr.ops.smacof_stress.reference import smacof_stress
from fastmlr.ops.topk_prior.reference import topk_prior

__all__ = [
    "best_region",
    "cooccurrence_prior",
    "dcca_penalty",
    "linear_loss",
    "linear_topk",
    "nearest",
    "propagate",
    "sasc",
    "smacof",
    "smacof_stress",
    "topk_prior",
]
