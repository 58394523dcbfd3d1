"""Opening the pickles of earlier releases.

They name `_settings.Settings`, `_tagger.Tagger`, `_views.Preprocessing` and `_prompts._Chunk`,
which stay where they are, and the modules below, which have moved.
"""

import sys
from typing import Any

from fastmlr.scpnet import _backbones
from fastmlr.scpnet._backbones import minilm
from fastmlr.scpnet._methods import METHODS

sys.modules.update({"fastmlr.scpnet._towers": _backbones, "fastmlr.scpnet._minilm": minilm})


def migrate(state: dict[str, Any]) -> dict[str, Any]:
    """An estimator's attributes as this release holds them. In 0.1, `Tagger` served all methods."""
    if state["_fitted"] is None:
        return state
    old, prior = state["_fitted"]
    decoder = METHODS[state["_settings"].method].decoder
    tagger = decoder(old.tower, old.label_features, old.scale, old.bias).for_prediction()
    return state | {"_fitted": (tagger, prior)}
