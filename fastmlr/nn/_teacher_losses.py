"""SCPNet's losses from a teacher's probabilities to a student's logits, both [batch, classes].

No gradient reaches the teacher, and `reduction` runs over every entry.
"""

import torch
from torch import Tensor

from fastmlr._core import checks
from fastmlr._graph import LabelGraph
from fastmlr.nn._graph_conv import GraphModule
from fastmlr.nn._loss import Loss
from fastmlr.ops._runtime.reference_math import result_dtype
from fastmlr.ops._runtime.routing import Backend
from fastmlr.ops.label_loss import label_loss
from fastmlr.ops.label_loss.labels import AnyLabels, check_labels, to_dense
from fastmlr.ops.sasc import sasc


def confident_labels(teacher: Tensor, thresholds: Tensor | float, kappa: int) -> Tensor:
    """The mask of each row's `kappa` most likely labels that also reach their thresholds."""
    best = teacher.topk(checks.integer("kappa", kappa, 1, teacher.shape[1])).indices
    among_best = torch.zeros_like(teacher, dtype=torch.bool).scatter_(1, best, True)
    return among_best & (teacher >= thresholds)


def _dense(name: str, labels: AnyLabels, logits: Tensor) -> Tensor:
    check_labels(name, labels, (logits.shape[0], logits.shape[1]), logits)
    return to_dense(labels, logits.shape[1])


def _student_and_teacher(logits: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
    checks.tensor("logits", logits, (2,), "[batch, classes]")
    checks.tensor("teacher", teacher, (2,), "[batch, classes]")
    checks.shape("teacher", teacher, logits.shape, "like the logits")
    checks.same_device("teacher", teacher, "the logits", logits)
    return logits.to(result_dtype(logits)), teacher.detach().to(result_dtype(teacher))


class ConsistencyLoss(Loss):
    """Teaches a student the labels that a teacher is confident of, such as on another view.

    Call it as `loss(logits, teacher, thresholds, targets, known=None)`, for [batch, classes]. It is
    BCE against 1 for the known positives and for the confident labels that are not known negatives,
    and against 0 for the rest. A row with no confident label costs 0.

    Args:
        kappa: a label is confident when it is among its row's `kappa` most likely and reaches its
            threshold. From 1 to the number of classes.
        reduction: "mean" or "sum" over all batch × classes entries, or "none".

    Example:
        >>> import torch
        >>> from fastmlr import nn
        >>> logits = torch.zeros(1, 3, requires_grad=True)
        >>> teacher, targets = torch.tensor([[0.1, 0.9, 0.8]]), torch.tensor([[1, 0, 0]])
        >>> nn.ConsistencyLoss(kappa=1, reduction="sum")(logits, teacher, 0.5, targets).backward()
        >>> logits.grad  # raises the known positive and the teacher's best, and lowers the third
        tensor([[-0.5000, -0.5000,  0.5000]])
    """

    def __init__(self, kappa: int, *, reduction: str = "mean") -> None:
        super().__init__(reduction)
        self.kappa = checks.integer("kappa", kappa, 1)

    def forward(
        self,
        logits: Tensor,
        teacher: Tensor,
        thresholds: Tensor | float,
        targets: AnyLabels,
        known: AnyLabels | None = None,
    ) -> Tensor:
        """The loss of a batch.

        Args:
            logits: the student's, [batch, classes], before the sigmoid.
            teacher: probabilities [batch, classes]. They get no gradient.
            thresholds: the probability that a confident label must reach; a number or [classes].
            targets: [batch, classes] as a dense or sparse tensor, or a `LabelIndices`. One between
                0 and 1 is a soft target.
            known: which labels are known, in any of those forms. Without it, every 0 is unknown.

        Returns:
            A scalar or, with `reduction="none"`, [batch, classes]; in at least float32.
        """
        logits, teacher = _student_and_teacher(logits, teacher)
        given = _dense("targets", targets, logits).to(logits.dtype).clamp(0, 1)
        is_known = given != 0 if known is None else _dense("known", known, logits) > 0
        confident = confident_labels(teacher, thresholds, self.kappa)
        losses = label_loss(logits, torch.where(is_known, given, confident), reduction="none")
        return self._reduce(losses * confident.any(1, keepdim=True))


class DistillationLoss(Loss):
    """Teaches a student the teacher's probabilities, smoothed over each label's neighbours.

    Call it as `loss(logits, teacher)`, both [batch, classes]. An entry costs the binary KL
    divergence from `sasc(graph, teacher)` to σ(logit).

    Args:
        graph: over the classes, with rows that sum to 1, such as SCPNet's A*, a prior's `softmax`.
            The module keeps a copy, which moves and is saved with it, and gets no gradient.
        reduction: "mean" or "sum" over all batch × classes entries, or "none".
        backend: that of `fastmlr.sasc`. "auto" chooses by device and dtype.

    Example:
        >>> import torch
        >>> from fastmlr import LabelGraph, nn
        >>> graph = LabelGraph.from_matrix(torch.tensor([[0.75, 0.25], [0.25, 0.75]]))
        >>> logits, teacher = torch.zeros(1, 2, requires_grad=True), torch.tensor([[1.0, 0.0]])
        >>> nn.DistillationLoss(graph, reduction="sum")(logits, teacher).backward()
        >>> logits.grad  # σ(0) less the smoothed targets, 0.75 and 0.25
        tensor([[-0.2500,  0.2500]])
    """

    def __init__(
        self, graph: LabelGraph, *, reduction: str = "mean", backend: Backend = "auto"
    ) -> None:
        super().__init__(reduction)
        self.prior = GraphModule(graph)
        self.backend = backend

    def forward(self, logits: Tensor, teacher: Tensor) -> Tensor:
        """The loss of a batch.

        Args:
            logits: the student's, [batch, classes], before the sigmoid.
            teacher: probabilities [batch, classes]. They get no gradient.

        Returns:
            A scalar or, with `reduction="none"`, [batch, classes]; in at least float32.
        """
        logits, teacher = _student_and_teacher(logits, teacher)
        target = sasc(self.prior.graph, teacher, backend=self.backend).clamp(0, 1)  # rounding
        entropy = torch.special.entr(target) + torch.special.entr(1 - target)
        losses = label_loss(logits, target, reduction="none", backend=self.backend)
        return self._reduce(losses - entropy)
