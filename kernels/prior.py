"""The top-k label prior: cosines into a table of ranks, and then each row's best.

A label's own rank is ahead of all others, so the selection itself puts it in slot 0.
"""

import triton
import triton.language as tl

from fastmlr.kernels import selection
from fastmlr.kernels.products import SIDE, clamped, own_tile, product_tile
from fastmlr.kernels.rows import STEP, inverse_root, load_rows, own_rows, products_with
from fastmlr.kernels.selection import FIRST, OPEN, SHORT, SORTED
from fastmlr.kernels.weights import write_weights

SLICE_SIDE, SLICE_DEPTH = tl.constexpr(32), tl.constexpr(64)  # of a step of `slice_products`
_MEASURED = tl.constexpr(8)  # slots at a time
_NAN = tl.constexpr(-0x7FC00000)
# A product's rounding error could flip the sign of a cosine below the first of these, which
# decides whether its edge exists, and would show in a row whose cosines are all below the second.
_TINY = tl.constexpr(1e-5)
_SMALL = tl.constexpr(1e-2)


@triton.jit
def _rank_of(similarities: tl.tensor, own: tl.tensor) -> tl.tensor:
    """A label's own first, then NaN, then by falling similarity, with −0 equal to 0."""
    bits = similarities.to(tl.int32, bitcast=True)
    ranks = tl.where(bits < 0, bits & 0x7FFFFFFF, -bits)
    return tl.where(own, FIRST, tl.where(similarities != similarities, _NAN, ranks))


@triton.jit
def _similarity_of(ranks: tl.tensor) -> tl.tensor:
    """A label's own rank reads as NaN."""
    size = tl.abs(ranks).to(tl.float32, bitcast=True)
    return tl.where(ranks > 0, -size, size)


@triton.jit
def _slice_planes(
    source: tl.tensor, rows: tl.tensor, axes: tl.tensor, d: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """As `pack_rows` would split these coordinates alone: high, low, and float64 factors."""
    x = tl.load(source + rows[:, None] * d + axes[None, :], (axes < d)[None, :], 0.0).to(tl.float32)
    exponents = tl.maximum(tl.max(tl.abs(x).to(tl.int32, bitcast=True), 1) >> 23, 14)
    x *= ((127 + 141 - exponents) << 23).to(tl.float32, bitcast=True)[:, None]  # to below 2¹⁵
    high = x.to(tl.float16)
    factors = ((1023 - 141 + exponents).to(tl.int64) << 52).to(tl.float64, bitcast=True)
    return high, (x - high.to(tl.float32)).to(tl.float16), factors


@triton.jit(do_not_specialize=["n", "span"])
def slice_products(
    embeddings: tl.tensor,  # [n, d]
    products: tl.tensor,  # float64 [slices, n, n]
    squares: tl.tensor,  # [slices, n]: their diagonals
    n: tl.tensor, d: tl.tensor, span: tl.tensor, PLANES: tl.constexpr,
) -> None:  # fmt: skip
    """Few labels make few tiles, so programs also share out the depth, `span` steps each."""
    tiles, part = (n - 1) // SLICE_SIDE + 1, tl.program_id(1)
    down, across = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    rows, live = clamped(down * SLICE_SIDE, n, SLICE_SIDE)
    columns, present = clamped(across * SLICE_SIDE, n, SLICE_SIDE)
    total = tl.full((SLICE_SIDE, SLICE_SIDE), 0, tl.float64)
    for step in range(part * span, tl.minimum((part + 1) * span, (d - 1) // SLICE_DEPTH + 1)):
        axes = step * SLICE_DEPTH + tl.arange(0, SLICE_DEPTH)
        left, left_low, left_factors = _slice_planes(embeddings, rows, axes, d)
        right, right_low, right_factors = _slice_planes(embeddings, columns, axes, d)
        dots = tl.full((SLICE_SIDE, SLICE_SIDE), 0, tl.float32)
        if PLANES == 2:
            dots = tl.dot(left, tl.trans(right_low), tl.dot(left_low, tl.trans(right)))
        dots = tl.dot(left, tl.trans(right), dots)
        total += dots.to(tl.float64) * (left_factors[:, None] * right_factors[None, :])
    inside = live[:, None] & present[None, :]
    tl.store(products + (part * n + rows[:, None]) * n + columns[None, :], total, mask=inside)
    if down == across:
        diagonal = tl.where(inside & (rows[:, None] == columns[None, :]), total, 0.0)
        tl.store(squares + part * n + rows, tl.sum(diagonal, 1), mask=live)


@triton.jit(do_not_specialize=["first_row", "count", "n"])
def cosine_tiles(
    planes: tl.tensor, factors: tl.tensor, workspace: tl.tensor,
    first_row: tl.tensor, count: tl.tensor, n: tl.tensor, depth: tl.tensor,
    padded: tl.tensor, pitch: tl.tensor, PLANES: tl.constexpr,
) -> None:  # fmt: skip
    """The ranks of `count` labels from `first_row` on."""
    top, first = own_tile(count, SIDE)
    rows, live = clamped(top, count, SIDE)
    cosines = product_tile(
        planes, factors, first_row + top, n, planes, factors, first, n, depth, PLANES, PLANES
    )
    places = tl.arange(0, SIDE)
    ranks = _rank_of(cosines, (first_row + top - first + places)[:, None] == places[None, :])
    selection.store_ranks(workspace + rows[:, None] * pitch, live[:, None], first, ranks, n, padded)


@triton.jit
def _rank_products(
    row: tl.tensor, live: tl.tensor, label: tl.tensor, products: tl.tensor,
    squares: tl.tensor | None, slices: tl.tensor, column_stride: tl.tensor,
    n: tl.tensor, padded: tl.tensor,
) -> None:  # fmt: skip
    """Fills rows of the table from their similarities or, with `squares`, from products."""
    for first in range(0, n, SHORT):
        columns = (first + tl.arange(0, SHORT)[None, :]).to(tl.int64)
        if squares is None:
            similarities = tl.load(products + columns * column_stride, columns < n, 0.0)
        else:
            dots = tl.full((row.shape[0], SHORT), 0, tl.float64)
            own, theirs = tl.full(row.shape, 0, tl.float64), tl.full((1, SHORT), 0, tl.float64)
            for part in range(slices):
                dots += tl.load(products + part * n * n + columns, columns < n, 0.0)
                own += tl.load(squares + part * n + label)
                theirs += tl.load(squares + part * n + columns, columns < n, 0.0)
            similarities = dots * inverse_root(own * theirs)
        ranks = _rank_of(similarities.to(tl.float32), columns == label)
        selection.store_ranks(row, live, first, ranks, n, padded)
    tl.debug_barrier()


@triton.jit
def _read_chosen(
    row: tl.tensor, live: tl.tensor, chosen: tl.tensor, slots: tl.tensor, k: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The ranks and the int64 labels in `slots`. One that does not exist reads as a label's own."""
    labels = tl.load(chosen + slots, live & (slots < k), 0).to(tl.int64)
    return tl.load(row + labels, live & (slots < k), FIRST), labels


@triton.jit
def _measure_doubtful(
    row: tl.tensor, live: tl.tensor, label: tl.tensor, chosen: tl.tensor, embeddings: tl.tensor,
    d: tl.tensor, k: tl.tensor,
) -> None:  # fmt: skip
    """Ranks again, from float64 sums, the chosen cosines that are too small to trust a product."""
    highest = tl.full((row.shape[0], SORTED), -1, tl.float32)
    lowest = -highest
    for start in range(0, k, SORTED):
        slots = start + tl.arange(0, SORTED)[None, :]
        cosines = _similarity_of(_read_chosen(row, live, chosen, slots, k)[0])
        highest = tl.where(cosines > highest, cosines, highest)
        lowest = tl.where((cosines > -_TINY) & (cosines < lowest), cosines, lowest)
    limits = tl.where(tl.max(highest, 1) < _SMALL, _SMALL, _TINY)[:, None]
    if tl.max((lowest < limits).to(tl.int32)) > 0:
        for start in range(0, k, _MEASURED):
            places = start + tl.arange(0, _MEASURED)[None, :]
            ranks, labels = _read_chosen(row, live, chosen, places, k)
            rough = _similarity_of(ranks)
            doubt = (rough > -_TINY) & (rough < limits)
            if tl.max(doubt.to(tl.int32)) > 0:
                dots, own, theirs = products_with(
                    embeddings + label * d, embeddings + labels * d, doubt, d
                )
                exact = (dots * inverse_root(own * theirs)).to(tl.float32)
                tl.debug_barrier()  # several threads read each rank
                tl.store(row + labels, _rank_of(exact, labels == label), mask=doubt)
        tl.debug_barrier()


@triton.jit(do_not_specialize=["first_row", "count", "slices", "row_stride", "n", "k", "most"])
def finish_prior(
    workspace: tl.tensor, keys: tl.tensor,  # a row for each of `count` labels from `first_row` on
    products: tl.tensor | None,  # [slices, count, n], where the table is not yet filled
    squares: tl.tensor | None,  # [slices, n]
    embeddings: tl.tensor | None,  # [n, d]
    indices: tl.tensor, values: tl.tensor, kept: tl.tensor,  # [n, k]
    first_row: tl.tensor, count: tl.tensor, slices: tl.tensor,
    row_stride: tl.tensor, column_stride: tl.tensor,
    n: tl.tensor, d: tl.tensor, k: tl.tensor, most: tl.tensor, padded: tl.tensor, pitch: tl.tensor,
    s: tl.float64, tau: tl.float64, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Takes each label's k best, sorts them, and writes their weights."""
    rows, live = selection.own_rows(count, ROWS)
    row, label = workspace + rows * pitch, first_row + rows
    own_keys, chosen = keys + rows * k, selection.lists_of(row, padded, most)[0]
    if products is not None:
        own_products = products + rows * row_stride
        _rank_products(row, live, label, own_products, squares, slices, column_stride, n, padded)
    selection.select(row, live, padded, k, most)
    if embeddings is not None:
        _measure_doubtful(row, live, label, chosen, embeddings, d, k)
    for start in range(0, k, SORTED):
        slots = start + tl.arange(0, SORTED)[None, :]
        ranks, labels = _read_chosen(row, live, chosen, slots, k)
        tl.store(own_keys + slots, ranks.to(tl.int64) << 32 | labels, mask=live & (slots < k))
    tl.debug_barrier()
    for start in range(0, k, SORTED):
        key, places, present = selection.placed(own_keys, live, start, k)
        similarities = tl.where(places == 0, 0.0, _similarity_of((key >> 32).to(tl.int32)))
        tl.store(indices + label * k + places, key & OPEN, mask=present)
        tl.store(kept + label * k + places, similarities, mask=present)
    tl.debug_barrier()
    starts = tl.ravel(label * k)
    write_weights(kept + starts, values + starts, tl.ravel(live), k, s, tau)


@triton.jit(do_not_specialize=["n"])
def project_gradient(
    totals: tl.tensor, embeddings: tl.tensor, gradient: tl.tensor,  # [n, d]
    scales: tl.tensor, n: tl.tensor, d: tl.tensor,
) -> None:  # fmt: skip
    """From the gradient g of a unit embedding u to that of the embedding: (g − (g·u) u) / ‖e‖.

    Neighbours point nearly the same way, so this difference cancels, and g comes in float64.
    """
    rows, live = own_rows(n)
    sums, own = totals + rows[:, None] * d, embeddings + rows * d
    scale = tl.load(scales + rows, mask=live, other=0.0)[:, None]
    dots = tl.full((rows.shape[0], STEP), 0, tl.float64)
    for first in range(0, d, STEP):
        axes = first + tl.arange(0, STEP)
        mask = live[:, None] & (axes < d)[None, :]
        dots += tl.load(sums + axes, mask, 0.0) * load_rows(own, live, axes, d)
    along = tl.sum(dots, 1)[:, None] * scale * scale
    for first in range(0, d, STEP):
        axes = first + tl.arange(0, STEP)
        mask = live[:, None] & (axes < d)[None, :]
        across = tl.load(sums + axes, mask, 0.0) - along * load_rows(own, live, axes, d)
        tl.store(gradient + rows[:, None] * d + axes, (scale * across).to(tl.float32), mask=mask)
