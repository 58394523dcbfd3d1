"""What a training step minimises. None of it waits for the device, so a CUDA graph can hold it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fastmlr.dcspe._geometry import LabelGeometry
from fastmlr.dcspe._loss import DCSPELoss
from fastmlr.dcspe._network import DCSPENetwork
from fastmlr.dcspe._sparse import Rows


@dataclass(frozen=True)
class Objective:
    """The DCSPE loss alone."""

    geometry: LabelGeometry
    loss: DCSPELoss

    def backward_roots(
        self, network: DCSPENetwork, x: Rows, y: Rows, rows: Tensor
    ) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """The tensors that the backward pass starts from, and the objective's gradient at each.

        The first is the DCSPE loss. `rows` are the places of `x` and `y` in the training set.
        """
        loss = self._embedding_loss(network, network(x)[0], y, rows)
        return [loss], [torch.ones_like(loss)]

    def _embedding_loss(self, network: DCSPENetwork, p: Tensor, y: Rows, rows: Tensor) -> Tensor:
        return self.loss(p, network.embed_labels(y), *self.geometry(y, rows))


@dataclass(frozen=True)
class ObjectiveWithHead(Objective):
    """Adds the head's BCE: summed over a row's known labels, and averaged over the rows."""

    has_unknown: bool

    def backward_roots(
        self, network: DCSPENetwork, x: Rows, y: Rows, rows: Tensor
    ) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        p, logits = network(x)
        loss = self._embedding_loss(network, p, y, rows)
        # Only the BCE's gradient is needed. Its value would cost four more passes over the logits.
        target = y.to_dense()
        errors = logits.detach().sigmoid().sub_(target).div_(len(target))
        if self.has_unknown:
            errors *= target == target.floor()  # an unknown label holds a fraction
        return [loss, logits], [torch.ones_like(loss), errors]
