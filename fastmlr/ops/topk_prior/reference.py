import torch
from torch import Tensor

from fastmlr._graph import LabelGraph, Structure
from fastmlr.ops._runtime.reference_math import (
    first_equal_rows,
    highest_first,
    precise,
    result_dtype,
    unit_rows,
)


def topk_prior(
    embeddings: Tensor,
    k: int,
    *,
    s: float = 0.2,
    tau: float | None = None,
    metric: str = "cosine",
) -> LabelGraph:
    """Ā, or A* = softmax(Ā / τ), over each label and its k − 1 most similar others.

    Args:
        embeddings: [n, d], or similarities [n, n].
        k: The slots of a row.
        s: The neighbours' share of a row's weight.
        tau: τ, or None for Ā.
        metric: "cosine" or "precomputed".

    Returns:
        The `LabelGraph` that `fastmlr.topk_prior` defines.

    Example:
        >>> import torch, fastmlr
        >>> fastmlr.reference.topk_prior(torch.tensor([[1.0, 0.1], [1.0, 0.3]]), 2).to_dense()
        tensor([[0.8000, 0.2000],
                [0.2000, 0.8000]])
    """
    if metric == "cosine":
        unit = unit_rows(precise(embeddings))
        similarity = cosines(unit, unit)
        ranking = highest_first(similarity[:, first_equal_rows(unit.detach())])
    else:
        similarity = precise(embeddings)
        ranking = highest_first(similarity)
    own = torch.arange(len(ranking), device=ranking.device)[:, None]
    own_first = (ranking != own).byte().argsort(dim=1, stable=True)
    indices = ranking.gather(1, own_first[:, :k])
    graph = weigh(indices, similarity.gather(1, indices[:, 1:]), s, tau)
    return graph.to(result_dtype(embeddings))


def cosines(left: Tensor, right: Tensor) -> Tensor:
    """The products of unit rows, with 0 wherever rounding could explain the whole result.

    Orthogonal rows come out as 0 or as ±10⁻¹⁷, by the BLAS's order of sums and its use of fused
    multiply-adds. The prior divides by the sum of the positive ones, and would make that an edge.
    """
    products = left @ right.mT
    roundings = left.shape[-1] + 4  # one for each term, and those of scaling the two rows
    noise = (left.detach().abs() @ right.detach().abs().mT) * (
        roundings * torch.finfo(left.dtype).eps / 2
    )
    return products.masked_fill(products.abs() <= noise, 0)


def weigh(indices: Tensor, kept: Tensor, s: float, tau: float | None) -> LabelGraph:
    """The prior from the similarities [n, k − 1] of each label's neighbours."""
    positive = kept.masked_fill(kept <= 0, 0)
    sigma = positive.sum(dim=1, keepdim=True)
    alone = sigma == 0
    own = torch.full_like(sigma, 1 - s).masked_fill(alone, 1)
    values = torch.cat([own, s * positive / sigma.masked_fill(alone, 1)], dim=1)
    graph = LabelGraph._trusted(Structure(indices), values)
    return graph if tau is None else graph.softmax(tau)
