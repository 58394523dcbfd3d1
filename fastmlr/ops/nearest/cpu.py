import torch
from torch import Tensor

from fastmlr.ops._runtime import routing
from fastmlr.ops._runtime.cpu import module
from fastmlr.ops._runtime.crossovers import CROSSOVERS
from fastmlr.ops.nearest.searching import METRIC_NUMBERS

# What rules rows out before the rest are measured, in the order of the kernel's `Screen`.
ROUTES = ("direct", "float32", "int8")
_CROSSOVERS = CROSSOVERS["nearest", "cpu"]


def search(
    queries: Tensor, rows: Tensor, packed: list[Tensor], bias: Tensor | None,
    exclude: Tensor | None, k: int, metric: str,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    route = routing.forced_route()
    if route not in ROUTES:
        route = _fastest_route(queries.shape[0], *rows.shape, k, bool(packed))
    return module.search(
        queries, rows, packed[0] if packed else None, bias, exclude, k,
        METRIC_NUMBERS[metric], ROUTES.index(route),
    )  # fmt: skip


def _fastest_route(count: int, n: int, d: int, k: int, packed: bool) -> str:
    if n < k * _CROSSOVERS["rows for each result, to screen"]:
        return "direct"
    if (
        n >= k * _CROSSOVERS["rows for each result, for int8"]
        and d >= _CROSSOVERS["width, for int8"]
        and (packed or count >= _CROSSOVERS["queries, for int8 without a Codebook"])
        and module.byte_product() != "portable"
    ):
        return "int8"
    return "float32"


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
