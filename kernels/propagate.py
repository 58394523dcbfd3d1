"""Propagation over a label graph, and its two gradients. No atomics.

A program owns some output rows of one slab of COLUMNS columns. A slab is one cache line of float32
and one word of signs wide, and neighbouring programs share it, so it stays in cache while all the
edges read it. The features' gradient is the same product over the transposed graph.

Edges come as `fastmlr._graph.ragged.Edges` describes them. The prior's gradient uses the gather
too: `scales` makes its sources unit vectors.
"""

import triton
import triton.language as tl

# A gather has SLOTS sources in flight for each of its ROWS rows. That is fewer edges than threads,
# so each thread loads its own edges' sources and weights, and the loop has no change of layout.
ROWS = tl.constexpr(16)
COLUMNS = tl.constexpr(32)
SLOTS = tl.constexpr(4)
WARPS = 4
DENSE_ROWS = tl.constexpr(32)  # and the depth of each of the dense product's steps
TALL = tl.constexpr(64)  # rows of `through_activation`, and edges of `edge_products`
_RUN = tl.constexpr(256)  # slabs that are summed apart: a sum's error grows with its length


@triton.jit
def _own_tile(
    count: tl.tensor, d: tl.tensor, HEIGHT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's problem, slab (counted over the batch), rows of `count`, and columns."""
    program = tl.program_id(0)
    blocks, slabs = (count - 1) // HEIGHT + 1, (d - 1) // COLUMNS + 1
    slab = program // blocks
    rows = (program % blocks).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)
    columns = slab % slabs * COLUMNS + tl.arange(0, COLUMNS)
    return (slab // slabs).to(tl.int64), slab.to(tl.int64), rows, columns


@triton.jit
def _places(
    rows: tl.tensor, columns: tl.tensor, n: tl.tensor, d: tl.tensor, LABELS_LAST: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's offsets in an [n, d] array, or in a [d, n] one, and which of them exist."""
    if LABELS_LAST:
        offsets = rows[:, None] + columns[None, :].to(tl.int64) * n
    else:
        offsets = rows[:, None].to(tl.int64) * d + columns[None, :]
    return offsets, (rows < n)[:, None] & (columns < d)[None, :]


@triton.jit
def _times_slopes(upstream: tl.tensor, words: tl.tensor, slope: tl.tensor) -> tl.tensor:
    """The leaky ReLU's chain rule, for `upstream` [rows, COLUMNS] and sign `words` [rows]."""
    positive = (words[:, None] >> tl.arange(0, COLUMNS)[None, :]) & 1
    return tl.where(positive != 0, upstream, upstream * slope)


@triton.jit
def _finish(
    tile: tl.tensor, out: tl.tensor, residual: tl.tensor, signs: tl.tensor, slope: tl.tensor,
    leaky: tl.tensor, add: tl.tensor, rows: tl.tensor, columns: tl.tensor,
    n: tl.tensor, d: tl.tensor, LABELS_LAST: tl.constexpr,
) -> None:  # fmt: skip
    """Stores ρ(tile) + R. `leaky` and `add` are run-time flags, so that one kernel serves all."""
    offsets, inside = _places(rows, columns, n, d, LABELS_LAST)
    if leaky != 0:
        bits = (tile > 0).to(tl.int32) << tl.arange(0, COLUMNS)[None, :]
        tl.store(signs + rows, tl.sum(bits, 1), mask=rows < n)
        tile = tl.where(tile > 0, tile, tile * slope)
    if add != 0:
        tile += tl.load(residual + offsets, inside, 0.0).to(tl.float32)
    tl.store(out + offsets, tile.to(out.dtype.element_ty), mask=inside)


@triton.jit
def _row_of(offsets: tl.tensor, edges: tl.tensor, n: tl.tensor, halvings: tl.tensor) -> tl.tensor:
    """The last row that starts at or before each of `edges`, by bisection. n < 2^halvings."""
    rows = edges * 0
    for step in range(halvings):
        later = rows + (1 << (halvings - 1 - step))
        starts = tl.load(offsets + later, mask=later < n, other=0)
        rows = tl.where((later < n) & (starts <= edges), later, rows)
    return rows


@triton.jit
def _rows_of_x(
    x: tl.tensor, rows: tl.tensor, live: tl.tensor, columns: tl.tensor, d: tl.tensor
) -> tl.tensor:
    """[SLOTS, ROWS, COLUMNS] for `rows` [SLOTS, ROWS], and 0 where they are not live."""
    columns, starts = columns[None, None, :], rows[:, :, None].to(tl.int64) * d
    return tl.load((x + columns) + starts, live[:, :, None] & (columns < d), 0.0)


@triton.jit
def _add_slots(
    total: tl.tensor, indices: tl.tensor, values: tl.tensor, x: tl.tensor,
    scales: tl.tensor | None, rows: tl.tensor, columns: tl.tensor,
    n: tl.tensor, k: tl.tensor, d: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Adds the k slots of each of `rows`.

    Indices can be overwritten after they were checked, and raising would take a wait for the
    device. An edge to no label reads nothing, and counts as NaN.
    """
    for start in range(0, k, SLOTS):
        slots = start + tl.arange(0, SLOTS)[:, None]
        edges, present = rows[None, :] * k + slots, (rows < n)[None, :] & (slots < k)
        sources = tl.load(indices + edges, present, 0)
        valid = (sources >= 0) & (sources < n)
        weights = tl.load(values + edges, present, 0.0).to(tl.float32).to(total.dtype)
        weights = tl.where(valid, weights, float("nan"))
        valid &= present
        if scales is not None:
            weights *= tl.load(scales + sources, valid, 0.0)
        features = _rows_of_x(x, sources.to(tl.int32), valid, columns, d)
        total += weights[:, :, None] * features.to(total.dtype)
    return total


@triton.jit
def _add_listed(
    total: tl.tensor, sources: tl.tensor, weights: tl.tensor,
    x: tl.tensor, scales: tl.tensor | None, begins: tl.tensor, lengths: tl.tensor,
    columns: tl.tensor, d: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Adds each row's `lengths` edges from `begins` on."""
    slots = tl.arange(0, SLOTS)[:, None]
    for start in range(0, tl.max(lengths), SLOTS):
        live, edges = slots < (lengths - start)[None, :], (begins + start)[None, :] + slots
        labels = tl.load(sources + edges, live, 0)
        factors = tl.load(weights + edges, live, 0.0).to(tl.float32).to(total.dtype)
        if scales is not None:
            factors *= tl.load(scales + labels, live, 0.0)
        total += factors[:, :, None] * _rows_of_x(x, labels, live, columns, d).to(total.dtype)
    return total


@triton.jit(do_not_specialize=["n", "k", "leaky", "add"])
def gather_slots(
    indices: tl.tensor, values: tl.tensor,  # [n, k]
    x: tl.tensor, out: tl.tensor, residual: tl.tensor,  # [batch, n, d]
    signs: tl.tensor,  # [batch, slabs, n]
    slope: tl.tensor, leaky: tl.tensor, add: tl.tensor,
    n: tl.tensor, d: tl.tensor, k: tl.tensor, LABELS_LAST: tl.constexpr,
) -> None:  # fmt: skip
    """ρ(A·X) + R. With LABELS_LAST, `out` is [d, n]."""
    problem, slab, rows, columns = _own_tile(n, d, ROWS)
    base = problem * n * d
    total = tl.full((SLOTS, ROWS, COLUMNS), 0, tl.float32)
    total = _add_slots(total, indices, values, x + base, None, rows, columns, n, k, d)
    _finish(
        tl.sum(total, 0), out + base, residual + base, signs + slab * n, slope, leaky, add,
        rows, columns, n, d, LABELS_LAST,
    )  # fmt: skip


@triton.jit(do_not_specialize=["n", "count", "room", "shift"])
def sum_pieces(
    pieces: tl.tensor,  # [count]: their numbers, or −1
    sources: tl.tensor, weights: tl.tensor, scales: tl.tensor | None, x: tl.tensor,
    piece_sums: tl.tensor,  # [batch, room, d], by number
    n: tl.tensor, d: tl.tensor, count: tl.tensor, room: tl.tensor, shift: tl.tensor,
) -> None:  # fmt: skip
    """Sums runs of 2^shift edges, so that no hub holds up a program."""
    problem, _, turns, columns = _own_tile(count, d, ROWS)
    numbers = tl.load(pieces + turns, turns < count, -1).to(tl.int64)
    total = _add_listed(
        tl.full((SLOTS, ROWS, COLUMNS), 0, piece_sums.dtype.element_ty), sources, weights,
        x + problem * n * d, scales, numbers << shift, tl.where(numbers < 0, 0, 1 << shift),
        columns, d,
    )  # fmt: skip
    targets, inside = _places(numbers, columns, room, d, False)
    tl.store(
        piece_sums + problem * room * d + targets,
        tl.sum(total, 0),
        inside & (numbers >= 0)[:, None],
    )


@triton.jit(do_not_specialize=["n", "k", "leaky", "add", "room", "shift"])
def gather_listed(
    offsets: tl.tensor, schedule: tl.tensor, sources: tl.tensor, weights: tl.tensor,
    scales: tl.tensor | None,
    indices: tl.tensor | None, values: tl.tensor | None,  # [n, k]: these slots are added too
    piece_sums: tl.tensor, x: tl.tensor, out: tl.tensor, residual: tl.tensor, signs: tl.tensor,
    slope: tl.tensor, leaky: tl.tensor, add: tl.tensor, n: tl.tensor, d: tl.tensor, k: tl.tensor,
    room: tl.tensor, shift: tl.tensor, LABELS_LAST: tl.constexpr,
) -> None:  # fmt: skip
    """ρ(A·X) + R for rows of any lengths, summed in the dtype of `piece_sums`.

    A program takes as long as its longest row, so `schedule` gives it rows of like lengths.
    """
    problem, slab, turns, columns = _own_tile(n, d, ROWS)
    rows = tl.load(schedule + turns, turns < n, n).to(tl.int64)
    begins = tl.load(offsets + rows, rows < n, 0)
    ends = tl.load(offsets + rows + 1, rows < n, 0)
    first_runs = ((begins - 1) >> shift) + 1
    hubs = (room > 0) & (ends - begins > 2 << shift)
    runs = tl.where(hubs, (ends >> shift) - first_runs, 0).to(tl.int32)
    # A hub is the edges before its pieces, the edges after them, and the pieces' sums.
    before = (tl.where(hubs, first_runs << shift, ends) - begins).to(tl.int32)
    base = problem * n * d
    total = tl.full((SLOTS, ROWS, COLUMNS), 0, piece_sums.dtype.element_ty)
    total = _add_listed(total, sources, weights, x + base, scales, begins, before, columns, d)
    if room > 0 and tl.max(runs) > 0:
        rest = (first_runs + runs) << shift
        after = tl.where(hubs, ends - rest, 0).to(tl.int32)
        total = _add_listed(total, sources, weights, x + base, scales, rest, after, columns, d)
        for start in range(0, tl.max(runs), SLOTS):
            steps, own_sums = start + tl.arange(0, SLOTS)[:, None], piece_sums + problem * room * d
            total += _rows_of_x(
                own_sums, first_runs[None, :] + steps, steps < runs[None, :], columns, d
            )
    if indices is not None:
        total = _add_slots(total, indices, values, x + base, scales, rows, columns, n, k, d)
    _finish(
        tl.sum(total, 0), out + base, residual + base, signs + slab * n, slope, leaky, add,
        rows, columns, n, d, LABELS_LAST,
    )  # fmt: skip


@triton.jit(do_not_specialize=["n"])
def through_activation(
    upstream: tl.tensor, signs: tl.tensor, out: tl.tensor, slope: tl.tensor,
    n: tl.tensor, d: tl.tensor,
) -> None:  # fmt: skip
    """The gradient of A·H from that of ρ(A·H): once for each row, not once for each edge."""
    problem, slab, rows, columns = _own_tile(n, d, TALL)
    offsets, inside = _places(rows, columns, n, d, False)
    offsets += problem * n * d
    words = tl.load(signs + slab * n + rows, rows < n, 0)
    tile = _times_slopes(tl.load(upstream + offsets, inside, 0.0).to(tl.float32), words, slope)
    tl.store(out + offsets, tile.to(out.dtype.element_ty), mask=inside)


@triton.jit
def _split(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The 11 leading bits, which TF32 holds exactly, and the rest."""
    high = (x.to(tl.int32, bitcast=True) & -8192).to(tl.float32, bitcast=True)
    return high, x - high


@triton.jit
def _product(a: tl.tensor, b: tl.tensor, SPLIT_BOTH: tl.constexpr) -> tl.tensor:
    """By three TF32 products, which keep 21 bits, or by two where TF32 holds b as it is.

    Tensor cores truncate their sums, so each starts from 0 and float32 additions do the rest.
    """
    a, a_low = _split(a)
    b, b_low = _split(b)
    small = tl.dot(a_low, b, input_precision="tf32")
    if SPLIT_BOTH:
        small = tl.dot(a, b_low, small, input_precision="tf32")
    return tl.dot(a, b, small, input_precision="tf32")


@triton.jit
def _features(
    x: tl.tensor, given_signs: tl.tensor | None, slope: tl.tensor, rows: tl.tensor,
    columns: tl.tensor, n: tl.tensor, d: tl.tensor, LABELS_LAST: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    offsets, inside = _places(rows, columns, n, d, LABELS_LAST)
    tile = tl.load(x + offsets, inside, 0.0).to(tl.float32)
    if given_signs is not None:
        tile = _times_slopes(tile, tl.load(given_signs + rows, rows < n, 0), slope)
    return tile


@triton.jit(do_not_specialize=["n", "leaky", "add"])
def dense_product(
    matrix: tl.tensor,  # [n, stride], with zeros from column n on
    given_signs: tl.tensor | None,  # x is a gradient, to be taken through the activation
    sums: tl.tensor | None,  # A·X, where the vendor has made it
    x: tl.tensor, out: tl.tensor, residual: tl.tensor, signs: tl.tensor,
    slope: tl.tensor, leaky: tl.tensor, add: tl.tensor,
    n: tl.tensor, d: tl.tensor, stride: tl.tensor, LABELS_LAST: tl.constexpr,
) -> None:  # fmt: skip
    """ρ(A·X) + R. With LABELS_LAST, x is [d, n] too."""
    problem, slab, rows, columns = _own_tile(n, d, DENSE_ROWS)
    base = problem * n * d
    if given_signs is not None:
        given_signs += slab * n
    weights, live = matrix + rows[:, None] * stride, (rows < n)[:, None]
    if sums is not None:
        total = _features(sums + base, None, slope, rows, columns, n, d, LABELS_LAST)
    else:
        total = tl.full((DENSE_ROWS, COLUMNS), 0, tl.float32)
        for start in range(0, n, DENSE_ROWS):
            sources = start + tl.arange(0, DENSE_ROWS)
            a = tl.load(weights + sources[None, :], live & (sources < stride)[None, :], 0)
            b = _features(x + base, given_signs, slope, sources, columns, n, d, LABELS_LAST)
            total += _product(a, b, x.dtype.element_ty == tl.float32)
    if tl.min((tl.abs(total) < float("inf")).to(tl.int32)) == 0:
        # 0 · NaN has reached labels with no edge to the NaN. Sum again without the zeros of A.
        total = tl.full((DENSE_ROWS, COLUMNS), 0, tl.float32)
        for source in range(n):
            one = source + tl.arange(0, 1)
            weight = tl.load(weights + one[None, :], live, 0)
            row = _features(x + base, given_signs, slope, one, columns, n, d, LABELS_LAST)
            total += tl.where(weight != 0, weight * row, 0)
    _finish(
        total, out + base, residual + base, signs + slab * n, slope, leaky, add,
        rows, columns, n, d, LABELS_LAST,
    )  # fmt: skip


@triton.jit(do_not_specialize=["batch", "n", "edge_count", "k", "halvings"])
def edge_products(
    sources: tl.tensor, offsets: tl.tensor | None,  # without offsets, each row has k edges
    gradient: tl.tensor,  # [parts, edges]
    h: tl.tensor, upstream: tl.tensor,  # [batch, n, d]
    batch: tl.tensor, n: tl.tensor, d: tl.tensor, edge_count: tl.tensor, k: tl.tensor,
    halvings: tl.tensor,
) -> None:  # fmt: skip
    """The gradient of A's values. A program owns TALL edges and one part of the slabs."""
    edges = tl.program_id(0).to(tl.int64) * TALL + tl.arange(0, TALL)
    labels = tl.load(sources + edges, edges < edge_count, -1).to(tl.int64)
    valid = (labels >= 0) & (labels < n)  # see _add_slots
    rows = edges // k if offsets is None else _row_of(offsets, edges, n, halvings)
    left, right = upstream + rows[:, None] * d, h + labels[:, None] * d
    slabs = (d - 1) // COLUMNS + 1
    count, part, parts = batch.to(tl.int64) * slabs, tl.program_id(1), tl.num_programs(1)
    first, end = (count * part // parts).to(tl.int32), (count * (part + 1) // parts).to(tl.int32)
    total = tl.full((TALL,), 0, tl.float32)
    for start in range(first, end, _RUN):
        run = tl.full((TALL, COLUMNS), 0, tl.float32)
        for slab in range(start, tl.minimum(start + _RUN, end)):
            columns = slab % slabs * COLUMNS + tl.arange(0, COLUMNS)[None, :]
            at, mask = (
                (slab // slabs).to(tl.int64) * n * d + columns,
                valid[:, None] & (columns < d),
            )
            slopes = tl.load(left + at, mask, 0.0).to(tl.float32)
            run += slopes * tl.load(right + at, mask, 0.0).to(tl.float32)
        total += tl.sum(run, 1)
    targets = gradient + part.to(tl.int64) * edge_count + edges
    tl.store(targets, tl.where(valid, total, float("nan")), mask=edges < edge_count)
