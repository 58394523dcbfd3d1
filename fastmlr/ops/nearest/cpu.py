from functools import lru_cache

import torch
from torch import Tensor

from fastmlr.ops._runtime import routing
from fastmlr.ops._runtime.cpu import module
from fastmlr.ops._runtime.crossovers import CROSSOVERS
from fastmlr.ops.nearest.searching import METRIC_NUMBERS

# Every row is measured, or a screen in floats or in bytes goes first: the kernel's `Screen`.
ROUTES = ("direct", "float32", "int8")
_CROSSOVERS = CROSSOVERS["nearest", "cpu"]


def search(
    queries: Tensor, rows: Tensor, packed: list[Tensor], bias: Tensor | None,
    exclude: Tensor | None, k: int, metric: str,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    route = routing.forced_route()
    if route not in ROUTES:
        route = _fastest_route(queries.shape, rows.shape[0], k, metric, bool(packed), True)
        if route == "int8" and module.byte_product() == "portable":
            route = _fastest_route(queries.shape, rows.shape[0], k, metric, bool(packed), False)
    return module.search(
        queries, rows, packed[0] if packed else None, bias, exclude, k,
        METRIC_NUMBERS[metric], ROUTES.index(route),
    )  # fmt: skip


@lru_cache(maxsize=256)
def _fastest_route(
    queries: torch.Size, n: int, k: int, metric: str, packed: bool, has_int8: bool
) -> str:
    count, d = queries
    few = count <= _CROSSOVERS["most queries, to go direct"]
    if metric == "dot":  # direct scores keep pace with a product, all the more for wide rows
        few = few or count * _CROSSOVERS["width for each query, to score directly"] <= d
    dense = n < k * _CROSSOVERS["rows for each result, to screen"]
    # Direct distances and scores are final, but a cosine is measured again on any route.
    if n < _CROSSOVERS["rows, to screen"] or (dense and metric != "cosine"):
        return "direct"
    wide = d >= _CROSSOVERS["width, for int8"]
    if has_int8 and packed and not dense and (wide or few):
        return "int8"
    repaid = (
        count >= _CROSSOVERS["queries, to round a tensor to int8"]
        and n >= k * _CROSSOVERS["rows for each result, to round a tensor to int8"]
    )
    return "direct" if few else "int8" if has_int8 and wide and repaid else "float32"


def pack_rows(rows: Tensor, metric: str) -> list[Tensor]:
    packed = empty_packed(rows, metric)
    module.pack_rows(rows, METRIC_NUMBERS[metric], packed[0])
    return packed


def empty_packed(rows: Tensor, metric: str) -> list[Tensor]:
    """The bytes of the kernel's `PackedLayout`, which checks this size."""
    n, d = rows.shape
    height, width = (n + 63) // 64 * 64, (d + 15) // 16 * 16
    facts = 20 if metric == "cosine" else 12  # bytes for each row
    return [rows.new_empty(4 * width + height * (width + facts), dtype=torch.uint8)]
