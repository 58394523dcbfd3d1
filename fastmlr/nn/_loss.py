from torch import Tensor, nn

from fastmlr._core import checks


class Loss(nn.Module):
    """A loss with torch's `reduction` argument."""

    def __init__(self, reduction: str) -> None:
        super().__init__()
        checks.choice("reduction", reduction, ("mean", "sum", "none"))
        self.reduction = reduction

    def _reduce(self, losses: Tensor) -> Tensor:
        if self.reduction == "none" or losses.ndim == 0:
            return losses
        return losses.mean() if self.reduction == "mean" else losses.sum()
