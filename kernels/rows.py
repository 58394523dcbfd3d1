"""Sums along rows, in float64, where no square overflows and little cancels."""

import triton
import triton.language as tl

ROWS = tl.constexpr(16)  # of a program that works row by row
STEP = tl.constexpr(64)  # coordinates of a row at a time


@triton.jit
def own_rows(n: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """This program's rows as int64, and which of them exist."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    return rows, rows < n


@triton.jit
def load_rows(starts: tl.tensor, live: tl.tensor, axes: tl.tensor, d: tl.tensor) -> tl.tensor:
    """[..., axes] in float64 from the rows that begin at `starts` [...]; 0 outside."""
    mask = tl.expand_dims(live, -1) & (axes < d)
    return tl.load(tl.expand_dims(starts, -1) + axes, mask, 0.0).to(tl.float32).to(tl.float64)


@triton.jit
def inverse_root(squares: tl.tensor) -> tl.tensor:
    """1 / ‖row‖ from ‖row‖², and 0 for the zero vector."""
    return tl.where(squares == 0, 0.0, 1.0 / tl.sqrt(squares))


@triton.jit
def inverse_norms(starts: tl.tensor, live: tl.tensor, d: tl.tensor) -> tl.tensor:
    WIDTH: tl.constexpr = min(STEP, 2048 // starts.shape[0])  # to fit the registers
    squares = tl.full((starts.shape[0], WIDTH), 0, tl.float64)
    for first in range(0, d, WIDTH):
        x = load_rows(starts, live, first + tl.arange(0, WIDTH), d)
        squares += x * x
    return inverse_root(tl.sum(squares, 1))


@triton.jit
def _load_one(start: tl.tensor, axes: tl.tensor, d: tl.tensor) -> tl.tensor:
    return (
        tl.load(start[:, :, None] + axes, (axes < d)[None, None, :], 0.0)
        .to(tl.float32)
        .to(tl.float64)
    )


@triton.jit
def products_with(
    one: tl.tensor, others: tl.tensor, live: tl.tensor, d: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """x·y, x·x and y·y, for x at `one` [rows, 1] and y at `others` [rows, pairs]."""
    mixed = tl.full((others.shape[0], others.shape[1], STEP), 0, tl.float64)
    own, theirs = tl.full((one.shape[0], 1, STEP), 0, tl.float64), mixed
    for first in range(0, d, STEP):
        axes = first + tl.arange(0, STEP)
        x, y = _load_one(one, axes, d), load_rows(others, live, axes, d)
        mixed += x * y
        own += x * x
        theirs += y * y
    return tl.sum(mixed, 2), tl.sum(own, 2), tl.sum(theirs, 2)


@triton.jit
def gaps_from(
    one: tl.tensor, others: tl.tensor, live: tl.tensor, d: tl.tensor, ratios: tl.tensor
) -> tl.tensor:
    """‖x − ratio · y‖², likewise."""
    total = tl.full((others.shape[0], others.shape[1], STEP), 0, tl.float64)
    for first in range(0, d, STEP):
        axes = first + tl.arange(0, STEP)
        gaps = _load_one(one, axes, d) - ratios[:, :, None] * load_rows(others, live, axes, d)
        total += gaps * gaps
    return tl.sum(total, 2)
