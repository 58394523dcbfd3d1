"""Classification losses for labels that are positive, negative or unknown.

Each takes `logits` and `targets` of [batch, classes], and a mask `known`. A target is ignored where
`known` is false. They work in at least float32, and `reduction` runs over every entry. All are one
kernel, `label_loss`, to which each gives its `Rule`.
"""

from torch import Tensor

from fastmlr._core import checks
from fastmlr.nn._loss import Loss
from fastmlr.ops.label_loss import label_loss, rule
from fastmlr.ops.label_loss.labels import AnyLabels
from fastmlr.ops.label_loss.rule import Rule


class _LabelLoss(Loss):
    def _rule(self) -> Rule:
        raise NotImplementedError

    def forward(self, logits: Tensor, targets: AnyLabels, known: AnyLabels | None = None) -> Tensor:
        """The loss of a batch.

        Args:
            logits: [batch, classes], before the sigmoid.
            targets: [batch, classes] as a dense or sparse tensor, or a `LabelIndices`. A target t
                between 0 and 1 costs t times a positive's loss and 1 − t times a negative's.
            known: which labels are known, in any of those forms. By default all are.

        Returns:
            A scalar or, with `reduction="none"`, [batch, classes]; in at least float32.
        """
        return label_loss(logits, targets, known, loss=self._rule(), reduction=self.reduction)


class SPLCLoss(_LabelLoss):
    """Self-paced loss correction: a focal loss that takes a likely unknown label for a positive.

    Call it as `loss(logits, targets, known=None)`, all [batch, classes]. With p = σ(logit), an
    entry costs −(1 − q)^γ log q, where q is σ(logit − margin) for a known positive, p for an
    unknown label with p above `threshold`, and 1 − p for any other.

    Args:
        margin: subtracted from a known positive's logit, so that it keeps learning for longer.
        gamma: the focal exponent γ ≥ 0. A higher one quiets the labels that are already right.
        threshold: the probability in [0, 1) above which an unknown label counts as positive.
        reduction: "mean" or "sum" over all batch × classes entries, or "none".

    Example:
        >>> import torch
        >>> from fastmlr import nn
        >>> loss = nn.SPLCLoss(reduction="none")
        >>> logits, targets = torch.tensor([[1.0, 2.0, 0.0]]), torch.tensor([[1, 0, 0]])
        >>> loss(logits, targets)  # the second label is taken for a positive that nobody listed
        tensor([[0.1733, 0.0018, 0.1733]])
        >>> loss(logits, targets, relabel=False)
        tensor([[0.1733, 1.6501, 0.1733]])
    """

    def __init__(
        self,
        *,
        margin: float = 1,
        gamma: float = 2,
        threshold: float = 0.6,
        reduction: str = "mean",
    ) -> None:
        super().__init__(reduction)
        self.margin = checks.number("margin", margin)
        self.gamma = checks.number("gamma", gamma, low=0)
        self.threshold = checks.number("threshold", threshold, low=0, below=1)

    def forward(
        self,
        logits: Tensor,
        targets: AnyLabels,
        known: AnyLabels | None = None,
        *,
        relabel: bool = True,
    ) -> Tensor:
        """The loss of a batch. A known negative is never relabelled.

        Args:
            logits: [batch, classes], before the sigmoid.
            targets: [batch, classes] as a dense or sparse tensor, or a `LabelIndices`. A target t
                between 0 and 1 costs t times a positive's loss and 1 − t times a negative's.
            known: which labels are known, in any of those forms. Without it, every 0 is unknown.
            relabel: whether likely unknown labels count as positives. Pass False during the first
                epoch, when the scores mean little.

        Returns:
            A scalar or, with `reduction="none"`, [batch, classes]; in at least float32.
        """
        own = self._rule(relabel)
        return label_loss(logits, targets, known, loss=own, reduction=self.reduction)

    def _rule(self, relabel: bool = True) -> Rule:
        threshold = self.threshold if relabel else 1.0  # no probability is above 1
        return Rule(rule.SPLC, margin=self.margin, gamma=self.gamma, threshold=threshold)


class HillLoss(_LabelLoss):
    """A loss that eases off on confident "negatives", which are often positives that were missed.

    Call it as `loss(logits, targets, known=None)`, all [batch, classes]. A known positive costs
    −(1 − q)^γ log q with q = σ(logit − margin), as in `SPLCLoss`. Every other label costs
    (weight − p)·p², with p = σ(logit).

    Args:
        margin: subtracted from a known positive's logit, so that it keeps learning for longer.
        gamma: the focal exponent γ ≥ 0. A higher one quiets the labels that are already right.
        weight: at least 1. At 1.5, the cost of a negative levels off as p reaches 1.
        reduction: "mean" or "sum" over all batch × classes entries, or "none".

    Example:
        >>> import torch
        >>> from fastmlr import nn
        >>> logits, targets = torch.tensor([[1.0, 0.0, 9.0]]), torch.tensor([[1, 0, 0]])
        >>> nn.HillLoss(reduction="none")(logits, targets)  # BCE would charge the last label 9
        tensor([[0.1733, 0.2500, 0.5000]])
    """

    def __init__(
        self, *, margin: float = 1, gamma: float = 2, weight: float = 1.5, reduction: str = "mean"
    ) -> None:
        super().__init__(reduction)
        self.margin = checks.number("margin", margin)
        self.gamma = checks.number("gamma", gamma, low=0)
        self.weight = checks.number("weight", weight, low=1)

    def _rule(self) -> Rule:
        return Rule(rule.HILL, margin=self.margin, gamma=self.gamma, hill_weight=self.weight)


class LSANLoss(_LabelLoss):
    """Label smoothing, assuming negatives: BCE against softened targets.

    Call it as `loss(logits, targets, known=None)`, all [batch, classes]. The target is
    1 − smoothing for a known positive, and smoothing for every other label.

    Args:
        smoothing: in [0, 0.5). At 0 this is plain BCE.
        reduction: "mean" or "sum" over all batch × classes entries, or "none".

    Example:
        >>> import torch
        >>> from fastmlr import nn
        >>> logits = torch.zeros(1, 2, requires_grad=True)
        >>> nn.LSANLoss(smoothing=0.1, reduction="sum")(logits, torch.tensor([[1, 0]])).backward()
        >>> logits.grad  # σ(0) − 0.9 and σ(0) − 0.1
        tensor([[-0.4000,  0.4000]])
    """

    def __init__(self, *, smoothing: float = 0.1, reduction: str = "mean") -> None:
        super().__init__(reduction)
        self.smoothing = checks.number("smoothing", smoothing, low=0, below=0.5)

    def _rule(self) -> Rule:
        return Rule(rule.LSAN, smoothing=self.smoothing)


class PartialBCELoss(_LabelLoss):
    """Binary cross-entropy over the known labels; an unknown one costs 0.

    Call it as `loss(logits, targets, known=None)`, all [batch, classes].

    Args:
        reduction: "mean" or "sum" over all batch × classes entries, or "none". The mean's divisor
            counts the unknown entries too.

    Example:
        >>> import torch
        >>> from fastmlr import nn
        >>> logits, targets = torch.zeros(1, 3), torch.tensor([[1, 0, 0]])
        >>> known = torch.tensor([[True, True, False]])
        >>> nn.PartialBCELoss(reduction="none")(logits, targets, known)
        tensor([[0.6931, 0.6931, 0.0000]])
    """

    def __init__(self, *, reduction: str = "mean") -> None:
        super().__init__(reduction)

    def _rule(self) -> Rule:
        return Rule(rule.BCE)


class AsymmetricLoss(_LabelLoss):
    """ASL: a focal loss that quiets the many easy negatives more than the few positives.

    Call it as `loss(logits, targets, known=None)`, all [batch, classes]. With p = σ(logit), a
    positive costs −(1 − p)^γ₊ log p. A negative costs −q^γ₋ log(1 − q), with q = max(p − clip, 0).
    An unknown label costs 0. No gradient flows through the two powers.

    Args:
        gamma_positive: γ₊ ≥ 0.
        gamma_negative: γ₋ ≥ 0, usually the larger of the two.
        clip: in [0, 1). A negative whose probability is below it costs nothing.
        reduction: "mean" or "sum" over all batch × classes entries, or "none".

    Example:
        >>> import torch
        >>> from fastmlr import nn
        >>> logits, targets = torch.tensor([[0.0, 0.0]]), torch.tensor([[1, 0]])
        >>> nn.AsymmetricLoss(reduction="none")(logits, targets)  # equally unsure of both
        tensor([[0.3466, 0.1211]])
    """

    def __init__(
        self,
        *,
        gamma_positive: float = 1,
        gamma_negative: float = 2,
        clip: float = 0.05,
        reduction: str = "mean",
    ) -> None:
        super().__init__(reduction)
        self.gamma_positive = checks.number("gamma_positive", gamma_positive, low=0)
        self.gamma_negative = checks.number("gamma_negative", gamma_negative, low=0)
        self.clip = checks.number("clip", clip, low=0, below=1)

    def _rule(self) -> Rule:
        return Rule(
            rule.ASL, gamma=self.gamma_positive, negative_gamma=self.gamma_negative, clip=self.clip
        )


class SquaredHingeLoss(_LabelLoss):
    """The loss of a linear SVM. It is exactly flat beyond the margin, which `linear_loss` exploits.

    Call it as `loss(logits, targets, known=None)`, all [batch, classes]. A positive costs
    max(0, 1 − logit)², a negative max(0, 1 + logit)², and an unknown label 0.

    Args:
        reduction: "mean" or "sum" over all batch × classes entries, or "none".

    Example:
        >>> import torch
        >>> from fastmlr import nn
        >>> logits, targets = torch.tensor([[0.5, 0.5, -3.0]]), torch.tensor([[1, 0, 0]])
        >>> nn.SquaredHingeLoss(reduction="none")(logits, targets)
        tensor([[0.2500, 2.2500, 0.0000]])
    """

    def __init__(self, *, reduction: str = "mean") -> None:
        super().__init__(reduction)

    def _rule(self) -> Rule:
        return Rule(rule.SQUARED_HINGE)
