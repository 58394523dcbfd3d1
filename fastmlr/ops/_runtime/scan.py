"""What the streaming selections of topk_prior and the search share: packed rows and key buffers."""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from fastmlr.kernels import products, selection
from fastmlr.ops._runtime.triton import blocks, card, launch

STAGES = 4  # of the products' loads; they fit the 99 KB of the smallest cards
_SPLIT_BYTES = 2**26
_MOST_SPLITS = 64  # of whole buffers, which one program merges
_SLOTS_A_TILE = 8  # cutting back a buffer costs about one tile's product for this many slots


class Packed(NamedTuple):
    """As `products.pack_rows` describes them."""

    rows: Tensor
    planes: Tensor
    factors: Tensor
    scales: Tensor
    norms: Tensor | None


class Scan(NamedTuple):
    grid: tuple[int, int]
    buffers: Tensor  # [rows, splits · capacity]
    span: int  # tiles in a split
    capacity: int


def row_grid(rows: int) -> tuple[int]:
    return (blocks(rows, selection.ROWS),)


def empty_packed(rows: Tensor, centred: bool) -> Packed:
    n, d = rows.shape
    depth = blocks(d, products.DEPTH) * products.DEPTH.value
    return Packed(
        rows,
        rows.new_empty((n, 2, depth), dtype=torch.float16),
        rows.new_empty(n),
        rows.new_empty(n, dtype=torch.float64),
        rows.new_empty(n) if centred else None,
    )


def pack(rows: Tensor, centre: Tensor | None, cosine: bool, dot: bool = False) -> Packed:
    """`dot` is for the queries of a search by score."""
    packed = empty_packed(rows, centre is not None)
    n, d = rows.shape
    metric = products.DOT.value if dot else products.COSINE.value if cosine else 0
    depth = packed.planes.shape[2]
    launch(products.pack_rows, row_grid(n), rows, centre, *packed[1:], n, d, depth, metric)
    return packed


def buffer_capacity(n: int, k: int, width: int) -> int:
    """Room for twice k and for one more tile of `width` columns, or else for all n columns."""
    return min(blocks(2 * k + 32, 32) * 32 + width, blocks(n, width) * width)


def plan_scan(rows: Tensor, n: int, k: int, few: bool = False) -> Scan:
    """Splits the n columns among programs where the rows alone would leave the card idle.

    With `few`, the tiles are those of `products.product_in_place`, and a split leaves only k keys.
    """
    count, width = len(rows), products.WIDTH.value
    height = products.FEW_HEIGHT if few else products.HEIGHT
    row_blocks, tiles = blocks(count, height), blocks(n, width)
    capacity = buffer_capacity(n, k, width)
    resident = card(rows.device).multiprocessors  # a program takes most of one's registers
    most = min(
        n // (2 * capacity),  # a shorter split would discard next to nothing
        _SPLIT_BYTES // (8 * count * capacity),
        resident if few else _MOST_SPLITS,
    )
    span = _best_span(row_blocks, tiles, capacity // _SLOTS_A_TILE, resident, max(most, 1))
    splits = blocks(tiles, span)
    buffers = rows.new_empty((count, splits * capacity), dtype=torch.int64)
    return Scan((row_blocks, splits), buffers, span, capacity)


@lru_cache(maxsize=256)
def _best_span(row_blocks: int, tiles: int, overhead: int, resident: int, most: int) -> int:
    """Programs run in waves of `resident`, and each costs `overhead` tiles more than its span."""
    return min(
        (blocks(tiles, splits) for splits in range(1, most + 1)),
        key=lambda span: blocks(row_blocks * blocks(tiles, span), resident) * (span + overhead),
    )
