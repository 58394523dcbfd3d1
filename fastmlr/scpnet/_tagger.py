"""What prediction needs: an image tower and fixed label features."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fastmlr.scpnet._towers import ImageTower, rebuild

_REGION_SHARPNESS = 20


def logits(images: Tensor, labels: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    """[batch, classes], in float32, from features of [batch, d] and [classes, d].

    DualCoOp's are [batch, regions, d] and [2, classes, d], the positive prompts first.
    """
    with torch.autocast(images.device.type, enabled=False):
        images, labels = (nn.functional.normalize(x.float(), dim=-1) for x in (images, labels))
        if labels.ndim == 2:
            return scale * (images @ labels.T) + bias
        positive, negative = torch.einsum("brd,scd->sbrc", images, labels)
        weights = (_REGION_SHARPNESS * positive).softmax(dim=1)
        return scale * (weights * (positive - negative)).sum(1) + bias


class Tagger(nn.Module):
    """The keys of its `state_dict` are part of the saved format."""

    label_features: Tensor
    scale: Tensor
    bias: Tensor

    def __init__(
        self, tower: ImageTower, label_features: Tensor, scale: Tensor, bias: Tensor
    ) -> None:
        super().__init__()
        self.tower = tower
        for name, x in {"label_features": label_features, "scale": scale, "bias": bias}.items():
            self.register_buffer(name, x.detach().float().clone())

    @staticmethod
    def restore(tower: dict[str, Any], tensors: Mapping[str, Tensor]) -> "Tagger":
        with torch.random.fork_rng(devices=[]):
            rebuilt = rebuild(tower)
        tagger = Tagger(rebuilt, tensors["label_features"], tensors["scale"], tensors["bias"])
        tagger.load_state_dict(tensors)
        return tagger.eval()

    def forward(self, images: Tensor) -> Tensor:
        return self.score_encoded(self.tower.encode(images))

    def score_encoded(self, encoded: Tensor) -> Tensor:
        return logits(self.tower.head(encoded), self.label_features, self.scale, self.bias)
