"""The model as it trains: a method's label features, the GCN and the image tower."""

import math
from typing import Any, Self

import torch
from torch import Tensor, nn

from fastmlr import LabelGraph
from fastmlr.nn import SemanticAssociation
from fastmlr.scpnet._backbones import Backbone
from fastmlr.scpnet._settings import Settings
from fastmlr.scpnet._tagger import Tagger


class Vectors(nn.Module):
    """Label features that no text tower makes: those of a linear classifier, or fixed ones."""

    def __init__(self, vectors: Tensor) -> None:
        super().__init__()
        self.vectors = nn.Parameter(vectors.clone())

    def forward(self) -> Tensor:
        return self.vectors


class Network(nn.Module):
    """`labels()` gives the label features. The names of its parameters are in checkpoints."""

    def __init__(
        self,
        backbone: Backbone,
        labels: nn.Module,
        name_features: Tensor,
        prior: LabelGraph,
        settings: Settings,
        decoder: type[Tagger],
    ) -> None:
        super().__init__()
        self.settings, self.tower, self.decoder = settings, backbone.image, decoder
        self.name_features, self.prior = name_features, prior
        # Prompts that do not train are encoded once, which leaves the text tower out of the loop.
        self.labels = labels if settings.prompt_lr else Vectors(labels().detach())
        self.association: nn.Module = nn.Identity()
        if settings.gcn_depth:
            self.association = SemanticAssociation(
                self.prior.softmax(settings.tau) if settings.gcn_softmax else self.prior,
                self.name_features.shape[1],
                depth=settings.gcn_depth,
                zero_init=settings.gcn_zero_init,
            )
        self.log_scale = nn.Parameter(torch.tensor(math.log(settings.scale or backbone.scale)))
        self.bias = nn.Parameter(torch.full((len(name_features),), float(settings.bias or 0)))
        for parameters, rate in self._rates():
            for parameter in parameters:
                parameter.requires_grad_(rate > 0)

    def _rates(self) -> list[tuple[list[nn.Parameter], float]]:
        settings = self.settings
        return [
            ([*self.tower.trunk.parameters()], settings.image_lr * settings.train_image_tower),
            ([*self.tower.head.parameters()], settings.projection_lr),
            ([*self.labels.parameters()], settings.prompt_lr),
            ([*self.association.parameters()], settings.gcn_lr),
            ([self.log_scale], settings.logit_lr * (settings.scale is None)),
            ([self.bias], settings.logit_lr * (settings.bias is not None)),
        ]

    def parameter_groups(self) -> list[dict[str, Any]]:
        """For Adam, each with its `peak_lr`. Biases and norms get no weight decay."""
        return [
            {"params": chosen, "peak_lr": rate, "weight_decay": self.settings.weight_decay * decays}
            for parameters, rate in self._rates()
            for decays in (True, False)
            if rate and (chosen := [x for x in parameters if (x.ndim > 1) == decays])
        ]

    def changing_state(self) -> dict[str, Tensor]:
        """The tensors that training changes, on their own memory."""
        state = {name: x.detach() for name, x in self.named_parameters() if x.requires_grad}
        if self.settings.train_image_tower and not self.settings.freeze_batch_norm:
            statistics = self.tower.named_buffers("tower")
            state |= {name: x for name, x in statistics if x.is_floating_point()}
        return state

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if not self.settings.train_image_tower:
            self.tower.eval()
        elif self.settings.freeze_batch_norm:
            for module in self.tower.modules():
                if isinstance(module, nn.BatchNorm2d):
                    module.eval()
        return self

    def forward(self, views: Tensor) -> tuple[Tensor, ...]:
        """The logits of each view in `views`: the weak one, and perhaps the strong and the teacher.

        `views` is [batch, 1 or 3, ...], of images or of the trunk's cached features.
        """
        labels, scale = self.association(self.labels()), self.log_scale.exp()

        def score(x: Tensor) -> Tensor:
            encoded = self.tower.encode(x) if x.ndim == 4 else x
            return self.decoder.logits(self.tower.head(encoded), labels, scale, self.bias)

        if views.shape[1] == 1:
            return (score(views[:, 0]),)
        with torch.no_grad():
            teacher = score(views[:, 2])
        # Autocast must not hand the students the weights that it cast with no graph.
        torch.clear_autocast_cache()
        return score(views[:, 0]), score(views[:, 1]), teacher

    @torch.no_grad()
    def tagger(self, zero_shot: bool = False) -> Tagger:
        """With the label features computed once. It shares this network's image tower."""
        if zero_shot:
            labels = self.decoder.zero_shot_labels(self.name_features)
        else:
            labels = self.association(self.labels())
        tagger = self.decoder(self.tower, labels, self.log_scale.exp(), self.bias)
        return tagger.to(self.bias.device)
