"""A cosine classifier that starts from random vectors, so the class names tell it nothing."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from fastmlr.scpnet._methods.base import CLASSIFIER_ONLY, Method
from fastmlr.scpnet._network import Vectors
from fastmlr.scpnet._prompts import PromptEncoder


class Linear(Method):
    defaults = CLASSIFIER_ONLY

    def label_module(
        self, prompts: Callable[[], PromptEncoder], name_features: Tensor
    ) -> nn.Module:
        return Vectors(0.01 * torch.randn_like(name_features))
