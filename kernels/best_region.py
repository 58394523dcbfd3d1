"""Each label's best region, and its gradient, from a `table` of the vendor's scores.

The table is [photos · r, n], for some of the photos, or for some regions of one.
"""

import triton
import triton.language as tl

from fastmlr.kernels.products import clamped

REGIONS, LABELS = tl.constexpr(32), tl.constexpr(64)  # of a tile that is compared
_STEP = tl.constexpr(512)  # labels of a row at a time


@triton.jit
def _precise_exp(z: tl.tensor) -> tl.tensor:
    """float64, for z ≤ 0. Near 0 it keeps the digits by which eᶻ falls short of 1."""
    shortfall = z * (1 + z * (1 / 2 + z * (1 / 6 + z * (1 / 24 + z * (1 / 120 + z / 720)))))
    return tl.where(z > -0.25, 1 + shortfall.to(tl.float64), tl.exp(z).to(tl.float64))


@triton.jit
def _softmax_parts(
    starts: tl.tensor, n: tl.tensor, temperature: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Of the rows at `starts`: the top score, and Σ exp((score − top) / T) in float64."""
    tops = tl.full((starts.shape[0], _STEP), -float("inf"), tl.float32)
    for first in range(0, n, _STEP):
        j = first + tl.arange(0, _STEP)[None, :]
        tops = tl.maximum(tops, tl.load(starts[:, None] + j, j < n, -float("inf")))
    top, terms = tl.max(tops, 1), tl.zeros(tops.shape, tl.float64)
    for first in range(0, n, _STEP):
        j = first + tl.arange(0, _STEP)[None, :]
        scores = tl.load(starts[:, None] + j, j < n, -float("inf"))
        terms += _precise_exp((scores - top[:, None]) / temperature)
    return top, tl.sum(terms, 1)


@triton.jit(do_not_specialize=["rows"])
def region_levels(
    table: tl.tensor, levels: tl.tensor,  # [rows, n], and float64 [rows]
    rows: tl.tensor, n: tl.tensor, temperature: tl.tensor, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """T · log mean exp(score / T) of each row."""
    own, live = clamped(tl.program_id(0).to(tl.int64) * ROWS, rows, ROWS)
    top, total = _softmax_parts(table + own * n, n, temperature)
    tl.store(levels + own, top.to(tl.float64) + temperature * tl.log(total / n), live)


@triton.jit(do_not_specialize=["r", "first_photo", "first_region"])
def best_regions(
    table: tl.tensor, levels: tl.tensor | None,
    best_scores: tl.tensor, best_indices: tl.tensor,  # [batch, n]
    r: tl.tensor, n: tl.tensor, first_photo: tl.tensor, first_region: tl.tensor,
) -> None:  # fmt: skip
    """A program takes one photo and a tile of labels. It carries on from any earlier regions."""
    across = tl.cdiv(n, LABELS)
    photo = (tl.program_id(0) // across).to(tl.int64)
    columns = tl.program_id(0) % across * LABELS + tl.arange(0, LABELS)
    results, real = (first_photo + photo) * n + columns, columns < n
    best = tl.load(best_scores + results, real & (first_region > 0), -float("inf"))
    where = tl.load(best_indices + results, real & (first_region > 0), 0)
    for first in range(0, r, REGIONS):
        places = clamped(first, r, REGIONS)[0]  # a repeat of the last region changes nothing
        own = photo * r + places
        scores = tl.load(table + own[:, None] * n + columns[None, :], real[None, :], 0.0)
        if levels is not None:
            level = tl.load(levels + own)
            high = level.to(tl.float32)
            scores = scores - high[:, None] - (level - high).to(tl.float32)[:, None]
        top = tl.max(scores, 0)
        top = tl.where(tl.max((scores != scores).to(tl.int32), 0) > 0, float("nan"), top)
        is_top = (scores == top[None, :]) | (scores != scores)
        place = tl.min(tl.where(is_top, places.to(tl.int32)[:, None], r), 0)
        wins = (best == best) & ~(top <= best)
        best, where = tl.where(wins, top, best), tl.where(wins, first_region + place, where)
    tl.debug_barrier()  # several threads may read an earlier result, and one writes it
    tl.store(best_scores + results, best, real)
    tl.store(best_indices + results, where, real)


@triton.jit
def _won(
    upstream: tl.tensor, indices: tl.tensor, at: tl.tensor, inside: tl.tensor, region: tl.tensor
) -> tl.tensor:
    """The upstream gradient of the labels whose best region this is, and 0 for the others."""
    is_won = tl.load(indices + at, inside, -1) == region[:, None]
    return tl.where(is_won, tl.load(upstream + at, inside, 0.0), 0.0)


@triton.jit(do_not_specialize=["rows", "r", "first_photo", "first_region"])
def region_slopes(
    slopes: tl.tensor, table: tl.tensor | None,  # [rows, n]; there is a table under competition
    upstream: tl.tensor, indices: tl.tensor,  # [batch, n]
    rows: tl.tensor, r: tl.tensor, n: tl.tensor, first_photo: tl.tensor, first_region: tl.tensor,
    temperature: tl.tensor, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """The gradient of each score. Through its level, all of a region's labels share what it won."""
    own, live = clamped(tl.program_id(0).to(tl.int64) * ROWS, rows, ROWS)
    results, region = (first_photo + own // r)[:, None] * n, first_region + own % r
    if table is not None:
        top, total = _softmax_parts(table + own * n, n, temperature)
        sums = tl.zeros((ROWS, _STEP), tl.float32)
        for first in range(0, n, _STEP):
            j = first + tl.arange(0, _STEP)[None, :]
            sums += _won(upstream, indices, results + j, j < n, region)
        share = (tl.sum(sums, 1) / total)[:, None]  # in float64, as a sure winner's slope cancels
    for first in range(0, n, _STEP):
        j = first + tl.arange(0, _STEP)[None, :]
        slope = _won(upstream, indices, results + j, j < n, region)
        if table is not None:
            scores = tl.load(table + own[:, None] * n + j, j < n, 0.0)
            lost = share * _precise_exp((scores - top[:, None]) / temperature)
            slope = (slope - lost).to(tl.float32)
        tl.store(slopes + own[:, None] * n + j, slope, live[:, None] & (j < n))
