"""Propagation and its gradients.

Every row of features is read k times, so features that are not contiguous are copied first.
"""

import math

import torch
from torch import Tensor

from fastmlr.kernels import propagate as kernels
from fastmlr.ops._runtime import outputs
from fastmlr.ops._runtime.native import batched_shape
from fastmlr.ops._runtime.triton import blocks, card, launch
from fastmlr.ops.propagate import allocate_signs

_SHORTEST_PIECE = 64  # edges
_SHORTEST_PART = 8  # slabs; fewer would not repay the launch that adds up the parts


def transpose(indices: Tensor) -> tuple[Tensor, Tensor]:
    """By a stable sort. An index outside [0, n) lands outside every label's edges."""
    n = len(indices)
    narrow = torch.int32 if n < 2**31 - 1 else torch.int64  # half the radix sort's passes
    labels, edges = indices.clamp(-1, n).to(narrow).flatten().sort(stable=True)
    offsets = torch.searchsorted(labels, torch.arange(n + 1, dtype=narrow, device=indices.device))
    return offsets, edges


def propagate(
    indices: Tensor,
    values: Tensor,
    h: Tensor,
    residual: Tensor | None,
    slope: float | None,
    labels_last: bool,
) -> tuple[Tensor, Tensor]:
    """ρ(A·H) + R in h's dtype, and the signs of A·H. With `labels_last`, h and out are [d, n]."""
    out, signs = h.new_empty(h.shape), allocate_signs(h, slope is not None)
    features = (h.T if labels_last else h).contiguous()
    batch, n, d = batched_shape(features)
    launch(
        kernels.gather_forward, _grid(batch, n, d), indices.contiguous(), values.contiguous(),
        features, None if residual is None else residual.contiguous(), out, _words(signs, slope),
        n, indices.shape[1], d, float(slope or 0), labels_last, warps=kernels.WARPS,
    )  # fmt: skip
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
    out = upstream.new_empty(upstream.shape)
    features = (upstream.T if labels_last else upstream).contiguous()
    gather_incoming(
        offsets.contiguous(), edges.contiguous(), values.contiguous(), features, out,
        signs=_words(signs, slope), slope=float(slope or 0), labels_last=labels_last,
    )  # fmt: skip
    return out


def gather_incoming(
    offsets: Tensor,
    edges: Tensor,
    values: Tensor,
    features: Tensor,
    out: Tensor,
    *,
    indices: Tensor | None = None,
    scales: Tensor | None = None,
    signs: Tensor | None = None,
    slope: float = 0.0,
    labels_last: bool = False,
) -> None:
    """Launches `gather_transposed` on contiguous tensors, after the pieces that it needs."""
    (batch, n, d), k = batched_shape(features), values.shape[1]
    # At most n / 2 sums, and about as many for a hub to add as there are edges in each.
    piece = max(_SHORTEST_PIECE, 2 * k, math.isqrt(n))
    if n <= 2 * piece:  # even everyone's neighbour has too few edges to repay a launch
        piece = n * k + 1
    pieces = n * k // piece
    precision = torch.promote_types(out.dtype, torch.float32)
    sums = features.new_empty((batch, pieces, d), dtype=precision)
    sizes = n, k, d, piece, pieces, slope
    if pieces:
        launch(
            kernels.sum_pieces, _grid(batch, pieces, d), edges, values, features, scales, signs,
            sums, *sizes, warps=kernels.WARPS,
        )  # fmt: skip
    launch(
        kernels.gather_transposed, _grid(batch, n, d), offsets, edges, indices, values, features,
        scales, signs, sums, out, *sizes, labels_last, warps=kernels.WARPS,
    )  # fmt: skip


def edge_gradient(
    indices: Tensor, h: Tensor, upstream: Tensor, slope: float | None, signs: Tensor
) -> Tensor:
    """The float32 gradient of the graph's values. h and `upstream` are [..., n, d]."""
    (batch, n, d), k = batched_shape(h), indices.shape[1]
    # A small graph would leave the card idle, so its programs share out the slabs.
    programs = blocks(n, kernels.ROWS) * blocks(k, kernels.SLOTS)
    slabs = batch * blocks(d, kernels.COLUMNS)
    resident = 2 * card(h.device).multiprocessors
    parts = max(1, min(resident // programs, slabs // _SHORTEST_PART))
    gradient = outputs.floats(h, (parts, n, k) if parts > 1 else (n, k))
    launch(
        kernels.edge_products, (programs, parts), indices.contiguous(), gradient, h.contiguous(),
        upstream.contiguous(), _words(signs, slope), batch, n, k, d, float(slope or 0),
        warps=kernels.WARPS,
    )  # fmt: skip
    return gradient.sum(dim=0) if parts > 1 else gradient


def _grid(batch: int, rows: int, d: int) -> tuple[int]:
    """One axis, because the other two end at 65,535."""
    return (batch * blocks(d, kernels.COLUMNS) * blocks(rows, kernels.ROWS),)


def _words(signs: Tensor, slope: float | None) -> Tensor | None:
    return None if slope is None else signs.contiguous()
