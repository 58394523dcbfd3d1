from torch import Tensor, nn

from fastmlr._core import checks
from fastmlr.ops._runtime.routing import Backend
from fastmlr.ops.dcca_penalty import dcca_penalty
from fastmlr.ops.smacof_stress import smacof_stress


class DCSPELoss(nn.Module):
    """stress_weight · Φ(E) + lam · Ψ(P, E): SMACOF's stress, and the deep CCA penalty.

    Φ keeps the label sets' distances among their latent points E. Ψ ties the features' points P to
    E, and keeps both uncorrelated.

    Args:
        lam: the weight of Ψ. 0 leaves DMDS, and as nothing would then train P, it is fitted to a
            detached E by least squares.
        alpha: the weight of the two Gram terms within Ψ.
        stress_weight: the weight of Φ. 0 leaves DCCA alone.
        reduction: "sum" is the paper's. For points of [n, M], "mean" divides Φ by n², and takes
            Ψ(√c·P, √c·E) / M with c = M / n, which suits unit vectors.
        backend: passed to `smacof_stress` and `dcca_penalty`.

    Example:
        >>> import torch
        >>> from fastmlr.dcspe import DCSPELoss
        >>> e = torch.eye(2)  # uncorrelated, and √2 apart
        >>> wanted = torch.tensor([[0, 2**0.5], [2**0.5, 0]])
        >>> loss = DCSPELoss(lam=1, alpha=0.5, reduction="sum")
        >>> round(loss(e, e, wanted).item(), 3), round(loss(-e, e, wanted).item(), 3)
        (0.0, 8.0)
    """

    def __init__(
        self,
        *,
        lam: float = 5.0,
        alpha: float = 0.05,
        stress_weight: float = 50.0,
        reduction: str = "mean",
        backend: Backend = "auto",
    ) -> None:
        super().__init__()
        self.lam = checks.number("lam", lam, low=0)
        self.alpha = checks.number("alpha", alpha, low=0)
        self.stress_weight = checks.number("stress_weight", stress_weight, low=0)
        checks.choice("reduction", reduction, ("mean", "sum"))
        self.reduction, self.backend = reduction, backend

    def forward(
        self, p: Tensor, e: Tensor, dissimilarity: Tensor, weights: Tensor | None = None
    ) -> Tensor:
        """The loss of one batch.

        Args:
            p: the features' latent points, [n, M].
            e: the label sets' latent points, [n, M].
            dissimilarity: the distances that `e` should keep, [n, n], as from `LabelGeometry`.
            weights: of each pair, [n, n], or None for 1.

        Returns:
            A scalar.
        """
        checks.tensor("p", p, (2,), "[n, M]")
        checks.tensor("e", e, (2,), "[n, M]")
        checks.shape("e", e, p.shape, "like p")
        n, m = p.shape if self.reduction == "mean" else (1, 1)
        if self.lam:
            pair = (p, e) if m == n else (p * (m / n) ** 0.5, e * (m / n) ** 0.5)
            loss = dcca_penalty(*pair, alpha=self.alpha, backend=self.backend) * (self.lam / m)
        else:
            loss = (p - e.detach()).square().sum() / n
        if not self.stress_weight:
            return loss
        stress = smacof_stress(e, dissimilarity, weights, backend=self.backend)
        return loss.add(stress, alpha=self.stress_weight / n**2)
