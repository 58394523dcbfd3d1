"""The model as it trains: a method's label features, the GCN and the image tower."""

import math
from typing import Any, Self

import torch
from torch import Tensor, nn

from fastmlr import LabelGraph
from fastmlr.encoders.images import Backbone
from fastmlr.nn import SemanticAssociation
from fastmlr.scpnet._probe import FittedProbe, Probe
from fastmlr.scpnet._setting_groups import AllSettings
from fastmlr.scpnet._tagger import BestWindow, Competition, Tagger


class Vectors(nn.Module):
    """Label features that no text tower makes: those of a linear classifier, or fixed ones."""

    def __init__(self, vectors: Tensor) -> None:
        super().__init__()
        self.vectors = nn.Parameter(vectors.clone())

    def forward(self) -> Tensor:
        return self.vectors


class Network(nn.Module):
    """`labels()` gives the label features. The names of its parameters are in checkpoints."""

    left_out: Tensor  # with a probe: see `FittedProbe`

    def __init__(
        self,
        backbone: Backbone,
        labels: nn.Module,
        name_features: Tensor,
        prior: LabelGraph,
        settings: AllSettings,
        decoder: type[Tagger],
        competition: Competition | None = None,
    ) -> None:
        super().__init__()
        self.settings, self.tower, self.decoder = settings, backbone.image, decoder
        self.name_features, self.prior = name_features, prior
        self.competition = competition
        recipe, given = backbone.image.recipe, settings.tower.region_share
        self.region_share, self.best_window = recipe.share if given is None else given, None
        if backbone.image.regions and not decoder.regions:
            self.best_window = BestWindow(
                *torch.tensor([self.region_share, recipe.head_start]).float()
            )
        self.probe: Probe | None = None
        # Prompts that do not train are encoded once, which leaves the text tower out of the loop.
        self.labels = labels if settings.optimiser.prompt_lr else Vectors(labels().detach())
        self.association: nn.Module = nn.Identity()
        if settings.graph.gcn_depth:
            self.association = SemanticAssociation(
                self.prior.softmax(settings.graph.tau)
                if settings.graph.gcn_softmax
                else self.prior,
                self.name_features.shape[1],
                depth=settings.graph.gcn_depth,
                zero_init=settings.graph.gcn_zero_init,
            )
        self.offsets = nn.Parameter(torch.zeros_like(decoder.zero_shot_labels(name_features)))
        scale = (
            settings.model.scale
            if isinstance(settings.model.scale, int | float)
            else backbone.scale
        )
        self.log_scale = nn.Parameter(torch.tensor(math.log(scale)))
        self.bias = nn.Parameter(torch.full((len(name_features),), float(settings.model.bias or 0)))
        for parameters, rate in self._rates():
            for parameter in parameters:
                parameter.requires_grad_(rate > 0)

    def _rates(self) -> list[tuple[list[nn.Parameter], float]]:
        settings = self.settings
        return [
            (
                [*self.tower.trunk.parameters()],
                settings.optimiser.image_lr * settings.tower.train_image_tower,
            ),
            ([*self.tower.head.parameters()], settings.optimiser.projection_lr),
            ([*self.labels.parameters()], settings.optimiser.prompt_lr),
            ([*self.association.parameters()], settings.optimiser.gcn_lr),
            ([self.log_scale], settings.optimiser.logit_lr * (settings.model.scale is None)),
            ([self.bias], settings.optimiser.logit_lr * (settings.model.bias is not None)),
            ([self.offsets], settings.optimiser.label_lr),
        ]

    def add_probe(self, fitted: FittedProbe) -> None:
        self.probe = fitted.probe.to(self.bias.device)
        self.register_buffer("left_out", fitted.left_out.to(self.bias.device), persistent=False)

    def label_features(self) -> Tensor:
        features = self.association(self.labels())
        if not self.settings.optimiser.label_lr:
            return features
        return nn.functional.normalize(features, dim=-1) + self.offsets

    def parameter_groups(self) -> list[dict[str, Any]]:
        """For Adam, each with its `peak_lr`. Biases and norms get no weight decay."""
        return [
            {
                "params": chosen,
                "peak_lr": rate,
                "weight_decay": self.settings.optimiser.weight_decay * decays,
            }
            for parameters, rate in self._rates()
            for decays in (True, False)
            if rate and (chosen := [x for x in parameters if (x.ndim > 1) == decays])
        ]

    def changing_state(self) -> dict[str, Tensor]:
        """The tensors that training changes, on their own memory."""
        state = {name: x.detach() for name, x in self.named_parameters() if x.requires_grad}
        if self.settings.tower.train_image_tower and not self.settings.tower.freeze_batch_norm:
            statistics = self.tower.named_buffers("tower")
            state |= {name: x for name, x in statistics if x.is_floating_point()}
        return state

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if not self.settings.tower.train_image_tower:
            self.tower.eval()
        elif self.settings.tower.freeze_batch_norm:
            for module in self.tower.modules():
                if isinstance(module, nn.BatchNorm2d):
                    module.eval()
        return self

    def forward(self, views: Tensor, rows: Tensor | None = None) -> tuple[Tensor, ...]:
        """The logits of each view in `views`: the weak one, and perhaps the strong and the teacher.

        `views` is [batch, 1 or 3, ...], of images or of the trunk's cached features. A probe needs
        their `rows` among the training photos.
        """
        labels, scale, probed = self.label_features(), self.log_scale.exp(), None
        if self.probe is not None:
            assert rows is not None
            probed = self.probe.share, self.left_out[rows % len(self.left_out)]

        def score(x: Tensor) -> Tensor:
            images = self.tower.head(self.tower.encode(x) if x.ndim == 4 else x)
            parts = self.competition, self.best_window, probed
            return self.decoder.logits(images, labels, scale, self.bias, *parts)

        if views.shape[1] == 1:
            return (score(views[:, 0]),)
        if any(x.training and isinstance(x, nn.BatchNorm2d) for x in self.tower.modules()):
            # One batch, so that all three views are normalised by the same statistics.
            views = self.tower.encode(views.flatten(0, 1)).unflatten(0, views.shape[:2])
        with torch.no_grad():
            teacher = score(views[:, 2])
        # Autocast must not hand the students the weights that it cast with no graph.
        torch.clear_autocast_cache()
        return score(views[:, 0]), score(views[:, 1]), teacher

    @torch.no_grad()
    def tagger(self, zero_shot: bool = False) -> Tagger:
        """With the label features computed once. It shares this network's image tower."""
        if zero_shot:
            labels, probe = self.decoder.zero_shot_labels(self.name_features), None
        else:
            labels, probe = self.label_features(), self.probe
        parts = self.log_scale.exp(), self.bias, self.competition, self.best_window, probe
        return self.decoder(self.tower, labels, *parts).to(self.bias.device)
