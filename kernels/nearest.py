"""The k best rows for each query: nearest and linear_topk.

Products of centred rows rule most candidates out. Those that a product cannot rank, and the k that
remain, are measured from the original rows in float64. A cost is a negated score, or a squared
Euclidean distance, between unit vectors for the cosine metric.
"""

import triton
import triton.language as tl

from fastmlr.kernels import products, selection
from fastmlr.kernels.products import COSINE, DOT, FEW_HEIGHT, HEIGHT, WIDTH
from fastmlr.kernels.rows import STEP, inverse_norms, load_rows, pair_sums
from fastmlr.kernels.selection import EMPTY, FIRST, OPEN, SLOTS, make_key

_SAMPLES = tl.constexpr(32)
_MEASURED = tl.constexpr(64)  # pairs at a time, in the last kernel
# As shares of ‖q‖² + ‖c‖²: more than a product's rounding error, and the cost below which that
# error would matter.
_SLACK = tl.constexpr(1e-5)
_NEAR = tl.constexpr(1 / 64)


@triton.jit(do_not_specialize=["n", "metric"])
def find_centre(
    codebook: tl.tensor, centre: tl.tensor, n: tl.tensor, d: tl.tensor, metric: tl.tensor
) -> None:
    """For each coordinate, the sampled value closest to the sample's mean.

    Unlike the mean itself, it keeps whole numbers whole, and so their ties exact.
    """
    rows = tl.arange(0, _SAMPLES).to(tl.int64) * n // _SAMPLES
    starts, live = codebook + rows * d, rows < n
    scales = tl.full((_SAMPLES,), 1, tl.float64)
    if metric == COSINE:
        scales = inverse_norms(starts, live, d)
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
def _wide_rank(costs: tl.tensor, FRACTION: tl.constexpr) -> tl.tensor:
    """For float64 costs, with FRACTION bits after the point. The highest two are for ∞ and OPEN."""
    bits = tl.abs(costs).to(tl.int64, bitcast=True)  # adding 2²⁸ rounds them to a float32's
    INFINITE: tl.constexpr = (512 << FRACTION) - 2
    size = tl.maximum(((bits + (1 << 28)) >> (52 - FRACTION)) - ((1023 - 256) << FRACTION), 0)
    size = tl.where(tl.abs(costs) == float("inf"), INFINITE, tl.minimum(size, INFINITE - 1))
    return tl.where(costs != costs, -INFINITE - 1, tl.where(costs < 0, -size, size))


@triton.jit
def _scan_rank(costs: tl.tensor) -> tl.tensor:
    """`_wide_rank` with 22 bits, for float32 costs and in int32."""
    bits = tl.abs(costs).to(tl.int32, bitcast=True)
    size = tl.where(bits == 0, 0, (bits >> 1) + ((256 - 127) << 22))
    size = tl.where(bits == 0x7F800000, OPEN - 1, size)
    return tl.where(costs != costs, FIRST, tl.where(costs < 0, -size, size))


@triton.jit
def _product_costs(
    dots: tl.tensor, query_norms: tl.tensor, code_norms: tl.tensor, biases: tl.tensor,
    metric: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """A tile's costs, and which can be trusted. The others are lower bounds, or NaN."""
    is_dot = metric == DOT
    query_terms = tl.where(is_dot, -query_norms, query_norms)
    terms = query_terms[:, None] + tl.where(is_dot, -biases, code_norms)[None, :]
    costs = terms - dots * tl.where(is_dot, 1.0, 2.0)
    zero = ((query_norms < 0) & ~is_dot)[:, None] | (code_norms < 0)[None, :]
    costs = tl.where(zero, dots + 2, costs)
    trusted = (costs > terms * _NEAR) | (is_dot & (costs == costs))
    least = costs - terms * _SLACK
    return tl.where(trusted, costs, tl.where(least < 0, 0.0, least)), trusted


@triton.jit
def _exact_costs(
    queries: tl.tensor, query_scales: tl.tensor, rows: tl.tensor,
    codebook: tl.tensor, code_scales: tl.tensor, bias: tl.tensor, columns: tl.tensor,
    live: tl.tensor, d: tl.tensor, metric: tl.tensor, biased: tl.tensor,
) -> tl.tensor:  # fmt: skip
    left, right = queries + rows * d, codebook + columns * d
    if metric == DOT:
        biases = tl.load(bias + columns, mask=live & (biased != 0), other=0.0)
        costs = -(pair_sums(left, right, live, d, None) + biases)
    else:
        query_scale = tl.load(query_scales + rows)
        code_scale = tl.load(code_scales + columns, mask=live & (metric == COSINE), other=1.0)
        zero = (query_scale == 0) | (code_scale == 0)  # the cosine with a zero vector is 0
        ratios = tl.where(zero, 1.0, code_scale / query_scale)  # exactly 1 for equal rows
        squares = pair_sums(left, right, live, d, ratios)
        costs = tl.where(zero, squares * 0 + 2, squares * query_scale * query_scale)
    return costs


@triton.jit
def _count_below(lists: tl.tensor, p: tl.tensor, column: tl.tensor) -> tl.tensor:
    """How many of each sorted list's p entries lie below `column`."""
    low, high = tl.full(lists.shape, 0, tl.int32), tl.full(lists.shape, 0, tl.int32) + p
    while tl.max(high - low) > 0:
        middle = (low + high) // 2
        below = tl.load(lists + middle, mask=low < high, other=OPEN) < column
        low, high = tl.where(below, middle + 1, low), tl.where(below, high, middle)
    return low


@triton.jit
def _left_out(
    lists: tl.tensor, passed: tl.tensor, p: tl.tensor, first: tl.tensor, n: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Of the 64 columns from `first`, a bit for each that a sorted list names or that lies past n;
    and each list's new place.
    """
    count = tl.minimum(n - first, 64)
    bits = tl.full(lists.shape, -2, tl.int64) << (count - 1)
    if p > 0:
        place = tl.load(lists + passed, mask=passed < p, other=OPEN) - first
        while tl.min(place) < count:
            bits |= (place < count).to(tl.int64) << (place & 63).to(tl.int64)
            passed += (place < count).to(tl.int32)
            place = tl.load(lists + passed, mask=passed < p, other=OPEN) - first
    return bits, passed


@triton.jit(do_not_specialize=["count", "n", "k", "p", "span", "metric", "biased"])
def scan_rows(
    queries: tl.tensor, query_planes: tl.tensor, query_factors: tl.tensor,
    query_scales: tl.tensor, query_norms: tl.tensor,
    codebook: tl.tensor, code_planes: tl.tensor | None, code_factors: tl.tensor | None,
    code_scales: tl.tensor, code_norms: tl.tensor | None, centre: tl.tensor,
    bias: tl.tensor,  # [n], read only if `biased`
    exclude: tl.tensor,  # int32 [count, p], each row sorted
    buffers: tl.tensor,  # [count, splits, capacity]
    finalists: tl.tensor | None,  # [count, splits, k rounded up to 16]
    count: tl.tensor, n: tl.tensor, d: tl.tensor, depth: tl.tensor, k: tl.tensor, p: tl.tensor,
    span: tl.tensor, capacity: tl.tensor, metric: tl.tensor, biased: tl.tensor,
) -> None:  # fmt: skip
    """Leaves in each buffer the k best keys of its split, among others.

    Without planes, it takes few queries, reads the rows in place, and leaves the k in `finalists`.
    """
    TALL: tl.constexpr = FEW_HEIGHT if code_planes is None else HEIGHT
    rows, live, keys, first_tile, end_tile = products.own_tiles(
        buffers, count, n, span, capacity, TALL
    )
    counts, bounds = tl.full((TALL,), 0, tl.int32), tl.full((TALL,), OPEN, tl.int32)
    passed = _count_below(exclude + rows * p, p, first_tile * WIDTH)
    # Values hoisted out of this loop would need more registers than there are.
    for tile in tl.range(first_tile, end_tile, disable_licm=True):
        counts, bounds = selection.make_room(keys, counts, bounds, k, capacity - WIDTH)
        columns = tile * WIDTH + tl.arange(0, WIDTH)
        codes = tl.minimum(columns, n - 1)
        if code_planes is None:
            dots, code_norm = products.product_in_place(
                query_planes, query_factors, rows, codebook, code_scales, centre, codes,
                d, depth, metric,
            )  # fmt: skip
        else:
            dots = products.product_tile(
                query_planes, query_factors, rows, code_planes, code_factors, codes, depth, True
            )
            code_norm = tl.load(code_norms + codes)
        query_norm = tl.load(query_norms + rows)
        biases = tl.load(bias + codes, mask=biased != 0, other=0.0)
        costs, trusted = _product_costs(dots, query_norm, code_norm, biases, metric)
        ranks = _scan_rank(costs)
        left_out, passed = _left_out(exclude + rows * p, passed, p, tile * WIDTH, n)
        allowed = tl.where(live, ~left_out, 0)[:, None] >> tl.arange(0, WIDTH)[None, :]
        hopeful = (ranks < bounds[:, None]) & (allowed.to(tl.int32) & 1 != 0)
        waiting = tl.sum((hopeful & ~trusted).to(tl.int64) << tl.arange(0, WIDTH)[None, :], 1)
        counts = selection.append(
            keys, counts, make_key(ranks, columns[None, :]), hopeful & trusted
        )

        # Each round measures one of the other pairs in every row that has any left.
        while tl.max((waiting != 0).to(tl.int32)) > 0:
            found, lowest = waiting != 0, waiting & -waiting
            place = (lowest.to(tl.float32).to(tl.int32, bitcast=True) >> 23 & 255) - 127
            column = tile * WIDTH + tl.maximum(place, 0)
            exact = _exact_costs(
                queries, query_scales, rows, codebook, code_scales, bias, column.to(tl.int64),
                found, d, metric, biased,
            )  # fmt: skip
            rank = _wide_rank(exact, 22).to(tl.int32)
            taken = found & (rank < bounds)
            tl.store(keys + counts, make_key(rank, column), mask=taken)
            counts += taken.to(tl.int32)
            waiting ^= lowest

    if finalists is None:
        selection.pad(keys, counts, live, capacity)
    else:
        counts, _ = selection.cut(keys, counts, k, k)
        room = (k + 15) // 16 * 16
        targets = finalists + (rows * tl.num_programs(1) + tl.program_id(1)) * room
        for start in range(0, k, WIDTH):
            slots = start + tl.arange(0, WIDTH)[None, :]
            key = tl.load(keys[:, None] + slots, mask=slots < counts[:, None], other=EMPTY)
            tl.store(targets[:, None] + slots, key, mask=live[:, None] & (slots < room))


@triton.jit(do_not_specialize=["count", "k", "metric", "biased"])
def finish_search(
    queries: tl.tensor, query_scales: tl.tensor,
    codebook: tl.tensor, code_scales: tl.tensor, bias: tl.tensor,
    buffers: tl.tensor,  # [count, length]
    values: tl.tensor, indices: tl.tensor,  # [count, k]
    count: tl.tensor, d: tl.tensor, k: tl.tensor, length: tl.tensor,
    metric: tl.tensor, biased: tl.tensor, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Takes the k best keys of each of ROWS rows, measures them and writes them in order."""
    rows, live = selection.own_rows(count, ROWS)
    keys = buffers + rows * length
    counts, _ = selection.cut(keys, tl.where(live, length, 0), k, k)
    clamped = tl.minimum(rows, count - 1)[:, None]
    # From here a key is a result, to float32's 23 bits, above a column's 31.
    MISSING: tl.constexpr = 2**32 - 1  # a rank behind ∞
    for start in range(0, k, _MEASURED // ROWS):
        slots = start + tl.arange(0, _MEASURED // ROWS)[None, :]
        found = slots < counts[:, None]
        codes = tl.load(keys[:, None] + slots, mask=found, other=0) & OPEN
        exact = _exact_costs(
            queries, query_scales, clamped, codebook, code_scales, bias, codes, found,
            d, metric, biased,
        )  # fmt: skip
        exact = tl.where(
            metric == DOT, exact, tl.where(metric == COSINE, exact / 2, tl.sqrt(exact))
        )
        rank = _wide_rank(exact, 23)
        key = tl.where(found, rank << 31 | codes, slots.to(tl.int64) | (MISSING << 31))
        tl.debug_barrier()  # several threads read each key
        tl.store(keys[:, None] + slots, key, mask=live[:, None] & (slots < k))
    tl.debug_barrier()
    for start in range(0, k, SLOTS):
        key, places, present = selection.placed(keys, live, start, k)
        rank = key >> 31
        size = ((tl.abs(rank) + ((1023 - 256) << 23)) << 29).to(tl.float64, bitcast=True)
        value = tl.where((rank < 0) != (metric == DOT), -size, size).to(tl.float32)
        value = tl.where(rank + MISSING == 0, float("nan"), tl.where(rank == 0, 0.0, value))
        targets = rows[:, None] * k + places
        tl.store(values + targets, value, mask=present)
        tl.store(indices + targets, tl.where(rank == MISSING, -1, key & OPEN), mask=present)
