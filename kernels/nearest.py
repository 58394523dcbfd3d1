"""The k nearest codebook rows.

Products of centred rows rule most candidates out. Those that a product cannot rank, and the k that
remain, are measured by direct differences. A cost is a squared Euclidean distance, between unit
vectors for the cosine metric.
"""

import triton
import triton.language as tl

from fastmlr.kernels import selection
from fastmlr.kernels.products import HEIGHT, WIDTH, own_tiles, product_tile
from fastmlr.kernels.rows import STEP, inverse_norms, load_rows, pair_sums
from fastmlr.kernels.selection import OPEN, SLOTS, make_key, rank_of

_SAMPLES = tl.constexpr(32)
_MEASURED = tl.constexpr(8)  # slots of each row at a time
# As shares of ‖q‖² + ‖c‖²: more than a product's rounding error, and the cost below which that
# error would matter.
_SLACK = tl.constexpr(1e-5)
_NEAR = tl.constexpr(1 / 64)


@triton.jit(do_not_specialize=["n", "cosine"])
def find_centre(
    codebook: tl.tensor, centre: tl.tensor, n: tl.tensor, d: tl.tensor, cosine: tl.tensor
) -> None:
    """For each coordinate, the sampled value closest to the sample's mean.

    Unlike the mean itself, it keeps whole numbers whole, and so their ties exact.
    """
    rows = tl.arange(0, _SAMPLES).to(tl.int64) * n // _SAMPLES
    starts, live = codebook + rows * d, rows < n
    scales = tl.full((_SAMPLES,), 1, tl.float64)
    if cosine != 0:
        scales = inverse_norms(starts, live, d)
    for first in range(0, d, STEP):
        axes = first + tl.arange(0, STEP)
        x = load_rows(starts, live, axes, d) * scales[:, None]
        x = tl.where(tl.abs(x) < float("inf"), x, 0.0)
        gaps = tl.abs(x - tl.sum(x, 0)[None, :] / _SAMPLES)
        closest = tl.where(gaps == tl.min(gaps, 0)[None, :], x, float("-inf"))
        tl.store(centre + axes, tl.max(closest, 0), mask=axes < d)


@triton.jit
def _exact_costs(
    queries: tl.tensor, query_scales: tl.tensor, rows: tl.tensor,
    codebook: tl.tensor, code_scales: tl.tensor, columns: tl.tensor,
    live: tl.tensor, d: tl.tensor,
) -> tl.tensor:  # fmt: skip
    query_scale = tl.load(query_scales + rows)
    code_scale = tl.load(code_scales + columns, mask=live, other=1.0)
    zero = (query_scale == 0) | (code_scale == 0)  # the cosine with a zero vector is 0
    ratios = tl.where(zero, 1.0, code_scale / query_scale)  # exactly 1 for equal rows
    squares = pair_sums(queries + rows * d, codebook + columns * d, live, d, ratios)
    return tl.where(zero, squares * 0 + 2, squares * query_scale * query_scale)


@triton.jit(do_not_specialize=["count", "n", "k", "span"])
def scan_distances(
    queries: tl.tensor, query_planes: tl.tensor, query_factors: tl.tensor,
    query_scales: tl.tensor, query_norms: tl.tensor,
    codebook: tl.tensor, code_planes: tl.tensor, code_factors: tl.tensor,
    code_scales: tl.tensor, code_norms: tl.tensor,
    buffers: tl.tensor,  # [count, splits, capacity]
    count: tl.tensor, n: tl.tensor, d: tl.tensor, depth: tl.tensor, k: tl.tensor,
    span: tl.tensor, capacity: tl.tensor,
) -> None:  # fmt: skip
    """Leaves in each buffer the k best keys of its split, among others."""
    rows, live, keys, first_tile, end_tile = own_tiles(buffers, count, n, span, capacity)
    counts, bounds = tl.full((HEIGHT,), 0, tl.int32), tl.full((HEIGHT,), OPEN, tl.int32)
    for tile in range(first_tile, end_tile):
        counts, bounds = selection.make_room(keys, counts, bounds, k, capacity - WIDTH)
        columns = tile * WIDTH + tl.arange(0, WIDTH)
        codes = tl.minimum(columns, n - 1)
        dots = product_tile(
            query_planes, query_factors, rows, code_planes, code_factors, codes, depth, True
        )
        query_norm = tl.load(query_norms + rows)[:, None]
        code_norm = tl.load(code_norms + codes)[None, :]
        norms = query_norm + code_norm
        costs = tl.where((query_norm < 0) | (code_norm < 0), dots + 2, norms - dots * 2)
        far = costs > norms * _NEAR  # false for NaN, and for norms that overflow
        ranks = rank_of(tl.where(far, costs, costs - norms * _SLACK))
        hopeful = (ranks < bounds[:, None]) & live[:, None] & (columns < n)[None, :]
        counts = selection.append(keys, counts, make_key(ranks, columns[None, :]), hopeful & far)

        # Each round measures one near pair in every row that has any left.
        waiting = tl.where(hopeful & ~far, columns[None, :], OPEN)
        column = tl.min(waiting, 1)
        while tl.min(column) < OPEN:
            found = column < OPEN
            exact = _exact_costs(
                queries, query_scales, rows, codebook, code_scales, column.to(tl.int64), found, d
            )
            rank = rank_of(exact.to(tl.float32))
            taken = found & (rank < bounds)
            tl.store(keys + counts, make_key(rank, column), mask=taken)
            counts += taken.to(tl.int32)
            column = tl.min(tl.where(waiting > column[:, None], waiting, OPEN), 1)
    selection.pad(keys, counts, live, capacity)


@triton.jit(do_not_specialize=["count", "k", "cosine"])
def finish_nearest(
    queries: tl.tensor, query_scales: tl.tensor, codebook: tl.tensor, code_scales: tl.tensor,
    buffers: tl.tensor,  # [count, length]
    distances: tl.tensor, indices: tl.tensor,  # [count, k]
    count: tl.tensor, d: tl.tensor, k: tl.tensor, length: tl.tensor, cosine: tl.tensor,
) -> None:  # fmt: skip
    """Takes each row's k best keys, measures them and writes them in order."""
    rows, live = selection.own_rows(count)
    keys = buffers + rows * length
    selection.cut(keys, tl.where(live, length, 0), k, k)
    clamped = tl.minimum(rows, count - 1)[:, None]
    for start in range(0, k, _MEASURED):
        slots = start + tl.arange(0, _MEASURED)[None, :]
        present = live[:, None] & (slots < k)
        _, codes = selection.read_key(tl.load(keys[:, None] + slots, mask=present, other=0))
        exact = _exact_costs(
            queries, query_scales, clamped, codebook, code_scales, codes, present, d
        )
        measured = tl.where(cosine != 0, exact / 2, tl.sqrt(exact)).to(tl.float32)
        tl.debug_barrier()  # several threads read each key
        tl.store(keys[:, None] + slots, make_key(rank_of(measured), codes), mask=present)
    tl.debug_barrier()
    for start in range(0, k, SLOTS):
        costs, columns, places, mask = selection.ranked(keys, live, start, k)
        tl.store(distances + rows[:, None] * k + places, costs, mask=mask)
        tl.store(indices + rows[:, None] * k + places, columns, mask=mask)
