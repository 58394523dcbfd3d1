"""From a backbone's name to its pretrained towers."""

import textwrap
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import open_clip
import timm
import torch
from torch import Tensor, nn

from fastmlr.scpnet import _minilm
from fastmlr.scpnet._towers import ImageNetTower, ImageTower, OpenClipTower
from fastmlr.scpnet._views import Preprocessing

_SMALL = {"resnet18+minilm": "resnet18", "resnet50+minilm": "resnet50"}
_CHOICES = (
    "A backbone is an open_clip MODEL:WEIGHTS such as RN50:openai, a local checkpoint such as "
    "RN50-quickgelu:path/to/weights.safetensors, a folder with open_clip_config.json and weights, "
    f"or the small {' or '.join(_SMALL)}"
)


@dataclass(frozen=True)
class Backbone:
    image: ImageTower
    text: nn.Module  # `PromptEncoder` takes it, with the tokenizer
    tokenizer: Callable[[list[str]], Tensor]
    scale: float  # on its cosines


def load_backbone(name: str, image_size: int | None, regions: bool) -> Backbone:
    try:
        load = _load_small if name.lower() in _SMALL else _load_open_clip
        return load(name, image_size, regions)
    except Exception as error:  # the hub, torch and open_clip each raise kinds of their own
        reason = textwrap.shorten(str(error), 500)
        raise OSError(f"cannot load the backbone {name!r}: {reason}\n{_CHOICES}") from error


def _load_small(name: str, image_size: int | None, regions: bool) -> Backbone:
    resnet, text = _SMALL[name.lower()], _minilm.shared()
    trunk: Any = timm.create_model(f"{resnet}.a1_in1k", pretrained=True)
    config = trunk.pretrained_cfg
    preprocessing = Preprocessing(image_size or 224, list(config["mean"]), list(config["std"]))
    architecture = {"name": resnet, "temperature": 2, "embed_dim": len(text.centre)}
    tower = ImageNetTower(architecture, preprocessing, regions, trunk)
    tower.head.load_state_dict({"weight": text.imagenet_features.T})
    return Backbone(tower, text, text.tokenize, scale=10)


def _load_open_clip(name: str, image_size: int | None, regions: bool) -> Backbone:
    model, weights = _model_and_weights(name)
    config = open_clip.get_model_config(model)
    if config is None:
        raise ValueError(f"open_clip has no model {model!r}")
    published = open_clip.get_pretrained_cfg(model, weights) if weights else {}
    quick_gelu = bool(config.get("quick_gelu") or published.get("quick_gelu"))
    if weights and not published and f"{model}-quickgelu" in open_clip.list_models():
        warnings.warn(
            f"{model} runs with GELU; if {weights} holds OpenAI's weights, name {model}-quickgelu",
            stacklevel=2,
        )
    clip = open_clip.create_model(
        model,
        pretrained=weights,
        force_quick_gelu=quick_gelu,
        force_image_size=image_size,
        require_pretrained=True,
    )
    pixels = open_clip.get_model_preprocess_cfg(clip)
    size = int(torch.tensor(pixels["size"]).max())
    architecture = {
        "embed_dim": config["embed_dim"],
        "vision_cfg": config["vision_cfg"] | {"image_size": size, "timm_model_pretrained": False},
        "quick_gelu": quick_gelu,
    }
    preprocessing = Preprocessing(size, list(pixels["mean"]), list(pixels["std"]))
    tower = OpenClipTower(architecture, preprocessing, regions, clip.visual)
    return Backbone(tower, clip, open_clip.get_tokenizer(model), clip.logit_scale.exp().item())


def _model_and_weights(name: str) -> tuple[str, str | None]:
    if name.startswith(("hf-hub:", "local-dir:")):
        return name, None
    if Path(name).is_dir():
        return f"local-dir:{name}", None
    if Path(name).is_file():
        raise ValueError("a file of weights does not say which model it is for")
    model, _, weights = name.partition(":")
    model = model.replace("/", "-")  # OpenAI writes ViT-B/32
    return model, str(Path(weights).expanduser()) if weights else "openai"
