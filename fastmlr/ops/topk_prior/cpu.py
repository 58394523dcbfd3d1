import torch
from torch import Tensor

from fastmlr.ops._runtime import outputs
from fastmlr.ops._runtime.cpu import floats, launch
from fastmlr.ops._runtime.native import address, matrix
from fastmlr.ops.propagate.cpu import transpose
from fastmlr.ops.topk_prior import allocate


def topk_prior(
    source: Tensor, k: int, s: float, tau: float | None, precomputed: bool
) -> tuple[Tensor, Tensor, Tensor]:
    embeddings, similarity = (None, source) if precomputed else (floats(source), None)
    values, indices, kept = allocate(source, k)
    launch(
        "prior", *source.shape, k, s, tau or 0, address(embeddings), matrix(similarity),
        *map(address, (indices, values, kept)),
    )  # fmt: skip
    return values, indices, kept


def topk_prior_backward(
    upstream: Tensor,
    kept: Tensor,
    indices: Tensor,
    embeddings: Tensor | None,
    s: float,
    tau: float | None,
) -> Tensor:
    """The float32 gradient of the embeddings or, without them, of the kept similarities."""
    n, k = kept.shape
    upstream, kept, indices = floats(upstream), kept.contiguous(), indices.contiguous()
    gradient = kept_gradient = outputs.floats(kept, (n, k))
    offsets = edges = None
    if embeddings is not None:
        embeddings = floats(embeddings)
        gradient = torch.empty_like(embeddings)
        offsets, edges = transpose(indices)
    launch(
        "prior_backward", n, gradient.shape[1], k, s, tau or 0,
        *map(address, (upstream, kept, kept_gradient, embeddings, indices, offsets, edges)),
        address(gradient),
    )  # fmt: skip
    return gradient
