"""Tiles of row-by-row products on float16 tensor cores, at float32 accuracy.

Each row is divided by a power of two that puts its norm just inside float16's range, and stored as
two planes, high + low, that hold 22 bits together. Three float16 products then do the work of three
TF32 ones at twice the rate, and the split is paid once per row and not once per tile.
"""

import triton
import triton.language as tl

from fastmlr.kernels.rows import STEP, inverse_norms, inverse_root, load_rows, pair_sums
from fastmlr.kernels.selection import ROWS, own_rows

HEIGHT = tl.constexpr(128)  # rows of a tile
WIDTH = tl.constexpr(64)  # columns of a tile
DEPTH = tl.constexpr(32)  # a plane is padded with zeros to a multiple of this
FEW_HEIGHT = tl.constexpr(16)  # of a tile whose columns are read in place

COSINE, DOT = tl.constexpr(1), tl.constexpr(2)  # values of `metric`; 0 is Euclidean
# Between these squared norms, no product of two rows overflows or loses digits in float32.
_SMALLEST_SQUARE, _LARGEST_SQUARE = tl.constexpr(2.0**-100), tl.constexpr(2.0**120)


@triton.jit
def _in_range(squares: tl.tensor) -> tl.tensor:
    return (squares == 0) | ((squares > _SMALLEST_SQUARE) & (squares < _LARGEST_SQUARE))


@triton.jit
def _centred(
    starts: tl.tensor, live: tl.tensor, axes: tl.tensor, d: tl.tensor, scales: tl.tensor,
    centre: tl.tensor | None, metric: tl.tensor,
) -> tl.tensor:  # fmt: skip
    x = load_rows(starts, live, axes, d)
    if centre is not None:
        middle = tl.load(centre + axes, mask=(axes < d) & (metric != DOT), other=0.0)
        x = x * scales[:, None] - tl.where(scales[:, None] == 0, 0.0, middle[None, :])
    return x


@triton.jit(do_not_specialize=["n", "metric"])
def pack_rows(
    source: tl.tensor,  # [n, d]
    centre: tl.tensor | None,  # [d], for a search
    planes: tl.tensor,  # [n, 2, depth]
    factors: tl.tensor,  # [n]
    scales: tl.tensor,  # [n]: 1 / ‖row‖, or 1 in a search that is not by cosine
    norms: tl.tensor | None,  # [n], for a search
    n: tl.tensor, d: tl.tensor, depth: tl.tensor, metric: tl.tensor,
) -> None:  # fmt: skip
    """Without a centre, factor · planes is the unit row.

    With one it is scale · row − centre, and `norms` gets its square. A zero vector under the
    cosine metric has zero planes and the norm −1. A query of the dot metric is not centred, and
    `norms` gets its product with the centre. A row too long or too short for float32's products
    gets the factor NaN.
    """
    rows, live = own_rows(n)
    starts = source + rows * d
    scale = tl.full((ROWS,), 1, tl.float64)
    if centre is not None:  # noqa: SIM102 (known at compile time, unlike the next)
        if metric == COSINE:
            scale = inverse_norms(starts, live, d)
    squares = tl.full((ROWS, STEP), 0, tl.float64)
    for first in range(0, d, STEP):
        x = _centred(starts, live, first + tl.arange(0, STEP), d, scale, centre, metric)
        squares += x * x
    square = tl.sum(squares, 1)

    exponent = tl.sqrt(square).to(tl.int64, bitcast=True) & 0x7FF0000000000000
    factor = tl.where(square == 0, 1.0, exponent.to(tl.float64, bitcast=True) / 16384)
    stretch = 1.0 / factor
    for first in range(0, depth, STEP):
        axes = first + tl.arange(0, STEP)
        stretched = (_centred(starts, live, axes, d, scale, centre, metric) * stretch[:, None]).to(
            tl.float32
        )
        high = stretched.to(tl.float16)
        targets = planes + rows[:, None] * 2 * depth + axes[None, :]
        mask = live[:, None] & (axes < depth)[None, :]
        tl.store(targets, high, mask=mask)
        tl.store(targets + depth, (stretched - high.to(tl.float32)).to(tl.float16), mask=mask)

    if centre is None:
        scale = inverse_root(square)
        factor *= scale
    else:
        factor = tl.where(_in_range(square), factor, float("nan"))
        if metric == DOT:
            square = pair_sums(starts, centre + 0 * rows, live, d, None)
            factor = tl.where(tl.abs(square) < _LARGEST_SQUARE, factor, float("nan"))
        tl.store(norms + rows, tl.where(scale == 0, -1.0, square).to(tl.float32), mask=live)
    tl.store(factors + rows, factor.to(tl.float32), mask=live)
    tl.store(scales + rows, scale, mask=live)


@triton.jit
def own_tiles(
    buffers: tl.tensor, count: tl.tensor, n: tl.tensor, span: tl.tensor, capacity: tl.tensor,
    TILE_HEIGHT: tl.constexpr = HEIGHT,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The share of program (block of rows, split of columns), where a split is `span` tiles.

    Returns its rows, clamped so that loads need no mask; which of them exist; their buffers in
    [count, splits, capacity]; and its first and end tile.
    """
    rows = tl.program_id(0).to(tl.int64) * TILE_HEIGHT + tl.arange(0, TILE_HEIGHT)
    split = tl.program_id(1)
    keys = buffers + (rows * tl.num_programs(1) + split) * capacity
    end = tl.minimum((split + 1) * span, (n - 1) // WIDTH + 1)
    return tl.minimum(rows, count - 1), rows < count, keys, split * span, end


@triton.jit
def product_tile(
    left_planes: tl.tensor, left_factors: tl.tensor, rows: tl.tensor,
    right_planes: tl.tensor, right_factors: tl.tensor, columns: tl.tensor,
    depth: tl.tensor, BOTH_PLANES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """float32 [HEIGHT, WIDTH]: the products of packed `rows` and packed `columns`."""
    axes = tl.arange(0, DEPTH)
    left = left_planes + rows[:, None] * 2 * depth + axes[None, :]
    right = right_planes + columns.to(tl.int64)[None, :] * 2 * depth + axes[:, None]
    total = tl.full((HEIGHT, WIDTH), 0, tl.float32)
    for first in range(0, depth, DEPTH):
        left_high, right_high = tl.load(left + first), tl.load(right + first)
        if BOTH_PLANES:
            # Tensor cores truncate as they accumulate, so the long sum is kept outside them.
            part = tl.dot(tl.load(left + depth + first), right_high)
            part = tl.dot(left_high, tl.load(right + depth + first), part)
            total += tl.dot(left_high, right_high, part)
        else:
            total = tl.dot(left_high, right_high, total)
    total *= tl.load(right_factors + columns)[None, :]
    return total * tl.load(left_factors + rows)[:, None]


@triton.jit
def product_in_place(
    left_planes: tl.tensor, left_factors: tl.tensor, rows: tl.tensor,
    source: tl.tensor, scales: tl.tensor, centre: tl.tensor, columns: tl.tensor,
    d: tl.tensor, depth: tl.tensor, metric: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The products of packed `rows` and of `columns` as `pack_rows` would centre them; and the
    columns' norms. Few rows leave the tensor cores idle, so three TF32 products cost nothing.
    """
    axes = tl.arange(0, DEPTH)
    left = left_planes + rows[:, None] * 2 * depth + axes[None, :]
    right = source + columns.to(tl.int64)[:, None] * d + axes[None, :]
    scale = tl.load(scales + columns, mask=metric == COSINE, other=1.0)
    total = tl.full((FEW_HEIGHT, WIDTH), 0, tl.float32)
    squares = tl.full((WIDTH, DEPTH), 0, tl.float32)
    for first in range(0, depth, DEPTH):
        inside = (first + axes < d)[None, :]
        x = tl.load(right + first, mask=inside, other=0.0)
        middle = tl.load(centre + first + axes[None, :], mask=inside, other=0.0)
        if metric == COSINE:
            x = (x * scale[:, None] - tl.where(scale[:, None] == 0, 0.0, middle)).to(tl.float32)
        else:
            x -= middle.to(tl.float32)  # which holds one of the rows' own values
        squares += x * x + tl.where(x == 0, 0.0, 2.0**-120)  # so that only zeros sum to 0
        query = tl.load(left + first).to(tl.float32) + tl.load(left + depth + first).to(tl.float32)
        total += tl.dot(query, tl.trans(x), input_precision="tf32x3")
    square = tl.sum(squares, 1)
    total = tl.where(_in_range(square)[None, :], total, float("nan"))
    return total * tl.load(left_factors + rows)[:, None], tl.where(scale == 0, -1.0, square)
