"""Labels' names and descriptions, as texts that teach a model."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

_BETWEEN_WORDS = re.compile(r"[_\s]+|(?<=\w)[-/.:](?=\w)|(?<=[a-z])(?=[A-Z][a-z])")


class LabelTexts(NamedTuple):
    texts: list[str]
    labels: np.ndarray  # [texts]: the column that each speaks of


def label_texts(names: Sequence[str], descriptions: Mapping[str, str]) -> LabelTexts:
    """Numbers say nothing, and nor do names such as tag_1 and tag_2 that differ only in them."""
    found = [(descriptions[x], at) for at, x in enumerate(names) if descriptions.get(x, "").strip()]
    if len({re.sub(r"\d", "", name) for name in names}) > min(len(names) - 1, 1):
        for at, name in enumerate(names):
            if re.search(r"[^\d\s.,-]", name := name.removesuffix(f" ({at})")):
                found.append((_BETWEEN_WORDS.sub(" ", name), at))
    return LabelTexts([text for text, _ in found], np.array([at for _, at in found], int))
