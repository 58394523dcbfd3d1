"""The top-k label prior, with no n × n matrix.

A cost is a negated similarity. A label's own key ranks ahead of all others, so the selection
itself puts it in slot 0.
"""

import triton
import triton.language as tl

from fastmlr.kernels import selection
from fastmlr.kernels.products import HEIGHT, WIDTH, own_tiles, product_tile
from fastmlr.kernels.rows import STEP, inverse_root, load_rows, pair_sums
from fastmlr.kernels.selection import FIRST, OPEN, ROWS, SLOTS, make_key, rank_of
from fastmlr.kernels.weights import write_weights

_EXACT_DEPTH = tl.constexpr(32)
_MEASURED = tl.constexpr(8)  # slots of each row at a time
# A product's rounding error could flip the sign of a cosine below the first of these, which
# decides whether its edge exists, and would show in a row whose cosines are all below the second.
_TINY = tl.constexpr(1e-5)
_SMALL = tl.constexpr(1e-2)


@triton.jit
def _offer(
    keys: tl.tensor, counts: tl.tensor, bounds: tl.tensor, similarities: tl.tensor,
    rows: tl.tensor, live: tl.tensor, columns: tl.tensor, n: tl.tensor,
) -> tl.tensor:  # fmt: skip
    own = rows.to(tl.int32)[:, None] == columns[None, :]
    ranks = tl.where(own, FIRST, rank_of(-similarities))
    taken = (ranks < bounds[:, None]) & live[:, None] & (columns < n)[None, :]
    return selection.append(keys, counts, make_key(ranks, columns[None, :]), taken)


@triton.jit
def _write_rows(
    keys: tl.tensor, rows: tl.tensor, live: tl.tensor,
    indices: tl.tensor, values: tl.tensor, kept: tl.tensor,
    k: tl.tensor, s: tl.tensor, tau: tl.tensor,
) -> None:  # fmt: skip
    for start in range(0, k, SLOTS):
        costs, columns, places, present = selection.ranked(keys, live, start, k)
        targets = rows[:, None] * k + places
        tl.store(indices + targets, columns, mask=present)
        tl.store(kept + targets, tl.where(places == 0, 0.0, -costs), mask=present)
    tl.debug_barrier()
    write_weights(kept + rows * k, values + rows * k, live, k, s, tau)


@triton.jit
def _load_tile(
    source: tl.tensor, rows: tl.tensor, columns: tl.tensor, n: tl.tensor, d: tl.tensor,
    row_stride: tl.tensor, column_stride: tl.tensor,
) -> tl.tensor:  # fmt: skip
    offsets = (
        rows.to(tl.int64)[:, None] * row_stride + columns.to(tl.int64)[None, :] * column_stride
    )
    mask = (rows < n)[:, None] & (columns < d)[None, :]
    return tl.load(source + offsets, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def _exact_cosines(
    source: tl.tensor, rows: tl.tensor, columns: tl.tensor, n: tl.tensor, d: tl.tensor,
    row_stride: tl.tensor, column_stride: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """On float64 tensor cores, which need no earlier pass to scale the rows, nor a later check."""
    dots = tl.full((ROWS, columns.shape[0]), 0, tl.float64)
    left_squares = tl.full((ROWS, _EXACT_DEPTH), 0, tl.float64)
    right_squares = tl.full((columns.shape[0], _EXACT_DEPTH), 0, tl.float64)
    for first in range(0, d, _EXACT_DEPTH):
        axes = first + tl.arange(0, _EXACT_DEPTH)
        left = _load_tile(source, rows, axes, n, d, row_stride, column_stride).to(tl.float64)
        right = _load_tile(source, columns, axes, n, d, row_stride, column_stride).to(tl.float64)
        dots = tl.dot(left, tl.trans(right), dots, input_precision="ieee", out_dtype=tl.float64)
        left_squares += left * left
        right_squares += right * right
    dots *= inverse_root(tl.sum(right_squares, 1))[None, :]
    return (dots * inverse_root(tl.sum(left_squares, 1))[:, None]).to(tl.float32)


@triton.jit(do_not_specialize=["n", "k"])
def whole_prior(
    source: tl.tensor,  # [n, d]: embeddings, or PRECOMPUTED similarities
    buffers: tl.tensor,  # [n, capacity]
    indices: tl.tensor, values: tl.tensor, kept: tl.tensor,  # [n, k]
    n: tl.tensor, d: tl.tensor, row_stride: tl.tensor, column_stride: tl.tensor,
    k: tl.tensor, capacity: tl.tensor, s: tl.float64, tau: tl.float64,
    PRECOMPUTED: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """The prior in one launch: a program takes its rows from the input to the weights."""
    rows, live = selection.own_rows(n)
    keys = buffers + rows * capacity
    counts, bounds = tl.full((ROWS,), 0, tl.int32), tl.full((ROWS,), OPEN, tl.int32)
    for first in range(0, n, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)
        if PRECOMPUTED:
            counts, bounds = selection.make_room(keys, counts, bounds, k, capacity - COLUMNS)
            similarities = _load_tile(source, rows, columns, n, d, row_stride, column_stride)
        else:  # few labels: the buffers hold them all
            similarities = _exact_cosines(source, rows, columns, n, d, row_stride, column_stride)
        counts = _offer(keys, counts, bounds, similarities, rows, live, columns, n)
    selection.cut(keys, counts, k, k)
    _write_rows(keys, rows, live, indices, values, kept, k, s, tau)


@triton.jit(do_not_specialize=["n", "k", "span"])
def scan_cosines(
    planes: tl.tensor, factors: tl.tensor,
    buffers: tl.tensor,  # [n, splits, capacity]
    n: tl.tensor, depth: tl.tensor, k: tl.tensor, span: tl.tensor, capacity: tl.tensor,
    BOTH_PLANES: tl.constexpr,
) -> None:  # fmt: skip
    """Leaves in each buffer the k best keys of its split, among others."""
    rows, live, keys, first_tile, end_tile = own_tiles(buffers, n, n, span, capacity)
    counts, bounds = tl.full((HEIGHT,), 0, tl.int32), tl.full((HEIGHT,), OPEN, tl.int32)
    for tile in range(first_tile, end_tile):
        counts, bounds = selection.make_room(keys, counts, bounds, k, capacity - WIDTH)
        columns = tile * WIDTH + tl.arange(0, WIDTH)
        cosines = product_tile(
            planes, factors, rows, planes, factors, tl.minimum(columns, n - 1), depth, BOTH_PLANES
        )
        counts = _offer(keys, counts, bounds, cosines, rows, live, columns, n)
    selection.pad(keys, counts, live, capacity)


@triton.jit
def _doubtful_below(keys: tl.tensor, live: tl.tensor, k: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """For each row, the cosine below which a product is not to be trusted; and whether any is."""
    highest = tl.full((ROWS, SLOTS), -1, tl.float32)
    lowest = tl.full((ROWS, SLOTS), 1, tl.float32)
    for start in range(0, k, SLOTS):
        slots = start + tl.arange(0, SLOTS)[None, :]
        present = live[:, None] & (slots < k)
        cosines = -selection.read_key(tl.load(keys[:, None] + slots, mask=present, other=0))[0]
        counted = present & (cosines > -_TINY)  # a label's own key reads as NaN
        highest = tl.where(counted & (cosines > highest), cosines, highest)
        lowest = tl.where(counted & (cosines < lowest), cosines, lowest)
    limits = tl.where(tl.max(highest, 1) < _SMALL, _SMALL, _TINY)
    return limits, tl.max((lowest < limits[:, None]).to(tl.int32)) > 0


@triton.jit(do_not_specialize=["n", "k"])
def finish_prior(
    embeddings: tl.tensor, scales: tl.tensor,
    buffers: tl.tensor,  # [n, length]
    indices: tl.tensor, values: tl.tensor, kept: tl.tensor,  # [n, k]
    n: tl.tensor, d: tl.tensor, k: tl.tensor, length: tl.tensor, s: tl.float64, tau: tl.float64,
) -> None:  # fmt: skip
    """Takes each row's k best keys, measures the doubtful ones again, and writes the weights."""
    rows, live = selection.own_rows(n)
    keys = buffers + rows * length
    selection.cut(keys, tl.where(live, length, 0), k, k)
    limits, any_doubt = _doubtful_below(keys, live, k)
    if any_doubt:
        own_scales = tl.load(scales + rows, mask=live, other=0.0)[:, None]
        for start in range(0, k, _MEASURED):
            slots = start + tl.arange(0, _MEASURED)[None, :]
            present = live[:, None] & (slots < k)
            costs, labels = selection.read_key(tl.load(keys[:, None] + slots, present, 0))
            doubt = present & (costs < _TINY) & (-costs < limits[:, None])
            if tl.max(doubt.to(tl.int32)) > 0:
                left, right = embeddings + rows[:, None] * d, embeddings + labels * d
                cosines = pair_sums(left, right, doubt, d, None) * own_scales
                cosines *= tl.load(scales + labels, mask=doubt, other=0.0)
                tl.debug_barrier()  # several threads read each key
                measured = make_key(rank_of(-cosines.to(tl.float32)), labels)
                tl.store(keys[:, None] + slots, measured, mask=doubt)
        tl.debug_barrier()
    _write_rows(keys, rows, live, indices, values, kept, k, s, tau)


@triton.jit(do_not_specialize=["n"])
def project_gradient(
    totals: tl.tensor, embeddings: tl.tensor, gradient: tl.tensor,  # [n, d]
    scales: tl.tensor, n: tl.tensor, d: tl.tensor,
) -> None:  # fmt: skip
    """From the gradient g of a unit embedding u to that of the embedding: (g − (g·u) u) / ‖e‖.

    Neighbours point nearly the same way, so this difference cancels, and g comes in float64.
    """
    rows, live = selection.own_rows(n)
    sums, own = totals + rows * d, embeddings + rows * d
    scale = tl.load(scales + rows, mask=live, other=0.0)[:, None]
    along = pair_sums(sums, own, live, d, None)[:, None] * scale * scale
    for first in range(0, d, STEP):
        axes = first + tl.arange(0, STEP)
        across = load_rows(sums, live, axes, d) - along * load_rows(own, live, axes, d)
        mask = live[:, None] & (axes < d)[None, :]
        tl.store(gradient + rows[:, None] * d + axes, (scale * across).to(tl.float32), mask=mask)
