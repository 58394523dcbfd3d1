"""Each row's k lowest entries in a table of ranks, shared by topk_prior and the search.

A rank is an int32 that orders as the results must, with ties to the lower column. The kernel that
writes the table also keeps the lowest rank of each GROUP columns. The k best entries lie in the k
best groups, so the program that selects a row reads little else.

A row of the workspace holds, one after the other:

    ranks [padded] | minima [padded / GROUP] | chosen [most] | candidates

`padded` is n rounded up to whole groups, and `most` is a little more than k. An entry is seldom
read by the thread that wrote it, hence the barriers. Pointers into the workspace, counts and bounds
are columns [ROWS, 1], with an entry for each of a program's rows.
"""

import triton
import triton.language as tl

GROUP = tl.constexpr(32)
LONG, SHORT = tl.constexpr(512), tl.constexpr(128)  # entries of a list at a time
SORTED = tl.constexpr(64)  # keys that are placed at a time
_COMPARED = tl.constexpr(16)  # with this many others

OPEN = tl.constexpr(0x7FFFFFFF)  # the rank of an entry that is never chosen
FIRST = tl.constexpr(-0x7FFFFFFF)  # ahead of every other
_EMPTY = tl.constexpr(2**63 - 1)


@triton.jit
def own_rows(count: tl.tensor, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's rows as int64, held below `count`, and which of them exist."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    return tl.minimum(rows, count - 1), rows < count


@triton.jit
def store_ranks(
    starts: tl.tensor, live: tl.tensor, first: tl.tensor, ranks: tl.tensor,
    n: tl.tensor, padded: tl.tensor,
) -> None:  # fmt: skip
    """Writes a tile of ranks, and its minima, from column `first` of the rows at `starts`."""
    HEIGHT: tl.constexpr = ranks.shape[0]
    WIDTH: tl.constexpr = ranks.shape[1]
    columns = first + tl.arange(0, WIDTH)[None, :]
    ranks = tl.where(columns < n, ranks, OPEN)
    tl.store(starts + columns, ranks, mask=live & (columns < padded))
    groups = first // GROUP + tl.arange(0, WIDTH // GROUP)[None, :]
    minima = tl.min(tl.reshape(ranks, (HEIGHT, WIDTH // GROUP, GROUP)), 2)
    tl.store(starts + padded + groups, minima, mask=live & (groups < padded // GROUP))


@triton.jit
def mend_minima(row: tl.tensor, groups: tl.tensor, live: tl.tensor, padded: tl.tensor) -> None:
    """After some ranks of these groups were overwritten."""
    tl.debug_barrier()
    ranks = tl.load(
        (row + groups * GROUP)[:, :, None] + tl.arange(0, GROUP), live[:, :, None], OPEN
    )
    tl.store(row + padded + groups, tl.min(ranks, 2), mask=live)
    tl.debug_barrier()


@triton.jit
def _read(
    ranks: tl.tensor, listed: tl.tensor | None, places: tl.tensor, count: tl.tensor,
    RUN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The ranks and the columns at `places` of a list: all of `ranks`, or `listed` runs of them."""
    columns = places
    if listed is not None:
        columns = tl.load(listed + places // RUN, places < count, 0) * RUN + places % RUN
    return tl.load(ranks + columns, places < count, OPEN), columns


@triton.jit
def _threshold(
    ranks: tl.tensor, listed: tl.tensor | None, count: tl.tensor, k: tl.tensor, most: tl.tensor,
    high: tl.tensor, WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """A rank up to `high`, and how many entries of just that rank to keep, so that between k and
    `most` are kept in all.

    A bisection whose ends move to actual ranks, so that a gap between them takes only one round.
    """
    low, below, kept = tl.full(count.shape, FIRST, tl.int32), count * 0, count
    longest, unsettled = tl.max(count), kept > most
    while tl.max(unsettled.to(tl.int32)) > 0:
        middle = (low & high) + ((low ^ high) >> 1)  # cannot overflow
        tally = tl.full((count.shape[0], WIDTH), 0, tl.int32)
        under, over = tally + FIRST, tally + OPEN
        for start in range(0, longest, WIDTH):
            rank = _read(ranks, listed, start + tl.arange(0, WIDTH)[None, :], count, 1)[0]
            tally += (rank <= middle).to(tl.int32)
            under = tl.where(rank <= middle, tl.maximum(under, rank), under)
            over = tl.where(rank <= middle, over, tl.minimum(over, rank))
        found = tl.sum(tally, 1)[:, None]
        enough, short = unsettled & (found >= k), unsettled & (found < k)
        high, kept = (
            tl.where(enough, tl.max(under, 1)[:, None], high),
            tl.where(enough, found, kept),
        )
        low, below = tl.where(short, tl.min(over, 1)[:, None], low), tl.where(short, found, below)
        unsettled = (kept > most) & (low < high)
    return high, tl.where((kept > most) & (low == high), k - below, count)


@triton.jit
def keep(
    ranks: tl.tensor, listed: tl.tensor | None, count: tl.tensor, bound: tl.tensor,
    ties: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, RUN: tl.constexpr = 1,
) -> tl.tensor:  # fmt: skip
    """Lists in `out`, in their old order, the columns that rank below `bound` and the first `ties`
    that equal it. Returns how many those are.
    """
    kept = count * 0
    for start in range(0, tl.max(count), WIDTH):
        rank, columns = _read(ranks, listed, start + tl.arange(0, WIDTH)[None, :], count, RUN)
        # One scan counts both kinds: the lower in the low 16 bits, and the equal above them.
        marks = tl.where(rank < bound, 1, tl.where(rank == bound, 1 << 16, 0))
        sums, total = tl.cumsum(marks, 1), tl.sum(marks, 1)[:, None]
        taken = (rank < bound) | ((rank == bound) & (sums >> 16 <= ties))
        places = kept + (sums & 0xFFFF) + tl.minimum(sums >> 16, ties) - 1
        tl.store(out + places, columns, mask=taken)
        kept += (total & 0xFFFF) + tl.minimum(total >> 16, ties)
        ties -= tl.minimum(total >> 16, ties)
    tl.debug_barrier()
    return kept


@triton.jit
def lists_of(row: tl.tensor, padded: tl.tensor, most: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Where a row's chosen columns and its candidates lie."""
    chosen = row + padded + padded // GROUP
    return chosen, chosen + most


@triton.jit
def select(
    row: tl.tensor, live: tl.tensor, padded: tl.tensor, k: tl.tensor, most: tl.tensor
) -> tl.tensor:
    """Lists each row's k best columns, in ascending order. Returns k, or fewer if fewer remain."""
    minima, groups = row + padded, tl.where(live, padded // GROUP, 0)
    chosen, candidates = lists_of(row, padded, most)
    bound, ties = _threshold(minima, None, groups, k, most, groups * 0 + (OPEN - 1), LONG)
    count = GROUP * keep(minima, None, groups, bound, ties, chosen, LONG)
    count = keep(row, chosen, count, bound, count, candidates, LONG, GROUP)
    bound, ties = _threshold(row, candidates, count, k, k, bound, SHORT)
    return keep(row, candidates, count, bound, ties, chosen, SHORT)


@triton.jit
def placed(
    keys: tl.tensor, live: tl.tensor, start: tl.tensor, k: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """SORTED of k distinct int64 keys, their places in sorted order, and a mask.

    A key's place is the number of lower keys. Up to a few hundred keys, counting them takes about
    as many instructions as a sorting network, and it needs no power of two.
    """
    slots = start + tl.arange(0, SORTED)[None, :]
    key = tl.load(keys + slots, live & (slots < k), 0)
    lower = tl.full((_COMPARED, keys.shape[0], SORTED), 0, tl.int32)
    for first in range(0, k, _COMPARED):
        others = first + tl.arange(0, _COMPARED)[:, None, None]
        other = tl.load(keys[None] + others, live[None] & (others < k), _EMPTY)
        lower += (other < key[None]).to(tl.int32)
    return key, tl.sum(lower, 0), live & (slots < k)
