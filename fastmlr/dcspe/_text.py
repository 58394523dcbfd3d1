"""Texts as TF-IDF features.

A saved model holds only the words and their weights. What `_vectoriser` does is therefore part of
the format, and a change to it needs a new format version.
"""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from sklearn.feature_extraction.text import TfidfVectorizer

from fastmlr.dcspe._arrays import Matrix

_MOST_TERMS = 150_000  # each costs a row of the first layer
_FEW_ROWS = 5000  # below this, even a word of a single row is worth its cost
_UNSPACED = r"\u3040-\u30ff\u3400-\u9fff"  # Chinese and Japanese, where each character is a word
_INDIC = r"\u0900-\u0963\u0966-\u0dff"  # whose vowel signs \w does not match
_WORD = re.compile(rf"(?:[^\W{_UNSPACED}]+|[{_INDIC}])+|[{_UNSPACED}]")
_STEMS = (4, 6)  # a word's first letters stand in for its stem, in any language


def as_texts(X: Any) -> list[str] | None:
    """A list, Series or vector of strings, in which a missing one is empty. None for all else."""
    if isinstance(X, str):
        raise TypeError("X must be a list of texts, got one str; pass [text]")
    if not isinstance(X, (list, tuple)) and not (
        isinstance(X, (pd.Series, pd.Index, np.ndarray)) and X.ndim == 1
    ):
        return None
    if not any(isinstance(row, str) for row in X):
        return None
    for number, row in enumerate(X):
        if not isinstance(row, str) and pd.isna(row) is not True:
            raise TypeError(f"X holds texts, so row {number} must be a str, got {row!r:.60}")
    return [row if isinstance(row, str) else "" for row in X]


def field_name(column: Any) -> str | None:
    return column.name if isinstance(column, pd.Series) and isinstance(column.name, str) else None


def fit_vectoriser(texts: list[str]) -> tuple[TfidfVectorizer, Matrix]:
    """With the texts' features, float32 CSR [rows, words]."""
    fewest = 1 if len(texts) < _FEW_ROWS else 2
    vectoriser = _vectoriser(min_df=fewest, max_features=_MOST_TERMS)
    try:
        return vectoriser, vectoriser.fit_transform(texts)
    except ValueError as error:
        raise ValueError(f"X must have a word that occurs in {fewest} or more texts") from error


def rebuild_vectoriser(words: Sequence[str], idf: np.ndarray) -> TfidfVectorizer:
    vectoriser = _vectoriser(vocabulary=list(words))
    vectoriser.idf_ = idf
    return vectoriser


def vectorise(vectoriser: TfidfVectorizer, X: Any) -> Matrix:
    if (texts := as_texts(X)) is None:
        raise TypeError(
            "this model was fitted to texts, so X must be a list or Series with at least one "
            f"str, got {type(X).__name__}"
        )
    return vectoriser.transform(texts)


def _vectoriser(**arguments: Any) -> TfidfVectorizer:
    return TfidfVectorizer(analyzer=_terms, sublinear_tf=True, dtype=np.float32, **arguments)


def _terms(text: str) -> list[str]:
    """The text "Prices" gives "prices", "pric-" and "prices-"."""
    words = _WORD.findall(unicodedata.normalize("NFKC", text).casefold())
    return words + [word[:size] + "-" for size in _STEMS for word in words if len(word) >= size]
