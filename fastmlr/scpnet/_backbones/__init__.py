"""From a backbone's name to its pretrained towers. Each family of them is a module here.

A family imports its libraries only when it is used, so that a saved model loads only its own.
"""

import textwrap
from typing import Any

from fastmlr._core import checks
from fastmlr.scpnet._backbones import clip, hf, small
from fastmlr.scpnet._backbones.base import Backbone, ImageTower
from fastmlr.scpnet._backbones.clip import OpenClipTower
from fastmlr.scpnet._backbones.small import ImageNetTower
from fastmlr.scpnet._views import Preprocessing

__all__ = [
    "Backbone",
    "ImageNetTower",
    "ImageTower",
    "OpenClipTower",
    "load_backbone",
    "rebuild_tower",
]

_TOWERS = {tower.family: tower for tower in (OpenClipTower, ImageNetTower, hf.TransformersTower)}
_CHOICES = (
    "A backbone is hf:NAME or hf:FOLDER for a CLIP or SigLIP model of transformers, an open_clip "
    "MODEL:WEIGHTS such as RN50:openai, a local checkpoint such as "
    "RN50-quickgelu:path/to/weights.safetensors, a folder with open_clip_config.json and weights, "
    f"or the small {' or '.join(small.RESNETS)}"
)


def load_backbone(name: str, image_size: int | None, regions: bool) -> Backbone:
    family = hf if name.startswith(hf.PREFIX) else small if name.lower() in small.RESNETS else clip
    try:
        return family.load(name, image_size, regions)
    except ImportError as error:
        raise ImportError(
            f"the backbone {name!r} needs more than is installed ({str(error).strip():.200}): "
            "pip install 'fastmlr[vision]'"
        ) from error
    except Exception as error:  # the hub, torch and open_clip each raise kinds of their own
        reason = textwrap.shorten(str(error), 500)
        raise OSError(f"cannot load the backbone {name!r}: {reason}\n{_CHOICES}") from error


def rebuild_tower(description: dict[str, Any]) -> ImageTower:
    """From `ImageTower.description`, with random weights for the saved ones to replace."""
    tower = _TOWERS[description["family"]]
    preprocessing = Preprocessing(**description["preprocessing"])
    checks.integer("the image size", preprocessing.size, 1, 4096)  # no weight may depend on it
    return tower(description["architecture"], preprocessing, description["regions"])
