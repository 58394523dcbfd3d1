"""From a picture to the tensors that an image tower sees."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import InterpolationMode, v2

from fastmlr.data._images import Picture, open_upright

PLAIN, WEAK, STRONG = range(3)
_BICUBIC = InterpolationMode.BICUBIC


def mixed_seed(*numbers: int) -> int:
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])


@dataclass(frozen=True)
class Preprocessing:
    """The whole image, squashed to a square: a central crop would cut labelled objects off."""

    size: int
    mean: Sequence[float]
    std: Sequence[float]

    def view(self, image: Image.Image, kind: int, smallest_crop: float) -> Tensor:
        """[3, size, size]. Weak and strong views draw from torch's global generator."""
        size = self.size
        if kind == PLAIN:
            image = image.resize((size, size), Image.Resampling.BICUBIC)
        else:
            image = v2.RandomResizedCrop(size, (smallest_crop, 1), interpolation=_BICUBIC)(image)
            image = v2.RandomHorizontalFlip()(image)
        if kind == STRONG:
            image = v2.RandAugment(num_ops=3)(image)
            x, y = torch.randint(size, (2,)).tolist()
            cutout = (x - size // 4, y - size // 4, x + size // 4, y + size // 4)
            image.paste(tuple(torch.randint(256, (3,)).tolist()), cutout)
        pixels = v2.functional.pil_to_tensor(image) / 255
        return v2.functional.normalize(pixels, list(self.mean), list(self.std), inplace=True)


@dataclass(frozen=True)
class Views(Dataset[Tensor]):
    """Row i is [len(kinds), 3, size, size]. It depends on `seed` and i, not on who loads it."""

    pictures: Sequence[Picture]
    preprocessing: Preprocessing
    kinds: tuple[int, ...] = (PLAIN,)
    smallest_crop: float = 1
    seed: int = 0

    def __getitem__(self, row: int) -> Tensor:
        image, views = open_upright(self.pictures[row]), []
        with torch.random.fork_rng(devices=[]):
            for place, kind in enumerate(self.kinds):
                torch.default_generator.manual_seed(mixed_seed(self.seed, row, place, kind))
                views.append(self.preprocessing.view(image, kind, self.smallest_crop))
        return torch.stack(views)

    def load(
        self, batches: Iterable[Tensor], device: torch.device, workers: int
    ) -> Iterable[Tensor]:
        """[rows, len(kinds), 3, size, size] on `device`, for each tensor of rows."""
        loader = DataLoader(
            self,
            batch_sampler=[rows.tolist() for rows in batches],
            num_workers=workers,
            pin_memory=device.type == "cuda",
            generator=torch.Generator(),  # or the loader draws from the global one
        )
        return (views.to(device, non_blocking=True) for views in loader)
