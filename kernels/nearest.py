"""The k best rows for each query, from its row of the table: nearest and linear_topk.

The k that rank first are measured from the original rows in float64. If one of them turns out to
have had only a lower bound, every row that could still beat them is measured, and the choice is
made again.
"""

import triton
import triton.language as tl

from fastmlr.kernels import selection
from fastmlr.kernels.products import COSINE, DOT
from fastmlr.kernels.rows import gaps_from, products_with
from fastmlr.kernels.search_tiles import wide_rank
from fastmlr.kernels.selection import FIRST, GROUP, LONG, OPEN, SORTED

_MEASURED = tl.constexpr(8)  # pairs at a time
_LEFT_OUT = tl.constexpr(16)  # entries of `exclude` at a time
_ROUNDING = tl.constexpr(256)  # ranks: 2⁻¹⁴ of a cost, which is more than a trusted product's error
_MISSING = tl.constexpr(2**32 - 1)  # a result's rank, behind ∞


@triton.jit
def _exact_costs(
    query: tl.tensor, codebook: tl.tensor, bias: tl.tensor, codes: tl.tensor, live: tl.tensor,
    d: tl.tensor, metric: tl.tensor, biased: tl.tensor,
) -> tl.tensor:  # fmt: skip
    rows = codebook + codes.to(tl.int64) * d
    dots, own = tl.full(codes.shape, 1, tl.float64), tl.full(query.shape, 1, tl.float64)
    theirs = dots
    if metric != 0:
        dots, own, theirs = products_with(query, rows, live, d)
    if metric == DOT:
        costs = -(dots + tl.load(bias + codes, mask=live & (biased != 0), other=0.0))
    else:
        # By cosine, this is the part of the query at right angles to the row: ‖q‖² sin².
        costs = gaps_from(query, rows, live, d, dots / theirs)
        if metric == COSINE:
            cosines = tl.where(own * theirs == 0, 0.0, dots / tl.sqrt(own * theirs))
            costs = 2 * tl.where(cosines > 0.5, costs / own / (1 + cosines), 1 - cosines)
    return costs


@triton.jit
def _leave_out(
    row: tl.tensor, live: tl.tensor, exclude: tl.tensor, p: tl.tensor, n: tl.tensor,
    padded: tl.tensor,
) -> None:  # fmt: skip
    for start in range(0, p, _LEFT_OUT):
        places = start + tl.arange(0, _LEFT_OUT)[None, :]
        codes = tl.load(exclude + places, live & (places < p), -1)
        valid = (codes >= 0) & (codes < n)
        tl.store(row + codes, OPEN, mask=valid)
        selection.mend_minima(row, codes // GROUP, valid, padded)


@triton.jit
def _measure_up_to(
    bound: tl.tensor, row: tl.tensor, live: tl.tensor, candidates: tl.tensor, padded: tl.tensor,
    query: tl.tensor, codebook: tl.tensor, bias: tl.tensor,
    d: tl.tensor, metric: tl.tensor, biased: tl.tensor,
) -> None:  # fmt: skip
    """Replaces each rank up to `bound` by that of the exact cost."""
    for first in range(0, padded, LONG):
        length = tl.where(live, tl.minimum(padded - first, LONG), 0)
        count = selection.keep(row + first, None, length, bound, length, candidates, LONG)
        for start in range(0, tl.max(count), _MEASURED):
            places = start + tl.arange(0, _MEASURED)[None, :]
            codes = first + tl.load(candidates + places, places < count, 0)
            costs = _exact_costs(query, codebook, bias, codes, places < count, d, metric, biased)
            tl.store(row + codes, wide_rank(costs, 22).to(tl.int32), mask=places < count)
        if tl.max(count) > 0:
            groups = first // GROUP + tl.arange(0, LONG // GROUP)[None, :]
            selection.mend_minima(row, groups, live & (groups < padded // GROUP), padded)


@triton.jit(do_not_specialize=["count", "n", "k", "p", "most", "metric", "biased"])
def finish_search(
    workspace: tl.tensor, keys: tl.tensor,  # a row for each query
    queries: tl.tensor, codebook: tl.tensor, bias: tl.tensor,
    exclude: tl.tensor,  # [queries, p]
    values: tl.tensor, indices: tl.tensor,  # [queries, k]
    count: tl.tensor, n: tl.tensor, d: tl.tensor, k: tl.tensor, p: tl.tensor, most: tl.tensor,
    padded: tl.tensor, pitch: tl.tensor, metric: tl.tensor, biased: tl.tensor, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    rows, live = selection.own_rows(count, ROWS)
    row, own_keys, query = workspace + rows * pitch, keys + rows * k, queries + rows * d
    chosen, candidates = selection.lists_of(row, padded, most)
    _leave_out(row, live, exclude + rows * p, p, n, padded)

    rounds = tl.full((), 2, tl.int32)
    while rounds > 0:
        taken = selection.select(row, live, padded, k, most)
        worst = tl.full((ROWS, _MEASURED), FIRST, tl.int64)
        misplaced = tl.full((ROWS, _MEASURED), 0, tl.int1)
        for start in range(0, k, _MEASURED):
            slots = start + tl.arange(0, _MEASURED)[None, :]
            found = slots < taken
            codes = tl.load(chosen + slots, found, 0)
            rough = tl.load(row + codes, found, FIRST).to(tl.int64)
            costs = _exact_costs(query, codebook, bias, codes, found, d, metric, biased)
            exact = tl.where(found, wide_rank(costs, 22), FIRST)
            worst = tl.maximum(worst, exact)
            misplaced |= (exact > rough + _ROUNDING) & ((metric != DOT) | (rough == FIRST))
            # A key is a result, to float32's 23 bits, above a column's 31.
            results = tl.where(metric == COSINE, costs / 2, tl.sqrt(costs))
            rank = tl.where(found, wide_rank(tl.where(metric == DOT, costs, results), 23), _MISSING)
            key = rank << 31 | tl.where(found, codes, slots)
            tl.store(own_keys + slots, key, mask=live & (slots < k))
        tl.debug_barrier()
        again = tl.max(misplaced.to(tl.int32), 1)[:, None]
        rounds = tl.where(tl.max(again) > 0, rounds - 1, 0)
        if rounds > 0:
            bound = tl.minimum(tl.max(worst, 1)[:, None] + _ROUNDING, OPEN - 1).to(tl.int32)
            _measure_up_to(
                bound, row, again > 0, candidates, padded, query, codebook, bias, d, metric, biased
            )

    for start in range(0, k, SORTED):
        ordered, places, present = selection.placed(own_keys, live, start, k)
        ranks = ordered >> 31
        size = ((tl.abs(ranks) + ((1023 - 256) << 23)) << 29).to(tl.float64, bitcast=True)
        value = tl.where((ranks < 0) != (metric == DOT), -size, size).to(tl.float32)
        value = tl.where(ranks + _MISSING == 0, float("nan"), tl.where(ranks == 0, 0.0, value))
        targets = rows * k + places
        tl.store(values + targets, value, mask=present)
        tl.store(indices + targets, tl.where(ranks == _MISSING, -1, ordered & OPEN), mask=present)
