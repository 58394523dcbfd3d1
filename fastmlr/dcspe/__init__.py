"""DCSPE: the estimator, and its parts for a training loop of your own."""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["DCSPE", "DCSPELoss", "DCSPENetwork", "LabelGeometry"]

# Each loads on first use, so that a saved model predicts without waiting for scikit-learn.
_HOMES = dict(zip(__all__, ["_estimator", "_loss", "_network", "_geometry"], strict=True))

if TYPE_CHECKING:
    from fastmlr.dcspe._estimator import DCSPE
    from fastmlr.dcspe._geometry import LabelGeometry
    from fastmlr.dcspe._loss import DCSPELoss
    from fastmlr.dcspe._network import DCSPENetwork
else:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES})
