import torch
from torch import Tensor, nn

from fastmlr.ops._runtime.routing import Backend
from fastmlr.ops.label_loss.labels import AnyLabels
from fastmlr.ops.label_loss.rule import find_rule
from fastmlr.ops.linear_loss import linear_loss


class LinearLoss(nn.Linear):
    """An output layer with its loss fused in, for many labels.

    Given targets it returns the loss, and never stores the logits. Without them it is the plain
    `torch.nn.Linear`, whose state dict it shares.

    Args:
        in_features: The width of the hidden rows.
        out_features: The number of labels.
        bias: Whether each label has one.
        loss: "bce", "asl", "squared_hinge", "hill" or "splc", or a label loss of `fastmlr.nn`.
        reduction: "mean" or "sum" over all batch × labels entries.
        pos_weight: [labels]. Multiplies the loss of each label's positives.
        class_weight: [labels]. Multiplies all of each label's loss.
        smoothing: In [0, 0.5). Targets of 0 and 1 become `smoothing` and 1 − `smoothing`.
        backend: As for `fastmlr.linear_loss`.
        device: Of the parameters.
        dtype: Of the parameters.

    Example:
        >>> import torch, fastmlr
        >>> head, hidden = fastmlr.nn.LinearLoss(16, 5000, loss="asl"), torch.randn(2, 16)
        >>> head(hidden, fastmlr.LabelIndices(torch.tensor([[7, 4999], [12, -1]]))).backward()
        >>> head.weight.grad.shape, head(hidden).shape
        (torch.Size([5000, 16]), torch.Size([2, 5000]))
    """

    pos_weight: Tensor | None
    class_weight: Tensor | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        loss: str | nn.Module = "bce",
        reduction: str = "mean",
        pos_weight: Tensor | None = None,
        class_weight: Tensor | None = None,
        smoothing: float = 0,
        backend: Backend = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        find_rule(loss)  # refuses an unknown one now, not at the first step
        self.loss, self.reduction, self.smoothing = loss, reduction, smoothing
        self.backend = backend
        self.register_buffer("pos_weight", pos_weight, persistent=False)
        self.register_buffer("class_weight", class_weight, persistent=False)

    def forward(
        self,
        hidden: Tensor,
        targets: AnyLabels | None = None,
        known: AnyLabels | None = None,
        *,
        row_weight: Tensor | None = None,
    ) -> Tensor:
        """The loss of a batch, or its logits.

        Args:
            hidden: [batch, in_features].
            targets: [batch, labels] as a dense or sparse tensor, or a `LabelIndices`.
            known: Which labels are known, in any of those forms.
            row_weight: [batch]. Multiplies each row's loss.

        Returns:
            A scalar; or without `targets`, the logits [batch, labels].
        """
        if targets is None:
            return super().forward(hidden)
        return linear_loss(
            hidden, self.weight, targets, bias=self.bias, loss=self.loss, known=known,
            reduction=self.reduction, pos_weight=self.pos_weight, class_weight=self.class_weight,
            row_weight=row_weight, smoothing=self.smoothing, backend=self.backend,
        )  # fmt: skip
