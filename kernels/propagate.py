"""Sparse propagation over a label graph, and its two gradients. No atomics.

A program owns ROWS output rows of one slab of COLUMNS columns, and has SLOTS source rows in flight
for each. A slab is one cache line of float32 and one word of signs wide, and neighbouring programs
share it, so it stays in cache while all the edges read it.

The prior's gradient uses the transposed gather too: `scales` makes its sources unit vectors.
"""

import triton
import triton.language as tl

# Triton 3.6 spreads a tile's slots over the warps, so that each thread keeps track of every row.
ROWS = tl.constexpr(16)
COLUMNS = tl.constexpr(32)
SLOTS = tl.constexpr(8)
WARPS = 4
_RUN = tl.constexpr(256)  # slabs that are summed apart: a sum's error grows with its length


@triton.jit
def _own_tile(count: tl.tensor, d: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's problem, slab (counted over the batch), rows of `count`, and columns."""
    program = tl.program_id(0).to(tl.int64)
    blocks, slabs = (count - 1) // ROWS + 1, (d - 1) // COLUMNS + 1
    slab = program // blocks
    rows = program % blocks * ROWS + tl.arange(0, ROWS)
    return slab // slabs, slab, rows, slab % slabs * COLUMNS + tl.arange(0, COLUMNS)


@triton.jit
def _through_activation(upstream: tl.tensor, words: tl.tensor, slope: tl.tensor) -> tl.tensor:
    """The leaky ReLU's chain rule, for `upstream` [..., COLUMNS] and sign `words` [...]."""
    positive = (tl.expand_dims(words, -1) >> tl.arange(0, COLUMNS)) & 1
    return tl.where(positive != 0, upstream, upstream * slope)


@triton.jit
def _gather(
    features: tl.tensor, sources: tl.tensor, live: tl.tensor, columns: tl.tensor, d: tl.tensor
) -> tl.tensor:
    """[SLOTS, ROWS, COLUMNS]: the rows `sources` of `features`, and 0 where they are not live."""
    mask = live[:, :, None] & (columns < d)[None, None, :]
    return tl.load(features + sources[:, :, None] * d + columns[None, None, :], mask, 0.0)


@triton.jit
def _neighbours(
    indices: tl.tensor, rows: tl.tensor, start: tl.tensor, n: tl.tensor, k: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """[SLOTS, ROWS] edges, their sources, which edges exist, and which sources do.

    Indices can be overwritten after they were checked, and raising would take a wait for the
    device. An edge to no label reads nothing, and counts as NaN.
    """
    slots = start + tl.arange(0, SLOTS)[:, None]
    edges, present = rows[None, :] * k + slots, (rows < n)[None, :] & (slots < k)
    sources = tl.load(indices + edges, mask=present, other=-1)
    return edges, sources, present, (sources >= 0) & (sources < n)


@triton.jit
def _add_outgoing(
    total: tl.tensor, indices: tl.tensor, values: tl.tensor, features: tl.tensor,
    scales: tl.tensor | None, rows: tl.tensor, columns: tl.tensor,
    n: tl.tensor, k: tl.tensor, d: tl.tensor,
) -> tl.tensor:  # fmt: skip
    for start in range(0, k, SLOTS):
        edges, sources, present, valid = _neighbours(indices, rows, start, n, k)
        weights = tl.load(values + edges, mask=present, other=0.0).to(tl.float32).to(total.dtype)
        weights = tl.where(present & ~valid, float("nan"), weights)
        if scales is not None:
            weights *= tl.load(scales + sources, mask=valid, other=0.0)
        x = _gather(features, sources, valid, columns, d)
        total += weights[:, :, None] * x.to(total.dtype)
    return total


@triton.jit
def _add_incoming(
    total: tl.tensor, edges: tl.tensor, values: tl.tensor, features: tl.tensor,
    scales: tl.tensor | None, signs: tl.tensor | None, slope: tl.tensor,
    begins: tl.tensor, lengths: tl.tensor, gap_begins: tl.tensor, gaps: tl.tensor,
    columns: tl.tensor, k: tl.tensor, d: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Adds each row's `lengths` edges from `begins` on, stepping over `gaps` at `gap_begins`."""
    for start in range(0, tl.max(lengths), SLOTS):
        steps = start + tl.arange(0, SLOTS)[:, None]
        live, places = steps < lengths[None, :], begins[None, :] + steps
        places += tl.where(places >= gap_begins[None, :], gaps[None, :], 0)
        edge = tl.load(edges + places, mask=live, other=0)
        sources = edge // k
        weights = tl.load(values + edge, mask=live, other=0.0).to(tl.float32).to(total.dtype)
        if scales is not None:
            weights *= tl.load(scales + sources, mask=live, other=0.0)
        x = _gather(features, sources, live, columns, d).to(total.dtype)
        if signs is not None:
            x = _through_activation(x, tl.load(signs + sources, mask=live, other=0), slope)
        total += weights[:, :, None] * x
    return total


@triton.jit
def _load_tile(
    source: tl.tensor, rows: tl.tensor, columns: tl.tensor, n: tl.tensor, d: tl.tensor
) -> tl.tensor:
    mask = (rows < n)[:, None] & (columns < d)[None, :]
    return tl.load(source + rows[:, None] * d + columns[None, :], mask, 0.0).to(tl.float32)


@triton.jit
def _store_tile(
    out: tl.tensor, tile: tl.tensor, rows: tl.tensor, columns: tl.tensor, n: tl.tensor,
    d: tl.tensor, LABELS_LAST: tl.constexpr,
) -> None:  # fmt: skip
    if LABELS_LAST:
        targets = out + rows[:, None] + columns[None, :] * n
    else:
        targets = out + rows[:, None] * d + columns[None, :]
    mask = (rows < n)[:, None] & (columns < d)[None, :]
    tl.store(targets, tile.to(out.dtype.element_ty), mask=mask)


@triton.jit(do_not_specialize=["n", "k"])
def gather_forward(
    indices: tl.tensor, values: tl.tensor,  # [n, k]
    h: tl.tensor, residual: tl.tensor | None, out: tl.tensor,  # [batch, n, d]
    signs: tl.tensor | None,  # [batch, slabs, n]
    n: tl.tensor, k: tl.tensor, d: tl.tensor, slope: tl.tensor, LABELS_LAST: tl.constexpr,
) -> None:  # fmt: skip
    """ρ(A·H) + R. With LABELS_LAST, `out` is [d, n]."""
    problem, slab, rows, columns = _own_tile(n, d)
    base = problem * n * d
    total = tl.full((SLOTS, ROWS, COLUMNS), 0, tl.float32)
    tile = tl.sum(_add_outgoing(total, indices, values, h + base, None, rows, columns, n, k, d), 0)
    if signs is not None:
        bits = (tile > 0).to(tl.int32) << tl.arange(0, COLUMNS)[None, :]
        tl.store(signs + slab * n + rows, tl.sum(bits, 1), mask=rows < n)
        tile = tl.where(tile > 0, tile, tile * slope)
    if residual is not None:
        tile += _load_tile(residual + base, rows, columns, n, d)
    _store_tile(out + base, tile, rows, columns, n, d, LABELS_LAST)


@triton.jit(do_not_specialize=["n", "k", "piece", "pieces"])
def sum_pieces(
    edges: tl.tensor, values: tl.tensor, features: tl.tensor,
    scales: tl.tensor | None, signs: tl.tensor | None,
    piece_sums: tl.tensor,  # [batch, pieces, d]
    n: tl.tensor, k: tl.tensor, d: tl.tensor, piece: tl.tensor, pieces: tl.tensor, slope: tl.tensor,
) -> None:  # fmt: skip
    """Sums each run of `piece` edges that lies within one label's, so no hub holds up a program.

    One label's edges ascend. A few samples therefore rule out nearly all the other runs, and
    summing one of those by mistake does no harm: nothing reads it.
    """
    problem, slab, runs, columns = _own_tile(pieces, d)
    begins, live = runs * piece, runs < pieces
    stride = (piece - 1) // SLOTS
    samples = edges + begins[None, :] + tl.arange(0, SLOTS)[:, None] * stride
    ascending = tl.load(samples, live[None, :], 0) < tl.load(samples + stride, live[None, :], 0)
    wanted = tl.min(ascending.to(tl.int32), 0)
    if signs is not None:
        signs += slab * n
    if tl.max(wanted) > 0:
        total = _add_incoming(
            tl.full((SLOTS, ROWS, COLUMNS), 0, piece_sums.dtype.element_ty),
            edges, values, features + problem * n * d, scales, signs, slope,
            begins, wanted * piece, begins, begins * 0, columns, k, d,
        )  # fmt: skip
        out = piece_sums + problem * pieces * d
        _store_tile(out, tl.sum(total, 0), runs, columns, pieces, d, False)


@triton.jit(do_not_specialize=["n", "k", "piece", "pieces"])
def gather_transposed(
    offsets: tl.tensor, edges: tl.tensor,
    indices: tl.tensor | None,  # with these, (A + Aᵀ)·X
    values: tl.tensor, features: tl.tensor, scales: tl.tensor | None, signs: tl.tensor | None,
    piece_sums: tl.tensor, out: tl.tensor,
    n: tl.tensor, k: tl.tensor, d: tl.tensor, piece: tl.tensor, pieces: tl.tensor, slope: tl.tensor,
    LABELS_LAST: tl.constexpr,
) -> None:  # fmt: skip
    """Aᵀ·X, summed in the dtype of `piece_sums`. X is `features` after `scales` or `signs`."""
    problem, slab, rows, columns = _own_tile(n, d)
    begins = tl.load(offsets + rows, mask=rows < n, other=0)
    ends = tl.load(offsets + rows + 1, mask=rows < n, other=0)
    first_runs = (begins + piece - 1) // piece
    runs = tl.maximum(ends // piece - first_runs, 0)
    features += problem * n * d
    if signs is not None:
        signs += slab * n
    total = _add_incoming(
        tl.full((SLOTS, ROWS, COLUMNS), 0, piece_sums.dtype.element_ty),
        edges, values, features, scales, signs, slope,
        begins, ends - begins - runs * piece, first_runs * piece, runs * piece, columns, k, d,
    )  # fmt: skip
    sums = piece_sums + problem * pieces * d
    for start in range(0, tl.max(runs), SLOTS):
        steps = start + tl.arange(0, SLOTS)[:, None]
        total += _gather(sums, first_runs[None, :] + steps, steps < runs[None, :], columns, d)
    if indices is not None:
        total = _add_outgoing(total, indices, values, features, scales, rows, columns, n, k, d)
    _store_tile(out + problem * n * d, tl.sum(total, 0), rows, columns, n, d, LABELS_LAST)


@triton.jit(do_not_specialize=["batch", "n", "k"])
def edge_products(
    indices: tl.tensor,  # [n, k]
    gradient: tl.tensor,  # [parts, n, k]
    h: tl.tensor, upstream: tl.tensor,  # [batch, n, d]
    signs: tl.tensor | None,
    batch: tl.tensor, n: tl.tensor, k: tl.tensor, d: tl.tensor, slope: tl.tensor,
) -> None:  # fmt: skip
    """The gradient of A's values, in parts. A program owns SLOTS edges of ROWS rows of one part."""
    program, groups = tl.program_id(0).to(tl.int64), (k - 1) // SLOTS + 1
    rows = program // groups * ROWS + tl.arange(0, ROWS)
    edges, sources, present, valid = _neighbours(indices, rows, program % groups * SLOTS, n, k)
    slabs = (d - 1) // COLUMNS + 1
    count, part, parts = batch.to(tl.int64) * slabs, tl.program_id(1), tl.num_programs(1)
    end = count * (part + 1) // parts
    total = tl.full((SLOTS, ROWS), 0, tl.float32)
    for start in range(count * part // parts, end, _RUN):
        run = tl.full((SLOTS, ROWS, COLUMNS), 0, tl.float32)
        for slab in range(start, tl.minimum(start + _RUN, end)):
            base, columns = slab // slabs * n * d, slab % slabs * COLUMNS + tl.arange(0, COLUMNS)
            slopes = _load_tile(upstream + base, rows, columns, n, d)
            if signs is not None:
                words = tl.load(signs + slab * n + rows, mask=rows < n, other=0)
                slopes = _through_activation(slopes, words, slope)
            run += slopes[None] * _gather(h + base, sources, valid, columns, d).to(tl.float32)
        total += tl.sum(run, 2)
    tl.store(gradient + part * n * k + edges, tl.where(valid, total, float("nan")), mask=present)
