"""What prediction needs: an image tower and fixed label features."""

import math
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from fastmlr.encoders.images import ImageTower, restore_tower
from fastmlr.scpnet._probe import Probe


class Competition(nn.Module):
    """Measures each logit against a soft maximum of its image's others.

    A contrastive model is trained to compare texts for one image, so its cosines with all texts
    rise and fall together from image to image. `rivals` are more unit vectors, [any, d].
    """

    temperature: Tensor
    rivals: Tensor

    def __init__(self, temperature: Tensor, rivals: Tensor) -> None:
        super().__init__()
        self.register_buffer("temperature", temperature)
        self.register_buffer("rivals", rivals)

    def forward(self, logits: Tensor, images: Tensor, scale: Tensor) -> Tensor:
        field = torch.cat([logits, scale * images @ self.rivals.T], dim=1) / self.temperature
        level = field.logsumexp(1, keepdim=True) - math.log(field.shape[1])
        return logits - self.temperature * level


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
        self,
        tower: ImageTower,
        label_features: Tensor,
        scale: Tensor,
        bias: Tensor,
        competition: Competition | None = None,
        probe: Probe | None = None,
    ) -> None:
        super().__init__()
        self.tower, self.competition, self.probe = tower, competition, probe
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
    def logits(
        cls,
        images: Tensor,
        labels: Tensor,
        scale: Tensor,
        bias: Tensor,
        competition: Competition | None = None,
        probed: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        """float32 [batch, classes]. Training calls it too, with the label features of the step.

        `probed` is a probe's share of the logits, and its term of them.
        """
        with torch.autocast(images.device.type, enabled=False):
            images, labels = (nn.functional.normalize(x.float(), dim=-1) for x in (images, labels))
            logits = scale * cls.agreement(images, labels)
            if competition is not None:
                logits = competition(logits, images, scale)
            if probed is not None:
                logits = (1 - probed[0]) * logits + probed[1]
            return logits + bias

    @classmethod
    def restore(cls, tower: dict[str, Any], tensors: Mapping[str, Tensor]) -> Self:
        competition, probe, weights = (
            {key.removeprefix(part): x for key, x in tensors.items() if key.startswith(part)}
            for part in ("competition.", "probe.", "tower.")
        )
        return cls(
            restore_tower(tower, weights),
            *(tensors[name] for name in ("label_features", "scale", "bias")),
            Competition(**competition) if competition else None,
            Probe(**probe) if probe else None,
        ).for_prediction()

    def for_prediction(self) -> Self:
        """Frozen. Even with no graph, torch picks a product's route by its weight's
        `requires_grad`, and the routes can round differently.
        """
        self.zero_grad()
        return self.requires_grad_(False).eval()

    def forward(self, images: Tensor) -> Tensor:
        return self.score_encoded(self.tower.encode(images))

    def score_encoded(self, encoded: Tensor) -> Tensor:
        probe, images = self.probe, self.tower.head(encoded)
        probed = None if probe is None else (probe.share, probe(self.tower.for_regression(encoded)))
        fixed = self.label_features, self.scale, self.bias
        return self.logits(images, *fixed, self.competition, probed)
