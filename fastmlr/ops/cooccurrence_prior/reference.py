from typing import Any

import torch
from torch import Tensor

from fastmlr._graph import LabelGraph
from fastmlr._graph.matrices import sparse_entries
from fastmlr.ops._runtime.reference_math import precise
from fastmlr.ops.topk_prior.reference import topk_prior


def cooccurrence_prior(Y: Any, k: int, *, s: float = 0.2, tau: float | None = None) -> LabelGraph:
    """`topk_prior` of a_ij = (rows with both i and j) / (rows with i), from dense matrices.

    Args:
        Y, k, s, tau: As for `fastmlr.cooccurrence_prior`.

    Returns:
        A float32 graph with indices and values [labels, k].

    Example:
        >>> import torch
        >>> from fastmlr import reference
        >>> reference.cooccurrence_prior(torch.tensor([[1, 0, 1], [0, 1, 0]]), 2).indices.tolist()
        [[0, 2], [1, 0], [2, 0]]
    """
    rows, labels = positives(Y)
    members = precise(rows.new_zeros(tuple(Y.shape)))
    members[rows, labels] = 1
    both = members.T @ members
    similarity = both / both.diagonal().clamp(min=1)[:, None]
    return topk_prior(similarity, k, s=s, tau=tau, metric="precomputed").to(torch.float32)


def positives(Y: Any) -> Tensor:
    """int64 [2, count]: the row and the label of each 1, with the rows ascending."""
    entries = sparse_entries("Y", Y, "[rows, labels]").detach()
    values = entries.values()
    ones = values == 1
    if ones.all():
        return entries.indices()
    if len(wrong := values[~ones & (values != 0)]):
        raise ValueError(f"Y must hold only 0 and 1, got {wrong[0]:g}; pass Y > 0 or Y == 1")
    return entries.indices()[:, ones]
