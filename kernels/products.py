"""Tiles of row-by-row products on float16 tensor cores, at float32 accuracy.

Each row is divided by a power of two that puts its norm just inside float16's range, and stored as
two planes, high + low, that hold 22 bits together. Three float16 products then do the work of three
TF32 ones at twice the rate, and the split is paid once per row and not once per tile.
"""

import triton
import triton.language as tl

from fastmlr.kernels.rows import STEP, inverse_norms, inverse_root, load_rows
from fastmlr.kernels.selection import ROWS, own_rows

HEIGHT = tl.constexpr(128)  # rows of a tile
WIDTH = tl.constexpr(64)  # columns of a tile
DEPTH = tl.constexpr(32)  # a plane is padded with zeros to a multiple of this


@triton.jit
def _centred(
    starts: tl.tensor, live: tl.tensor, axes: tl.tensor, d: tl.tensor, scales: tl.tensor,
    centre: tl.tensor | None,
) -> tl.tensor:  # fmt: skip
    x = load_rows(starts, live, axes, d)
    if centre is not None:
        x = x * scales[:, None] - tl.load(centre + axes, mask=axes < d, other=0.0)[None, :]
        x = tl.where(scales[:, None] == 0, 0.0, x)
    return x


@triton.jit(do_not_specialize=["n", "cosine"])
def pack_rows(
    source: tl.tensor,  # [n, d]
    centre: tl.tensor | None,  # [d], for distances
    planes: tl.tensor,  # [n, 2, depth]
    factors: tl.tensor,  # [n]
    scales: tl.tensor,  # [n]: 1 / ‖row‖, or 1 for Euclidean distances
    norms: tl.tensor | None,  # [n], for distances
    n: tl.tensor, d: tl.tensor, depth: tl.tensor, cosine: tl.tensor,
) -> None:  # fmt: skip
    """Without a centre, factor · planes is the unit row.

    With one it is scale · row − centre, and `norms` gets its square. A zero vector under the
    cosine metric has zero planes and the norm −1.
    """
    rows, live = own_rows(n)
    starts = source + rows * d
    scale = tl.full((ROWS,), 1, tl.float64)
    if centre is not None:  # noqa: SIM102 (known at compile time, unlike the next)
        if cosine != 0:
            scale = inverse_norms(starts, live, d)
    squares = tl.full((ROWS, STEP), 0, tl.float64)
    for first in range(0, d, STEP):
        x = _centred(starts, live, first + tl.arange(0, STEP), d, scale, centre)
        squares += x * x
    square = tl.sum(squares, 1)

    exponent = tl.sqrt(square).to(tl.int64, bitcast=True) & 0x7FF0000000000000
    factor = tl.where(square == 0, 1.0, exponent.to(tl.float64, bitcast=True) / 16384)
    stretch = 1.0 / factor
    for first in range(0, depth, STEP):
        axes = first + tl.arange(0, STEP)
        stretched = (_centred(starts, live, axes, d, scale, centre) * stretch[:, None]).to(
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
        tl.store(norms + rows, tl.where(scale == 0, -1.0, square).to(tl.float32), mask=live)
    tl.store(factors + rows, factor.to(tl.float32), mask=live)
    tl.store(scales + rows, scale, mask=live)


@triton.jit
def own_tiles(
    buffers: tl.tensor, count: tl.tensor, n: tl.tensor, span: tl.tensor, capacity: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The share of program (block of rows, split of columns), where a split is `span` tiles.

    Returns its rows, clamped so that loads need no mask; which of them exist; their buffers in
    [count, splits, capacity]; and its first and end tile.
    """
    rows = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)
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
