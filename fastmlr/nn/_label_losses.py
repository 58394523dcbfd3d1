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
    """A focal margin loss that takes an unknown label with p above `threshold` for a positive.

    Without `known`, every 0 is unknown. Pass `relabel=False` during the first epoch.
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
        x = widened("logits", logits)
        positive, negative = observed(x, targets, known)
        rest = torch.where(~negative & (x.sigmoid() > self.threshold), x, -x) if relabel else -x
        return self._reduce(_focal(torch.where(positive, x - self.margin, rest), self.gamma))


class HillLoss(Loss):
    """SPLC's term for the known positives, and (`weight` − p)·p² for every other label."""

    def __init__(
        self, *, margin: float = 1, gamma: float = 2, weight: float = 1.5, reduction: str = "mean"
    ) -> None:
        super().__init__(reduction)
        self.margin = checks.number("margin", margin)
        self.gamma = checks.number("gamma", gamma, low=0)
        self.weight = checks.number("weight", weight, low=1)

    def forward(self, logits: Tensor, targets: Tensor, known: Tensor | None = None) -> Tensor:
        x = widened("logits", logits)
        positive, p = observed(x, targets, known)[0], x.sigmoid()
        hill = (self.weight - p) * p.square()
        return self._reduce(torch.where(positive, _focal(x - self.margin, self.gamma), hill))


class LSANLoss(Loss):
    """BCE against 1 − `smoothing` for the known positives, and `smoothing` for all others."""

    def __init__(self, *, smoothing: float = 0.1, reduction: str = "mean") -> None:
        super().__init__(reduction)
        self.smoothing = checks.number("smoothing", smoothing, low=0, below=0.5)

    def forward(self, logits: Tensor, targets: Tensor, known: Tensor | None = None) -> Tensor:
        x = widened("logits", logits)
        positive = observed(x, targets, known)[0].to(x.dtype)
        smoothed = self.smoothing + (1 - 2 * self.smoothing) * positive
        return self._reduce(binary_cross_entropy(x, smoothed))


class PartialBCELoss(Loss):
    """BCE, and 0 for an unknown label. Without `known`, every 0 is a negative."""

    def __init__(self, *, reduction: str = "mean") -> None:
        super().__init__(reduction)

    def forward(self, logits: Tensor, targets: Tensor, known: Tensor | None = None) -> Tensor:
        x = widened("logits", logits)
        losses = binary_cross_entropy(x, mask("targets", targets, x))
        return self._reduce(losses if known is None else losses * mask("known", known, x))


class AsymmetricLoss(Loss):
    """ASL with detached weights, and 0 for an unknown label.

    Without `known`, every 0 is a negative. A negative's probability is first lowered by `clip`.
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
