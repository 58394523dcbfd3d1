import torch
from torch import Tensor

from fastmlr.ops._runtime.precise import distances, highest_first, precise, result_dtype, unit_rows


def nearest(
    queries: Tensor, codebook: Tensor, k: int, *, metric: str = "euclidean"
) -> tuple[Tensor, Tensor]:
    """The distances and indices of the k codebook rows closest to each query."""
    table = distance_table(queries.detach(), codebook.detach(), metric)
    indices = highest_first(-table)[:, :k].contiguous()
    dtype = torch.promote_types(result_dtype(queries), codebook.dtype)
    return table.gather(1, indices).to(dtype), indices


def distance_table(queries: Tensor, codebook: Tensor, metric: str) -> Tensor:
    queries, codebook = precise(queries), precise(codebook)
    if metric == "euclidean":
        return distances(queries, codebook)
    # 1 − cos = ‖û − v̂‖² / 2, and the cosine with a zero vector is 0.
    table = distances(unit_rows(queries), unit_rows(codebook)).square() / 2
    either_zero = (queries == 0).all(dim=1)[:, None] | (codebook == 0).all(dim=1)
    return table.masked_fill(either_zero & ~table.isnan(), 1)
