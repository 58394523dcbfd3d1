import torch
from torch import Tensor

from fastmlr.kernels.prior import finish_prior, project_gradient, scan_cosines, whole_prior
from fastmlr.kernels.weights import kept_gradient
from fastmlr.ops._runtime import outputs, routing
from fastmlr.ops._runtime.crossovers import CROSSOVERS
from fastmlr.ops._runtime.scan import STAGES, buffer_capacity, pack, plan_scan, row_grid
from fastmlr.ops._runtime.triton import blocks, card, floats, launch
from fastmlr.ops.propagate.triton import gather_both_ways
from fastmlr.ops.topk_prior import allocate

_MOST_KEPT_WHOLE = 2048
_EXACT_COLUMNS, _GIVEN_COLUMNS = 64, 256  # of a tile of `whole_prior`


def _route(n: int, device: torch.device) -> str:
    """Either one launch with float64 products, or a scan of packed rows between two more."""
    few = n <= CROSSOVERS["topk_prior", "triton"]["most labels in one launch"]
    # The one launch keeps all n × n scores, so it is forced no further than memory allows.
    if routing.forced_route() in ("whole", "scan") and n <= _MOST_KEPT_WHOLE:
        return str(routing.forced_route())
    return "whole" if few and card(device).fast_float64 else "scan"


def topk_prior(
    source: Tensor, k: int, s: float, tau: float | None, precomputed: bool
) -> tuple[Tensor, Tensor, Tensor]:
    n, d = source.shape
    values, indices, kept = allocate(source, k)
    results = indices, values, kept
    weighting = float(s), float(tau or 0)
    if precomputed or _route(n, source.device) == "whole":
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
    gather_both_ways(indices, slopes, embeddings, scales, totals)
    gradient = outputs.floats(kept, embeddings.shape)
    launch(project_gradient, row_grid(n), totals, embeddings, gradient, scales, n, d)
    return gradient
