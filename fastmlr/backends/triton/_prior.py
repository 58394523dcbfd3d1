import torch
from torch import Tensor

from fastmlr.backends import outputs
from fastmlr.backends.triton._graph import gather_incoming, transpose
from fastmlr.backends.triton._launch import blocks, card, floats, launch
from fastmlr.backends.triton._scan import STAGES, buffer_capacity, pack, plan_scan, row_grid
from fastmlr.kernels.prior import finish_prior, project_gradient, scan_cosines, whole_prior
from fastmlr.kernels.weights import kept_gradient

_MOST_IN_ONE_LAUNCH = 320  # labels; beyond these, packed rows repay their two extra launches
_EXACT_COLUMNS, _GIVEN_COLUMNS = 64, 256  # of a tile in that launch


def prior(
    source: Tensor, k: int, s: float, tau: float | None, precomputed: bool
) -> tuple[Tensor, Tensor, Tensor]:
    n, d = source.shape
    values, indices, kept = outputs.prior(source, k)
    results = indices, values, kept
    weighting = float(s), float(tau or 0)
    if precomputed or (n <= _MOST_IN_ONE_LAUNCH and card(source.device).fast_float64):
        if not precomputed:
            source = source.float()  # Triton has no float64 product of 16-bit loads
        width = _GIVEN_COLUMNS if precomputed else _EXACT_COLUMNS
        capacity = buffer_capacity(n, k, width) if precomputed else blocks(n, width) * width
        buffers = source.new_empty((n, capacity), dtype=torch.int64)
        launch(
            whole_prior, row_grid(n), source, buffers, *results, n, d, *source.stride(), k,
            capacity, *weighting, precomputed, width, stages=3,
        )  # fmt: skip
        return values, indices, kept

    # The high plane holds a half type exactly, and a float32 to as many bits as TF32 does.
    both_planes = (
        source.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32"
    )
    packed, scan = pack(floats(source), None, cosine=True), plan_scan(source, n, k)
    launch(
        scan_cosines, scan.grid, packed.planes, packed.factors, scan.buffers,
        n, packed.planes.shape[2], k, scan.span, scan.capacity, both_planes, stages=STAGES,
    )  # fmt: skip
    launch(
        finish_prior, row_grid(n), packed.rows, packed.scales, scan.buffers, *results,
        n, d, k, scan.buffers.shape[1], *weighting,
    )  # fmt: skip
    return values, indices, kept


def prior_backward(
    upstream: Tensor,
    kept: Tensor,
    indices: Tensor,
    embeddings: Tensor | None,
    s: float,
    tau: float | None,
) -> Tensor:
    """The float32 gradient of the embeddings or, without them, of the kept similarities."""
    n, k = kept.shape
    slopes, scales, d = outputs.floats(kept, (n, k)), None, None
    if embeddings is not None:
        embeddings, d = floats(embeddings), embeddings.shape[1]
        scales = kept.new_empty(n, dtype=torch.float64)
    launch(
        kept_gradient, row_grid(n), floats(upstream), kept.contiguous(), slopes, embeddings, scales,
        n, k, d, float(s), float(tau or 0),
    )  # fmt: skip
    if embeddings is None:
        return slopes
    totals = embeddings.new_empty(embeddings.shape, dtype=torch.float64)
    gather_incoming(
        *transpose(indices), slopes, embeddings, totals, indices=indices.contiguous(), scales=scales
    )
    gradient = outputs.floats(kept, embeddings.shape)
    launch(project_gradient, row_grid(n), totals, embeddings, gradient, scales, n, d)
    return gradient
