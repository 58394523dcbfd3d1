"""Many SCPNet runs in one process, which loads each backbone and encodes its names once."""

import copy
import hashlib
import json
import tarfile
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from measuring import CPU, DATA

import fastmlr
from fastmlr.data import ImageSet, load_images
from fastmlr.encoders.images import load_backbone
from fastmlr.encoders.images.features import FeatureCache, Runner
from fastmlr.encoders.images.views import PLAIN
from fastmlr.scpnet import PromptEncoder, _batches, _model
from fastmlr.scpnet._methods import base
from fastmlr.store import write_json

WORK = Path("runs/scpnet-accuracy")
SIGLIP, SMALL = "hf:google/siglip-base-patch16-224", "resnet18+minilm"
ONE, HALF, ALL = "one a photo", "half", "all"

loaded = cache(load_backbone)


class ListCache(FeatureCache):
    """Serves any part of the `training` photos from the features of them all."""

    training = ()

    def get(self, paths, *view):
        rows = {path: row for row, path in enumerate(self.training)}
        if paths[0] not in rows:
            return super().get(paths, *view)
        return super().get(self.training, *view)[[rows[path] for path in paths]]


@cache
def feature_cache(data, name, size, regions):
    tower = loaded(name, size, regions).image.eval()
    features = ListCache(tower, Runner(CPU, progress=True), WORK / "features")
    features.training = read(data, "train_single.txt", "unknown").paths
    return features


def fresh_backbone(*arguments):
    """Only a tower's head trains here, so runs share its trunk."""
    backbone = loaded(*arguments)
    trunk = backbone.image.trunk
    return replace(backbone, image=copy.deepcopy(backbone.image, {id(trunk): trunk}))


def text_features(name, class_names):
    (WORK / "features").mkdir(parents=True, exist_ok=True)
    key = hashlib.sha256(json.dumps([name, class_names]).encode()).hexdigest()[:16]
    if not (file := WORK / "features" / f"names-{key}.pt").exists():
        backbone, names = loaded(name, None, None), [x.replace("_", " ") for x in class_names]
        torch.save(PromptEncoder(backbone.text, backbone.tokenizer, names)._fixed(True), file)
    return torch.load(file)


@cache
def read(data, file, unlisted):
    if data != "coco-mini" and not (WORK / data).exists():
        with tarfile.open(DATA / f"{data}.tar.gz") as archive:
            archive.extractall(WORK, filter="data")
    return load_images((DATA if data == "coco-mini" else WORK) / data / file, unlisted=unlisted)


@dataclass(frozen=True)
class Task:
    name: str
    data: str
    backbone: str
    image_size: int | None = None
    classes: tuple[int, ...] | None = None
    fold: int | None = None  # this third of the training photos stands in for the validation ones

    def with_classes(self, classes):
        return replace(self, classes=tuple(map(int, classes)))

    def _read(self, file, unlisted):
        x = read(self.data, file, unlisted)
        kept = list(self.classes or range(len(x.class_names)))
        return ImageSet(x.paths, [x.class_names[c] for c in kept], x.Y[:, kept], x.known[:, kept])

    def _part(self, photos, held_out):
        if self.fold is None:
            return photos
        folds = np.random.default_rng(0).permutation(len(photos)) % 3
        return photos.subset(np.flatnonzero((folds == self.fold) == held_out))

    @property
    def validation(self):
        file = "val.txt" if self.fold is None else "train_full.txt"
        return self._part(self._read(file, "negative"), held_out=True)

    def photos(self, labels, seed):
        if labels == ONE:
            return self._part(self._read("train_single.txt", "unknown"), held_out=False)
        photos = self._part(self._read("train_full.txt", "negative"), held_out=False)
        return photos.keep_fraction(0.5, seed=seed) if labels == HALF else photos

    def described(self, photos):
        features = feature_cache(self.data, self.backbone, self.image_size, None)
        return features.tower.for_regression(features.get(photos.paths, PLAIN))

    def run(self, labels, settings, seed):
        """The last epoch's figures on the validation photos."""
        photos = self.photos(labels, seed)
        shared = {"backbone": self.backbone, "image_size": self.image_size, "cached_views": 1}
        model = fastmlr.SCPNet(photos.class_names, seed=seed, device=CPU, **shared, **settings)
        prior = np.asarray(settings.get("prior", "")).tobytes().hex()
        identity = json.dumps([self.data, self.classes, self.fold, labels, model.settings, prior])
        result = WORK / "figures" / f"{hashlib.sha256(identity.encode()).hexdigest()[:16]}.json"
        if not result.exists():
            result.parent.mkdir(parents=True, exist_ok=True)
            figures = self._fit(model, photos).metrics_
            write_json(result, {key: figures[key] for key in ("zero_shot_map", "map", "micro_f1")})
        figures = json.loads(result.read_text())
        print(self.name, labels, self.fold, [*settings], f"seed {seed}:", figures, flush=True)
        return figures

    def _fit(self, model, photos):
        names = text_features(self.backbone, photos.class_names)

        def features(tower, *_):
            return feature_cache(self.data, self.backbone, self.image_size, tower.regions)

        def encoder(text, tokenizer, words, **options):
            if options == {"context": "a photo of a"} and len(words) == len(names):
                return mock.Mock(_fixed=lambda _: names)
            return PromptEncoder(text, tokenizer, words, **options)

        with (
            mock.patch.multiple(base, load_backbone=fresh_backbone, PromptEncoder=encoder),
            mock.patch.object(_batches, "FeatureCache", features),
            mock.patch.object(_model, "check_readable"),
        ):
            return model.fit(photos, self.validation)


COCO = Task("SigLIP, COCO", "coco-mini", SIGLIP)
COCO_SMALL = Task("small, COCO", "coco-mini", SMALL)
COCO_RN50 = Task("CLIP RN50, COCO", "coco-mini", "RN50:openai")
COREL = Task("small, Corel5k", "corel5k-photos", SMALL, 160)
