import torch
from torch import Tensor

from fastmlr.ops._runtime import outputs
from fastmlr.ops._runtime.cpu import floats, launch, module
from fastmlr.ops._runtime.native import address, batched_shape, matrix
from fastmlr.ops.propagate import allocate_signs, allocate_transpose


def transpose(indices: Tensor) -> tuple[Tensor, Tensor]:
    indices = indices.contiguous()
    results = allocate_transpose(indices)
    module.transpose(*indices.shape, *map(address, (indices, *results)))
    return results


def propagate(
    indices: Tensor,
    values: Tensor,
    h: Tensor,
    residual: Tensor | None,
    slope: float | None,
    labels_last: bool,
) -> tuple[Tensor, Tensor]:
    """ρ(A·H) + R in h's dtype, and the signs of A·H. With `labels_last`, h and out are [d, n]."""
    signs = allocate_signs(h, slope is not None)
    out = _gather(indices.contiguous(), values, None, None, h, residual, slope, signs, labels_last)
    return out, signs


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
    return _gather(None, values, offsets, edges, upstream, None, slope, signs, labels_last)


def _gather(
    indices: Tensor | None,
    values: Tensor,
    offsets: Tensor | None,
    edges: Tensor | None,
    h: Tensor,
    residual: Tensor | None,
    slope: float | None,
    signs: Tensor,
    labels_last: bool,
) -> Tensor:
    values, out = floats(values), outputs.floats(h, h.shape)
    features = h.T if labels_last else h
    launch(
        "propagate", *batched_shape(features), values.shape[1],
        address(indices), address(values), address(offsets), address(edges),
        matrix(features), matrix(residual), slope or 0, address(signs), address(out), labels_last,
    )  # fmt: skip
    return out if h.dtype == torch.float32 else out.to(h.dtype)


def edge_gradient(
    indices: Tensor, h: Tensor, upstream: Tensor, slope: float | None, signs: Tensor
) -> Tensor:
    """The float32 gradient of the graph's values. h and `upstream` are [..., n, d]."""
    indices, h = indices.contiguous(), floats(h)
    gradient = outputs.floats(h, indices.shape)
    launch(
        "edge_gradient", *batched_shape(h), indices.shape[1], address(indices), address(h),
        matrix(upstream), slope or 0, address(signs), address(gradient),
    )  # fmt: skip
    return gradient
