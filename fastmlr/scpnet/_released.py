"""Opening the pickles, models and checkpoints of earlier releases.

Their pickles name `_settings.Settings`, `_tagger.Tagger`, `_views.Preprocessing` and
`_prompts._Chunk`, which stay where they are, and the modules below, which have moved.
"""

import sys
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from fastmlr.scpnet import _backbones
from fastmlr.scpnet._backbones import minilm
from fastmlr.scpnet._methods import METHODS
from fastmlr.scpnet._settings import NAMES, Settings

sys.modules.update({"fastmlr.scpnet._towers": _backbones, "fastmlr.scpnet._minilm": minilm})

# The settings that 0.1 lacked, with the values that do what it did.
ADDED: dict[str, Any] = {
    "competition": None,
    "probe": False,
    "label_lr": 0,
    "augment": True,
    "authors_views": False,
}


def migrate(state: dict[str, Any]) -> dict[str, Any]:
    """An estimator's attributes as this release holds them. In 0.1, `Tagger` served all methods."""
    if "_chosen" in state:
        return state
    state = state | {"_settings": replace(state["_settings"], **ADDED), "_chosen": set(NAMES)}
    if state["_fitted"] is None:
        return state
    old, prior = state["_fitted"]
    decoder = METHODS[state["_settings"].method].decoder
    tagger = decoder(old.tower, old.label_features, old.scale, old.bias).for_prediction()
    return state | {"_fitted": (tagger, prior)}


def continuing(settings: Settings, chosen: Collection[str], run: Mapping[str, Any]) -> Settings:
    """A run of 0.1 keeps the defaults that it began with, where the user has `chosen` nothing."""
    if "probe" in run:
        return settings
    before = ADDED | {name: x for name, x in run.items() if name in NAMES}
    return replace(settings, **{name: x for name, x in before.items() if name not in chosen})
