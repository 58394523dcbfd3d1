"""Pretrained image towers, each with the text tower that it was trained against.

A family of them is one file here and one entry of `FAMILIES`. It imports its libraries only when it
is used, so that a saved model loads only its own.
"""

import re
import textwrap
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fastmlr._core import checks
from fastmlr.encoders.images.imagenet_resnets import ImageNetTower
from fastmlr.encoders.images.open_clip_models import OpenClipTower
from fastmlr.encoders.images.tower import Backbone, ImageTower, Regions
from fastmlr.encoders.images.transformers_models import TransformersTower
from fastmlr.encoders.images.views import Preprocessing

__all__ = ["FAMILIES", "Backbone", "ImageTower", "load_backbone", "restore_tower"]

# The first that recognises a name loads it.
FAMILIES: tuple[type[ImageTower], ...] = (TransformersTower, ImageNetTower, OpenClipTower)

_MOST_LAYERS, _LARGEST_SIZE = 256, 2**20


def load_backbone(name: str, image_size: int | None, regions: Regions | None = None) -> Backbone:
    family = next(family for family in FAMILIES if family.recognises(name))
    try:
        backbone = family.pretrained(name, image_size)
    except ImportError as error:
        raise ImportError(
            f"the backbone {name!r} needs more than is installed ({str(error).strip():.200}): "
            "pip install 'fastmlr[vision]'"
        ) from error
    except Exception as error:  # the hub, torch and open_clip each raise kinds of their own
        reason = textwrap.shorten(str(error), 500)
        if "trust_remote_code" in str(error):
            reason = "it needs code of its own, which fastmlr never runs"
        choices = "; or ".join(family.names for family in FAMILIES)
        raise OSError(
            f"cannot load the backbone {name!r}: {reason}\nA backbone is {choices}"
        ) from error
    backbone.image.regions = regions
    return backbone


def restore_tower(description: dict[str, Any], weights: Mapping[str, Tensor]) -> ImageTower:
    """From `ImageTower.description`, which may have been edited, and its `state_dict`."""
    family = {family.family: family for family in FAMILIES}[description["family"]]
    architecture = description["architecture"]
    preprocessing = Preprocessing(**description["preprocessing"])
    _check_sizes("architecture", architecture)
    with torch.device("meta"):  # sizes that are not the weights' are refused with no memory taken
        family(architecture, preprocessing).load_state_dict(weights, assign=True)
    with torch.random.fork_rng(devices=[]):
        tower = family(architecture, preprocessing)
    tower.load_state_dict(weights)
    tower.regions, tower.revision = description["regions"], description["revision"]
    return tower


def _check_sizes(name: str, value: Any) -> None:
    """Even on the meta device, each layer takes time and memory."""
    if isinstance(value, dict):
        for key, x in value.items():
            _check_sizes(key, x)
    elif isinstance(value, list | tuple):
        for x in value:
            _check_sizes(name, x)
    elif type(value) is int and value > 0:
        counts_layers = re.search("layers|depth", name)
        checks.integer(name, value, 1, _MOST_LAYERS if counts_layers else _LARGEST_SIZE)
