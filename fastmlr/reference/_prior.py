import torch
from torch import Tensor

from fastmlr._graph import LabelGraph, Structure
from fastmlr.reference._common import highest_first, precise, result_dtype, unit_rows


def topk_prior(
    embeddings: Tensor,
    k: int,
    *,
    s: float = 0.2,
    tau: float | None = None,
    metric: str = "cosine",
) -> LabelGraph:
    """Ā, or A* = softmax(Ā / τ), over each label and its k − 1 most similar others."""
    if metric == "cosine":
        unit = unit_rows(precise(embeddings))
        similarity = unit @ unit.T
        ranking = highest_first(similarity[:, _first_equal_rows(unit.detach())])
    else:
        similarity = precise(embeddings)
        ranking = highest_first(similarity)
    own = torch.arange(len(ranking), device=ranking.device)[:, None]
    own_first = (ranking != own).byte().argsort(dim=1, stable=True)
    indices = ranking.gather(1, own_first[:, :k])
    graph = weigh(indices, similarity.gather(1, indices[:, 1:]), s, tau)
    return graph.to(result_dtype(embeddings))


def weigh(indices: Tensor, kept: Tensor, s: float, tau: float | None) -> LabelGraph:
    """The prior from the similarities [n, k − 1] of each label's neighbours."""
    positive = kept.masked_fill(kept <= 0, 0)
    sigma = positive.sum(dim=1, keepdim=True)
    alone = sigma == 0
    own = torch.full_like(sigma, 1 - s).masked_fill(alone, 1)
    values = torch.cat([own, s * positive / sigma.masked_fill(alone, 1)], dim=1)
    graph = LabelGraph._trusted(Structure(indices), values)
    return graph if tau is None else graph.softmax(tau)


def _first_equal_rows(rows: Tensor) -> Tensor:
    """For each row, the first one equal to it.

    A matrix product may round equal columns differently, yet equal embeddings must tie exactly.
    """
    numbers = torch.arange(len(rows), device=rows.device)
    weights = torch.linspace(1, 2, rows.shape[1], dtype=rows.dtype, device=rows.device).sqrt()
    fingerprints = (rows * weights).sum(dim=1)
    first = (fingerprints[:, None] == fingerprints).byte().argmax(dim=1)
    return torch.where((rows[first] == rows).all(dim=1), first, numbers)
