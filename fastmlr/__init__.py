"""Fast, validated PyTorch ops and trainers for learning with many or incomplete labels."""

import importlib
from typing import TYPE_CHECKING, Any

from fastmlr import _moved, nn, reference
from fastmlr._graph import LabelGraph
from fastmlr.ops.cooccurrence_prior import cooccurrence_prior
from fastmlr.ops.dcca_penalty import dcca_penalty
from fastmlr.ops.label_loss.labels import LabelIndices
from fastmlr.ops.linear_loss import linear_loss
from fastmlr.ops.linear_topk import linear_topk
from fastmlr.ops.nearest import nearest
from fastmlr.ops.nearest.codebook import Codebook
from fastmlr.ops.propagate import propagate
from fastmlr.ops.sasc import sasc
from fastmlr.ops.smacof import smacof
from fastmlr.ops.smacof_stress import smacof_stress
from fastmlr.ops.topk_prior import topk_prior

__version__ = "0.2.0"
__all__ = [
    "Codebook",
    "LabelGraph",
    "LabelIndices",
    "cooccurrence_prior",
    "dcca_penalty",
    "linear_loss",
    "linear_topk",
    "nearest",
    "nn",
    "propagate",
    "reference",
    "sasc",
    "smacof",
    "smacof_stress",
    "topk_prior",
]

_moved.keep_old_names()

# These bring heavy or optional libraries with them, so they load on first use.
_LAZY_MODULES = ("data", "dcspe", "metrics", "scpnet", "testing")
_LAZY_CLASSES = {"DCSPE": "dcspe", "SCPNet": "scpnet"}

if TYPE_CHECKING:
    from fastmlr import data as data
    from fastmlr import dcspe as dcspe
    from fastmlr import metrics as metrics
    from fastmlr import scpnet as scpnet
    from fastmlr import testing as testing
    from fastmlr.dcspe import DCSPE as DCSPE
    from fastmlr.scpnet import SCPNet as SCPNet
else:

    def __getattr__(name: str) -> Any:
        if name in _LAZY_MODULES:
            return importlib.import_module(f"fastmlr.{name}")
        if name in _LAZY_CLASSES:
            return getattr(importlib.import_module(f"fastmlr.{_LAZY_CLASSES[name]}"), name)
        raise AttributeError(f"module 'fastmlr' has no attribute {name!r}")
