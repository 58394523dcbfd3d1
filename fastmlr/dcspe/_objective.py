"""What a training step minimises. None of it waits for the device, so a CUDA graph can hold it."""

from dataclasses import dataclass

from torch import Tensor

from fastmlr.dcspe._batches import LabelBatch
from fastmlr.dcspe._geometry import LabelGeometry
from fastmlr.dcspe._loss import DCSPELoss
from fastmlr.dcspe._network import DCSPENetwork
from fastmlr.dcspe._sparse_rows import Rows
from fastmlr.ops.linear_loss import linear_loss


@dataclass(frozen=True)
class Objective:
    """The DCSPE loss alone."""

    geometry: LabelGeometry
    loss: DCSPELoss

    def losses(self, network: DCSPENetwork, x: Rows, y: LabelBatch, rows: Tensor) -> list[Tensor]:
        """The terms of the objective, of which the first is the DCSPE loss.

        `rows` are the places of `x` and `y` in the training set.
        """
        return [self._embedding_loss(network, network.embed_features(x), y.positives, rows)]

    def _embedding_loss(self, network: DCSPENetwork, p: Tensor, y: Rows, rows: Tensor) -> Tensor:
        return self.loss(p, network.embed_labels(y), *self.geometry(y, rows))


@dataclass(frozen=True)
class ObjectiveWithHead(Objective):
    """Adds the head's BCE: summed over a row's known labels, and averaged over the rows."""

    negatives: int | None  # labels drawn beside the batch's own; None for all at every step

    def losses(self, network: DCSPENetwork, x: Rows, y: LabelBatch, rows: Tensor) -> list[Tensor]:
        hidden, head = network._hidden(x), network.head
        targets, known = y.for_loss()
        # The mean is taken by `row_weight`, which spares a pass over the weight's gradient.
        cross_entropy = linear_loss(
            hidden, head.weight, targets, bias=head.bias, known=known, reduction="sum",
            row_weight=hidden.new_full(rows.shape, 1 / len(rows)), negatives=self.negatives,
            generator=network.generator, backend=self.loss.backend,
        )  # fmt: skip
        p = network._project(hidden)
        return [self._embedding_loss(network, p, y.positives, rows), cross_entropy]
