"""What a method supplies: its defaults, its network, its objective and its decoder."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fastmlr.data import ImageSet
from fastmlr.scpnet._backbones import Backbone
from fastmlr.scpnet._network import Network
from fastmlr.scpnet._objective import Objective, ObjectiveWithTeacher
from fastmlr.scpnet._prior import build_prior
from fastmlr.scpnet._prompts import PromptEncoder
from fastmlr.scpnet._settings import Settings
from fastmlr.scpnet._tagger import Tagger

# The defaults of a method that has neither SCPNet's GCN nor its teacher.
CLASSIFIER_ONLY: Mapping[str, Any] = {"gcn_depth": 0, "lambda_cst": 0, "lambda_dstl": 0}


class Method(ABC):
    """It holds no state. What a checkpoint needs is in the network and the objective."""

    defaults: Mapping[str, Any]  # they override the preset, and the user's settings override them
    decoder: type[Tagger] = Tagger

    def network(
        self,
        backbone: Backbone,
        class_names: list[str],
        settings: Settings,
        similarity: Tensor | None,
    ) -> Network:
        """Untrained. `similarity` is the prior's, [classes, classes], unless the names give it."""
        names = [name.replace("_", " ") for name in class_names]
        prompts = partial(PromptEncoder, backbone.text, backbone.tokenizer, names)
        # A random context would give a random prior.
        text = settings.context if isinstance(settings.context, str) else Settings.context
        with torch.no_grad():
            name_features = prompts(context=text)().float()
        prior = build_prior(settings, similarity, name_features)
        learned = partial(prompts, context=settings.context, per_class=settings.per_class_context)
        labels = self.label_module(learned, name_features)
        return Network(backbone, labels, name_features, prior, settings, self.decoder)

    @abstractmethod
    def label_module(
        self, prompts: Callable[[], PromptEncoder], name_features: Tensor
    ) -> nn.Module:
        """The module whose call gives the label features that `decoder` scores images against.

        `prompts()` makes new prompts to learn. `name_features` are zero-shot, [classes, d].
        """

    def objective(self, photos: ImageSet, network: Network) -> Objective:
        """Any method may have the teacher, through the weights of its two losses."""
        settings = network.settings
        if settings.lambda_cst or settings.lambda_dstl:
            return ObjectiveWithTeacher(photos, settings, network.prior)
        return Objective(photos, settings)
