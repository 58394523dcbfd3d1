"""Keeps torch's optimisers from taking half a step when they meet a sparse gradient.

Those that cannot take one raise only when they reach it, after they have changed the parameters
that come before it.
"""

from functools import cache
from typing import Any

import torch
from torch import optim
from torch.optim.optimizer import register_optimizer_step_pre_hook

_DENSE_ONLY = (
    optim.Adadelta, optim.Adafactor, optim.Adam, optim.Adamax, optim.AdamW, optim.ASGD, optim.Muon,
    optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop,
)  # fmt: skip
_DENSE_ONLY_WITH = ("weight_decay", "fused")  # settings of SGD and Adagrad


@cache
def guard_optimisers() -> None:
    """From now on, a step that would fail on a sparse gradient fails before it changes anything."""
    register_optimizer_step_pre_hook(_refuse_sparse_gradients)


def _refuse_sparse_gradients(optimiser: optim.Optimizer, *_: Any) -> None:
    kind = type(optimiser)  # a subclass may have learnt to take them
    if torch.compiler.is_compiling() or kind not in (*_DENSE_ONLY, optim.SGD, optim.Adagrad):
        return
    for group in optimiser.param_groups:
        obstacles = [] if kind in _DENSE_ONLY else [x for x in _DENSE_ONLY_WITH if group.get(x)]
        if kind not in _DENSE_ONLY and not obstacles:
            continue
        for parameter in group["params"]:
            if parameter.grad is not None and parameter.grad.is_sparse:
                raise RuntimeError(
                    f"{' with '.join([kind.__name__, *obstacles[:1]])} does not support sparse "
                    f"gradients, and a parameter of shape {list(parameter.shape)} has one, as "
                    "sampled labels give. Use fastmlr.optim.RowAdam or RowAdagrad, which take "
                    "dense gradients too. No weight was changed."
                )
