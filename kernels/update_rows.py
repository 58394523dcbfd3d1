"""An optimiser's step on some rows. fastmlr/ops/update_rows/reference.py has the formulas."""

import triton
import triton.language as tl

ROWS, COLUMNS = tl.constexpr(8), tl.constexpr(128)
MOST_ACROSS = 1024  # programs along a row
_SIZES = ("count", "height")
_SWITCHES = ("count", "indexed", "with_means", "catching_up", "rate_is_stored", "seed")


@triton.jit(do_not_specialize=_SIZES)
def merge_rows(
    sums: tl.tensor, distinct: tl.tensor, norms: tl.tensor, gradient: tl.tensor,
    rows: tl.tensor, order: tl.tensor, count: tl.int64, width: int, height: tl.int64,
) -> None:  # fmt: skip
    """`rows` are sorted, and `order` has their places in `gradient`.

    The first copy of a row gets the sum of all, added in order. A program leaves the norm of its
    sums in `norms`, or NaN if one of its rows lies outside [0, height).
    """
    i = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    row = tl.load(rows + i, i < count, 0)
    first = (i < count) & ((i == 0) | (tl.load(rows + i - 1, (i > 0) & (i < count), 0) != row))
    outside = (row < 0) | (row >= height)
    tl.store(distinct + i, tl.where(first, row, -1), (i < count) & (tl.program_id(1) == 0))
    squares = tl.zeros((ROWS,), tl.float32)
    for start in range(tl.program_id(1) * COLUMNS, width, tl.num_programs(1) * COLUMNS):
        j = start + tl.arange(0, COLUMNS)[None, :]
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        copy, adding = i, first
        while tl.max(adding.to(tl.int32)) != 0:
            places = tl.load(order + copy, adding, 0)[:, None] * width + j
            total += tl.load(gradient + places, adding[:, None] & (j < width), 0).to(tl.float32)
            copy += 1
            adding &= copy < count
            adding &= tl.load(rows + copy, adding, 0) == row
        tl.store(sums + i[:, None] * width + j, total, first[:, None] & (j < width))
        squares += tl.sum(total * total, 1)
    norm = tl.sqrt(tl.sum(tl.where(outside, float("nan"), squares)))
    tl.store(norms + tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1), norm)


@triton.jit
def _scramble(x: tl.tensor) -> tl.tensor:
    x = x.to(tl.uint32)
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def _rounded(x: tl.tensor, noise: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """To a half type at random: noise in the dropped bits carries into the kept ones."""
    if dtype != tl.float32:
        dropped: tl.constexpr = 16 if dtype == tl.bfloat16 else 13
        bits = (x.to(tl.uint32, bitcast=True) + (noise >> (32 - dropped))) >> dropped << dropped
        x = tl.where(x == x, bits.to(tl.float32, bitcast=True), x)
    return x.to(dtype)


@triton.jit
def _one_less_exp(x: tl.tensor) -> tl.tensor:
    """1 − eˣ for x ≤ 0, without cancelling."""
    return tl.where(x > -0.03, -x * (1 + x * (0.5 + x * (1 / 6 + x / 24))), 1 - tl.exp(x))


@triton.jit
def _faded(lost: tl.tensor, waited: tl.tensor) -> tl.tensor:
    """(1 − lost) ^ waited, or 0 if all is lost."""
    series = -lost * (1 + lost * (0.5 + lost * (1 / 3 + lost / 4)))
    logarithm = tl.where(lost < 0.03, series, tl.log(1 - lost))
    return tl.where(lost >= 1, 0.0, tl.where(waited == 1, 1 - lost, tl.exp(waited * logarithm)))


@triton.jit(do_not_specialize=_SWITCHES)
def update_rows(
    weight: tl.tensor, gradient: tl.tensor, rows: tl.tensor, means: tl.tensor, squares: tl.tensor,
    last_steps: tl.tensor, steps: tl.tensor, sound: tl.tensor, stored_rate: tl.tensor,
    count: tl.int64, width: int, size: tl.int64,  # an `int` has 32 bits
    indexed: int, with_means: int, catching_up: int, rate_is_stored: int, seed: int,
    given_rate: float, new_mean: float, new_square: float, log_beta1: float, log_beta2: float,
    epsilon: float, weight_decay: float, ADAM: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns some rows. It skips a row of −1, and all of them unless `sound` is set.

    `steps` already counts this step. `size` is the weight's, whose last row may be a part of one.
    """
    i = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    row = tl.where(indexed != 0, tl.load(rows + i, (i < count) & (indexed != 0), 0), i)
    active = (i < count) & (row >= 0) & (tl.load(sound) != 0)
    step = tl.load(steps)
    key = _scramble(_scramble(seed + 1) + step.to(tl.uint32))
    rate = given_rate + tl.load(stored_rate, rate_is_stored != 0, 0).to(tl.float32)

    last = tl.load(last_steps + row, active & (catching_up != 0), 0)
    waited = tl.where(catching_up != 0, (step - last).to(tl.uint32).to(tl.float32), 1.0)
    weight_left = _faded(rate * weight_decay, waited)[:, None]
    if ADAM:
        mean_left = _faded(new_mean, waited)[:, None]
        square_left = _faded(new_square, waited)[:, None]
        correction = tl.sqrt(_one_less_exp(step.to(tl.float32) * log_beta2))
        rate *= correction / _one_less_exp(step.to(tl.float32) * log_beta1)
        floor = epsilon * correction
    else:
        partial = tl.zeros((ROWS, COLUMNS), tl.float32)
        for start in range(0, width, COLUMNS):
            j = start + tl.arange(0, COLUMNS)[None, :]
            g = tl.load(gradient + i[:, None] * width + j, active[:, None] & (j < width), 0)
            partial += g.to(tl.float32) * g.to(tl.float32)
        row_square = tl.load(squares + row, active, 0) + tl.sum(partial, 1) / width
        row_rate = (rate / (tl.sqrt(row_square) + epsilon))[:, None]
    tl.debug_barrier()  # several threads read each row's numbers, and one writes them
    tl.store(last_steps + row, step.to(tl.int32), active & (catching_up != 0))
    if not ADAM:
        tl.store(squares + row, row_square, active)

    for start in range(0, width, COLUMNS):
        j = start + tl.arange(0, COLUMNS)[None, :]
        at = row[:, None] * width + j
        inside = active[:, None] & (j < width) & (at < size)
        g = tl.load(gradient + i[:, None] * width + j, inside, 0).to(tl.float32)
        w = tl.load(weight + at, inside, 0).to(tl.float32)
        if ADAM:
            square = square_left * tl.load(squares + at, inside, 0) + new_square * g * g
            mean = mean_left * tl.load(means + at, inside & (with_means != 0), 0) + new_mean * g
        tl.debug_barrier()  # whichever threads the compiler has read an element, they all have now
        if ADAM:
            tl.store(squares + at, square, inside)
            tl.store(means + at, mean, inside & (with_means != 0))
            change = rate * mean / (tl.sqrt(square) + floor)
        else:
            change = row_rate * g
        noise = _scramble(at.to(tl.uint32) + key)
        moved = _rounded(weight_left * w - change, noise, weight.dtype.element_ty)
        tl.store(weight + at, moved, inside)
