from typing import Any

import torch
from torch import Tensor

from fastmlr.ops._runtime.cpu import module
from fastmlr.ops.label_loss.labels import Labels
from fastmlr.ops.label_loss.rule import REDUCTIONS, Rule

_ABSENT, _FLOATS, _BYTES, _SPARSE = range(4)  # `Labels::Form` in csrc/cpu/ops/label_loss/plan.h


def flatten(labels: Labels) -> tuple[Any, ...]:
    """The five arguments that a binding takes for one matrix of labels."""
    values, form = labels.values, _FLOATS if labels.offsets is None else _SPARSE
    if values is None:
        form = _ABSENT
    elif values.dtype == torch.bool:
        values, form = values.view(torch.uint8), _BYTES
    return values, form, *labels[1:]


def label_loss(
    logits: Tensor, targets: Labels, known: Labels, rule: Rule, reduction: str, with_gradient: bool
) -> tuple[Tensor, Tensor]:
    labels = *flatten(targets), *flatten(known)
    return module.label_loss(logits, *labels, *rule, REDUCTIONS.index(reduction), with_gradient)
