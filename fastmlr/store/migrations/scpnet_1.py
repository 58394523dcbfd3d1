"""SCPNet's format 1, of fastmlr 0.1: no competition, no probe, and every view augmented."""

from typing import Any

# The settings that it lacked, with the values that do what it did.
ADDED: dict[str, Any] = {
    "competition": None,
    "probe": False,
    "label_lr": 0,
    "augment": True,
    "authors_views": False,
}


def upgrade(description: dict[str, Any], tensors: dict[str, Any]) -> None:
    description["settings"] = ADDED | description["settings"]
