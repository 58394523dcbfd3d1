"""A cosine classifier that starts from random vectors, so the class names tell it nothing."""

from types import MappingProxyType

import torch
from torch import Tensor, nn

from fastmlr.scpnet._methods.base import CLASSIFIER_ONLY, Method, Prompts
from fastmlr.scpnet._network import Vectors
from fastmlr.scpnet._setting_groups import AllSettings


class Linear(Method):
    defaults = MappingProxyType({**CLASSIFIER_ONLY, "scale": 10})

    def label_module(
        self, prompts: Prompts, name_features: Tensor, settings: AllSettings
    ) -> nn.Module:
        return Vectors(0.01 * torch.randn_like(name_features))
