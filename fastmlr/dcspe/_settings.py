"""The presets, and the check of the estimator's arguments."""

import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastmlr._core import checks

PRESETS: dict[str, dict[str, Any]] = {
    "default": {
        "lam": 5.0,
        "alpha": 0.05,
        "stress_weight": 50.0,
        "dropout": 0.5,
        "input_dropout": 0.3,
        "learning_rate": 5e-3,
        "weight_decay": 0.5,
        "validation_fraction": 0.1,
    },
    "paper": {
        "lam": [10.0**power for power in range(-5, 6)],
        "alpha": 0.5,
        "stress_weight": 1.0,
        "dropout": 0.0,
        "input_dropout": 0.0,
        "learning_rate": 1e-3,
        "weight_decay": 0.01,
        "validation_fraction": 0.2,
    },
}
_EPOCHS = {"default": (12, 20), "paper": (30, 30)}  # for many rows, and for few
_FEWEST_STEPS, _USUAL_STEPS, _MOST_STEPS = 150, 800, 10_000  # where `epochs` is left open


@dataclass(frozen=True)
class Settings:
    """The estimator's arguments, checked, with the preset's values filled in."""

    preset: str
    n_components: int
    lams: tuple[float, ...]
    alpha: float
    stress_weight: float
    n_neighbors: int
    margin: float | None
    hidden_size: int
    hidden_layers: int
    dropout: float
    input_dropout: float
    epochs: int | None
    batch_size: int
    learning_rate: float
    weight_decay: float
    validation_fraction: float
    patience: int | None
    n_voters: int
    vote_share: float | None
    threshold: float | None
    backend: Any

    @property
    def paper(self) -> bool:
        return self.preset == "paper"

    def epochs_for(self, rows: int) -> int:
        """Few rows get more passes, and very many get fewer."""
        if self.epochs is not None:
            return self.epochs
        steps = -(-rows // self.batch_size)
        usual = int(np.clip(_USUAL_STEPS // steps, *_EPOCHS[self.preset]))
        return max(min(usual, _MOST_STEPS // steps), -(-_FEWEST_STEPS // steps), 4)


def resolve(arguments: dict[str, Any], n_labels: int) -> Settings:
    checks.choice("preset", arguments["preset"], tuple(PRESETS))
    given = arguments | {
        name: value
        for name, value in PRESETS[arguments["preset"]].items()
        if arguments[name] is None
    }
    checked: dict[str, Any] = {name: given[name] for name in ("preset", "backend")}
    checks.choice("backend", given["backend"], ("auto", "reference"))
    for name in ("n_neighbors", "hidden_size", "hidden_layers", "batch_size", "n_voters"):
        checked[name] = checks.integer(name, given[name], 1)
    for name in ("alpha", "stress_weight", "weight_decay"):
        checked[name] = checks.number(name, given[name], low=0)
    for name in ("dropout", "input_dropout", "validation_fraction"):
        checked[name] = checks.number(name, given[name], low=0, below=1)
    optional: dict[str, Any] = {
        "epochs": lambda name, value: checks.integer(name, value, 1),
        "patience": lambda name, value: checks.integer(name, value, 1),
        "margin": checks.positive,
        "vote_share": _share,
        "threshold": _share,
    }
    for name, check in optional.items():
        checked[name] = None if given[name] is None else check(name, given[name])
    lams = list(given["lam"]) if np.ndim(given["lam"]) else [given["lam"]]
    if not lams:
        raise ValueError("lam must be a number or a list to search, got an empty list")
    return Settings(
        n_components=_components(given["n_components"], n_labels),
        lams=tuple(checks.number("lam", lam, low=0) for lam in lams),
        learning_rate=checks.positive("learning_rate", given["learning_rate"]),
        **checked,
    )


def _share(name: str, value: float) -> float:
    if not 0 <= checks.number(name, value) <= 1:
        raise ValueError(f"{name} must be between 0 and 1, got {value}")
    return float(value)


def _components(value: Any, n_labels: int) -> int:
    if isinstance(value, numbers.Integral) or not isinstance(value, numbers.Real):
        return checks.integer("n_components", value, 1)  # type: ignore[arg-type]
    if not 0 < float(value) <= 1:
        raise ValueError(f"n_components as a float is M/K, and must lie in (0, 1], got {value}")
    return max(1, round(float(value) * n_labels))
