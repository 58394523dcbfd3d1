import torch
from torch import Tensor

from fastmlr.kernels import search_tiles as kernels
from fastmlr.kernels.nearest import finish_search
from fastmlr.kernels.products import SIDE
from fastmlr.ops._runtime import gpu_selection, gpu_settings, outputs, routing
from fastmlr.ops._runtime.triton import blocks, floats, launch
from fastmlr.ops.nearest.searching import METRIC_NUMBERS

_DOT = METRIC_NUMBERS["dot"]


def _route(queries: Tensor, rows: Tensor) -> str:
    if (forced := routing.forced_route()) in ("in place", "packed", "vendor"):
        return str(forced)
    figures = gpu_settings.crossovers("nearest", "triton", rows.device)
    if len(queries) <= figures["most queries, to read rows in place"]:
        return "in place"
    return (
        "packed" if len(queries) * rows.numel() <= figures[gpu_settings.OWN_PRODUCT] else "vendor"
    )


def search(
    queries: Tensor, rows: Tensor, packed: list[Tensor], bias: Tensor | None,
    exclude: Tensor | None, k: int, metric: str,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    queries, rows, route = queries.contiguous(), rows.contiguous(), _route(queries, rows)
    (n, d), number, biased = rows.shape, METRIC_NUMBERS[metric], int(bias is not None)
    if route == "packed" and not packed:
        packed = pack_rows(rows, metric)
    centre = packed[0] if packed else _centre(rows, metric)
    if route == "packed":
        codes = gpu_selection.Packed(*packed[1:])
        asked = _pack(queries, centre, number, centred=_is_centred(rows))
    elif route == "vendor":
        wide_rows, row_norms = gpu_selection.widen(rows, centre, number)
        wide, norms = gpu_selection.widen(queries, centre, number)

    values, indices = outputs.selection(queries, k)
    table = gpu_selection.plan_table(queries, n, k, route == "vendor")
    # The kernels read neither of these unless told to, so any tensor of their type can stand in.
    bias = values.new_empty(0) if bias is None else floats(bias)
    lists, p = (indices, 0) if exclude is None else (exclude.contiguous(), exclude.shape[1])
    layout = table.padded, table.pitch, number, biased
    height, warps = gpu_selection.plan_selection(len(table.keys), rows.device)
    side = SIDE.value if route == "packed" else kernels.FEW.value  # a tile's queries
    for part in table.parts:
        own, count = queries[part], part.stop - part.start
        (tiles,) = grid = gpu_selection.tile_grid(count, n, side)
        crowded = rows.new_empty(tiles, dtype=torch.int32)
        shared = bias, crowded, table.workspace, count, n, *layout
        if route == "packed":
            launch(
                kernels.packed_tiles, grid, *(x[part] for x in asked), *codes, *shared,
                codes.planes.shape[2], asked.planes.shape[1], codes.planes.shape[1],
                stages=gpu_selection.STAGES,
            )  # fmt: skip
        elif route == "in place":
            launch(kernels.in_place_tiles, grid, own, rows, centre, d, *shared, stages=2)
        else:
            launch(
                kernels.vendor_tiles, grid, wide[part] @ wide_rows.T, norms[part], row_norms,
                bias, table.workspace, count, n, *layout,
            )  # fmt: skip
        if route != "vendor" and metric != "dot":
            pieces = blocks(side, kernels.FINE_SIDE) * blocks(SIDE.value, kernels.FINE_SIDE)
            launch(
                kernels.refine_tiles, (tiles, pieces), own, rows, centre, crowded, table.workspace,
                count, n, d, table.padded, table.pitch, number, side,
            )  # fmt: skip
        launch(
            finish_search, (blocks(count, height),), table.workspace, table.keys, own, rows, bias,
            lists[part], values[part], indices[part], count, n, d, k, p, table.most, *layout,
            height, warps=warps,
        )  # fmt: skip
    return values, indices


def pack_rows(rows: Tensor, metric: str) -> list[Tensor]:
    """The centre, then a `gpu_selection.Packed`. Rows that are scored are centred too."""
    centre, number = _centre(rows, metric), METRIC_NUMBERS[metric]
    return [centre, *_pack(rows, centre, 0 if number == _DOT else number, _is_centred(rows))]


def empty_packed(rows: Tensor, metric: str) -> list[Tensor]:
    centre = rows.new_empty(rows.shape[1], dtype=torch.float64)
    return [centre, *gpu_selection.empty_packed(rows, 2 if _is_centred(rows) else 1)]


def _is_centred(rows: Tensor) -> bool:
    """Rows of a half type fit one plane only as they are."""
    return rows.dtype == torch.float32


def _pack(x: Tensor, centre: Tensor, metric: int, centred: bool) -> gpu_selection.Packed:
    planes = 2 if centred or x.dtype == torch.float32 else 1
    return gpu_selection.pack(x, centre if centred else None, metric, planes)


def _centre(rows: Tensor, metric: str) -> Tensor:
    centre = rows.new_empty(rows.shape[1], dtype=torch.float64)
    launch(kernels.find_centre, (1,), rows, centre, *rows.shape, METRIC_NUMBERS[metric])
    return centre
