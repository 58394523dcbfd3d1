from torch import Tensor

from fastmlr._core import checks
from fastmlr.nn._loss import Loss
from fastmlr.ops._runtime.routing import Backend
from fastmlr.ops.dcca_penalty import dcca_penalty
from fastmlr.ops.smacof_stress import smacof_stress


class StressLoss(Loss):
    """`smacof_stress` as a module: how far points' distances are from given dissimilarities.

    Call it as `loss(z, dissimilarity, weights=None)`, for points [n, m] or [batch, n, m]. Each
    problem's stress is Σ_{i≠j} w_ij (‖z_i − z_j‖ − δ_ij)², a sum over its ordered pairs.

    Args:
        reduction: "mean" or "sum" over a batch of problems, or "none".
        backend: that of `fastmlr.smacof_stress`. "auto" chooses by device and dtype.

    Example:
        >>> import torch
        >>> from fastmlr import nn
        >>> z = torch.tensor([[0.0, 0.0], [3.0, 4.0]])  # 5 apart
        >>> dissimilarity = torch.tensor([[0.0, 2.0], [2.0, 0.0]])
        >>> round(nn.StressLoss()(z, dissimilarity).item(), 3)  # (5 − 2)², in both directions
        18.0
    """

    def __init__(self, *, reduction: str = "mean", backend: Backend = "auto") -> None:
        super().__init__(reduction)
        self.backend = backend

    def forward(self, z: Tensor, dissimilarity: Tensor, weights: Tensor | None = None) -> Tensor:
        """The stress of one problem or of a batch.

        Args:
            z: the points, [n, m] or [batch, n, m].
            dissimilarity: the distances to fit, [n, n] or [batch, n, n]. Its diagonal is ignored.
            weights: of each pair, [n, n] or [batch, n, n]. Without them, every pair weighs 1.

        Returns:
            A scalar or, for a batch with `reduction="none"`, [batch].
        """
        return self._reduce(smacof_stress(z, dissimilarity, weights, backend=self.backend))


class DCCALoss(Loss):
    """`dcca_penalty` as a module: draws two embeddings together, and keeps each from collapsing.

    Call it as `loss(p, e)`, both [n, m] or [batch, n, m]. Each problem's penalty is
    ‖P − E‖² + α (‖PᵀP − I‖² + ‖EᵀE − I‖²), in Frobenius norms.

    Args:
        alpha: α ≥ 0, the weight of the two terms that ask for orthonormal columns.
        reduction: "mean" or "sum" over a batch of problems, or "none".
        backend: that of `fastmlr.dcca_penalty`. "auto" chooses by device and dtype.

    Example:
        >>> import torch
        >>> from fastmlr import nn
        >>> p, e = torch.eye(2), torch.zeros(2, 2)
        >>> round(nn.DCCALoss(alpha=0.5)(p, e).item(), 3)  # 2 + 0.5 · (0 + 2)
        3.0
    """

    def __init__(
        self, *, alpha: float = 0.5, reduction: str = "mean", backend: Backend = "auto"
    ) -> None:
        super().__init__(reduction)
        self.alpha = checks.number("alpha", alpha, low=0)
        self.backend = backend

    def forward(self, p: Tensor, e: Tensor) -> Tensor:
        """The penalty of one problem or of a batch.

        Args:
            p: one embedding of n rows, [n, m] or [batch, n, m].
            e: the other embedding of the same rows, shaped like `p`.

        Returns:
            A scalar or, for a batch with `reduction="none"`, [batch].
        """
        return self._reduce(dcca_penalty(p, e, alpha=self.alpha, backend=self.backend))
