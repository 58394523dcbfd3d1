"""Texts as TF-IDF features.

A saved model holds only the terms and their weights. How a text is cut into terms is therefore part
of the format, and a change to it needs a new format version.
"""

import itertools
import re
import unicodedata
from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse

from fastmlr.encoders.base import ROW_LENGTH, Encoder

_MOST_TERMS = 150_000  # each costs a row of the first layer
_FEW_ROWS = 5000  # below this, even a word of a single row is worth its cost
_UNSPACED = r"\u3040-\u30ff\u3400-\u9fff"  # Chinese and Japanese, where each character is a word
_INDIC = r"\u0900-\u0963\u0966-\u0dff"  # whose vowel signs \w does not match
_WORD = re.compile(rf"(?:[^\W{_UNSPACED}]+|[{_INDIC}])+|[{_UNSPACED}]")
_STEMS = (4, 6)  # a word's first letters stand in for its stem, in any language


@dataclass(frozen=True)
class WordEncoder(Encoder):
    """Counts are logarithmic, and every row that has a known term has one length."""

    name: ClassVar = "words"

    terms: list[str]
    idf: np.ndarray  # float32 [terms]
    kept: np.ndarray | None = None  # the terms that the model has weights for, unless it has all

    def __post_init__(self) -> None:
        if len(self.terms) != len(self.idf):
            raise ValueError(f"{len(self.terms)} terms have {len(self.idf)} weights")

    @classmethod
    def fit(cls, inputs: Sequence[str]) -> tuple[Self, sparse.csr_array]:
        words_of_texts, words = _counted(map(_words, inputs))
        terms_of_words, terms = _counted(map(_terms, words))
        counts = words_of_texts @ terms_of_words
        rows = np.bincount(counts.indices, minlength=len(terms))  # that hold each term
        fewest = 1 if len(inputs) < _FEW_ROWS else 2
        if not len(usable := np.flatnonzero(rows >= fewest)):
            raise ValueError(f"X must have a word that occurs in {fewest} or more texts")
        commonest = usable[np.argsort(-counts.sum(axis=0)[usable], kind="stable")[:_MOST_TERMS]]
        chosen = sorted(commonest.tolist(), key=terms.__getitem__)
        idf = 1 + np.log((1 + len(inputs)) / (1 + rows[chosen]))
        encoder = cls([terms[x] for x in chosen], idf.astype(np.float32))
        return encoder, encoder._weighted(counts[:, chosen])

    def __call__(self, inputs: Sequence[str]) -> sparse.csr_array:
        words_of_texts, words = _counted(map(_words, inputs))
        columns = self._columns
        known = ([columns[term] for term in _terms(word) if term in columns] for word in words)
        return self._weighted(words_of_texts @ _ones(*_flattened(known), len(columns)))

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

    def _weighted(self, counts: sparse.csr_array) -> sparse.csr_array:
        counts.sort_indices()
        values = (1 + np.log(counts.data)) * self.idf[counts.indices]
        rows = np.arange(counts.shape[0]).repeat(np.diff(counts.indptr))
        counts.data[:] = ROW_LENGTH * values / np.sqrt(np.bincount(rows, values**2))[rows]
        return counts if self.kept is None else counts[:, self.kept]


def _words(text: str) -> list[str]:
    return _WORD.findall(unicodedata.normalize("NFKC", text).casefold())


def _terms(word: str) -> list[str]:
    """The word "prices" gives "prices", "pric-" and "prices-"."""
    return [word] + [word[:size] + "-" for size in _STEMS if len(word) >= size]


def _counted(lists: Iterable[list[str]]) -> tuple[sparse.csr_array, list[str]]:
    """How often each list holds each distinct string, [lists, strings], and those strings."""
    numbers: defaultdict[str, int] = defaultdict(itertools.count().__next__)
    flattened = _flattened(map(numbers.__getitem__, strings) for strings in lists)
    return _ones(*flattened, len(numbers)), list(numbers)


def _flattened(rows: Iterable[Iterable[int]]) -> tuple[array, array]:
    columns, ends = array("i"), array("i", [0])
    for row in rows:
        columns.extend(row)
        ends.append(len(columns))
    return columns, ends


def _ones(columns: array, ends: array, width: int) -> sparse.csr_array:
    """A column may repeat in a row, and a product adds its ones up."""
    entries = np.ones(len(columns), np.float32), np.asarray(columns), np.asarray(ends)
    return sparse.csr_array(entries, (len(ends) - 1, width))
