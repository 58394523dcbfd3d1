import torch
from torch import Tensor

from fastmlr._graph import LabelGraph
from fastmlr.ops._runtime.precise import precise


def propagate(
    graph: LabelGraph,
    h: Tensor,
    *,
    negative_slope: float | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """ρ(A·H) + R"""
    neighbours = precise(h)[..., graph.indices, :]  # [..., n, k, d]
    out = torch.einsum("nk,...nkd->...nd", precise(graph.values), neighbours)
    if negative_slope is not None:
        out = torch.nn.functional.leaky_relu(out, negative_slope)
    if residual is not None:
        out = out + precise(residual)
    return out.to(h.dtype).contiguous()
