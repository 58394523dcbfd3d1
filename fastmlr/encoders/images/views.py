"""From a picture to the tensors that an image tower sees."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import InterpolationMode, v2

from fastmlr._core import checks
from fastmlr.encoders.images.files import Picture, open_upright

PLAIN, WEAK, STRONG = range(3)
LARGEST_IMAGE = 4096  # pixels a side
_MAGNITUDES = 31  # RandAugment's steps, from none to its strongest

ResizeFilter = Literal["nearest", "box", "bilinear", "hamming", "bicubic", "lanczos"]


def mixed_seed(*numbers: int) -> int:
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])


@dataclass(frozen=True)
class Preprocessing:
    """The whole image, squashed to a square: a central crop would cut labelled objects off.

    With `authors`, it is SCPNet's published one: a central crop, and strong views of any strength.
    """

    size: int
    mean: Sequence[float]
    std: Sequence[float]
    resize_filter: ResizeFilter = "bicubic"
    authors: bool = False

    def __post_init__(self) -> None:
        checks.integer("the image size", self.size, 1, LARGEST_IMAGE)
        checks.choice("resize_filter", self.resize_filter, get_args(ResizeFilter))

    def view(self, image: Image.Image, kind: int, smallest_crop: float) -> Tensor:
        """uint8 [3, size, size]. Weak and strong views draw from torch's global generator."""
        size, how = self.size, InterpolationMode(self.resize_filter)
        if kind != PLAIN:
            image = v2.RandomResizedCrop(size, (smallest_crop, 1), interpolation=how)(image)
            image = v2.RandomHorizontalFlip()(image)
        elif self.authors:
            image = v2.CenterCrop(size)(v2.Resize(size, how)(image))
        else:
            image = image.resize((size, size), Image.Resampling[how.name])
        return v2.functional.pil_to_tensor(self._distorted(image) if kind == STRONG else image)

    def _distorted(self, image: Image.Image) -> Image.Image:
        """Three of RandAugment's operations, and a square of one colour."""
        reach = self.size // 4
        if self.authors:
            for magnitude in torch.randint(_MAGNITUDES, (3,)).tolist():
                image = v2.RandAugment(1, magnitude, _MAGNITUDES)(image)
            reach = int(torch.randint(reach + 1, ()))
        else:
            image = v2.RandAugment(num_ops=3)(image)
        x, y = torch.randint(self.size, (2,)).tolist()
        cutout = (x - reach, y - reach, x + reach, y + reach)
        image.paste(tuple(torch.randint(256, (3,)).tolist()), cutout)
        return image


@dataclass(frozen=True)
class Views(Dataset[Tensor]):
    """Item (seed, i) is uint8 [len(kinds), 3, size, size] of picture i, whoever loads it."""

    pictures: Sequence[Picture]
    preprocessing: Preprocessing
    kinds: tuple[int, ...] = (PLAIN,)
    smallest_crop: float = 1

    def __getitem__(self, item: tuple[int, int]) -> Tensor:
        seed, row = item
        image, views = open_upright(self.pictures[row]), []
        with torch.random.fork_rng(devices=[]):
            for place, kind in enumerate(self.kinds):
                torch.default_generator.manual_seed(mixed_seed(seed, row, place, kind))
                views.append(self.preprocessing.view(image, kind, self.smallest_crop))
        return torch.stack(views)


class Loader:
    """Its workers live as long as it does. They send bytes, which the device normalises."""

    def __init__(self, views: Views, device: torch.device, workers: int) -> None:
        self.views, self.device = views, device
        pixels = views.preprocessing
        self._mean, self._std = torch.tensor([pixels.mean, pixels.std], device=device)[
            ..., None, None
        ]
        self._batches: list[list[tuple[int, int]]] = []  # torch reads it anew for each pass
        self._loader = DataLoader(
            views,
            batch_sampler=self._batches,
            num_workers=workers,
            persistent_workers=workers > 0,
            pin_memory=device.type == "cuda",
            generator=torch.Generator(),  # or the loader draws from the global one
        )

    def load(self, batches: Iterable[Tensor], seed: int = 0) -> Iterator[Tensor]:
        """float32 [rows, len(kinds), 3, size, size] on the device, for each tensor of rows."""
        self._batches[:] = [[(seed, row) for row in rows.tolist()] for rows in batches]
        for pixels in self._loader:
            yield (pixels.to(self.device, non_blocking=True) / 255).sub_(self._mean).div_(self._std)
