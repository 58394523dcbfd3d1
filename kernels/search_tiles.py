"""The search's table of ranks, from products of centred rows.

A cost is a negated score, or a squared Euclidean distance, between unit vectors for the cosine
metric. Where a product cannot rank a pair, the table gets a lower bound of its cost, or NaN.
"""

import triton
import triton.language as tl

from fastmlr.kernels import products
from fastmlr.kernels.products import (
    COSINE,
    DOT,
    SIDE,
    along_side,
    centred,
    clamped,
    own_tile,
    scales_of,
)
from fastmlr.kernels.rows import STEP, load_rows
from fastmlr.kernels.selection import FIRST, OPEN, store_ranks

FEW = tl.constexpr(16)  # queries of a tile that has no packed rows
_SAMPLES = tl.constexpr(32)
# As shares of ‖q‖² + ‖c‖²: more than the rounding error of a float32 and of a float64 product, and
# the cost below which the first would matter.
_SLACK, _FINE_SLACK = tl.constexpr(1e-5), tl.constexpr(2.0**-46)
_NEAR = tl.constexpr(1 / 64)
_FAR = tl.constexpr(float("inf"))  # the norm of a row past the end, which is near nothing
_CROWD = tl.constexpr(4)  # a query's near pairs in a tile that repay a float64 product
FINE_SIDE = tl.constexpr(64)  # of such a product
_DEPTH = tl.constexpr(16)  # of a step of the products that read rows in place


@triton.jit(do_not_specialize=["n", "metric"])
def find_centre(
    codebook: tl.tensor, centre: tl.tensor, n: tl.tensor, d: tl.tensor, metric: tl.tensor
) -> None:
    """For each coordinate, the sampled value closest to the sample's mean.

    Unlike the mean itself, it keeps whole numbers whole, and so their ties exact.
    """
    rows = tl.arange(0, _SAMPLES).to(tl.int64) * n // _SAMPLES
    starts, live = codebook + rows * d, rows < n
    scales = scales_of(starts, live, d, metric)
    for first in range(0, d, STEP):
        axes = first + tl.arange(0, STEP)
        x = load_rows(starts, live, axes, d) * scales[:, None]
        x = tl.where(tl.abs(x) < float("inf"), x, 0.0)
        gaps = tl.abs(x - tl.sum(x, 0)[None, :] / _SAMPLES)
        closest = tl.where(gaps == tl.min(gaps, 0)[None, :], x, float("-inf"))
        tl.store(centre + axes, tl.max(closest, 0), mask=axes < d)


# A square or a product of floats needs one more bit of exponent than a float has. So a rank here
# orders as a float would whose 9 bits of exponent start at 2⁻²⁵⁶, with NaN first.
@triton.jit
def wide_rank(costs: tl.tensor, FRACTION: tl.constexpr) -> tl.tensor:
    """For float64 costs, with FRACTION bits after the point. The highest two are for ∞ and OPEN."""
    bits = tl.abs(costs).to(tl.int64, bitcast=True)  # adding 2²⁸ rounds them to a float32's
    INFINITE: tl.constexpr = (512 << FRACTION) - 2
    size = tl.maximum(((bits + (1 << 28)) >> (52 - FRACTION)) - ((1023 - 256) << FRACTION), 0)
    size = tl.where(tl.abs(costs) == float("inf"), INFINITE, tl.minimum(size, INFINITE - 1))
    return tl.where(costs != costs, -INFINITE - 1, tl.where(costs < 0, -size, size))


@triton.jit
def _rough_rank(costs: tl.tensor) -> tl.tensor:
    """`wide_rank` with 22 bits, for float32 costs and in int32."""
    bits = tl.abs(costs).to(tl.int32, bitcast=True)
    size = tl.where(bits == 0, 0, (bits >> 1) + ((256 - 127) << 22))
    size = tl.where(bits == 0x7F800000, OPEN - 1, size)
    return tl.where(costs != costs, FIRST, tl.where(costs < 0, -size, size))


@triton.jit
def _costs(
    dots: tl.tensor, query_norms: tl.tensor, code_norms: tl.tensor, metric: tl.tensor
) -> tl.tensor:
    """A tile's costs, from norms as `pack_rows` has them. For a score, `code_norms` are biases."""
    sums = query_norms[:, None] + code_norms[None, :] + dots * tl.where(metric == DOT, 1.0, -2.0)
    costs = sums * tl.where(metric == DOT, -1.0, 1.0)
    if metric == COSINE:  # a zero vector's cost is 2, unless the other row has a NaN
        zero = (query_norms < 0)[:, None] | (code_norms < 0)[None, :]
        costs = tl.where(zero, costs * 0 + 2, costs)
    return costs


@triton.jit
def _lower_bounds(costs: tl.tensor, terms: tl.tensor, SLACK: tl.constexpr) -> tl.tensor:
    """Of distances."""
    least = costs - terms * SLACK
    return tl.where(least < 0, 0.0, least)


@triton.jit
def _store_tile(
    dots: tl.tensor, query_norms: tl.tensor, code_norms: tl.tensor,
    crowded: tl.tensor, workspace: tl.tensor, count: tl.tensor, n: tl.tensor,
    padded: tl.tensor, pitch: tl.tensor, metric: tl.tensor,
) -> None:  # fmt: skip
    """From this program's float32 products to their ranks, and to its entry of `crowded`."""
    HEIGHT: tl.constexpr = dots.shape[0]
    top, first = own_tile(count, HEIGHT)
    costs = _costs(dots, query_norms, code_norms, metric)
    most_near = tl.full((), 0, tl.int32)
    all_far = tl.min(costs - code_norms[None, :] * _NEAR, 1) >= query_norms * _NEAR
    if (metric != DOT) & (tl.min(all_far.to(tl.int32)) == 0):
        terms = query_norms[:, None] + code_norms[None, :]
        near = costs < terms * _NEAR
        # Equal norms are taken for equal rows, whose lower bound of 0 is their cost.
        crowd = near & (query_norms[:, None] != code_norms[None, :])
        most_near = tl.max(tl.sum(crowd.to(tl.int32), 1))
        costs = tl.where(near, _lower_bounds(costs, terms, _SLACK), costs)
    rows = tl.arange(0, HEIGHT)[:, None]
    starts = workspace + top.to(tl.int64) * pitch + rows.to(tl.int64) * pitch
    store_ranks(starts, rows < count - top, first, _rough_rank(costs), n, padded)
    tl.store(crowded + tl.program_id(0), (most_near >= _CROWD).to(tl.int32))


@triton.jit(do_not_specialize=["count", "n", "metric", "biased"])
def packed_tiles(
    query_planes: tl.tensor, query_factors: tl.tensor, query_norms: tl.tensor,
    code_planes: tl.tensor, code_factors: tl.tensor, code_norms: tl.tensor,
    bias: tl.tensor,  # [n], read only if `biased`
    crowded: tl.tensor, workspace: tl.tensor, count: tl.tensor, n: tl.tensor,
    padded: tl.tensor, pitch: tl.tensor, metric: tl.tensor, biased: tl.tensor,
    depth: tl.tensor, QUERY_PLANES: tl.constexpr, CODE_PLANES: tl.constexpr,
) -> None:  # fmt: skip
    top, first = own_tile(count, SIDE)
    dots = products.product_tile(
        query_planes, query_factors, top, count, code_planes, code_factors, first, n,
        depth, QUERY_PLANES, CODE_PLANES,
    )  # fmt: skip
    # One load serves both, because a thread may hold 64 of a tile's columns.
    terms = along_side(
        bias if metric == DOT else code_norms, first,
        tl.where((metric == DOT) & (biased == 0), 0, n), tl.where(metric == DOT, 0.0, _FAR),
    )  # fmt: skip
    _store_tile(
        dots, along_side(query_norms, top, count, _FAR), terms,
        crowded, workspace, count, n, padded, pitch, metric,
    )  # fmt: skip


@triton.jit
def _centred_floats(
    starts: tl.tensor, axes: tl.tensor, d: tl.tensor, scales: tl.tensor, middle: tl.tensor,
    metric: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """`centred`, in float32. Only the cosine needs float64 on the way."""
    x = tl.load(starts[:, None] + axes[None, :], (axes < d)[None, :], 0.0).to(tl.float32)
    if metric == COSINE:
        x = (x * scales[:, None] - tl.where(scales[:, None] == 0, 0.0, middle)).to(tl.float32)
    else:
        x -= middle.to(tl.float32)  # which holds one of the rows' own values
    return x


@triton.jit
def _squared(x: tl.tensor) -> tl.tensor:
    return x * x + tl.where(x == 0, 0.0, 2.0**-120)  # so that only zeros sum to 0


@triton.jit(do_not_specialize=["count", "n", "metric", "biased"])
def in_place_tiles(
    queries: tl.tensor, codebook: tl.tensor, centre: tl.tensor, d: tl.tensor,
    bias: tl.tensor, crowded: tl.tensor, workspace: tl.tensor, count: tl.tensor, n: tl.tensor,
    padded: tl.tensor, pitch: tl.tensor, metric: tl.tensor, biased: tl.tensor,
) -> None:  # fmt: skip
    """For few queries, which leave the tensor cores idle: three TF32 products cost nothing."""
    top, first = own_tile(count, FEW)
    rows, live = clamped(top, count, FEW)
    codes, present = clamped(first, n, SIDE)
    left, right = queries + rows * d, codebook + codes * d
    left_scales = scales_of(left, live, d, metric)
    right_scales = scales_of(right, present, d, metric)
    dots = tl.full((FEW, SIDE), 0, tl.float32)
    left_squares, shifts = (
        tl.full((FEW, _DEPTH), 0, tl.float32),
        tl.full((FEW, _DEPTH), 0, tl.float32),
    )
    right_squares = tl.full((SIDE, _DEPTH), 0, tl.float32)
    for start in range(0, d, _DEPTH):
        axes = start + tl.arange(0, _DEPTH)
        middle = tl.load(centre + axes[None, :], (axes < d)[None, :], 0.0)
        x = _centred_floats(left, axes, d, left_scales, tl.where(metric == DOT, 0, middle), metric)
        y = _centred_floats(right, axes, d, right_scales, middle, metric)
        dots += tl.dot(x, tl.trans(y), input_precision="tf32x3")
        left_squares += _squared(x)
        right_squares += _squared(y)
        shifts += x * middle.to(tl.float32)
    query_norms, code_norms = tl.sum(left_squares, 1), tl.sum(right_squares, 1)
    shift = tl.where(metric == DOT, tl.sum(shifts, 1), 0.0)
    usable = products.in_range(query_norms) & (tl.abs(shift) < 2.0**120)
    dots = tl.where(usable[:, None] & products.in_range(code_norms)[None, :], dots, float("nan"))
    query_norms = tl.where(metric == DOT, shift, tl.where(left_scales == 0, -1.0, query_norms))
    code_norms = tl.where(present, tl.where(right_scales == 0, -1.0, code_norms), _FAR)
    code_norms = tl.where(metric == DOT, tl.load(bias + codes, biased != 0, 0.0), code_norms)
    _store_tile(
        dots, tl.where(live, query_norms, _FAR), code_norms,
        crowded, workspace, count, n, padded, pitch, metric,
    )  # fmt: skip


@triton.jit(do_not_specialize=["count", "n", "metric"])
def refine_tiles(
    queries: tl.tensor, codebook: tl.tensor, centre: tl.tensor, crowded: tl.tensor,
    workspace: tl.tensor, count: tl.tensor, n: tl.tensor, d: tl.tensor,
    padded: tl.tensor, pitch: tl.tensor, metric: tl.tensor, HEIGHT: tl.constexpr,
) -> None:  # fmt: skip
    """Ranks the near pairs of `crowded` tiles again, by a float64 product.

    The grid's first axis is that of the tiles, and its second has the parts of one.
    """
    TALL: tl.constexpr = min(HEIGHT, FINE_SIDE)
    top, first = own_tile(count, HEIGHT)
    top += tl.program_id(1) // (SIDE // FINE_SIDE) * TALL
    first += tl.program_id(1) % (SIDE // FINE_SIDE) * FINE_SIDE
    if (tl.load(crowded + tl.program_id(0)) == 0) | (top >= count) | (first >= n):
        return
    rows, live = clamped(top, count, TALL)
    codes, present = clamped(first, n, FINE_SIDE)
    left, right = queries + rows * d, codebook + codes * d
    left_scales = scales_of(left, live, d, metric)
    right_scales = scales_of(right, present, d, metric)
    dots = tl.full((TALL, FINE_SIDE), 0, tl.float64)
    left_squares = tl.full((TALL, _DEPTH), 0, tl.float64)
    right_squares = tl.full((FINE_SIDE, _DEPTH), 0, tl.float64)
    for start in range(0, d, _DEPTH):
        axes = start + tl.arange(0, _DEPTH)
        x = centred(left, live, axes, d, left_scales, centre, metric)
        y = centred(right, present, axes, d, right_scales, centre, metric)
        dots = tl.dot(x, tl.trans(y), dots, input_precision="ieee", out_dtype=tl.float64)
        left_squares += x * x
        right_squares += y * y
    query_norms = tl.where(left_scales == 0, -1.0, tl.sum(left_squares, 1))
    code_norms = tl.where(right_scales == 0, -1.0, tl.sum(right_squares, 1))
    costs = _costs(dots, query_norms, code_norms, metric)
    terms = query_norms[:, None] + code_norms[None, :]
    fine = wide_rank(_lower_bounds(costs, terms, _FINE_SLACK), 22).to(tl.int32)
    starts, columns = workspace + rows[:, None] * pitch, first + tl.arange(0, FINE_SIDE)[None, :]
    ranks = tl.load(starts + columns, live[:, None] & (columns < padded), OPEN)
    tl.debug_barrier()
    # The other pairs keep their bits, and so still tie with equal rows in other tiles.
    ranks = tl.where(costs < terms * (0.99 * _NEAR), fine, ranks)
    store_ranks(starts, live[:, None], first, ranks, n, padded)


@triton.jit(do_not_specialize=["count", "n", "metric", "biased"])
def vendor_tiles(
    dots: tl.tensor,  # float64 [count, n]
    query_norms: tl.tensor, code_norms: tl.tensor, bias: tl.tensor, workspace: tl.tensor,
    count: tl.tensor, n: tl.tensor, padded: tl.tensor, pitch: tl.tensor,
    metric: tl.tensor, biased: tl.tensor,
) -> None:  # fmt: skip
    """Ranks the vendor's products of the rows that `widen_rows` made."""
    top, first = own_tile(count, FEW)
    rows, live = clamped(top, count, FEW)
    codes = clamped(first, n, SIDE)[0]
    left = tl.load(query_norms + rows, metric != DOT, 0.0)
    biases = tl.load(bias + codes, biased != 0, 0.0).to(tl.float64)
    right = tl.where(metric == DOT, biases, tl.load(code_norms + codes))
    costs = _costs(tl.load(dots + rows[:, None] * n + codes[None, :]), left, right, metric)
    terms = left[:, None] + right[None, :]
    costs = tl.where(metric == DOT, costs, _lower_bounds(costs, terms, _FINE_SLACK))
    ranks = wide_rank(costs, 22).to(tl.int32)
    store_ranks(workspace + rows[:, None] * pitch, live[:, None], first, ranks, n, padded)
