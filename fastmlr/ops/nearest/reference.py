import math

import torch
from torch import Tensor

from fastmlr.ops._runtime.reference_math import (
    distances,
    highest_first,
    precise,
    result_dtype,
    unit_rows,
)
from fastmlr.ops.nearest.codebook import DEFAULT_METRIC, Codebook, metric_of, rows_of


def nearest(
    queries: Tensor,
    codebook: Tensor | Codebook,
    k: int,
    *,
    metric: str = DEFAULT_METRIC,
    exclude: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The k rows closest to each query, by sorting the table of all distances.

    Args:
        queries: [count, d].
        codebook: [n, d], or a `Codebook`.
        k: The rows to return.
        metric: "euclidean" or "cosine".
        exclude: For each query, rows to leave out: int64 [count, p].

    Returns:
        The distances and the indices that `fastmlr.nearest` defines, both [count, k].

    Example:
        >>> import torch, fastmlr
        >>> fastmlr.reference.nearest(torch.tensor([[2.0]]), torch.tensor([[7.0], [0.0]]), 2)
        (tensor([[2., 5.]]), tensor([[1, 0]]))
    """
    rows = rows_of(codebook).detach()
    table = distance_table(queries.detach(), rows, metric_of(codebook, metric))
    negated, indices = k_highest(-table, k, exclude)
    return (-negated).to(torch.promote_types(result_dtype(queries), rows.dtype)), indices


def distance_table(queries: Tensor, codebook: Tensor, metric: str) -> Tensor:
    queries, codebook = precise(queries), precise(codebook)
    if metric == "euclidean":
        return distances(queries, codebook)
    # 1 − cos = ‖û − v̂‖² / 2, and the cosine with a zero vector is 0.
    table = distances(unit_rows(queries), unit_rows(codebook)).square() / 2
    either_zero = (queries == 0).all(dim=-1, keepdim=True) | (codebook == 0).all(dim=-1)[
        ..., None, :
    ]
    return table.masked_fill(either_zero & ~table.isnan(), 1)


def k_highest(scores: Tensor, k: int, exclude: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each row's k highest scores that are not excluded, and their columns; then −∞ and −1."""
    ranking = highest_first(scores)
    if exclude is None:
        indices = ranking[:, :k].contiguous()
        return scores.gather(1, indices), indices
    left_out = excluded_mask(exclude, scores.shape[1]).gather(1, ranking)
    places = left_out.byte().argsort(dim=1, stable=True)[:, :k]
    indices, missing = ranking.gather(1, places), left_out.gather(1, places)
    return scores.gather(1, indices).masked_fill(missing, -math.inf), indices.masked_fill(
        missing, -1
    )


def excluded_mask(exclude: Tensor, n: int) -> Tensor:
    """bool [count, n]. Entries outside [0, n) go to one more column, which is dropped."""
    columns = exclude.masked_fill((exclude < 0) | (exclude >= n), n)
    mask = exclude.new_zeros((exclude.shape[0], n + 1), dtype=torch.bool)
    return mask.scatter(1, columns, True)[:, :n]
