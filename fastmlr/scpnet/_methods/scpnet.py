"""SCPNet: learned prompts, a GCN over the label prior, and a teacher."""

from collections.abc import Callable
from types import MappingProxyType

from torch import Tensor, nn

from fastmlr.scpnet._methods.base import Method
from fastmlr.scpnet._prompts import PromptEncoder


class StructuredPrior(Method):
    defaults = MappingProxyType({})  # those of `Settings` are this method's

    def label_module(
        self, prompts: Callable[[], PromptEncoder], name_features: Tensor
    ) -> nn.Module:
        return prompts()
