"""Every setting of a run, and the presets. docs/scpnet.md explains each."""

import os
from dataclasses import dataclass, fields
from typing import Any

from fastmlr._core import checks


@dataclass(frozen=True)
class Settings:
    backbone: str = "RN50:openai"
    method: str = "scpnet"
    image_size: int | None = None
    context: str | int = "a photo of a"
    per_class_context: bool = False

    prior: Any = "names"
    center_prior: bool = False
    k: int | None = None
    s: float = 0.2
    tau: float = 0.2
    gcn_depth: int = 3
    gcn_softmax: bool = False
    gcn_zero_init: bool = True
    scale: float | None = 10
    bias: float | None = -4
    threshold: float = 0.5

    loss: str = "splc"
    kappa: int | None = None
    lambda_cst: float = 1 / 8
    lambda_dstl: float = 1 / 8
    smallest_crop: float = 0.5

    seed: int = 0
    epochs: int = 10
    schedule_epochs: int | None = None
    batch_size: int = 64
    prompt_lr: float = 1e-3
    gcn_lr: float = 2e-3
    projection_lr: float = 1e-2
    logit_lr: float = 0.1
    image_lr: float = 3e-5
    weight_decay: float = 1e-4
    average_decay: float = 0.9
    train_image_tower: bool = False
    freeze_batch_norm: bool = True

    cached_views: int | None = None
    cache_dir: str | None = None
    accumulation: int = 1
    mixed_precision: str = "no"
    workers: int | None = None


NAMES = tuple(field.name for field in fields(Settings))
# These change how the work is done and not its result, so a resumed run may differ in them.
LOGISTICS = ("cache_dir", "accumulation", "workers")

_PAPER = {
    "center_prior": False,
    "gcn_zero_init": False,
    "bias": None,
    "smallest_crop": 0.08,
    "average_decay": 0.82,
    "batch_size": 128,
    "train_image_tower": True,
    "freeze_batch_norm": False,
}
_COLUMNS = ("k", "tau", "kappa", "lambda_dstl", "scale", "gcn_lr", "epochs", "schedule_epochs")
_SHARE_A_RATE = ("image_lr", "projection_lr", "prompt_lr", "logit_lr")


def _preset(rate: float, *row: float | None) -> dict[str, Any]:
    return _PAPER | dict.fromkeys(_SHARE_A_RATE, rate) | dict(zip(_COLUMNS, row, strict=True))


PRESETS = {
    "coco": _preset(3e-5, 62, 0.2, 2, 1 / 8, 10, 1e-5, 60, 80),
    "voc": _preset(4e-5, 20, 0.3, 5, 2 / 8, 10, 2e-4, 120, None),
    "nuswide": _preset(3e-5, 50, 0.2, 6, 1 / 8, None, 1e-4, 60, 80),
    "cub": _preset(3e-4, 312, 0.3, 31, 3 / 8, 10, 2e-4, 100, None) | {"batch_size": 96},
}

_CLASSIFIER_ONLY: dict[str, Any] = {"gcn_depth": 0, "lambda_cst": 0, "lambda_dstl": 0}
_METHODS: dict[str, dict[str, Any]] = {
    "scpnet": {},
    "linear": _CLASSIFIER_ONLY,
    "dualcoop": _CLASSIFIER_ONLY
    | {"context": 16, "loss": "asl", "scale": 100, "bias": None}
    | {"train_image_tower": False, "projection_lr": 0},
}

_CHOICES = {
    "loss": ("splc", "asl", "hill", "lsan", "bce"),
    "mixed_precision": ("no", "bf16", "fp16"),
}
_LEAST_INTEGER = dict.fromkeys(("gcn_depth", "seed", "epochs", "cached_views", "workers"), 0)
_LEAST_INTEGER |= dict.fromkeys(("k", "kappa", "schedule_epochs", "batch_size", "accumulation"), 1)
_LEAST_INTEGER |= {"image_size": 32}
_POSITIVE = ("tau", "scale", "smallest_crop")
_BELOW_ONE = ("s", "average_decay")
_AT_MOST_ONE = ("smallest_crop", "threshold")


def resolve(classes: int, preset: str | None, given: dict[str, Any]) -> Settings:
    """The defaults, overridden in turn by the preset, the method and what the user gave."""
    if strangers := sorted(set(given) - set(NAMES)):
        raise TypeError(f"SCPNet has no setting {strangers[0]!r}; it has {', '.join(NAMES)}")
    if preset is not None:
        checks.choice("preset", preset, tuple(PRESETS))
    method = given.get("method", Settings.method)
    checks.choice("method", method, tuple(_METHODS))
    given = {name: _checked(name, value) for name, value in given.items()}
    values = PRESETS.get(preset or "", {}) | _METHODS[method] | given

    derived = {"k": min(classes, 64), "kappa": min(max(round(classes / 40), 2), 8)}
    for name, default in derived.items():
        if given.get(name):
            checks.integer(name, given[name], 1, classes)
        values[name] = min(values.get(name) or default, classes)
    settings = Settings(**values)
    if settings.epochs > (settings.schedule_epochs or settings.epochs):
        raise ValueError(
            f"epochs must be at most schedule_epochs ({settings.schedule_epochs}), "
            f"got {settings.epochs}"
        )
    if settings.cached_views and settings.train_image_tower:
        raise ValueError("cached_views needs a frozen image tower, got train_image_tower=True")
    return settings


def as_json(settings: Settings) -> dict[str, Any]:
    """A prior that was given as a matrix appears as "matrix"."""
    values = {name: getattr(settings, name) for name in NAMES}
    return values | {"prior": settings.prior if isinstance(settings.prior, str) else "matrix"}


def _checked(name: str, value: Any) -> Any:
    """As a plain Python value, which JSON can hold, except for a prior given as a matrix."""
    default = getattr(Settings, name)
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if name == "prior" or (value is None and (default is None or name in ("scale", "bias"))):
        return value
    if name in _LEAST_INTEGER or (name == "context" and not isinstance(value, str)):
        return checks.integer(name, value, _LEAST_INTEGER.get(name, 1), 2**32 - 1)
    if name in _CHOICES:
        checks.choice(name, value, _CHOICES[name])
    if isinstance(default, bool | str | None):
        kind, expected = (bool, "true or false") if isinstance(default, bool) else (str, "text")
        if not isinstance(value, kind):
            raise TypeError(f"{name} must be {expected}, got {value!r}")
        return value
    if name == "bias":
        return checks.number(name, value)
    if name in _AT_MOST_ONE and checks.number(name, value) > 1:
        raise ValueError(f"{name} must be at most 1, got {value}")
    if name in _POSITIVE:
        return checks.positive(name, value)
    return checks.number(name, value, 0, 1 if name in _BELOW_ONE else float("inf"))
