"""A run's folder of checkpoints, and what must be equal for one run to continue another."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from torch import Tensor

from fastmlr import store
from fastmlr.data import ImageSet
from fastmlr.encoders.images.files import name_of
from fastmlr.models.curves import History
from fastmlr.scpnet._setting_groups import AllSettings, WorkSettings
from fastmlr.scpnet._training import Trainer
from fastmlr.store import locks, migrations

_VERSION = 3
_FINGERPRINT = "the data's fingerprint"


@contextmanager
def claimed(folder: Path, resume: bool, overwrite: bool) -> Iterator[None]:
    """Refuses a folder that cannot be written, or that holds another run."""
    store.prove_writable(folder)
    with locks.sole_run(folder) if int(os.environ.get("RANK", 0)) == 0 else nullcontext():
        model, checkpoint = (store.saved_here(folder, name) for name in ("model", "checkpoint"))
        if (model or checkpoint) and not (overwrite or (resume and checkpoint)):
            ways = "resume=True to continue it, " * bool(checkpoint)
            raise FileExistsError(
                f"{folder} holds another run; pass {ways}overwrite=True to replace it, or another "
                "checkpoint_dir"
            )
        yield


class Checkpoints:
    """With `resume`, it holds the checkpoint that is there, in `description` and `tensors`."""

    def __init__(self, folder: Path | None, resume: bool) -> None:
        self.folder = folder
        self.description: dict[str, Any] = {
            "run": {},  # the settings, and the data's fingerprint
            "former_defaults": [],  # settings whose default has changed since the run began
            "revision": None,
            "history": [],
        }
        self.tensors: dict[str, Tensor] = {}
        if resume and folder and (folder / "checkpoint.json").exists():
            self.description, self.tensors = store.load(folder, "scpnet", _VERSION, "checkpoint")
            migrations.upgrade("scpnet_checkpoint", self.description, self.tensors, _VERSION)

    def continuing(self, settings: AllSettings, defaults: Mapping[str, Any]) -> AllSettings:
        """A run keeps the defaults that it began with."""
        now, before = settings.described(), self.description["run"]
        former = [x for x in self.description["former_defaults"] if before[x] != defaults[x]]
        self.description["former_defaults"] = former
        kept = {name: before[name] for name in former if now[name] == defaults[name]}
        settings = AllSettings.of(settings.flat() | kept)
        # What a setting of None stands for is known only once the trainer is built.
        now = settings.described()
        self._require({name: [x] for name, x in now.items() if None not in (x, before.get(name))})
        return settings

    def begin(self, trainer: Trainer, photos: ImageSet, similarity: Tensor | None) -> None:
        # File names without their folders, so that the data may move between the two runs.
        names = [photos.class_names, [*map(name_of, photos.inputs)]] if self.folder else []
        digest = hashlib.sha256(ascii(names).encode())
        for x in (photos.Y, photos.known, *([] if similarity is None else [similarity.numpy()])):
            digest.update(x.tobytes())
        given = trainer.settings.described() | {_FINGERPRINT: digest.hexdigest()[:16]}
        used = given | trainer.automatic_settings()
        self._require({name: [given[name], x] for name, x in used.items()})
        run = {name: x for name, x in used.items() if name not in WorkSettings.model_fields}
        self.description |= {"run": run, "revision": trainer.network.tower.revision}

    def save(self, trainer: Trainer, history: History) -> None:
        if self.folder and trainer.accelerator.is_main_process:
            values, tensors = trainer.state()
            values |= {key: self.description[key] for key in ("run", "former_defaults", "revision")}
            values["history"] = history
            store.save(self.folder, "scpnet", _VERSION, values, tensors, "checkpoint")

    def _require(self, allowed: Mapping[str, list[Any]]) -> None:
        for name, before in self.description["run"].items():
            if before not in allowed.get(name, [before]):
                raise ValueError(
                    f"cannot resume: the checkpoint in {self.folder} was made with {name} "
                    f"{before!r}, got {allowed[name][-1]!r}"
                )
