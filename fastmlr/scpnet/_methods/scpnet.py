"""SCPNet: learned prompts, a GCN over the label prior, and a teacher."""

from types import MappingProxyType

from torch import Tensor, nn

from fastmlr.scpnet._methods.base import Method, Prompts
from fastmlr.scpnet._setting_groups import AllSettings


class StructuredPrior(Method):
    defaults = MappingProxyType({})  # the settings' own are this method's

    def label_module(
        self, prompts: Prompts, name_features: Tensor, settings: AllSettings
    ) -> nn.Module:
        return prompts(settings.prompts.context)
