"""Running an image tower over many pictures, and caching what a frozen one gives."""

import hashlib
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from fastmlr._core.storage import replacing
from fastmlr._core.terminal import progress_bar
from fastmlr.scpnet._backbones import ImageTower
from fastmlr.scpnet._views import Views, mixed_seed

_CPU_BATCH, _GPU_BATCH = 8, 64


def default_workers(device: torch.device) -> int:
    """On a CPU the towers need the cores."""
    return 0 if device.type == "cpu" else min(8, os.cpu_count() or 1)


@dataclass(frozen=True)
class Runner:
    """Maps a function over images. With several processes, each takes a share and all get all."""

    device: torch.device
    workers: int = 0
    progress: bool = False
    process: int = 0
    processes: int = 1
    gather: Callable[[Tensor], Tensor] = lambda share: share

    @torch.no_grad()
    def map(self, function: Callable[[Tensor], Tensor], views: Views, title: str) -> Tensor:
        count = len(views.pictures)
        share = -(-count // self.processes)
        rows = (self.process * share + torch.arange(share)).clamp(max=count - 1)
        batches = rows.split(_CPU_BATCH if self.device.type == "cpu" else _GPU_BATCH)
        images = views.load(batches, self.device, self.workers if len(batches) > 1 else 0)
        with progress_bar(self.progress, transient=True) as bar:
            tracked = bar.track(images, total=len(batches), description=title)
            results = [function(batch[:, 0]).float() for batch in tracked]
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

    def get(self, paths: Sequence[Path], kind: int, number: int = 0, crop: float = 1) -> Tensor:
        views = Views(paths, self.tower.preprocessing, (kind,), crop, mixed_seed(number))
        if self.folder is None:
            return self._compute(views)
        files = [(str(x.resolve()), x.stat().st_size, x.stat().st_mtime_ns) for x in paths]
        digest = self._digest.copy()
        digest.update(json.dumps([files, kind, number, crop]).encode())
        file = self.folder / f"{digest.hexdigest()[:32]}.safetensors"
        # All processes must take the same branch, as computing ends with a gather.
        if self.runner.gather(torch.tensor([int(file.exists())], device=self.runner.device)).all():
            return load_file(file)["features"].to(self.runner.device)
        features = self._compute(views)
        if self.runner.process == 0:
            with replacing(file) as temporary:
                save_file({"features": features.cpu()}, temporary)
        return features

    def _compute(self, views: Views) -> Tensor:
        return self.runner.map(self.tower.encode, views, "image features")
