"""Streaming selection of each row's k lowest costs, shared by topk_prior and the search.

A key is a cost's rank above a column's index, in one int64. Keys are distinct and order as the
results must: NaN first, then by cost, then by index. Each row appends the keys that beat its bound
to an unsorted buffer in global memory; a full buffer is cut back, which tightens the bound. So k is
an ordinary argument, and costs neither registers nor a recompilation.

`keys` is always a vector of pointers, one to each row's buffer. A key is seldom read by the thread
that wrote it, hence the barriers.
"""

import triton
import triton.language as tl

ROWS = tl.constexpr(16)  # of a program that ranks and writes results
SLOTS = tl.constexpr(64)  # of each such row at a time
_COMPARED = tl.constexpr(128)  # keys at a time, over all of a program's rows
_CUT_TILE = tl.constexpr(2048)

OPEN = tl.constexpr(0x7FFFFFFF)  # a bound that every cost beats
FIRST = tl.constexpr(-0x7FFFFFFF)  # a rank ahead of every cost
_NAN = tl.constexpr(-0x7FC00000)
EMPTY = tl.constexpr(2**63 - 1)


@triton.jit
def rank_of(costs: tl.tensor) -> tl.tensor:
    """An int32 that orders as the float32 does, with -0 equal to 0."""
    bits = costs.to(tl.int32, bitcast=True)
    return tl.where(costs != costs, _NAN, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits))


@triton.jit
def make_key(ranks: tl.tensor, columns: tl.tensor) -> tl.tensor:
    return (ranks.to(tl.int64) << 32) | columns.to(tl.int64)


@triton.jit
def read_key(key: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The cost, and the column as an int64."""
    ranks = (key >> 32).to(tl.int32)
    size = tl.abs(ranks).to(tl.float32, bitcast=True)
    return tl.where(ranks < 0, -size, size), key & 0x7FFFFFFF


@triton.jit
def append(keys: tl.tensor, counts: tl.tensor, new_keys: tl.tensor, taken: tl.tensor) -> tl.tensor:
    """Stores the `taken` of a tile of keys after each row's first `counts`; returns the counts."""
    if taken.numel > _CUT_TILE and taken.shape[0] >= 32:
        # With threads lined up along the rows, each holds the address and count of one row and not
        # of dozens. Triton's versions differ on that order for a matrix, but not for a vector.
        mask = tl.trans(taken)
        targets = (keys + counts)[None, :] + (tl.cumsum(mask.to(tl.int32), 0) - 1)
        tl.store(tl.ravel(targets), tl.ravel(tl.trans(new_keys)), mask=tl.ravel(mask))
    else:
        places = tl.cumsum(taken.to(tl.int32), 1) - 1
        tl.store((keys + counts)[:, None] + places, new_keys, mask=taken)
    return counts + tl.sum(taken.to(tl.int32), 1)


@triton.jit
def _threshold(keys: tl.tensor, counts: tl.tensor, k: tl.tensor, most: tl.tensor) -> tl.tensor:
    """A key that between k and `most` of a row's keys do not exceed, or all, if it has fewer.

    A bisection whose ends move to actual keys, so that neither the gap between two signs nor
    the one between tied costs takes more than a round.
    """
    WIDTH: tl.constexpr = _CUT_TILE // keys.shape[0]
    longest = tl.max(counts)
    low = tl.full(keys.shape, -EMPTY, tl.int64)
    high = tl.full(keys.shape, EMPTY - 1, tl.int64)
    kept, excess = counts, longest - most
    while excess > 0:
        middle = (low & high) + ((low ^ high) >> 1)  # cannot overflow
        tally = tl.full((keys.shape[0], WIDTH), 0, tl.int32)
        under = tl.full(tally.shape, -EMPTY, tl.int64)
        over = tl.full(tally.shape, EMPTY, tl.int64)
        for start in range(0, longest, WIDTH):
            slots = start + tl.arange(0, WIDTH)[None, :]
            key = tl.load(keys[:, None] + slots, mask=slots < counts[:, None], other=EMPTY)
            within = key <= middle[:, None]
            tally += within.to(tl.int32)
            under = tl.where(within & (key > under), key, under)
            over = tl.where(~within & (key < over), key, over)
        found, next_up = tl.sum(tally, 1), tl.min(over, 1)
        enough = found >= k
        kept = tl.where(enough | (next_up == EMPTY), found, kept)
        high = tl.where(enough, tl.max(under, 1), high)
        low = tl.where(enough, low, next_up)
        excess = tl.max(kept) - most
    return high


@triton.jit
def cut(
    keys: tl.tensor, counts: tl.tensor, k: tl.tensor, most: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Moves between k and `most` of each row's lowest keys to its front, in their old order.

    Returns the new counts, and a rank that no kept key exceeds.
    """
    WIDTH: tl.constexpr = _CUT_TILE // keys.shape[0]
    tl.debug_barrier()
    threshold = _threshold(keys, counts, k, most)
    kept = tl.full(keys.shape, 0, tl.int32)
    for start in range(0, tl.max(counts), WIDTH):
        slots = start + tl.arange(0, WIDTH)[None, :]
        key = tl.load(keys[:, None] + slots, mask=slots < counts[:, None], other=EMPTY)
        tl.debug_barrier()  # the stores land on slots that other threads are reading
        kept = append(keys, kept, key, key <= threshold[:, None])
    tl.debug_barrier()
    return kept, (threshold >> 32).to(tl.int32)


@triton.jit
def make_room(
    keys: tl.tensor, counts: tl.tensor, bounds: tl.tensor, k: tl.tensor, limit: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Leaves at most `limit` keys in each buffer, and returns the counts and the bounds.

    Columns come in ascending order, so a later one must be strictly below its row's bound.
    """
    if tl.max(counts) > limit:
        counts, bounds = cut(keys, counts, k, k + (limit - k) // 4)
    return counts, bounds


@triton.jit
def pad(keys: tl.tensor, counts: tl.tensor, live: tl.tensor, capacity: tl.tensor) -> None:
    """Marks the unused slots, so that a row's buffers can be read as one."""
    WIDTH: tl.constexpr = _CUT_TILE // keys.shape[0]
    for start in range(0, capacity, WIDTH):
        slots = start + tl.arange(0, WIDTH)[None, :]
        unused = live[:, None] & (slots >= counts[:, None]) & (slots < capacity)
        tl.store(keys[:, None] + slots, tl.full(unused.shape, EMPTY, tl.int64), mask=unused)


@triton.jit
def own_rows(n: tl.tensor, COUNT: tl.constexpr = ROWS) -> tuple[tl.tensor, tl.tensor]:
    """This program's rows as int64, and which of them exist."""
    rows = tl.program_id(0).to(tl.int64) * COUNT + tl.arange(0, COUNT)
    return rows, rows < n


@triton.jit
def placed(
    keys: tl.tensor, live: tl.tensor, start: tl.tensor, k: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """SLOTS of each row's k keys, their places in sorted order, and a mask.

    A key's place is the number of lower keys. Up to a few hundred keys, counting them takes about
    as many instructions as a sorting network, and it needs no power of two.
    """
    COMPARED: tl.constexpr = _COMPARED // keys.shape[0]
    slots = start + tl.arange(0, SLOTS)[None, :]
    present = live[:, None] & (slots < k)
    key = tl.load(keys[:, None] + slots, mask=present, other=0)
    lower = tl.full((COMPARED, keys.shape[0], SLOTS), 0, tl.int32)
    for first in range(0, k, COMPARED):
        others = first + tl.arange(0, COMPARED)[:, None, None]
        mask = live[None, :, None] & (others < k)
        lower += (tl.load(keys[None, :, None] + others, mask, EMPTY) < key[None]).to(tl.int32)
    return key, tl.sum(lower, 0), present


@triton.jit
def ranked(
    keys: tl.tensor, live: tl.tensor, start: tl.tensor, k: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """`placed`, with the keys read as costs and columns."""
    key, places, present = placed(keys, live, start, k)
    costs, columns = read_key(key)
    return costs, columns, places, present
