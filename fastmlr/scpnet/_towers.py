"""Image towers. A saved model rebuilds its own from `description`, with no download."""

from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from fastmlr.scpnet._views import Preprocessing

_NO_TEXT = {"context_length": 1, "vocab_size": 1, "width": 1, "heads": 1, "layers": 1}


class ImageTower(nn.Module):
    """`head(encode(images))` is [batch, d], or with `regions` [batch, regions, d].

    `encode` runs the pretrained `trunk`, whose output can be cached while it is frozen.
    """

    family: str
    trunk: Any

    def __init__(
        self, architecture: dict[str, Any], preprocessing: Preprocessing, regions: bool
    ) -> None:
        super().__init__()
        self.preprocessing, self.regions = preprocessing, regions
        self.head: nn.Module = nn.Identity()
        self.description = {
            "family": self.family,
            "architecture": architecture,
            "preprocessing": asdict(preprocessing),
            "regions": regions,
        }

    def encode(self, images: Tensor) -> Tensor:
        raise NotImplementedError


class OpenClipTower(ImageTower):
    family = "open_clip"

    def __init__(
        self,
        architecture: dict[str, Any],
        preprocessing: Preprocessing,
        regions: bool,
        trunk: nn.Module | None = None,
    ) -> None:
        import open_clip

        super().__init__(architecture, preprocessing, regions)
        self.trunk = trunk or open_clip.CLIP(**architecture, text_cfg=_NO_TEXT).visual
        self._is_resnet = isinstance(self.trunk, open_clip.modified_resnet.ModifiedResNet)
        is_vit = isinstance(self.trunk, open_clip.transformer.VisionTransformer)
        if regions and not (self._is_resnet or (is_vit and self.trunk.attn_pool is None)):
            raise ValueError("DualCoOp needs one of CLIP's own ResNets or ViTs as its backbone")
        if is_vit:
            self.trunk.output_tokens = regions

    def encode(self, images: Tensor) -> Tensor:
        trunk = self.trunk
        if not self.regions:
            return trunk(images)
        if self._is_resnet:
            grid = trunk.layer4(trunk.layer3(trunk.layer2(trunk.layer1(trunk.stem(images)))))
            return trunk.attnpool.c_proj(trunk.attnpool.v_proj(grid.flatten(2).mT))
        patches = trunk(images)[1]
        return (trunk.ln_post(patches) if trunk.final_ln_after_pool else patches) @ trunk.proj


class ImageNetTower(ImageTower):
    """A ResNet's softened ImageNet probabilities. The head maps each class to its text feature."""

    family = "imagenet"

    def __init__(
        self,
        architecture: dict[str, Any],
        preprocessing: Preprocessing,
        regions: bool,
        trunk: nn.Module | None = None,
    ) -> None:
        import timm

        super().__init__(architecture, preprocessing, regions)
        self.trunk = trunk or timm.create_model(architecture["name"])
        self.temperature = architecture["temperature"]
        self.head = nn.Linear(self.trunk.num_classes, architecture["embed_dim"], bias=False)

    def encode(self, images: Tensor) -> Tensor:
        grid = self.trunk.forward_features(images.contiguous(memory_format=torch.channels_last))
        logits = self.trunk.fc(grid.flatten(2).mT if self.regions else grid.mean((2, 3)))
        return (logits / self.temperature).softmax(-1)


def rebuild(description: dict[str, Any]) -> ImageTower:
    """With random weights, for the saved ones to replace."""
    tower = {x.family: x for x in (OpenClipTower, ImageNetTower)}[description["family"]]
    preprocessing = Preprocessing(**description["preprocessing"])
    return tower(description["architecture"], preprocessing, description["regions"])
