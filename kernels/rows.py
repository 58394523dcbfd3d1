"""Sums along float32 rows, in float64, where no square overflows and little cancels."""

import triton
import triton.language as tl

STEP = tl.constexpr(128)  # coordinates of a row at a time
_PAIR_STEP = tl.constexpr(32)


@triton.jit
def load_rows(starts: tl.tensor, live: tl.tensor, axes: tl.tensor, d: tl.tensor) -> tl.tensor:
    """[..., axes] in float64 from the rows that begin at `starts` [...]; 0 outside."""
    mask = tl.expand_dims(live, -1) & (axes < d)
    return tl.load(tl.expand_dims(starts, -1) + axes, mask=mask, other=0.0).to(tl.float64)


@triton.jit
def inverse_root(squares: tl.tensor) -> tl.tensor:
    """1 / ‖row‖ from ‖row‖², and 0 for the zero vector."""
    return tl.where(squares == 0, 0.0, 1.0 / tl.sqrt(squares))


@triton.jit
def inverse_norms(starts: tl.tensor, live: tl.tensor, d: tl.tensor) -> tl.tensor:
    squares = tl.full((starts.shape[0], STEP), 0, tl.float64)
    for first in range(0, d, STEP):
        x = load_rows(starts, live, first + tl.arange(0, STEP), d)
        squares += x * x
    return inverse_root(tl.sum(squares, 1))


@triton.jit
def pair_sums(
    left: tl.tensor, right: tl.tensor, live: tl.tensor, d: tl.tensor, ratios: tl.tensor | None
) -> tl.tensor:
    """For pairs of rows, left · right or, with `ratios`, ‖left − ratio · right‖²."""
    total = tl.expand_dims(tl.full(live.shape, 0, tl.float64), -1)
    total += tl.full((_PAIR_STEP,), 0, tl.float64)
    for first in range(0, d, _PAIR_STEP):
        axes = first + tl.arange(0, _PAIR_STEP)
        x, y = load_rows(left, live, axes, d), load_rows(right, live, axes, d)
        if ratios is None:
            total += x * y
        else:
            gaps = x - tl.expand_dims(ratios, -1) * y
            total += gaps * gaps
    return tl.sum(total, len(live.shape))
