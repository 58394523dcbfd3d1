"""SCPNet: learned prompts, a GCN over the label prior, and a teacher."""

from types import MappingProxyType

from torch import Tensor, nn

from fastmlr.scpnet._methods.base import Method, Prompts
from fastmlr.scpnet._settings import Settings


class StructuredPrior(Method):
    defaults = MappingProxyType({})  # those of `Settings` are this method's

    def label_module(
        self, prompts: Prompts, name_features: Tensor, settings: Settings
    ) -> nn.Module:
        return prompts(settings.context)
