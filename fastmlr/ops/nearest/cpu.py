from torch import Tensor

from fastmlr.ops._runtime import outputs
from fastmlr.ops._runtime.cpu import floats, launch
from fastmlr.ops._runtime.native import address


def nearest(queries: Tensor, codebook: Tensor, k: int, cosine: bool) -> tuple[Tensor, Tensor]:
    queries, codebook = floats(queries), floats(codebook)
    results = outputs.selection(queries, k)
    launch(
        "nearest", len(queries), *codebook.shape, k, cosine,
        *map(address, (queries, codebook, *results)),
    )  # fmt: skip
    return results
