"""What a model of features asks of its encoder, and the table of them."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np

Matrix = Any  # np.ndarray or sparse.csr_array

ROW_LENGTH = 5.0  # of a usual row of features. One learning rate then suits any number of them

_ENCODERS = {"table": "table:TableEncoder", "words": "words:WordEncoder"}
DEFAULT_FOR = {"table": "table", "text": "words"}  # by the kind of input


class Encoder(ABC):
    name: ClassVar[str]  # its key in `_ENCODERS`, which a saved model records

    @staticmethod
    def named(name: str) -> "type[Encoder]":
        return pkgutil.resolve_name(f"fastmlr.encoders.{_ENCODERS[name]}")

    @classmethod
    @abstractmethod
    def fit(cls, inputs: Any) -> tuple[Self, Matrix]:
        """With the features of these inputs."""

    @abstractmethod
    def __call__(self, inputs: Any) -> Matrix:
        """float32 [rows, width], dense or CSR."""

    @property
    @abstractmethod
    def width(self) -> int: ...

    @property
    def feature_names(self) -> Sequence[str] | None:
        """None where the inputs' own columns name the features."""
        return None

    @abstractmethod
    def stored(self) -> tuple[dict[str, Any], dict[str, np.ndarray | None]]:
        """The constructor's arguments: those for the JSON, and those for the tensor file."""
