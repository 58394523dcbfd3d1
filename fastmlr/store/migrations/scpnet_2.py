"""SCPNet's format 2, of fastmlr 0.2: every tower resized bicubically, and no logit was shifted."""

from typing import Any

ADDED: dict[str, Any] = {"resize_filter": "bicubic", "shift_logits": False}


def upgrade(description: dict[str, Any], tensors: dict[str, Any]) -> None:
    description["settings"] = ADDED | description["settings"]
    description["schema"] = {"kind": "images"}
    description["image_tower"]["revision"] = None
    description["image_tower"]["preprocessing"]["resize_filter"] = "bicubic"
