from torch import Tensor

from fastmlr.ops._runtime.cpu import module

transpose = module.transpose
edge_gradient = module.edge_gradient


def propagate(
    indices: Tensor,
    values: Tensor,
    h: Tensor,
    residual: Tensor | None,
    slope: float | None,
    labels_last: bool,
) -> tuple[Tensor, Tensor]:
    """ρ(A·H) + R in h's dtype, and the signs of A·H. With `labels_last`, h and out are [d, n]."""
    out, signs = module.propagate(indices, values, h, residual, slope, labels_last)
    return out.to(h.dtype), signs


def propagate_backward(
    offsets: Tensor,
    edges: Tensor,
    values: Tensor,
    upstream: Tensor,
    slope: float | None,
    signs: Tensor,
    labels_last: bool,
) -> Tensor:
    """The gradient of h, with the shape and dtype of `upstream`."""
    gradient: Tensor = module.propagate_backward(
        offsets, edges, values, upstream, slope, signs, labels_last
    )
    return gradient.to(upstream.dtype)
