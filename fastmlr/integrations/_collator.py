import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from fastmlr.ops.label_loss.labels import LabelIndices


class LabelCollator:
    """A `data_collator` for rows whose "labels" are lists of label numbers, of any lengths.

    A batch's labels become a `LabelIndices`, so no row is ever as long as the number of labels. So
    do lists under "known", which name the labels that are known for a row.

    Args:
        collator: Makes a batch of the other fields, as `DataCollatorWithPadding(tokenizer)` does.

    Example:
        >>> import torch, fastmlr
        >>> collate = fastmlr.integrations.LabelCollator(torch.utils.data.default_collate)
        >>> collate([{"x": 0.5, "labels": [7, 2]}, {"x": 1.5, "labels": []}])["labels"].indices
        tensor([[ 7,  2], [-1, -1]])
    """

    def __init__(self, collator: Any) -> None:
        if hasattr(collator, "pad"):
            raise TypeError("collator must not be a tokenizer: pass DataCollatorWithPadding(it)")
        self.collator = collator

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> Any:
        """Makes a batch.

        Args:
            rows: The data set's.
        """
        names = [name for name in ("labels", "known") if name in rows[0]]
        batch = self.collator([{key: row[key] for key in row if key not in names} for row in rows])
        return {**batch, **{name: _padded(name, [row[name] for row in rows]) for name in names}}


def _padded(name: str, rows: list[Any]) -> LabelIndices:
    lists = [row.tolist() if hasattr(row, "tolist") else row for row in rows]
    for x in lists:
        numbers = isinstance(x, list | tuple) and all(
            np.issubdtype(t, np.integer) for t in {*map(type, x)}
        )
        if not numbers or (len(x) > 2 and set(x) <= {0, 1}):
            raise ValueError(
                f"{name} must be lists of label numbers, got {reprlib.repr(x)}; rows of 0 and 1 "
                "need no LabelCollator"
            )
    width = max(map(len, lists))
    padded = [[*x, *[-1] * (width - len(x))] for x in lists]
    return LabelIndices(torch.tensor(padded, dtype=torch.int64))
