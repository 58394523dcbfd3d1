"""Each label's best region. No score leaves the registers, so with competition each is computed
twice: once for its region's level, and once to be compared.
"""

import triton
import triton.language as tl

from fastmlr.kernels.products import clamped

REGIONS, LABELS = tl.constexpr(32), tl.constexpr(64)  # of a tile
_DEPTH, _RUN = tl.constexpr(32), tl.constexpr(128)


@triton.jit
def _scores(
    regions: tl.tensor, labels: tl.tensor, origin: tl.tensor | None, d: tl.tensor
) -> tl.tensor:
    """[REGIONS, LABELS], from the starts of those rows. The labels are measured from `origin`."""
    total = tl.full((REGIONS, LABELS), 0, tl.float32)
    # Tensor cores truncate as they accumulate, so the long sum is kept outside them.
    for run in range(0, d, _RUN):
        part = tl.full((REGIONS, LABELS), 0, tl.float32)
        # Values hoisted out of this loop would need more registers than there are.
        for first in tl.range(run, tl.minimum(run + _RUN, d), _DEPTH, disable_licm=True):
            axes = first + tl.arange(0, _DEPTH)[None, :]
            x = tl.load(regions[:, None] + axes, axes < d, 0.0)
            y = tl.load(labels[:, None] + axes, axes < d, 0.0)
            if origin is not None:
                y -= tl.load(origin + axes, axes < d, 0.0)
            part = tl.dot(x, tl.trans(y), part, input_precision="tf32x3")
        total += part
    return total


@triton.jit
def _precise_exp(z: tl.tensor) -> tl.tensor:
    """float64, for z ≤ 0. Near 0 it keeps the digits by which eᶻ falls short of 1."""
    shortfall = z * (1 + z * (1 / 2 + z * (1 / 6 + z * (1 / 24 + z * (1 / 120 + z / 720)))))
    return tl.where(z > -0.25, 1 + shortfall.to(tl.float64), tl.exp(z).to(tl.float64))


@triton.jit
def _add_logarithms(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """log(eᵃ + eᵇ). A NaN comes through the difference."""
    return tl.maximum(a, b) + tl.log(1 + tl.exp(-tl.abs(a - b)))


@triton.jit(do_not_specialize=["rows", "n", "tiles_each"])
def region_levels(
    regions: tl.tensor, labels: tl.tensor,  # [rows, d], [n, d]
    levels: tl.tensor,  # [parts, rows], float64
    rows: tl.tensor, n: tl.tensor, d: tl.tensor, tiles_each: tl.tensor, temperature: tl.tensor,
) -> None:  # fmt: skip
    """log Σ exp(score / T) / n, for a tile of regions over one part of the labels."""
    own, live = clamped(tl.program_id(0).to(tl.int64) * REGIONS, rows, REGIONS)
    start = tl.program_id(1) * tiles_each * LABELS
    top, total = tl.full((REGIONS,), -float("inf"), tl.float32), tl.full((REGIONS,), 0, tl.float64)
    for first in range(start, tl.minimum(start + tiles_each * LABELS, n), LABELS):
        columns, real = clamped(first, n, LABELS)
        scores = _scores(regions + own * d, labels + columns * d, labels, d)
        higher = tl.maximum(top, tl.max(scores, 1))
        terms = tl.where(real[None, :], _precise_exp((scores - higher[:, None]) / temperature), 0.0)
        total = total * _precise_exp((top - higher) / temperature) + tl.sum(terms, 1)
        top = higher
    level = top.to(tl.float64) / temperature + tl.log(total / n)
    tl.store(levels + tl.program_id(1).to(tl.int64) * rows + own, level, live)


@triton.jit(do_not_specialize=["batch", "r", "n", "parts"])
def best_regions(
    regions: tl.tensor, labels: tl.tensor,  # [batch, r, d], [n, d]
    levels: tl.tensor | None,  # [parts, batch, r]
    best_scores: tl.tensor, best_indices: tl.tensor,  # [batch, n]
    batch: tl.tensor, r: tl.tensor, n: tl.tensor, d: tl.tensor, parts: tl.tensor,
    temperature: tl.tensor,
) -> None:  # fmt: skip
    """A program takes one photo and a tile of labels. Neighbouring programs share their labels."""
    photo = (tl.program_id(0) % batch).to(tl.int64)
    columns, real = clamped(tl.program_id(0) // batch * LABELS, n, LABELS)
    best, where = tl.full((LABELS,), -float("inf"), tl.float32), tl.full((LABELS,), 0, tl.int32)
    for first in range(0, r, REGIONS):
        places = clamped(first, r, REGIONS)[0]  # a repeat of the last region changes nothing
        own = photo * r + places
        if levels is None:
            scores = _scores(regions + own * d, labels + columns * d, None, d)
        else:
            scores = _scores(regions + own * d, labels + columns * d, labels, d)
            level = tl.load(levels + own)
            for part in range(1, parts):
                level = _add_logarithms(level, tl.load(levels + (part * batch * r + own)))
            level *= temperature
            high = level.to(tl.float32)
            scores = scores - high[:, None] - (level - high).to(tl.float32)[:, None]
        top = tl.max(scores, 0)
        top = tl.where(tl.max((scores != scores).to(tl.int32), 0) > 0, float("nan"), top)
        is_top = (scores == top[None, :]) | (scores != scores)
        place = tl.min(tl.where(is_top, places.to(tl.int32)[:, None], r), 0)
        wins = (best == best) & ~(top <= best)
        best, where = tl.where(wins, top, best), tl.where(wins, place, where)
    tl.store(best_scores + photo * n + columns, best, real)
    tl.store(best_indices + photo * n + columns, where.to(tl.int64), real)
