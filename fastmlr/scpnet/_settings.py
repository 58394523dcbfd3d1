"""Every setting of a run, and the presets. docs/scpnet.md explains each."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Annotated, Any

from fastmlr._core import checks
from fastmlr._trainers.settings import (
    BelowOne,
    Count,
    Flag,
    Natural,
    NonNegative,
    Number,
    Positive,
    PositiveShare,
    Share,
    Text,
    at_least,
    checked,
    one_of,
)


def _text_or_count(name: str, value: Any) -> str | int:
    return value if isinstance(value, str) else checks.integer(name, value, 1)


def _scale(name: str, value: Any) -> str | float:
    return "auto" if value == "auto" else checks.positive(name, value)


_LOSSES = ("splc", "asl", "hill", "lsan", "bce", "role", "ll-r", "ll-ct", "ll-cp", "gr")
_PROMPT_LR = 1e-3  # for prompts that are of no use untrained
_GCN_DEPTH = 3  # the paper's
_OF_THE_GCN = {"prior", "center_prior", "k", "s", "gcn_softmax", "gcn_zero_init", "gcn_lr"}


@dataclass(frozen=True)
class Settings:
    backbone: Text = "hf:google/siglip-base-patch16-224"
    method: Text = "scpnet"
    image_size: Annotated[int, at_least(32)] | None = None
    context: Annotated[str | int, _text_or_count] = "a photo of a"
    negative_context: Text = "a photo without a"
    per_class_context: Flag = False
    competition: Positive | None = 3
    probe: Flag = True

    prior: Any = "names"  # `given_similarity` checks it, as a file may come only before `fit`
    center_prior: Flag = False
    k: Count | None = None
    s: BelowOne = 0.2
    tau: Positive = 0.2
    gcn_depth: Natural = 0
    gcn_softmax: Flag = False
    gcn_zero_init: Flag = True
    scale: Annotated[str | float, _scale] | None = "auto"
    bias: Number | None = -3.5
    threshold: Share = 0.5

    loss: Annotated[str, one_of(*_LOSSES)] = "splc"
    expected_positives: Positive | None = None
    large_loss_share: BelowOne | None = None
    kappa: Count | None = None
    lambda_cst: NonNegative = 0
    lambda_dstl: NonNegative = 0
    augment: Flag = False
    smallest_crop: PositiveShare = 0.5
    authors_views: Flag = False

    seed: Natural = 0
    epochs: Natural = 10
    schedule_epochs: Count | None = None
    batch_size: Count = 64
    prompt_lr: NonNegative = 0
    label_lr: NonNegative = 1e-3
    gcn_lr: NonNegative = 1e-4
    projection_lr: NonNegative = 1e-2
    logit_lr: NonNegative = 0.1
    image_lr: NonNegative = 3e-5
    weight_decay: NonNegative = 1e-4
    average_decay: BelowOne = 0.9
    train_image_tower: Flag = False
    freeze_batch_norm: Flag = True

    cached_views: Natural | None = None
    cache_dir: Text | None = None
    accumulation: Count = 1
    mixed_precision: Annotated[str, one_of("no", "bf16", "fp16")] = "no"
    workers: Natural | None = None


NAMES = tuple(field.name for field in fields(Settings))
# These change how the work is done and not its result, so a resumed run may differ in them.
LOGISTICS = ("cache_dir", "accumulation", "workers")

_PAPER = {
    "backbone": "RN50:openai",
    "competition": None,
    "probe": False,
    "label_lr": 0,
    "lambda_cst": 1 / 8,
    "authors_views": True,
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
    "coco": _preset(3e-5, 62, 0.2, 2, 1 / 8, 10, 1e-5, 19, 80),
    "voc": _preset(4e-5, 20, 0.3, 5, 2 / 8, 10, 2e-4, 23, 120),
    "nuswide": _preset(3e-5, 50, 0.2, 6, 1 / 8, None, 1e-4, 16, 80),
    "cub": _preset(3e-4, 312, 0.3, 31, 3 / 8, 10, 2e-4, 37, 100) | {"batch_size": 96},
}


def resolve(
    classes: int, preset: str | None, of_method: Mapping[str, Any], given: Mapping[str, Any]
) -> Settings:
    """The defaults, overridden in turn by the preset, the method and what the user gave.

    A default gives way where it would leave one of their choices without effect.
    """
    if strangers := sorted(set(given) - set(NAMES)):
        raise TypeError(f"SCPNet has no setting {strangers[0]!r}; it has {', '.join(NAMES)}")
    if preset is not None:
        checks.choice("preset", preset, tuple(PRESETS))
    given = checked(Settings, given)
    values = {**PRESETS.get(preset or "", {}), **of_method, **given}
    asks_for_gcn = not _OF_THE_GCN.isdisjoint(values)

    derived = {"k": min(classes, 64), "kappa": min(max(round(classes / 40), 2), 8)}
    for name, default in derived.items():
        if given.get(name):
            checks.integer(name, given[name], 1, classes)
        values[name] = min(values.get(name) or default, classes)
    if "schedule_epochs" in values.keys() - given.keys():  # a preset's; a longer run stretches it
        values["schedule_epochs"] = max(values["schedule_epochs"], values["epochs"])
    plain = Settings(**values)
    learns_prompts = plain.per_class_context or not isinstance(plain.context, str)
    sees_crops = "smallest_crop" in values or plain.cached_views not in (None, 1)
    implied: dict[str, Any] = {
        "prompt_lr": _PROMPT_LR if learns_prompts else 0,
        "augment": sees_crops or plain.train_image_tower,
        "gcn_depth": _GCN_DEPTH if asks_for_gcn else 0,
        "probe": not plain.train_image_tower,
    }
    settings = Settings(**implied | values)
    if settings.epochs > (settings.schedule_epochs or settings.epochs):
        raise ValueError(
            f"epochs must be at most schedule_epochs ({settings.schedule_epochs}), "
            f"got {settings.epochs}"
        )
    if settings.cached_views and settings.train_image_tower:
        raise ValueError("cached_views needs a frozen image tower, got train_image_tower=True")
    if settings.probe and settings.train_image_tower:
        raise ValueError("probe needs a frozen image tower, got train_image_tower=True")
    if settings.method == "dualcoop" and (settings.probe or settings.competition):
        raise ValueError("dualcoop scores regions, so it takes neither probe nor competition")
    return settings


def described(settings: Settings) -> dict[str, Any]:
    """As JSON takes them. A prior that was given as a matrix appears as "matrix"."""
    values = {name: getattr(settings, name) for name in NAMES}
    return values | {"prior": settings.prior if isinstance(settings.prior, str) else "matrix"}
