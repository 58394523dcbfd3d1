"""A whole run: the zero-shot score, the epochs with their checkpoints, and the final tagger."""

import hashlib
import warnings
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastmlr import LabelGraph, metrics, store
from fastmlr._trainers.results import History
from fastmlr.data import ImageSet
from fastmlr.scpnet import _released
from fastmlr.scpnet._evaluation import judged, summarise
from fastmlr.scpnet._methods import Method
from fastmlr.scpnet._prior import counted_prior, given_similarity
from fastmlr.scpnet._settings import LOGISTICS, Settings, described
from fastmlr.scpnet._tagger import Tagger
from fastmlr.scpnet._training import Trainer, start_accelerator
from fastmlr.terminal import say

_CHECKPOINT_VERSION = 2


@dataclass(frozen=True)
class Result:
    settings: Settings
    tagger: Tagger
    prior: LabelGraph
    history: History
    metrics: dict[str, float]


@dataclass(frozen=True)
class Checkpoints:
    folder: Path
    run: dict[str, Any]  # what must be equal for a run to continue another

    def save(self, trainer: Trainer, history: History) -> None:
        if trainer.accelerator.is_main_process:
            values, tensors = trainer.state()
            description = {"run": self.run, "history": history} | values
            store.save(
                self.folder, "scpnet", _CHECKPOINT_VERSION, description, tensors, "checkpoint"
            )

    def load(self) -> tuple[dict[str, Any], dict[str, Tensor]] | None:
        if not (self.folder / "checkpoint.json").exists():
            return None
        description, tensors = store.load(self.folder, "scpnet", _CHECKPOINT_VERSION, "checkpoint")
        for name, before in (_released.ADDED | description["run"]).items():
            if before != self.run.get(name):
                raise ValueError(
                    f"cannot resume: the checkpoint in {self.folder} was made with {name} "
                    f"{before!r}, got {self.run.get(name)!r}"
                )
        return description, tensors


def fit(
    method: Method,
    settings: Settings,
    chosen: Collection[str],
    photos: ImageSet,
    validation: ImageSet | None,
    device: torch.device,
    checkpoint_dir: Path | None,
    resume: bool,
    progress: bool,
) -> Result:
    """`chosen` names the settings that the user gave."""
    if resume and checkpoint_dir and (checkpoint_dir / "checkpoint.json").exists():
        run = store.describe(checkpoint_dir, "checkpoint")["run"]
        settings = _released.continuing(settings, chosen, run)
    similarity = given_similarity(settings.prior, len(photos.class_names))
    checkpoints = checkpoint_dir and Checkpoints(
        checkpoint_dir, _identity(settings, photos, similarity)
    )
    saved = checkpoints.load() if checkpoints and resume else None
    accelerator, device = start_accelerator(settings, device)
    counts = isinstance(settings.prior, str) and settings.prior == "cooccurrence"
    prior = counted_prior(settings, photos) if counts else similarity
    speaks, backbone = progress and accelerator.is_main_process, method.backbone(settings)
    torch.manual_seed(settings.seed)
    network = method.network(backbone, photos.class_names, settings, prior, speaks)
    objective = method.objective(photos, network)
    trainer = Trainer(network, objective, photos, validation, accelerator, device, progress)

    def report(line: str) -> None:
        if trainer.runner.progress:
            say(line, stderr=True)

    def validation_map(logits: np.ndarray) -> float:
        assert validation is not None
        return metrics.mean_average_precision(validation.Y, logits, known=judged(validation))

    tagger, history, figures = network.tagger(zero_shot=True), [], {}
    if validation:
        logits = trainer.validation_logits(tagger)
        figures["zero_shot_map"] = validation_map(logits)
        report(f"zero-shot: mAP {figures['zero_shot_map']:.4f}")
    if settings.probe and settings.epochs:
        trainer.add_probe(photos)
        share = network.probe.share.item() if network.probe else 0
        report(f"the probe's share of the logits: {share:.2f}")
    if saved:
        trainer.restore(*saved)
        history = saved[0]["history"]
        report(f"resuming after epoch {len(history)}")

    first_epoch = len(history)
    for epoch in range(first_epoch, settings.epochs):
        record = trainer.run_epoch(epoch)
        if validation:
            with trainer.averaged():
                logits = trainer.validation_logits(network.tagger())
            record["map"] = validation_map(logits)
        history.append({"epoch": epoch + 1} | record)
        if checkpoints:
            checkpoints.save(trainer, history)
        values = ", ".join(f"{name} {x:.4f}" for name, x in record.items() if x or name == "map")
        report(f"epoch {epoch + 1}/{settings.epochs}: {values.replace('map', 'mAP')}")

    if settings.epochs:
        trainer.use_average()
        tagger = network.tagger()
    if validation:
        if saved and first_epoch == settings.epochs:
            logits = trainer.validation_logits(tagger)
        figures = summarise(validation, logits, settings.threshold) | figures
        if figures["map"] < figures["zero_shot_map"] and accelerator.is_main_process:
            warnings.warn(
                f"training ended below zero-shot, at mAP {figures['map']:.4f} against "
                f"{figures['zero_shot_map']:.4f}. Try lower learning rates or more labels; "
                "epochs=0 gives the zero-shot model",
                stacklevel=3,
            )
    return Result(settings, tagger.for_prediction(), network.prior.to("cpu"), history, figures)


def _identity(settings: Settings, photos: ImageSet, similarity: Tensor | None) -> dict[str, Any]:
    # File names without their folders, so that the data may move between the two runs.
    digest = hashlib.sha256(ascii([photos.class_names, [x.name for x in photos.paths]]).encode())
    for array in (photos.Y, photos.known, *([] if similarity is None else [similarity.numpy()])):
        digest.update(array.tobytes())
    kept = {name: x for name, x in described(settings).items() if name not in LOGISTICS}
    return kept | {"the data's fingerprint": digest.hexdigest()[:16]}
