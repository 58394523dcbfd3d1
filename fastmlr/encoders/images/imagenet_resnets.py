"""The small backbones: an ImageNet ResNet, joined to MiniLM through ImageNet's class names."""

from typing import Any

import torch
from torch import Tensor, nn

from fastmlr.encoders.images import minilm
from fastmlr.encoders.images.tower import Backbone, ImageTower, WindowRecipe
from fastmlr.encoders.images.views import Preprocessing

RESNETS = {"resnet18+minilm": "resnet18", "resnet50+minilm": "resnet50"}


class ImageNetTower(ImageTower):
    """A ResNet's softened ImageNet probabilities. The head maps each class to its text feature."""

    family = "imagenet"
    names = f"the small {' or '.join(RESNETS)}"
    recipe = WindowRecipe(share=0, head_start=0.5, spans=(2,))

    def __init__(
        self,
        architecture: dict[str, Any],
        preprocessing: Preprocessing,
        trunk: nn.Module | None = None,
    ) -> None:
        import timm

        super().__init__(architecture, preprocessing)
        self.trunk = trunk or timm.create_model(architecture["name"])
        self.temperature = architecture["temperature"]
        self.head = nn.Linear(self.trunk.num_classes, architecture["embed_dim"], bias=False)

    @staticmethod
    def recognises(name: str) -> bool:
        return name.lower() in RESNETS

    @classmethod
    def pretrained(cls, name: str, image_size: int | None) -> Backbone:
        import timm

        resnet, text = RESNETS[name.lower()], minilm.shared()
        trunk: Any = timm.create_model(f"{resnet}.a1_in1k", pretrained=True)
        config = trunk.pretrained_cfg
        preprocessing = Preprocessing(
            image_size or 224, list(config["mean"]), list(config["std"]), config["interpolation"]
        )
        architecture = {"name": resnet, "temperature": 2, "embed_dim": len(text.centre)}
        tower = cls(architecture, preprocessing, trunk)
        tower.head.load_state_dict({"weight": text.imagenet_features.T})
        return Backbone(tower, text, text.tokenize, scale=10)

    def whole(self, images: Tensor) -> Tensor:
        return self._probabilities(self._grid(images).mean((2, 3)))

    def windows(self, images: Tensor) -> Tensor:
        grid = self._grid(images)
        masks = self.recipe.masks(grid.shape[-1]).flatten(1).to(grid)
        means = masks / masks.sum(1, keepdim=True) @ grid.flatten(2).mT
        return self._probabilities(torch.cat([grid.mean((2, 3))[:, None], means], dim=1))

    def tokens(self, images: Tensor) -> Tensor:
        return self._probabilities(self._grid(images).flatten(2).mT)

    def _grid(self, images: Tensor) -> Tensor:
        return self.trunk.forward_features(images.contiguous(memory_format=torch.channels_last))

    def _probabilities(self, features: Tensor) -> Tensor:
        return (self.trunk.fc(features) / self.temperature).softmax(-1)

    def for_regression(self, encoded: Tensor) -> Tensor:
        """The logits again: the unlikely classes say as much of a photo as the likely ones."""
        logits = encoded.clamp(min=1e-30).log()
        return logits - logits.mean(-1, keepdim=True)
