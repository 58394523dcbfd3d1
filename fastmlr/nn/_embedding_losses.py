from torch import Tensor

from fastmlr._core import checks
from fastmlr.backends.routing import Backend
from fastmlr.nn._loss import Loss
from fastmlr.ops.dcca import dcca_penalty
from fastmlr.ops.stress import smacof_stress


class StressLoss(Loss):
    """`smacof_stress`. `reduction` runs over the batch; each problem is a sum over its pairs."""

    def __init__(self, *, reduction: str = "mean", backend: Backend = "auto") -> None:
        super().__init__(reduction)
        self.backend = backend

    def forward(self, z: Tensor, dissimilarity: Tensor, weights: Tensor | None = None) -> Tensor:
        return self._reduce(smacof_stress(z, dissimilarity, weights, backend=self.backend))


class DCCALoss(Loss):
    """`dcca_penalty`. `reduction` runs over the batch of problems."""

    def __init__(
        self, *, alpha: float = 0.5, reduction: str = "mean", backend: Backend = "auto"
    ) -> None:
        super().__init__(reduction)
        self.alpha = checks.number("alpha", alpha, low=0)
        self.backend = backend

    def forward(self, p: Tensor, e: Tensor) -> Tensor:
        return self._reduce(dcca_penalty(p, e, alpha=self.alpha, backend=self.backend))
