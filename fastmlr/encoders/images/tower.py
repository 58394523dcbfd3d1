"""What every family of backbones provides."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

from torch import Tensor, nn

from fastmlr.encoders.images.views import Preprocessing


class ImageTower(nn.Module):
    """`head(encode(images))` is [batch, d], or with `regions` [batch, regions, d].

    `encode` runs the pretrained `trunk`, whose output can be cached while it is frozen. The
    constructor gives random weights with no download, for those of a saved model to replace.
    """

    family: ClassVar[str]  # in a saved model
    names: ClassVar[str]  # the forms of its backbones' names, for an error message
    trunk: Any

    def __init__(
        self, architecture: dict[str, Any], preprocessing: Preprocessing, regions: bool
    ) -> None:
        super().__init__()
        self.architecture, self.preprocessing, self.regions = architecture, preprocessing, regions
        self.head: nn.Module = nn.Identity()
        self.revision: str | None = None  # the commit of the Hub repository that it came from

    @staticmethod
    def recognises(name: str) -> bool:
        raise NotImplementedError

    @classmethod
    def pretrained(cls, name: str, image_size: int | None, regions: bool) -> "Backbone":
        raise NotImplementedError

    def encode(self, images: Tensor) -> Tensor:
        raise NotImplementedError

    def for_regression(self, encoded: Tensor) -> Tensor:
        """`encode`'s output in the form that suits a regression."""
        return nn.functional.normalize(encoded)

    @property
    def description(self) -> dict[str, Any]:
        return {
            "family": self.family,
            "architecture": self.architecture,
            "preprocessing": asdict(self.preprocessing),
            "regions": self.regions,
            "revision": self.revision,
        }


@dataclass(frozen=True)
class Backbone:
    image: ImageTower
    text: nn.Module  # `PromptEncoder` takes it, with the tokenizer
    tokenizer: Callable[[list[str]], Tensor]
    scale: float  # on its cosines
