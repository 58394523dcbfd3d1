"""Classification losses for labels that are positive, negative or unknown.

Each takes `logits` and 0/1 `targets` of [batch, classes], and a mask `known`. A target is ignored
where `known` is false. They work in at least float32, and `reduction` runs over every entry.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from fastmlr._core import checks
from fastmlr.nn._loss import Loss


def widened(name: str, x: Tensor) -> Tensor:
    checks.tensor(name, x, (2,), "[batch, classes]")
    return x.to(torch.promote_types(x.dtype, torch.float32))


def mask(name: str, value: Tensor, logits: Tensor) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(value).__name__}")
    checks.shape(name, value, logits.shape, "like the logits")
    checks.same_device(name, value, "the logits", logits)
    return value > 0


def observed(logits: Tensor, targets: Tensor, known: Tensor | None) -> tuple[Tensor, Tensor]:
    """The masks of the known positives and the known negatives. No `known`: no known negative."""
    positive = mask("targets", targets, logits)
    known = positive if known is None else mask("known", known, logits)
    return positive & known, ~positive & known


def binary_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return -torch.lerp(logsigmoid(-logits), logsigmoid(logits), targets.to(logits.dtype))


def _focal(logits: Tensor, gamma: float) -> Tensor:
    """−(1 − p)^γ log p. Through logarithms, as the power's own gradient is infinite at p = 1."""
    return -torch.exp(gamma * logsigmoid(-logits)) * logsigmoid(logits)


class SPLCLoss(Loss):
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
        self, logits: Tensor, targets: Tensor, known: Tensor | None = None, *, relabel: bool = True
    ) -> Tensor:
        """The loss of a batch. A known negative is never relabelled.

        Args:
            logits: [batch, classes], before the sigmoid.
            targets: 0/1 [batch, classes]. It is ignored where `known` is false.
            known: a boolean mask [batch, classes]. Without it, every 0 in `targets` is unknown.
            relabel: whether likely unknown labels count as positives. Pass False during the first
                epoch, when the scores mean little.

        Returns:
            A scalar or, with `reduction="none"`, [batch, classes]; in at least float32.
        """
        x = widened("logits", logits)
        positive, negative = observed(x, targets, known)
        rest = torch.where(~negative & (x.sigmoid() > self.threshold), x, -x) if relabel else -x
        return self._reduce(_focal(torch.where(positive, x - self.margin, rest), self.gamma))


class HillLoss(Loss):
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

    def forward(self, logits: Tensor, targets: Tensor, known: Tensor | None = None) -> Tensor:
        """The loss of a batch. Unknown labels and known negatives are treated alike.

        Args:
            logits: [batch, classes], before the sigmoid.
            targets: 0/1 [batch, classes]. It is ignored where `known` is false.
            known: a boolean mask [batch, classes]. Without it, every 1 in `targets` is a positive.

        Returns:
            A scalar or, with `reduction="none"`, [batch, classes]; in at least float32.
        """
        x = widened("logits", logits)
        positive, p = observed(x, targets, known)[0], x.sigmoid()
        hill = (self.weight - p) * p.square()
        return self._reduce(torch.where(positive, _focal(x - self.margin, self.gamma), hill))


class LSANLoss(Loss):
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

    def forward(self, logits: Tensor, targets: Tensor, known: Tensor | None = None) -> Tensor:
        """The loss of a batch. Unknown labels and known negatives are treated alike.

        Args:
            logits: [batch, classes], before the sigmoid.
            targets: 0/1 [batch, classes]. It is ignored where `known` is false.
            known: a boolean mask [batch, classes]. Without it, every 1 in `targets` is a positive.

        Returns:
            A scalar or, with `reduction="none"`, [batch, classes]; in at least float32.
        """
        x = widened("logits", logits)
        positive = observed(x, targets, known)[0].to(x.dtype)
        smoothed = self.smoothing + (1 - 2 * self.smoothing) * positive
        return self._reduce(binary_cross_entropy(x, smoothed))


class PartialBCELoss(Loss):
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

    def forward(self, logits: Tensor, targets: Tensor, known: Tensor | None = None) -> Tensor:
        """The loss of a batch. An unknown label gets no gradient.

        Args:
            logits: [batch, classes], before the sigmoid.
            targets: 0/1 [batch, classes]. It is ignored where `known` is false.
            known: a boolean mask [batch, classes]. Without it, every 0 in `targets` is a negative.

        Returns:
            A scalar or, with `reduction="none"`, [batch, classes]; in at least float32.
        """
        x = widened("logits", logits)
        losses = binary_cross_entropy(x, mask("targets", targets, x))
        return self._reduce(losses if known is None else losses * mask("known", known, x))


class AsymmetricLoss(Loss):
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

    def forward(self, logits: Tensor, targets: Tensor, known: Tensor | None = None) -> Tensor:
        """The loss of a batch. An unknown label gets no gradient.

        Args:
            logits: [batch, classes], before the sigmoid.
            targets: 0/1 [batch, classes]. It is ignored where `known` is false.
            known: a boolean mask [batch, classes]. Without it, every 0 in `targets` is a negative.

        Returns:
            A scalar or, with `reduction="none"`, [batch, classes]; in at least float32.
        """
        x = widened("logits", logits)
        log_absent = logsigmoid(-x)  # log(1 − p)
        if self.clip:
            log_absent = log_absent.logaddexp(x.new_full((), math.log(self.clip))).clamp(max=0)
        losses = -torch.where(
            mask("targets", targets, x),
            (-x.detach()).sigmoid() ** self.gamma_positive * logsigmoid(x),
            (x.detach().sigmoid() - self.clip).clamp(min=0) ** self.gamma_negative * log_absent,
        )
        return self._reduce(losses if known is None else losses * mask("known", known, x))
