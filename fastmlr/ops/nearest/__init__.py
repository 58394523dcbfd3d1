from typing import Any

import torch
from torch import Tensor

from fastmlr._core import checks
from fastmlr.ops._runtime import outputs, routing
from fastmlr.ops._runtime.registration import Operator
from fastmlr.ops._runtime.routing import Backend
from fastmlr.ops.nearest import reference

_MOST_ROWS = 2**31 - 1  # the selection packs an index into 32 bits


def nearest(
    queries: Tensor,
    codebook: Tensor,
    k: int,
    *,
    metric: str = "euclidean",
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor]:
    """The k rows of `codebook` [n, d] closest to each of `queries` [count, d].

    Returns distances and int64 indices, both [count, k], ascending with ties to the lower index.
    `metric` is "euclidean" (not squared) or "cosine" (1 − cos). There is no gradient.
    """
    checks.tensor("queries", queries, (2,), "[count, d]")
    checks.tensor("codebook", codebook, (2,), "[n, d]")
    n = checks.integer("the number of rows in codebook", codebook.shape[0], 1, _MOST_ROWS)
    checks.shape("codebook", codebook, (n, queries.shape[1]), "to match queries")
    checks.same_device("codebook", codebook, "queries", queries)
    k = checks.integer("k", k, 1, n)
    checks.choice("metric", metric, ("euclidean", "cosine"))
    name, widest = (
        ("codebook", codebook) if codebook.dtype == torch.float64 else ("queries", queries)
    )
    chosen = routing.choose(backend, "triton", name, widest)
    if chosen == "reference":
        return reference.nearest(queries, codebook, k, metric=metric)
    distances, indices = _nearest(
        chosen, queries.detach(), codebook.detach(), k, metric == "cosine"
    )
    return distances, indices


@Operator
def _nearest(
    backend: str, queries: Tensor, codebook: Tensor, k: int, cosine: bool
) -> tuple[Tensor, Tensor]:
    return routing.launchers(__name__, backend).nearest(queries, codebook, k, cosine)


@_nearest.register_fake
def _(backend: str, queries: Tensor, codebook: Tensor, k: int, cosine: bool) -> Any:
    return outputs.selection(queries, k)
