"""SCPNet's losses from a teacher's probabilities to a student's logits, both [batch, classes].

No gradient reaches the teacher, and `reduction` runs over every entry.
"""

import torch
from torch import Tensor

from fastmlr._core import checks
from fastmlr._graph import LabelGraph
from fastmlr.backends.routing import Backend
from fastmlr.nn._graph_conv import GraphModule
from fastmlr.nn._label_losses import binary_cross_entropy, observed, widened
from fastmlr.nn._loss import Loss
from fastmlr.ops.propagate import sasc


def confident_labels(teacher: Tensor, thresholds: Tensor | float, kappa: int) -> Tensor:
    """The mask of each row's `kappa` most likely labels that also reach their thresholds."""
    best = teacher.topk(checks.integer("kappa", kappa, 1, teacher.shape[1])).indices
    among_best = torch.zeros_like(teacher, dtype=torch.bool).scatter_(1, best, True)
    return among_best & (teacher >= thresholds)


def _student_and_teacher(logits: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
    logits, teacher = widened("logits", logits), widened("teacher", teacher).detach()
    checks.shape("teacher", teacher, logits.shape, "like the logits")
    checks.same_device("teacher", teacher, "the logits", logits)
    return logits, teacher


class ConsistencyLoss(Loss):
    """BCE against the teacher's confident labels and the known positives, but no known negative.

    A label is confident when it is among the row's `kappa` most likely and reaches `thresholds`, a
    number or [classes]. A row with no confident label gives 0.
    """

    def __init__(self, kappa: int, *, reduction: str = "mean") -> None:
        super().__init__(reduction)
        self.kappa = checks.integer("kappa", kappa, 1)

    def forward(
        self,
        logits: Tensor,
        teacher: Tensor,
        thresholds: Tensor | float,
        targets: Tensor,
        known: Tensor | None = None,
    ) -> Tensor:
        logits, teacher = _student_and_teacher(logits, teacher)
        positive, negative = observed(logits, targets, known)
        confident = confident_labels(teacher, thresholds, self.kappa)
        losses = binary_cross_entropy(logits, positive | (confident & ~negative))
        return self._reduce(losses * confident.any(1, keepdim=True))


class DistillationLoss(Loss):
    """The binary KL divergence from `sasc(graph, teacher)` to the student. `graph` is A*."""

    def __init__(
        self, graph: LabelGraph, *, reduction: str = "mean", backend: Backend = "auto"
    ) -> None:
        super().__init__(reduction)
        self.prior = GraphModule(graph)
        self.backend = backend

    def forward(self, logits: Tensor, teacher: Tensor) -> Tensor:
        logits, teacher = _student_and_teacher(logits, teacher)
        target = sasc(self.prior.graph, teacher, backend=self.backend).clamp(0, 1)  # rounding
        entropy = torch.special.entr(target) + torch.special.entr(1 - target)
        return self._reduce(binary_cross_entropy(logits, target) - entropy)
