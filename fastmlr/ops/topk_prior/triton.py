import torch
from torch import Tensor

from fastmlr.kernels import prior as kernels
from fastmlr.kernels.products import COSINE
from fastmlr.kernels.weights import kept_gradient
from fastmlr.ops._runtime import gpu_selection, gpu_settings, outputs, routing
from fastmlr.ops._runtime.gpu_selection import row_grid
from fastmlr.ops._runtime.triton import blocks, floats, launch
from fastmlr.ops.propagate.triton import gather_both_ways
from fastmlr.ops.topk_prior import allocate

_MOST_SLICED = 1024  # labels: that route keeps all n × n products, and its table in one part
_MOST_SLICES = 8


def _route(embeddings: Tensor) -> str:
    n, forced = len(embeddings), routing.forced_route()
    if forced in ("packed", "vendor"):
        return str(forced)
    figures = gpu_settings.crossovers("topk_prior", "triton", embeddings.device)
    if n <= _MOST_SLICED and (
        forced == "sliced" or n <= figures["most labels, to slice the depth"]
    ):
        return "sliced"
    return "packed" if n * embeddings.numel() <= figures[gpu_settings.OWN_PRODUCT] else "vendor"


def topk_prior(
    source: Tensor, k: int, s: float, tau: float | None, precomputed: bool
) -> tuple[Tensor, Tensor, Tensor]:
    n, d = source.shape
    values, indices, kept = allocate(source, k)
    route = "given" if precomputed else _route(source)
    embeddings = source if precomputed else source.contiguous()
    table = gpu_selection.plan_table(source, n, k, route == "vendor")
    # One plane holds a half type exactly, and a float32 to as many bits as TF32 does.
    exact = source.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32"
    planes = 2 if exact else 1
    products = squares = None
    if route == "sliced":
        products, squares = _slice_products(embeddings, planes)
    elif route == "packed":
        packed = gpu_selection.pack(embeddings, None, COSINE.value, planes)
    elif route == "vendor":
        wide, squares = gpu_selection.widen(embeddings, None, 0)

    slices = 1 if squares is None else squares.numel() // n
    height, warps = gpu_selection.plan_selection(len(table.keys), source.device)
    for part in table.parts:
        count = part.stop - part.start
        if route == "packed":
            launch(
                kernels.cosine_tiles, gpu_selection.tile_grid(count, n), packed.planes,
                packed.factors, table.workspace, part.start, count, n, packed.planes.shape[2],
                table.padded, table.pitch, planes, stages=gpu_selection.STAGES,
            )  # fmt: skip
        elif route != "sliced":
            products = source[part] if precomputed else wide[part] @ wide.T
        launch(
            kernels.finish_prior, (blocks(count, height),), table.workspace, table.keys, products,
            squares, None if precomputed else embeddings, indices, values, kept, part.start, count,
            slices, *(source.stride() if precomputed else (n, 1)), n, d, k, table.most,
            table.padded, table.pitch, float(s), float(tau or 0), height, warps=warps,
        )  # fmt: skip
    return values, indices, kept


def _slice_products(embeddings: Tensor, planes: int) -> tuple[Tensor, Tensor]:
    """Cuts the depth into enough slices for about four programs on each multiprocessor."""
    n, d = embeddings.shape
    tiles, steps = blocks(n, kernels.SLICE_SIDE) ** 2, blocks(d, kernels.SLICE_DEPTH)
    wanted = 4 * gpu_settings.properties(embeddings.device).multiprocessors // tiles
    span = blocks(steps, min(max(wanted, 1), _MOST_SLICES))
    slices = blocks(steps, span)
    products = embeddings.new_empty((slices, n, n), dtype=torch.float64)
    squares = embeddings.new_empty((slices, n), dtype=torch.float64)
    launch(
        kernels.slice_products, (tiles, slices), embeddings, products, squares,
        n, d, span, planes, warps=4,
    )  # fmt: skip
    return products, squares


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
        embeddings, d = embeddings.contiguous(), embeddings.shape[1]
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
    launch(kernels.project_gradient, row_grid(n), totals, embeddings, gradient, scales, n, d)
    return gradient
