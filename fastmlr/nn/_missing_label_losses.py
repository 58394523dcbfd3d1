"""Losses that guess which unknown labels are positives that nobody listed.

A known label costs its BCE in all of them. They depend on the batch, the epoch or a table of their
own, so they are not rules of the `label_loss` kernel, and `linear_loss` does not take them.
"""

import math

import torch
from torch import Tensor, nn

from fastmlr._core import checks
from fastmlr.nn._given_buffers import GivenBuffers
from fastmlr.nn._loss import Loss
from fastmlr.ops._runtime.reference_math import result_dtype
from fastmlr.ops.label_loss import label_loss
from fastmlr.ops.label_loss.labels import AnyLabels, check_labels, to_dense

_SHARES = {"reject": 0.005, "correct": 0.002, "keep": 0.001}
_GR_POWER = 0.01
_ROLE_SURE, _ROLE_UNSURE = 0.995, 0.6  # the table's start at a known label, and its range elsewhere


def _labels(like: Tensor, targets: AnyLabels, known: AnyLabels | None) -> tuple[Tensor, Tensor]:
    """The targets, 0 where unknown, and the mask of the known ones; both dense."""
    checks.tensor("logits", like, (2,), "[batch, classes]")

    def dense(name: str, labels: AnyLabels) -> Tensor:
        check_labels(name, labels, (like.shape[0], like.shape[1]), like)
        return to_dense(labels, like.shape[1])

    given = dense("targets", targets).to(result_dtype(like)).clamp(0, 1)
    is_known = given != 0 if known is None else dense("known", known) > 0
    return given.where(is_known, 0), is_known


def _bce(logits: Tensor, targets: Tensor) -> Tensor:
    return label_loss(logits, targets, reduction="none")


class LargeLoss(Loss):
    """BCE that doubts the batch's highest unknown labels, as in Large Loss Matters (Kim et al.).

    Call it as `loss(logits, targets, known=None, epoch=1)`, all [batch, classes]. An unknown label
    counts as a negative, except for the `suspects`.

    Args:
        mode: "reject" (LL-R) leaves the suspects out. "correct" (LL-Ct) takes them for positives.
            So does "keep" (LL-Cp), for which you also add them to your known positives for good.
        share: Δ, in [0, 1). In epoch t > 1 there are ⌈Δ·(t − 1)·batch·classes⌉ suspects, or with
            "keep" ⌈Δ·batch·classes⌉. By default 0.005, 0.002 and 0.001 for the three modes, which
            suit about 80 classes.
        reduction: "mean" or "sum" over all batch × classes entries, or "none".

    Example:
        >>> import torch
        >>> from fastmlr import nn
        >>> loss = nn.LargeLoss("reject", share=0.1, reduction="none")
        >>> logits, targets = torch.tensor([[0.0, 3.0, 0.0]]), torch.tensor([[1, 0, 0]])
        >>> loss(logits, targets, epoch=1)
        tensor([[0.6931, 3.0486, 0.6931]])
        >>> loss(logits, targets, epoch=2)
        tensor([[0.6931, 0.0000, 0.6931]])
    """

    def __init__(
        self, mode: str = "correct", *, share: float | None = None, reduction: str = "mean"
    ) -> None:
        super().__init__(reduction)
        checks.choice("mode", mode, tuple(_SHARES))
        self.mode = mode
        self.share = checks.number("share", _SHARES[mode] if share is None else share, 0, 1)

    def forward(
        self, logits: Tensor, targets: AnyLabels, known: AnyLabels | None = None, *, epoch: int
    ) -> Tensor:
        """The loss of a batch.

        Args:
            logits: [batch, classes], before the sigmoid.
            targets: [batch, classes] as a dense or sparse tensor, or a `LabelIndices`. One between
                0 and 1 is a soft target.
            known: which labels are known, in any of those forms. Without it, every 0 is unknown.
            epoch: counted from 1. The first has no suspects.

        Returns:
            A scalar or, with `reduction="none"`, [batch, classes]; in at least float32.
        """
        given, is_known = _labels(logits, targets, known)
        suspects = self.suspects(logits, given, is_known, epoch=epoch)
        if self.mode == "reject":
            return self._reduce(_bce(logits, given).masked_fill(suspects, 0))
        return self._reduce(_bce(logits, given.masked_fill(suspects, 1)))

    def suspects(
        self, logits: Tensor, targets: AnyLabels, known: AnyLabels | None = None, *, epoch: int
    ) -> Tensor:
        """The unknown labels with the highest logits in the whole batch, and any that tie.

        Args:
            logits: [batch, classes], before the sigmoid.
            targets: as for `forward`.
            known: as for `forward`.
            epoch: counted from 1.

        Returns:
            A mask of [batch, classes].
        """
        unknown = ~_labels(logits, targets, known)[1]
        past = checks.integer("epoch", epoch, 1) - 1
        share = self.share * (min(past, 1) if self.mode == "keep" else past)
        # Rounding must not lift a whole number to the next.
        count = min(math.ceil(round(share * logits.numel(), 9)), logits.numel())
        if count == 0:
            return torch.zeros_like(unknown)
        candidates = logits.detach().where(unknown, -torch.inf)
        return unknown & (candidates >= candidates.flatten().topk(count).values[-1])


class GRLoss(Loss):
    """The generalised robust loss (Chen et al. 2024): soft guesses, weighted by a bell curve.

    Call it as `loss(logits, targets, known=None, progress=0.0)`, all [batch, classes]. With
    p = σ(logit), an unknown label costs v·[k·(1 − p^0.01) / 0.01 + (1 − k)·p]. The guess is
    k = σ(w·p − 2), and the weight v = exp(−(p − μ)² / 2s²); no gradient flows through either.
    Over a run, w goes from 0 to 2, μ from 0.5 to 0.8 and s from 2 to 0.5.

    Args:
        reduction: "mean" or "sum" over all batch × classes entries, or "none".

    Example:
        >>> import torch
        >>> from fastmlr import nn
        >>> logits, targets = torch.tensor([[0.0, 0.0, 9.0]]), torch.tensor([[1, 0, 0]])
        >>> losses = nn.GRLoss(reduction="none")(logits, targets, progress=1)
        >>> losses.round(decimals=2)  # BCE would charge the last 9
        tensor([[0.6900, 0.4600, 0.4600]])
    """

    def __init__(self, *, reduction: str = "mean") -> None:
        super().__init__(reduction)

    def forward(
        self, logits: Tensor, targets: AnyLabels, known: AnyLabels | None = None, *, progress: float
    ) -> Tensor:
        """The loss of a batch.

        Args:
            logits: [batch, classes], before the sigmoid.
            targets: [batch, classes] as a dense or sparse tensor, or a `LabelIndices`. One between
                0 and 1 is a soft target.
            known: which labels are known, in any of those forms. Without it, every 0 is unknown.
            progress: the share of the run that is done, from 0 to 1.

        Returns:
            A scalar or, with `reduction="none"`, [batch, classes]; in at least float32.
        """
        if not 0 <= checks.number("progress", progress) <= 1:
            raise ValueError(f"progress must be between 0 and 1, got {progress}")
        given, is_known = _labels(logits, targets, known)
        x = logits.to(given.dtype)
        p = x.sigmoid()
        guess = (2 * progress * p.detach() - 2).sigmoid()
        distance = (p.detach() - (0.5 + 0.3 * progress)) / (2 - 1.5 * progress)
        as_positive = -(_GR_POWER * nn.functional.logsigmoid(x)).expm1() / _GR_POWER
        unknown = (-distance.square() / 2).exp() * p.lerp(as_positive, guess)
        return self._reduce(_bce(x, given).where(is_known, unknown))


class ROLELoss(GivenBuffers, Loss):
    """Trains a table of every row's labels beside the model; each teaches the other (Cole et al.).

    Call it as `loss(logits, rows)`. With p the model's probabilities and q the table's, the loss is
    ½·[H(p, q) + H(q, p)]. H(a, b) is the BCE of a against the known labels, plus its BCE against a
    constant b, plus ((the mean of a's row sums − `expected_positives`) / classes)².

    The table is the parameter `estimates`, logits of [rows, classes]. Give it to the optimiser,
    usually at ten times the model's rate. It is dense, so it does not suit very many labels.
    `targets` and `known` are buffers, which are saved and moved with it.

    Args:
        targets: all the training labels, [rows, classes], as a dense or sparse tensor. One between
            0 and 1 is a soft target.
        known: which of them are known. Without it, every 0 is unknown.
        expected_positives: the mean number of true labels in a row.
        reduction: "mean" or "sum" over all batch × classes entries, or "none". Each entry holds the
            whole of H's last term.

    Example:
        >>> import torch
        >>> from fastmlr import nn
        >>> loss = nn.ROLELoss(torch.eye(4), expected_positives=1.5)
        >>> model = torch.nn.Linear(8, 4)
        >>> groups = [{"params": model.parameters()}, {"params": loss.parameters(), "lr": 0.01}]
        >>> optimiser = torch.optim.Adam(groups, lr=0.001)
        >>> loss(model(torch.randn(2, 8)), torch.tensor([0, 3])).backward()
        >>> loss.estimates.grad.any(1)
        tensor([ True, False, False,  True])
    """

    _GIVEN_BUFFERS = "targets", "known"
    targets: Tensor
    known: Tensor

    def __init__(
        self,
        targets: Tensor,
        known: Tensor | None = None,
        *,
        expected_positives: float,
        reduction: str = "mean",
    ) -> None:
        super().__init__(reduction)
        self.expected_positives = checks.positive("expected_positives", expected_positives)
        if not isinstance(targets, Tensor) or targets.ndim != 2:
            raise TypeError("targets must be a tensor of [rows, classes]")
        reach = math.log(_ROLE_UNSURE / (1 - _ROLE_UNSURE))
        start = torch.empty(targets.shape, device=targets.device).uniform_(-reach, reach)
        given, is_known = _labels(start, targets, known)
        self.register_buffer("targets", given)
        self.register_buffer("known", is_known)
        self.estimates = nn.Parameter(given.logit(eps=1 - _ROLE_SURE).where(is_known, start))

    def forward(self, logits: Tensor, rows: Tensor) -> Tensor:
        """The loss of a batch.

        Args:
            logits: [batch, classes], before the sigmoid.
            rows: int64 [batch], each row's place in `targets`.

        Returns:
            A scalar or, with `reduction="none"`, [batch, classes]; in at least float32.
        """
        checks.tensor("logits", logits, (2,), "[batch, classes]")
        estimates = self.estimates.index_select(0, rows)
        checks.shape("logits", logits, estimates.shape, "like the rows and the classes")
        targets, known = self.targets[rows], self.known[rows]

        def taught(student: Tensor, teacher: Tensor) -> Tensor:
            excess = student.sigmoid().sum(1).mean() - self.expected_positives
            given = label_loss(student, targets, known, reduction="none")
            guessed = _bce(student, teacher.detach().sigmoid())
            return given + guessed + (excess / student.shape[1]).square()

        logits = logits.to(result_dtype(logits))
        return self._reduce((taught(logits, estimates) + taught(estimates, logits)) / 2)
