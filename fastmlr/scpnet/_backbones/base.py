"""What every family of backbones provides."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

from torch import Tensor, nn

from fastmlr.scpnet._views import Preprocessing


class ImageTower(nn.Module):
    """`head(encode(images))` is [batch, d], or with `regions` [batch, regions, d].

    `encode` runs the pretrained `trunk`, whose output can be cached while it is frozen. A saved
    model rebuilds its tower from `description`, with no download.
    """

    family: str
    trunk: Any

    def __init__(
        self, architecture: dict[str, Any], preprocessing: Preprocessing, regions: bool
    ) -> None:
        super().__init__()
        self.preprocessing, self.regions = preprocessing, regions
        self.head: nn.Module = nn.Identity()
        self.description = {
            "family": self.family,
            "architecture": architecture,
            "preprocessing": asdict(preprocessing),
            "regions": regions,
        }

    def encode(self, images: Tensor) -> Tensor:
        raise NotImplementedError

    def describe(self, encoded: Tensor) -> Tensor:
        """`encode`'s output in the form that suits a regression."""
        return nn.functional.normalize(encoded)

    def use_authors_views(self) -> None:
        self.preprocessing = replace(self.preprocessing, authors=True)
        self.description["preprocessing"] = asdict(self.preprocessing)


@dataclass(frozen=True)
class Backbone:
    image: ImageTower
    text: nn.Module  # `PromptEncoder` takes it, with the tokenizer
    tokenizer: Callable[[list[str]], Tensor]
    scale: float  # on its cosines
