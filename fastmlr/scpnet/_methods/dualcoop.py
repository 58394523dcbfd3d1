"""DualCoOp: a positive and a negative prompt for each class, compared region by region."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from fastmlr.scpnet._methods.base import CLASSIFIER_ONLY, Method
from fastmlr.scpnet._prompts import PromptEncoder
from fastmlr.scpnet._tagger import Tagger

_REGION_SHARPNESS = 20  # a region's weight is softmax(sharpness · its positive cosine)
_DEFAULTS = {
    **CLASSIFIER_ONLY,
    "context": 16,
    "loss": "asl",
    "scale": 100,
    "bias": None,
    "train_image_tower": False,
    "projection_lr": 0,
}


class RegionTagger(Tagger):
    """Images are [batch, regions, d], and labels [2, classes, d] with the positive ones first."""

    regions = True

    @staticmethod
    def agreement(images: Tensor, labels: Tensor) -> Tensor:
        positive, negative = torch.einsum("brd,scd->sbrc", images, labels)
        weights = (_REGION_SHARPNESS * positive).softmax(dim=1)
        return (weights * (positive - negative)).sum(1)

    @staticmethod
    def zero_shot_labels(name_features: Tensor) -> Tensor:
        return torch.stack([name_features, torch.zeros_like(name_features)])  # no negative prompt


class _PromptPair(nn.Module):
    def __init__(self, positive: PromptEncoder, negative: PromptEncoder) -> None:
        super().__init__()
        self.positive, self.negative = positive, negative

    def forward(self) -> Tensor:
        return torch.stack([self.positive(), self.negative()])


class DualCoOp(Method):
    defaults = _DEFAULTS
    decoder = RegionTagger

    def label_module(
        self, prompts: Callable[[], PromptEncoder], name_features: Tensor
    ) -> nn.Module:
        return _PromptPair(prompts(), prompts())
