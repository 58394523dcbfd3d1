"""Where earlier releases kept the ops. A pickle names a function by the module that defined it."""

import sys
from types import ModuleType

from fastmlr import reference
from fastmlr.ops import dcca_penalty, propagate, sasc, smacof_stress, topk_prior

_MODULES: dict[str, ModuleType] = {
    "fastmlr.ops.dcca": dcca_penalty,
    "fastmlr.ops.prior": topk_prior,
    "fastmlr.ops.stress": smacof_stress,
    "fastmlr.reference._dcca": reference,
    "fastmlr.reference._nearest": reference,
    "fastmlr.reference._prior": reference,
    "fastmlr.reference._propagate": reference,
    "fastmlr.reference._smacof": reference,
    "fastmlr.reference._stress": reference,
}


def keep_old_names() -> None:
    sys.modules.update(_MODULES)
    vars(propagate)["sasc"] = sasc.sasc
