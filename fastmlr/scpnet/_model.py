"""The public estimator."""

import difflib
import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from scipy.special import expit

from fastmlr._core import checks, storage
from fastmlr._core.storage import PathLike
from fastmlr._graph import LabelGraph
from fastmlr.data import ImageSet
from fastmlr.data._images import Picture, check_class_names, check_readable, name_key
from fastmlr.scpnet._evaluation import summarise
from fastmlr.scpnet._features import Runner, default_workers
from fastmlr.scpnet._settings import Settings, as_json, resolve
from fastmlr.scpnet._tagger import Tagger
from fastmlr.scpnet._views import Views

_FORMAT_VERSION = 1

Pictures = Picture | Iterable[Picture] | ImageSet


class SCPNet:
    """A multi-label image tagger that learns from incomplete labels.

    `settings` override the `preset`: "coco", "voc", "nuswide" or "cub". After `fit`, `history_` has
    a record of each epoch, and `metrics_` the figures on the validation images.
    """

    __module__ = "fastmlr"

    def __init__(
        self,
        class_names: Iterable[str],
        *,
        backbone: PathLike = Settings.backbone,
        preset: str | None = None,
        device: str | torch.device | None = None,
        **settings: Any,
    ) -> None:
        self.class_names = check_class_names(class_names)
        self.device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        self._settings = resolve(len(self.class_names), preset, settings | {"backbone": backbone})
        self._fitted: tuple[Tagger, LabelGraph] | None = None
        self.history_: list[dict[str, float]] = []
        self.metrics_: dict[str, float] = {}

    @property
    def settings(self) -> dict[str, Any]:
        """A copy of every setting, after the preset and the derived ones are filled in."""
        return as_json(self._settings)

    def fit(
        self,
        photos: ImageSet,
        validation: ImageSet | None = None,
        *,
        checkpoint_dir: PathLike | None = None,
        resume: bool = False,
        progress: bool = False,
    ) -> Self:
        """Trains from the backbone's weights. `validation` is measured, and never chosen on.

        With `checkpoint_dir` every epoch is saved there, and `resume` continues from the last.
        """
        from fastmlr.scpnet._fitting import fit  # prediction needs no Accelerate and no text tower

        self._check_photos("photos", photos)
        if self._settings.epochs and not photos.Y.any():
            raise ValueError("photos must have a positive label to learn from, got none")
        if resume and checkpoint_dir is None:
            raise ValueError("resume needs a checkpoint_dir, got None")
        if validation is not None:
            self._check_photos("validation", validation)
        check_readable(list(dict.fromkeys(photos.paths + (validation.paths if validation else []))))
        if self.class_names == [str(number) for number in range(len(self.class_names))]:
            warnings.warn(
                "the classes have numbers for names, and SCPNet learns from what names mean; "
                "give the list of classes",
                stacklevel=2,
            )
        folder = None if checkpoint_dir is None else Path(checkpoint_dir)
        with torch.random.fork_rng(range(torch.cuda.device_count() * (self.device.type == "cuda"))):
            result = fit(self._settings, photos, validation, self.device, folder, resume, progress)
        self._fitted = result.tagger, result.prior
        self.device = result.tagger.bias.device
        self.history_, self.metrics_ = result.history, result.metrics
        return self

    def decision_function(self, images: Pictures, *, progress: bool = False) -> np.ndarray:
        """Logits [images, classes], for paths, PIL images or an `ImageSet`, or for one image."""
        tagger, pictures = self._parts()[0], _as_list(images)
        if not pictures:
            return np.empty((0, len(self.class_names)), np.float32)
        check_readable([Path(x) for x in pictures if not isinstance(x, Image.Image)])
        runner = Runner(self.device, default_workers(self.device), progress)
        views = Views(pictures, tagger.tower.preprocessing)
        return runner.map(tagger.to(self.device), views, "tagging").cpu().numpy()

    def predict_proba(self, images: Pictures) -> np.ndarray:
        """Scores in [0, 1], as [images, classes]."""
        return np.asarray(expit(self.decision_function(images)))

    def predict(self, images: Pictures) -> np.ndarray:
        """Whether each score reaches the setting `threshold`, as [images, classes]."""
        return self.predict_proba(images) >= self._settings.threshold

    def tag(self, image: Picture, *, top: int | None = None) -> dict[str, float]:
        """One image's classes and scores, best first: the `top` best, or those predicted."""
        logits = self.decision_function([image])[0]
        order, scores = np.argsort(-logits, kind="stable"), expit(logits)
        if top is None:
            order = order[scores[order] >= self._settings.threshold]
        else:
            order = order[: checks.integer("top", top, 1)]
        return {self.class_names[label]: float(scores[label]) for label in order}

    def evaluate(self, photos: ImageSet, *, per_class: bool = False) -> dict[str, Any]:
        """`metrics.summary` with precision and recall, over the known labels.

        Photos with no known negative are taken to list every positive. `per_class` adds that key,
        with each class's ap, precision, recall and f1.
        """
        self._check_photos("photos", photos)
        return summarise(
            photos, self.decision_function(photos), self._settings.threshold, per_class
        )

    def neighbours(self, class_name: str) -> dict[str, float]:
        """The class's neighbours in the prior Ā with their weights, strongest first."""
        prior, keys = self._parts()[1], [name_key(name) for name in self.class_names]
        if name_key(class_name) not in keys:
            close = difflib.get_close_matches(class_name, self.class_names, cutoff=0)
            raise ValueError(f"there is no class {class_name!r}; the closest names are {close}")
        row = keys.index(name_key(class_name))
        slots = zip(prior.indices[row, 1:].tolist(), prior.values[row, 1:].tolist(), strict=True)
        return {self.class_names[label]: weight for label, weight in slots if weight}

    def save(self, path: PathLike) -> None:
        """Writes model.json and its tensors into the folder `path`."""
        tagger, prior = self._parts()
        description = {
            "class_names": self.class_names,
            "image_tower": tagger.tower.description,
            "settings": self.settings,
            "history": self.history_,
            "metrics": self.metrics_,
        }
        tensors = tagger.state_dict() | {
            "prior.indices": prior.indices,
            "prior.values": prior.values,
        }
        storage.save(path, "scpnet", _FORMAT_VERSION, description, tensors)

    @classmethod
    def load(cls, path: PathLike, *, device: str | torch.device | None = None) -> Self:
        """Needs no download: the folder holds the image tower and the label features."""
        description, tensors = storage.load(path, "scpnet", _FORMAT_VERSION)
        try:
            model = cls(description["class_names"], device=device, **description["settings"])
            prior = LabelGraph(tensors.pop("prior.indices"), tensors.pop("prior.values"))
            checks.shape("bias", tensors["bias"], [len(model.class_names)], "like the classes")
            model._fitted = Tagger.restore(description["image_tower"], tensors), prior
            model.history_, model.metrics_ = description["history"], description["metrics"]
        except (KeyError, TypeError, ValueError, RuntimeError) as error:
            raise ValueError(f"the model in {path} is damaged: {error!r:.300}") from error
        return model

    def _parts(self) -> tuple[Tagger, LabelGraph]:
        if self._fitted is None:
            raise ValueError("this SCPNet is not fitted; call fit or SCPNet.load first")
        return self._fitted

    def _check_photos(self, name: str, photos: ImageSet) -> None:
        if not isinstance(photos, ImageSet):
            raise TypeError(
                f"{name} must be an ImageSet from load_images, got {type(photos).__name__}"
            )
        if photos.class_names != self.class_names:
            raise ValueError(
                f"{name} must have the model's classes in their order; "
                "pass classes=model.class_names to load_images"
            )


def _as_list(images: Pictures) -> list[Picture]:
    if isinstance(images, ImageSet):
        return [*images.paths]
    single = isinstance(images, str) or not isinstance(images, Iterable)
    pictures: list[Any] = [images] if single else [*images]  # type: ignore[misc]
    for picture in pictures:
        if not isinstance(picture, str | os.PathLike | Image.Image):
            raise TypeError(f"images must be paths or PIL images, got {type(picture).__name__}")
    return pictures
