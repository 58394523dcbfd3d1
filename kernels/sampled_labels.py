"""Draws a sample of the labels, and gathers its logits.

fastmlr/ops/linear_loss/sampling.py defines the sample. The `others` are the labels that are not the
batch's own, and one's rank is its place among them.
"""

import triton
import triton.language as tl

BLOCK = tl.constexpr(256)  # labels at a time
SIDE = tl.constexpr(64)  # of a tile of logits


@triton.jit(do_not_specialize=["listed", "labels"])
def list_own_labels(
    own: tl.tensor, own_count: tl.tensor, ordered: tl.tensor, listed: int, labels: int
) -> None:
    """One program copies the sorted positives, less repeats and indices that are out of range."""
    count = tl.full((), 0, tl.int32)
    for first in range(0, listed, 4 * BLOCK):
        at = first + tl.arange(0, 4 * BLOCK)
        label = tl.load(ordered + at, at < listed, -1)
        previous = tl.load(ordered + at - 1, (at > 0) & (at < listed), -1)
        is_new = (label >= 0) & (label < labels) & (label != previous)
        tl.store(own + count + tl.cumsum(is_new.to(tl.int32)) - 1, label, is_new)
        count += tl.sum(is_new.to(tl.int32))
    tl.store(own_count, count)


@triton.jit
def _rank_in_run(draws: tl.tensor, run: tl.tensor, others: tl.tensor, runs: tl.tensor) -> tl.tensor:
    """The rank that a run draws, before all are turned by the offset."""
    start, end = run * others // runs, (run + 1) * others // runs
    return start + tl.load(draws + 1 + run) % (end - start)


@triton.jit
def _runs_below(draws: tl.tensor, rank: tl.tensor, others: tl.tensor, runs: tl.tensor) -> tl.tensor:
    """How many runs draw a lower rank than this one, which may be up to `others`."""
    run = tl.minimum(((rank + 1) * runs - 1) // others, runs - 1)
    return run + (_rank_in_run(draws, run, others, runs) < rank)


@triton.jit(do_not_specialize=["size", "labels"])
def draw_labels(
    sample: tl.tensor, weights: tl.tensor,  # [size]
    own: tl.tensor, own_count: tl.tensor, draws: tl.tensor, size: int, labels: int,
) -> None:  # fmt: skip
    """A lane takes an own label or a run, and finds its place by counting: nothing is sorted."""
    item = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    count = tl.load(own_count)
    others, runs = tl.maximum(labels - count, 1), tl.maximum(size - count, 1)
    turn = others - tl.load(draws) % others  # the rank that the offset turns into 0
    first_run = _runs_below(draws, turn, others, runs)

    is_own = item < count
    own_label = tl.load(own + item, is_own, 0)
    end = turn + tl.where(is_own, own_label - item, 0)  # the others below it, turned back
    wraps = end > others
    drawn_below = _runs_below(draws, end - wraps * others, others, runs) + wraps * runs - first_run

    run = tl.minimum(tl.maximum(item - count, 0), runs - 1)
    rank = (_rank_in_run(draws, run, others, runs) + others - turn) % others
    own_below, high = tl.zeros_like(item), tl.zeros_like(item) + count
    span = count
    while span > 0:  # own label i has own[i] − i others below it
        middle = (own_below + high) // 2
        searching = own_below < high
        is_below = tl.load(own + middle, searching, 0) - middle <= rank
        own_below = tl.where(searching & is_below, middle + 1, own_below)
        high = tl.where(searching & ~is_below, middle, high)
        span //= 2

    place = tl.where(is_own, item + drawn_below, (run + runs - first_run) % runs + own_below)
    tl.store(sample + place, tl.where(is_own, own_label, rank + own_below), item < size)
    weight = tl.where(is_own, 1.0, others.to(tl.float32) / runs.to(tl.float32))
    tl.store(weights + place, weight, item < size)


@triton.jit(do_not_specialize=["rows", "count"])
def sampled_logits(
    logits: tl.tensor, gathered: tl.tensor,  # [rows, count], and [count, d] of hidden's type
    hidden: tl.tensor, weight: tl.tensor, sample: tl.tensor,
    rows: int, count: int, d: int, hidden_row: int, hidden_column: tl.tensor,
    weight_row: int, weight_column: tl.tensor, PRECISION: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """hidden · weight[sample]ᵀ. The first row of tiles keeps the rows that it reads, for the
    backward product. A half type fits TF32 exactly, and float32 takes three such products.

    The columns' strides are no `int`s, which Triton would not compile apart for the value 1.
    """
    down = tl.cdiv(rows, SIDE)
    i = (tl.program_id(0) % down).to(tl.int64) * SIDE + tl.arange(0, SIDE)
    j = (tl.program_id(0) // down).to(tl.int64) * SIDE + tl.arange(0, SIDE)
    label = tl.load(sample + tl.minimum(j, count - 1))
    left = hidden + tl.minimum(i, rows - 1)[:, None] * hidden_row
    right = weight + label[:, None] * weight_row
    keeps = (j < count)[:, None] & (tl.program_id(0) % down == 0)
    total = tl.full((SIDE, SIDE), 0, tl.float32)
    for first in range(0, d, DEPTH):
        axes = (first + tl.arange(0, DEPTH)).to(tl.int64)[None, :]
        x = tl.load(left + axes * hidden_column, axes < d, 0).to(tl.float32)
        w = tl.load(right + axes * weight_column, axes < d, 0).to(gathered.dtype.element_ty)
        tl.store(gathered + j[:, None] * d + axes, w, keeps & (axes < d))
        total += tl.dot(x, tl.trans(w.to(tl.float32)), input_precision=PRECISION)
    inside = (i < rows)[:, None] & (j < count)[None, :]
    tl.store(logits + i[:, None] * count + j[None, :], total, inside)
