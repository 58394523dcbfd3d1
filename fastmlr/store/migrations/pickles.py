"""The names in released pickles that have since moved.

A pickle names each class and function by the module that defined it, however private. A module that
is gone gets a stand-in, which imports nothing until a pickle asks it for a name.
"""

import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

_RETIRED = "store.migrations.pickles:Retired"
_RETIRED_MODULE = "store.migrations.scpnet_pickle:RetiredModule"
# For each old module, its names and where they are now. All are under `fastmlr`.
MOVED: dict[str, dict[str, str]] = {
    "_core.labels": {"Known": "labels:Known", "Labels": "labels:LabelMatrix"},
    "data._documents.load": {"load_text": "data:load_text"},
    "data._images": {"ImageSet": "data:ImageSet", "load_images": "data:load_images"},
    "data._images.load": {"load_images": "data:load_images"},
    "data._table": {"Table": "data:Table"},
    "data._tabular": {"load_tabular": "data:load_tabular"},
    "data._tabular.load": {"load_tabular": "data:load_tabular"},
    "data._tabular.numbered": {"Numbered": "data.names:Numbered"},
    "dcspe._linear": {"LinearModel": "dcspe._linear_model:LinearModel"},
    "dcspe._scaling": {"Scaler": _RETIRED},
    "dcspe._text": {"_terms": _RETIRED},
    "ops.dcca": {"dcca_penalty": ":dcca_penalty"},
    "ops.prior": {"topk_prior": ":topk_prior"},
    "ops.propagate": {"sasc": ":sasc"},
    "ops.stress": {"smacof_stress": ":smacof_stress"},
    "reference._dcca": {"dcca_penalty": "reference:dcca_penalty"},
    "reference._nearest": {"nearest": "reference:nearest"},
    "reference._prior": {"topk_prior": "reference:topk_prior"},
    "reference._propagate": {"propagate": "reference:propagate", "sasc": "reference:sasc"},
    "reference._smacof": {"smacof": "reference:smacof"},
    "reference._stress": {"smacof_stress": "reference:smacof_stress"},
    "scpnet._backbones.clip": {"OpenClipTower": _RETIRED_MODULE},
    "scpnet._backbones.hf": {
        "TransformersText": "encoders.images.transformers_models:TransformersText",
        "TransformersTower": _RETIRED_MODULE,
    },
    "scpnet._backbones.small": {"ImageNetTower": _RETIRED_MODULE},
    "scpnet._settings": {"Settings": _RETIRED},
    "scpnet._towers": {"ImageNetTower": _RETIRED_MODULE, "OpenClipTower": _RETIRED_MODULE},
    "scpnet._views": {"Preprocessing": _RETIRED},
}
# These modules still exist. Each sets `__getattr__ = moved_names(__name__)`.
_STILL_THERE = {"ops.propagate"}


class Retired:
    """Stands for a private class of an old model, and holds the attributes for its migration."""


def moved_names(module: str) -> Callable[[str], Any]:
    """A `__getattr__` for an old module."""
    names = MOVED[module.removeprefix("fastmlr.")]

    def find(name: str) -> Any:
        if name not in names:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        home, _, new_name = names[name].partition(":")
        return getattr(importlib.import_module(f"fastmlr.{home}".rstrip(".")), new_name)

    return find


def add_stand_ins() -> None:
    for module in (f"fastmlr.{name}" for name in MOVED.keys() - _STILL_THERE):
        sys.modules[module] = ModuleType(module)
        vars(sys.modules[module])["__getattr__"] = moved_names(module)
