"""Running an image tower over many pictures, and caching what a frozen one gives."""

import hashlib
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import joblib
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from fastmlr.encoders.images.files import Picture, version_of
from fastmlr.encoders.images.tower import ImageTower
from fastmlr.encoders.images.views import Loader, Views, mixed_seed
from fastmlr.store import replacing
from fastmlr.terminal import progress_bar

_CPU_BATCH, _GPU_BATCH = 8, 64
_MOST_WORKERS = 32  # each holds two batches in shared memory


def default_workers(device: torch.device) -> int:
    """This process's share of the cores, less one for itself. On a CPU the towers need them all."""
    if device.type == "cpu":
        return 0
    cores = joblib.cpu_count()  # it heeds affinity and a container's quota
    return min(max(cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)) - 1, 1), _MOST_WORKERS)


@dataclass(frozen=True)
class Runner:
    """Maps a function over images. With several processes, each takes a share and all get all."""

    device: torch.device
    workers: int = 0
    progress: bool = False
    process: int = 0
    processes: int = 1
    gather: Callable[[Tensor], Tensor] = lambda share: share

    def loader(self, views: Views) -> Loader:
        """With no more workers than batches, and none for a single batch."""
        batches = len(self._batches(len(views.pictures)))
        return Loader(views, self.device, min(self.workers, batches) if batches > 1 else 0)

    def _batches(self, count: int) -> Sequence[Tensor]:
        share = -(-count // self.processes)
        rows = (self.process * share + torch.arange(share)).clamp(max=count - 1)
        return rows.split(_CPU_BATCH if self.device.type == "cpu" else _GPU_BATCH)

    @torch.no_grad()
    def map(
        self, function: Callable[[Tensor], Tensor], loader: Loader, title: str, seed: int = 0
    ) -> Tensor:
        count = len(loader.views.pictures)
        results = []
        with progress_bar(self.progress, transient=True) as bar:
            line = bar.add_task(title, total=count)
            for batch in loader.load(self._batches(count), seed):
                results.append(function(batch[:, 0]).float())
                bar.update(line, advance=len(batch) * self.processes)
        return self.gather(torch.cat(results))[:count]


class FeatureCache:
    """A frozen tower's output for numbered views. Runs of any seed share it through `folder`."""

    def __init__(self, tower: ImageTower, runner: Runner, folder: str | None) -> None:
        self.tower, self.runner = tower, runner
        self.folder = None if folder is None else Path(folder)
        self._digest = hashlib.sha256(json.dumps(tower.description).encode())
        if self.folder:
            self.folder.mkdir(parents=True, exist_ok=True)
            for weights in tower.trunk.state_dict().values():
                self._digest.update(weights.cpu().numpy().tobytes())

    def get(
        self, pictures: Sequence[Picture], kind: int, number: int = 0, crop: float = 1
    ) -> Tensor:
        views = Views(pictures, self.tower.preprocessing, (kind,), crop)
        if self.folder is None:
            return self._compute(views, number)
        digest = self._digest.copy()
        digest.update(json.dumps([[*map(version_of, pictures)], kind, number, crop]).encode())
        file = self.folder / f"{digest.hexdigest()[:32]}.safetensors"
        # All processes must take the same branch, as computing ends with a gather.
        if self.runner.gather(torch.tensor([int(file.exists())], device=self.runner.device)).all():
            return load_file(file)["features"].to(self.runner.device)
        features = self._compute(views, number)
        if self.runner.process == 0:
            with replacing(file) as temporary:
                save_file({"features": features.cpu()}, temporary)
        return features

    def _compute(self, views: Views, number: int) -> Tensor:
        loader = self.runner.loader(views)
        return self.runner.map(self.tower.encode, loader, "image features", mixed_seed(number))
