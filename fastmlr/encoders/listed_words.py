"""The words of models from formats 1 and 2, which list their terms and cut texts as they did."""

import itertools
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from scipy import sparse

from fastmlr.encoders.base import Encoder
from fastmlr.encoders.words import counted, tf_idf

_UNSPACED, _INDIC = r"\u3040-\u30ff\u3400-\u9fff", r"\u0900-\u0963\u0966-\u0dff"
_WORD = re.compile(rf"(?:[^\W{_UNSPACED}]+|[{_INDIC}])+|[{_UNSPACED}]")


@dataclass(frozen=True)
class ListedWordEncoder(Encoder):
    name: ClassVar = "listed words"

    terms: list[str]
    idf: np.ndarray  # float32 [terms]
    kept: np.ndarray | None = None  # the terms that the model has weights for, unless it has all

    def __post_init__(self) -> None:
        if len(self.terms) != len(self.idf):
            raise ValueError(f"{len(self.terms)} terms have {len(self.idf)} weights")

    def __call__(self, inputs: Sequence[str]) -> sparse.csr_array:
        texts = (unicodedata.normalize("NFKC", text).casefold() for text in inputs)
        counts, terms = counted(map(_terms, texts))
        columns = np.array([self._columns.get(term, -1) for term in terms], int)
        x = tf_idf(counts, columns, self.idf)
        return x if self.kept is None else x[:, self.kept]

    @property
    def width(self) -> int:
        return len(self.terms if self.kept is None else self.kept)

    @property
    def feature_names(self) -> list[str]:
        return self.terms

    def stored(self) -> tuple[dict[str, Any], dict[str, np.ndarray | None]]:
        return {"terms": self.terms}, {"idf": self.idf, "kept": self.kept}

    @cached_property
    def _columns(self) -> dict[str, int]:
        return dict(zip(self.terms, itertools.count()))


def _terms(text: str) -> list[str]:
    words = _WORD.findall(text)
    return words + [word[:size] + "-" for word in words for size in (4, 6) if len(word) >= size]
