"""Tiles of row-by-row products on float16 tensor cores, at float32 accuracy.

Each row is divided by a power of two that puts its norm just inside float16's range, and stored as
two planes, high + low, that hold 22 bits together. Three float16 products then do the work of three
TF32 ones at twice the rate, and the split is paid once per row and not once per tile. A row of a
half type fits one plane, and takes one product.
"""

import triton
import triton.language as tl

from fastmlr.kernels.rows import STEP, inverse_norms, inverse_root, load_rows, own_rows

SIDE = tl.constexpr(128)  # of a tile
DEPTH = tl.constexpr(32)  # a plane is padded with zeros to a multiple of this
_RUN = tl.constexpr(128)  # the depth that tensor cores sum by themselves

COSINE, DOT = tl.constexpr(1), tl.constexpr(2)  # values of `metric`; 0 is Euclidean
# Between these squared norms, no product of two rows overflows or loses digits in float32.
_SMALLEST_SQUARE, _LARGEST_SQUARE = tl.constexpr(2.0**-100), tl.constexpr(2.0**120)


@triton.jit
def in_range(squares: tl.tensor) -> tl.tensor:
    return (squares == 0) | ((squares > _SMALLEST_SQUARE) & (squares < _LARGEST_SQUARE))


@triton.jit
def scales_of(starts: tl.tensor, live: tl.tensor, d: tl.tensor, metric: tl.tensor) -> tl.tensor:
    """What rows are multiplied by before they are centred: 1 / ‖row‖ by cosine, or else 1."""
    scales = tl.full(starts.shape, 1, tl.float64)
    if metric == COSINE:
        scales = inverse_norms(starts, live, d)
    return scales


@triton.jit
def centred(
    starts: tl.tensor, live: tl.tensor, axes: tl.tensor, d: tl.tensor, scales: tl.tensor,
    centre: tl.tensor | None, metric: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """scale · row − centre in float64. The zero vector stays 0, and a score has no centre."""
    x = load_rows(starts, live, axes, d)
    if centre is not None:
        middle = tl.load(centre + axes, mask=(axes < d) & (metric != DOT), other=0.0)
        # Not `where`: Triton has no float64 product of what it can trace to 16-bit loads.
        if metric == COSINE:
            x = x * scales[:, None] - tl.where(scales[:, None] == 0, 0.0, middle[None, :])
        else:
            x -= middle[None, :]
    return x


@triton.jit(do_not_specialize=["n", "metric"])
def pack_rows(
    source: tl.tensor,  # [n, d]
    centre: tl.tensor | None,  # [d]
    planes: tl.tensor,  # [n, PLANES, depth]
    factors: tl.tensor, norms: tl.tensor,  # [n]
    n: tl.tensor, d: tl.tensor, depth: tl.tensor, metric: tl.tensor, PLANES: tl.constexpr,
) -> None:  # fmt: skip
    """factor · planes is the row (a unit row, by cosine) less the centre; `norms` its square.

    A zero vector under the cosine metric has zero planes and the norm −1. A query of the dot metric
    is not centred, and `norms` gets its product with the centre. A row too long or too short for
    float32's products gets the factor NaN.
    """
    rows, live = own_rows(n)
    starts = source + rows * d
    scale = tl.full(rows.shape, 1, tl.float64)
    if centre is not None:
        scale = scales_of(starts, live, d, metric)
    squares = tl.full((rows.shape[0], STEP), 0, tl.float64)
    shifts = squares
    for first in range(0, d, STEP):
        axes = first + tl.arange(0, STEP)
        x = centred(starts, live, axes, d, scale, centre, metric)
        squares += x * x
        if centre is not None:
            shifts += x * tl.load(centre + axes, axes < d, 0.0)[None, :]
    square, shift = tl.sum(squares, 1), tl.sum(shifts, 1)

    exponent = tl.sqrt(square).to(tl.int64, bitcast=True) & 0x7FF0000000000000
    factor = tl.where(square == 0, 1.0, exponent.to(tl.float64, bitcast=True) / 16384)
    stretch = (1.0 / factor)[:, None]
    for first in range(0, depth, STEP):
        axes = first + tl.arange(0, STEP)
        stretched = (centred(starts, live, axes, d, scale, centre, metric) * stretch).to(tl.float32)
        high = stretched.to(tl.float16)
        targets = planes + rows[:, None] * PLANES * depth + axes[None, :]
        mask = live[:, None] & (axes < depth)[None, :]
        tl.store(targets, high, mask=mask)
        if PLANES == 2:
            tl.store(targets + depth, (stretched - high.to(tl.float32)).to(tl.float16), mask=mask)

    if centre is None:  # the length goes into the factor, so that a half type keeps its bits
        scale = tl.where(metric == COSINE, inverse_root(square), 1.0)
        factor, square = factor * scale, square * scale * scale
    usable = in_range(square) & ((metric != DOT) | (tl.abs(shift) < _LARGEST_SQUARE))
    norm = tl.where(metric == DOT, shift, tl.where(scale == 0, -1.0, square))
    tl.store(factors + rows, tl.where(usable, factor, float("nan")).to(tl.float32), mask=live)
    tl.store(norms + rows, norm.to(tl.float32), mask=live)


@triton.jit(do_not_specialize=["n", "metric"])
def widen_rows(
    source: tl.tensor, centre: tl.tensor | None, wide: tl.tensor, norms: tl.tensor,
    n: tl.tensor, d: tl.tensor, metric: tl.tensor,
) -> None:  # fmt: skip
    """For the vendor's float64 product: `centred` rows, and their norms as `pack_rows` has them."""
    rows, live = own_rows(n)
    starts = source + rows * d
    scale = scales_of(starts, live, d, metric)
    squares = tl.full((rows.shape[0], STEP), 0, tl.float64)
    for first in range(0, d, STEP):
        axes = first + tl.arange(0, STEP)
        x = centred(starts, live, axes, d, scale, centre, metric)
        squares += x * x
        tl.store(wide + rows[:, None] * d + axes, x, mask=live[:, None] & (axes < d)[None, :])
    tl.store(norms + rows, tl.where(scale == 0, -1.0, tl.sum(squares, 1)), mask=live)


@triton.jit
def own_tile(count: tl.tensor, HEIGHT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's first row and first column. Neighbouring programs share their columns."""
    blocks = (count - 1) // HEIGHT + 1
    return tl.program_id(0) % blocks * HEIGHT, tl.program_id(0) // blocks * SIDE


@triton.jit
def clamped(first: tl.tensor, count: tl.tensor, SIZE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """SIZE int64 rows from `first` on, held below `count` for loads; and a mask for stores."""
    rows = first + tl.arange(0, SIZE)
    return tl.minimum(rows, count - 1).to(tl.int64), rows < count


@triton.jit
def along_side(
    vector: tl.tensor, first: tl.tensor, count: tl.tensor, other: tl.tensor
) -> tl.tensor:
    """SIDE entries from `first` on. Unlike clamped ones, their addresses take one register."""
    places = tl.arange(0, SIDE)
    return tl.load(vector + first + places, places < count - first, other)


@triton.jit
def product_tile(
    left_planes: tl.tensor, left_factors: tl.tensor, top: tl.tensor, count: tl.tensor,
    right_planes: tl.tensor, right_factors: tl.tensor, start: tl.tensor, n: tl.tensor,
    depth: tl.tensor, LEFT_PLANES: tl.constexpr, RIGHT_PLANES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """float32 [SIDE, SIDE]: the products of packed rows from `top` on and from `start` on."""
    rows, columns = clamped(top, count, SIDE)[0], clamped(start, n, SIDE)[0]
    axes = tl.arange(0, DEPTH)
    left = left_planes + rows[:, None] * LEFT_PLANES * depth + axes[None, :]
    right = right_planes + columns[None, :] * RIGHT_PLANES * depth + axes[:, None]
    total, part = tl.full((SIDE, SIDE), 0, tl.float32), tl.full((SIDE, SIDE), 0, tl.float32)
    # Values hoisted out of this loop would need more registers than there are.
    for first in tl.range(0, depth, DEPTH, disable_licm=True):
        left_high, right_high = tl.load(left + first), tl.load(right + first)
        if LEFT_PLANES == 2:
            part = tl.dot(tl.load(left + depth + first), right_high, part)
        part = tl.dot(left_high, right_high, part)
        if RIGHT_PLANES == 2:
            part = tl.dot(left_high, tl.load(right + depth + first), part)
        # Tensor cores truncate as they accumulate, so the long sum is kept outside them.
        if (DEPTH + first) % _RUN == 0:
            total += part
            part = tl.full((SIDE, SIDE), 0, tl.float32)
    total = (total + part) * along_side(right_factors, start, n, 0.0)[None, :]
    return total * along_side(left_factors, top, count, 0.0)[:, None]
