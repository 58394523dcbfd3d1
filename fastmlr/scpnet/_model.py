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

from fastmlr import LabelGraph, store
from fastmlr._core import checks, compat
from fastmlr._core.rebuilding import rebuilding
from fastmlr._trainers.results import History
from fastmlr.data import ImageSet
from fastmlr.data.class_names import check_class_names
from fastmlr.data.image_files import Picture, check_readable
from fastmlr.labels import name_key
from fastmlr.scpnet import _released
from fastmlr.scpnet._evaluation import summarise
from fastmlr.scpnet._features import Runner, default_workers
from fastmlr.scpnet._methods import METHODS, Method
from fastmlr.scpnet._settings import Settings, described, resolve
from fastmlr.scpnet._tagger import Tagger
from fastmlr.scpnet._views import Views
from fastmlr.store import PathLike

_FORMAT_VERSION = 2

Pictures = Picture | Iterable[Picture] | ImageSet


class SCPNet:
    """A multi-label image tagger that learns from incomplete labels.

    It scores an image against its classes' names, so it tags photos before any `fit`, zero-shot.
    Training starts from there.

    Args:
        class_names: in the order of the scores. It learns from what they mean.
        backbone: the pretrained towers: "hf:NAME" or "hf:FOLDER" for a CLIP or SigLIP model of
            transformers, open_clip's "MODEL:WEIGHTS" or "MODEL:FILE", a folder in open_clip's
            format, "resnet18+minilm" or "resnet50+minilm". By default
            "hf:google/siglip-base-patch16-224", or with a preset "RN50:openai".
        preset: the authors' settings for "coco", "voc", "nuswide" or "cub".
        device: where to train and predict; by default a GPU where there is one.
        **settings: such as `epochs`, `method` or `threshold`. They override the preset, and
            docs/scpnet.md lists them all.

    Attributes:
        history_: a record of each epoch, with its losses and the validation "map".
        metrics_: `evaluate` of the validation images, and their "zero_shot_map" before training.

    Example:
        A tiny CLIP with random weights keeps this offline. For real photos, name a real backbone.

        >>> import json, pathlib, open_clip, torch
        >>> from PIL import Image
        >>> import fastmlr
        >>> _ = torch.manual_seed(0)
        >>> vision = {"image_size": 32, "patch_size": 16, "width": 64, "layers": 1}
        >>> text = {"width": 8, "heads": 1, "layers": 1}
        >>> tiny = {"embed_dim": 16, "vision_cfg": vision, "text_cfg": text}
        >>> torch.save(open_clip.CLIP(**tiny).state_dict(), "open_clip_pytorch_model.bin")
        >>> _ = pathlib.Path("open_clip_config.json").write_text(json.dumps({"model_cfg": tiny}))

        >>> names = ["red", "blue"]
        >>> for name in names:
        ...     Image.new("RGB", (32, 32), name).save(f"{name}.png")
        >>> Y, known = [[1, 0], [0, 1]], [[1, 1], [1, 1]]
        >>> photos = fastmlr.data.ImageSet(["red.png", "blue.png"], names, Y, known)
        >>> tagger = fastmlr.SCPNet(names, backbone=".", label_lr=0.1)
        >>> sorted(tagger.tag("blue.png", top=2))  # from the names alone
        ['blue', 'red']
        >>> tagger = tagger.fit(photos)
        >>> list(tagger.tag("blue.png", top=1))
        ['blue']
        >>> tagger.predict_proba(photos).shape
        (2, 2)
    """

    __module__ = "fastmlr"

    def __init__(
        self,
        class_names: Iterable[str],
        *,
        backbone: PathLike | None = None,
        preset: str | None = None,
        device: str | torch.device | None = None,
        **settings: Any,
    ) -> None:
        self.class_names = check_class_names(class_names)
        self.device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        defaults = _method(settings.get("method", Settings.method)).defaults
        given = settings | ({} if backbone is None else {"backbone": backbone})
        self._chosen = set(given)
        self._settings = resolve(len(self.class_names), preset, defaults, given)
        self._fitted: tuple[Tagger, LabelGraph] | None = None
        self.history_: History = []
        self.metrics_: dict[str, float] = {}

    @property
    def settings(self) -> dict[str, Any]:
        """A copy of every setting, after the preset and the derived ones are filled in."""
        return described(self._settings)

    def fit(
        self,
        photos: ImageSet,
        validation: ImageSet | None = None,
        *,
        checkpoint_dir: PathLike | None = None,
        resume: bool = False,
        progress: bool = False,
    ) -> Self:
        """Trains from the backbone's weights. The model is the average of its weights over time.

        Args:
            photos: labelled images with this model's classes, as from `load_images`.
            validation: measured after each epoch, and never chosen on.
            checkpoint_dir: a folder in which every epoch is saved.
            resume: continue from the checkpoint there, to the same result as an unbroken run.
            progress: show progress on standard error.

        Returns:
            This estimator.
        """
        from fastmlr.scpnet._fitting import fit  # prediction needs no Accelerate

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
        method = _method(self._settings.method)
        folder = None if checkpoint_dir is None else Path(checkpoint_dir)
        if folder is not None:
            store.prove_writable(folder)
        gpus = range(torch.cuda.device_count() * (self.device.type == "cuda"))
        with torch.random.fork_rng(gpus), compat.own_accelerate_state():
            run = self._settings, self._chosen, photos, validation
            result = fit(method, *run, self.device, folder, resume, progress)
        self._settings, self._fitted = result.settings, (result.tagger, result.prior)
        self.device = result.tagger.bias.device
        self.history_, self.metrics_ = result.history, result.metrics
        return self

    def decision_function(self, images: Pictures, *, progress: bool = False) -> np.ndarray:
        """Scores every class as a logit. These rank better than `predict_proba`, which can tie.

        Args:
            images: paths, PIL images or an `ImageSet`, or one image.
            progress: show progress on standard error.

        Returns:
            float32 [images, classes].
        """
        if not (pictures := _as_list(images)):
            return np.empty((0, len(self.class_names)), np.float32)
        check_readable([Path(x) for x in pictures if not isinstance(x, Image.Image)])
        tagger = self._parts(progress)[0]
        runner = Runner(self.device, default_workers(self.device), progress)
        loader = runner.loader(Views(pictures, tagger.tower.preprocessing))
        return runner.map(tagger.to(self.device), loader, "tagging").cpu().numpy()

    def predict_proba(self, images: Pictures) -> np.ndarray:
        """Scores every class between 0 and 1.

        Args:
            images: paths, PIL images or an `ImageSet`, or one image.

        Returns:
            float32 [images, classes].
        """
        return np.asarray(expit(self.decision_function(images)))

    def predict(self, images: Pictures) -> np.ndarray:
        """Decides each image's classes.

        Args:
            images: paths, PIL images or an `ImageSet`, or one image.

        Returns:
            Booleans [images, classes], true where a score reaches the setting `threshold`.
        """
        return self.predict_proba(images) >= self._settings.threshold

    def tag(self, image: Picture, *, top: int | None = None) -> dict[str, float]:
        """Names one image's classes.

        Args:
            image: a path or a PIL image.
            top: give this many, whatever their scores; by default those that `predict` gives.

        Returns:
            The classes' names with their scores, best first.
        """
        logits = self.decision_function([image])[0]
        order, scores = np.argsort(-logits, kind="stable"), expit(logits)
        if top is None:
            order = order[scores[order] >= self._settings.threshold]
        else:
            order = order[: checks.integer("top", top, 1)]
        return {self.class_names[label]: float(scores[label]) for label in order}

    def evaluate(
        self, photos: ImageSet, *, per_class: bool = False, progress: bool = False
    ) -> dict[str, Any]:
        """Gives the figures of `fastmlr evaluate`, over the known labels.

        Args:
            photos: labelled images. With no known negative, they are taken to list every positive.
            per_class: add the key "per_class", with each class's ap, precision, recall and f1.
            progress: show progress on standard error.

        Returns:
            `metrics.summary`, with the micro and macro precision and recall.
        """
        self._check_photos("photos", photos)
        logits = self.decision_function(photos, progress=progress)
        return summarise(photos, logits, self._settings.threshold, per_class)

    def neighbours(self, class_name: str) -> dict[str, float]:
        """Looks a class up in the label prior Ā.

        Args:
            class_name: one of `class_names`, in any case.

        Returns:
            Its neighbours' names with their weights, strongest first.
        """
        prior, keys = self._parts()[1], [name_key(name) for name in self.class_names]
        if name_key(class_name) not in keys:
            close = difflib.get_close_matches(class_name, self.class_names, cutoff=0)
            raise ValueError(f"there is no class {class_name!r}; the closest names are {close}")
        row = keys.index(name_key(class_name))
        slots = zip(prior.indices[row, 1:].tolist(), prior.values[row, 1:].tolist(), strict=True)
        return {self.class_names[label]: weight for label, weight in slots if weight}

    def save(self, path: PathLike) -> None:
        """Writes model.json and a safetensors file, and replaces a model that is there.

        Args:
            path: a folder, which is made if need be.
        """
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
        store.save(path, "scpnet", _FORMAT_VERSION, description, tensors)

    @classmethod
    def load(cls, path: PathLike, *, device: str | torch.device | None = None) -> Self:
        """Opens a saved model, with no download: it holds the image tower and the label features.

        Args:
            path: a folder that `save` or `fastmlr train scpnet` wrote.
            device: where to predict; by default a GPU where there is one.

        Returns:
            The fitted estimator.
        """
        description, tensors = store.load(path, "scpnet", _FORMAT_VERSION)
        with rebuilding(path, tensors):
            settings = _released.ADDED | description["settings"]
            model = cls(description["class_names"], device=device, **settings)
            prior = LabelGraph(tensors.pop("prior.indices"), tensors.pop("prior.values"))
            checks.shape("bias", tensors["bias"], [len(model.class_names)], "like the classes")
            decoder = _method(model._settings.method).decoder
            model._fitted = decoder.restore(description["image_tower"], tensors), prior
            model.history_, model.metrics_ = description["history"], description["metrics"]
        return model

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(_released.migrate(state))

    def _parts(self, progress: bool = False) -> tuple[Tagger, LabelGraph]:
        if self._fitted is None:
            method = _method(self._settings.method)
            self._fitted = method.zero_shot(self.class_names, self._settings, progress)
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


def _method(name: str) -> Method:
    checks.choice("method", name, tuple(METHODS))
    return METHODS[name]


def _as_list(images: Pictures) -> list[Picture]:
    if isinstance(images, ImageSet):
        return [*images.paths]
    single = isinstance(images, str) or not isinstance(images, Iterable)
    pictures: list[Any] = [images] if single else [*images]  # type: ignore[misc]
    for picture in pictures:
        if not isinstance(picture, str | os.PathLike | Image.Image):
            raise TypeError(f"images must be paths or PIL images, got {type(picture).__name__}")
        if not isinstance(picture, Image.Image) and os.path.isdir(picture):
            raise ValueError(
                f"{picture} is a folder; pass its photos, in the order that you want their rows, "
                f"such as sorted(Path({os.fspath(picture)!r}).rglob('*.jpg'))"
            )
    return pictures
