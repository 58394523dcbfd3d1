import torch
from torch import Tensor

from fastmlr.kernels.nearest import find_centre, finish_nearest, scan_distances
from fastmlr.ops._runtime import outputs
from fastmlr.ops._runtime.scan import STAGES, pack, plan_scan, row_grid
from fastmlr.ops._runtime.triton import floats, launch

_QUERIES_AT_ONCE = 2**16  # enough to fill any card; it bounds the key buffers


def nearest(queries: Tensor, codebook: Tensor, k: int, cosine: bool) -> tuple[Tensor, Tensor]:
    n, d = codebook.shape
    codebook = floats(codebook)
    centre = codebook.new_empty(d, dtype=torch.float64)
    launch(find_centre, (1,), codebook, centre, n, d, int(cosine))
    codes = pack(codebook, centre, cosine)
    distances, indices = outputs.selection(queries, k)
    for first in range(0, len(queries), _QUERIES_AT_ONCE):
        part = slice(first, first + _QUERIES_AT_ONCE)
        asked = pack(floats(queries[part]), centre, cosine)
        count, _, depth = asked.planes.shape
        scan = plan_scan(asked.rows, n, k)
        launch(
            scan_distances, scan.grid, *asked, *codes, scan.buffers,
            count, n, d, depth, k, scan.span, scan.capacity, stages=STAGES,
        )  # fmt: skip
        launch(
            finish_nearest, row_grid(count), asked.rows, asked.scales, codebook, codes.scales,
            scan.buffers, distances[part], indices[part],
            count, d, k, scan.buffers.shape[1], int(cosine),
        )  # fmt: skip
    return distances, indices
