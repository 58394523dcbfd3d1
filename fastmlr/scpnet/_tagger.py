"""What prediction needs: an image tower and fixed label features."""

from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from fastmlr.scpnet._backbones import ImageTower, rebuild_tower


class Tagger(nn.Module):
    """The decoder that scores a class by its cosine with the whole image.

    A method that scores otherwise has a subclass. The keys of its `state_dict` are part of the
    saved format.
    """

    regions = False  # whether it needs a tower that gives a feature for each region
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
    def agreement(images: Tensor, labels: Tensor) -> Tensor:
        """[batch, classes], from unit vectors of [batch, d] and [classes, d]."""
        return images @ labels.T

    @staticmethod
    def zero_shot_labels(name_features: Tensor) -> Tensor:
        """The label features that the class names give by themselves."""
        return name_features

    @classmethod
    def logits(cls, images: Tensor, labels: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
        """float32 [batch, classes]. Training calls it too, with the label features of the step."""
        with torch.autocast(images.device.type, enabled=False):
            images, labels = (nn.functional.normalize(x.float(), dim=-1) for x in (images, labels))
            return scale * cls.agreement(images, labels) + bias

    @classmethod
    def restore(cls, tower: dict[str, Any], tensors: Mapping[str, Tensor]) -> Self:
        with torch.random.fork_rng(devices=[]):
            rebuilt = rebuild_tower(tower)
        tagger = cls(rebuilt, tensors["label_features"], tensors["scale"], tensors["bias"])
        tagger.load_state_dict(tensors)
        return tagger.for_prediction()

    def for_prediction(self) -> Self:
        """Frozen. Even with no graph, torch picks a product's route by its weight's
        `requires_grad`, and the routes can round differently.
        """
        self.zero_grad()
        return self.requires_grad_(False).eval()

    def forward(self, images: Tensor) -> Tensor:
        return self.score_encoded(self.tower.encode(images))

    def score_encoded(self, encoded: Tensor) -> Tensor:
        return self.logits(self.tower.head(encoded), self.label_features, self.scale, self.bias)
