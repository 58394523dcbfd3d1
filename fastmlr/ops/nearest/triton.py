import torch
from torch import Tensor

from fastmlr.kernels import selection
from fastmlr.kernels.nearest import find_centre, finish_search, scan_rows
from fastmlr.ops._runtime import outputs, routing, scan
from fastmlr.ops._runtime.crossovers import CROSSOVERS
from fastmlr.ops._runtime.triton import blocks, floats, launch
from fastmlr.ops.nearest.searching import METRIC_NUMBERS

_QUERIES_AT_ONCE = 2**16  # enough to fill any card; it bounds the key buffers
_CROSSOVERS = CROSSOVERS["nearest", "triton"]


def search(
    queries: Tensor, rows: Tensor, packed: list[Tensor], bias: Tensor | None,
    exclude: Tensor | None, k: int, metric: str,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    rows = floats(rows)
    n, d = rows.shape
    few = len(queries) <= _CROSSOVERS["most queries, to read rows in place"]
    few = {"in place": True, "packed": False}.get(routing.forced_route() or "", few)
    if not packed and (metric == "cosine" or not few):
        packed = pack_rows(rows, metric)
    # The kernels read neither the scales nor the bias unless told to, so any tensor can stand in.
    centre = packed[0] if packed else _centre(rows, metric)
    scales = packed[3] if packed else centre
    codes = (rows, None, None, scales, None) if few else (rows, *packed[1:])
    settings = METRIC_NUMBERS[metric], int(bias is not None)
    bias = rows if bias is None else floats(bias)

    values, indices = outputs.selection(queries, k)
    for first in range(0, len(queries), _QUERIES_AT_ONCE):
        part = slice(first, first + _QUERIES_AT_ONCE)
        asked = scan.pack(floats(queries[part]), centre, metric == "cosine", metric == "dot")
        count, _, depth = asked.planes.shape
        if exclude is None:
            lists = rows.new_empty((count, 0), dtype=torch.int32)
        else:
            lists = exclude[part].clamp(-1, n).int().contiguous().sort(dim=1).values
        plan = scan.plan_scan(asked.rows, n, k, few)
        splits = plan.grid[1]
        keys = plan.buffers.new_empty((count, splits * blocks(k, 16) * 16)) if few else plan.buffers
        launch(
            scan_rows, plan.grid, *asked, *codes, centre, bias, lists,
            plan.buffers, keys if few else None,
            count, n, d, depth, k, lists.shape[1], plan.span, plan.capacity, *settings,
            stages=scan.STAGES,
        )  # fmt: skip
        alone = count <= _CROSSOVERS["most queries, to merge one in each program"]
        height = 1 if alone and splits > 1 else selection.ROWS.value
        launch(
            finish_search, (blocks(count, height),), asked.rows, asked.scales, rows, scales, bias,
            keys, values[part], indices[part], count, d, k, keys.shape[1], *settings, height,
        )  # fmt: skip
    return values, indices


def pack_rows(rows: Tensor, metric: str) -> list[Tensor]:
    """The centre, and then all of a `scan.Packed` but its rows."""
    centre = _centre(rows, metric)
    return _listed(centre, scan.pack(rows, centre, metric == "cosine"))


def empty_packed(rows: Tensor, metric: str) -> list[Tensor]:
    centre = rows.new_empty(rows.shape[1], dtype=torch.float64)
    return _listed(centre, scan.empty_packed(rows, centred=True))


def _listed(centre: Tensor, packed: scan.Packed) -> list[Tensor]:
    assert packed.norms is not None
    return [centre, packed.planes, packed.factors, packed.scales, packed.norms]


def _centre(rows: Tensor, metric: str) -> Tensor:
    centre = rows.new_empty(rows.shape[1], dtype=torch.float64)
    launch(find_centre, (1,), rows, centre, *rows.shape, METRIC_NUMBERS[metric])
    return centre
