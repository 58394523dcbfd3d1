"""What each training step sees: its rows, and their views as images or as cached features."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fastmlr.data import ImageSet
from fastmlr.encoders.images import ImageTower
from fastmlr.encoders.images.features import FeatureCache, Runner
from fastmlr.encoders.images.views import PLAIN, WEAK, Loader, Views, mixed_seed
from fastmlr.scpnet._setting_groups import AllSettings

_AUGMENTED_VIEWS = 3  # cached by default
_CACHE_BYTES = 2**31  # a larger cache is made only when asked for


class Batches:
    """The order and the augmentation depend on the seed and the epoch, not on the processes."""

    def __init__(
        self,
        photos: ImageSet,
        tower: ImageTower,
        settings: AllSettings,
        runner: Runner,
        kinds: tuple[int, ...],
    ) -> None:
        self.pictures, self.preprocessing = photos.inputs, tower.preprocessing
        kinds = tuple(
            PLAIN if kind == WEAK and not settings.views.augment else kind for kind in kinds
        )
        self.settings, self.runner, self.kinds, self._tower = settings, runner, kinds, tower
        self.steps_per_epoch = -(-len(photos) // settings.optimiser.batch_size)
        self.cached_views = self._views_to_cache(tower)
        self.cache = (
            FeatureCache(tower, runner, settings.work.cache_dir) if self.cached_views else None
        )
        views = Views(self.pictures, self.preprocessing, kinds, settings.views.smallest_crop)
        self._loader = Loader(views, runner.device, 0 if self.cache else runner.workers)
        self._features: Tensor | None = None  # [images, the weak views and then the strong, ...]

    def _views_to_cache(self, tower: ImageTower) -> int:
        if self.settings.views.cached_views is not None or self.settings.tower.train_image_tower:
            return self.settings.views.cached_views or 0
        size = self.preprocessing.size
        with torch.no_grad():
            floats = tower.encode(torch.zeros(1, 3, size, size, device=self.runner.device)).numel()
        views = _AUGMENTED_VIEWS if self.settings.views.augment else 1
        needed = 4 * floats * len(self.pictures) * len(set(self.kinds)) * views
        return views if needed <= _CACHE_BYTES else 0

    @cached_property
    def plain_features(self) -> Tensor:
        """The frozen trunk's output for each photo as it is."""
        cache = self.cache or FeatureCache(self._tower, self.runner, self.settings.work.cache_dir)
        return cache.get(self.pictures, PLAIN)

    @property
    def has_plain_features(self) -> bool:
        return "plain_features" in vars(self)

    def epoch(self, epoch: int) -> Iterator[tuple[Tensor, Tensor]]:
        """This process's rows and views, for `accumulation` parts of each step.

        Parts are filled to one size with the row number `len(pictures)`.
        """
        count, runner, settings = len(self.pictures), self.runner, self.settings
        random = np.random.default_rng([settings.optimiser.seed, epoch])
        parts: list[Tensor] = []
        for batch in torch.from_numpy(random.permutation(count)).split(
            settings.optimiser.batch_size
        ):
            filling = batch.new_full(
                (-len(batch) % (runner.processes * settings.work.accumulation),), count
            )
            grid = torch.cat([batch, filling]).view(
                runner.processes, settings.work.accumulation, -1
            )
            parts += grid[runner.process]
        on_device = torch.cat(parts).to(runner.device).split([len(part) for part in parts])

        if self.cache is None:
            batches = self._loader.load(
                (x % count for x in parts), mixed_seed(settings.optimiser.seed, epoch)
            )
            return zip(on_device, batches, strict=True)

        weak, strong = random.integers(self.cached_views, size=(2, count))
        choices = np.stack([weak, self.cached_views + strong, (weak + 1) % self.cached_views], 1)
        chosen = torch.from_numpy(choices[:, : len(self.kinds)]).to(runner.device)
        features = self._cached_features(self.cache)
        return ((x, features[x[:, None] % count, chosen[x % count]]) for x in on_device)

    def _cached_features(self, cache: FeatureCache) -> Tensor:
        if self._features is None:
            views = [
                self.plain_features
                if kind == PLAIN
                else cache.get(self.pictures, kind, number, self.settings.views.smallest_crop)
                for kind in sorted(set(self.kinds))
                for number in range(self.cached_views)
            ]
            self._features = torch.stack(views, dim=1) if views[1:] else views[0][:, None]
        return self._features
