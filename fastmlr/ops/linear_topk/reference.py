import torch
from torch import Tensor

from fastmlr.ops._runtime.reference_math import first_equal_rows, precise, result_dtype
from fastmlr.ops.nearest.codebook import Codebook, rows_of
from fastmlr.ops.nearest.reference import k_highest


def linear_topk(
    hidden: Tensor,
    weight: Tensor | Codebook,
    k: int,
    *,
    bias: Tensor | None = None,
    exclude: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The k highest of each row of hidden · weightᵀ + bias, by sorting all of them.

    Args:
        hidden: [count, d].
        weight: [n, d], or a `Codebook`.
        k: The labels to return.
        bias: [n].
        exclude: For each row of `hidden`, labels to leave out: int64 [count, p].

    Returns:
        The scores and the labels that `fastmlr.linear_topk` defines, both [count, k].

    Example:
        >>> import torch, fastmlr
        >>> fastmlr.reference.linear_topk(torch.tensor([[2.0]]), torch.tensor([[1.0], [3.0]]), 1)
        (tensor([[6.]]), tensor([[1]]))
    """
    rows = rows_of(weight)
    scores, labels = k_highest(score_table(hidden, rows, bias).detach(), k, exclude)
    dtype = torch.promote_types(result_dtype(hidden), rows.dtype)
    return scores.to(dtype if bias is None else torch.promote_types(dtype, bias.dtype)), labels


def score_table(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    weight = precise(weight)
    products = (precise(hidden) @ weight.T)[:, first_equal_rows(weight)]
    return products if bias is None else products + precise(bias)
