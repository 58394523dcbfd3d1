import torch
from torch import Tensor

from fastmlr._graph import LabelGraph, Structure
from fastmlr._graph.ragged import sum_into
from fastmlr.ops._runtime.reference_math import precise


def propagate(
    graph: LabelGraph,
    h: Tensor,
    *,
    negative_slope: float | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """ρ(A·H) + R in plain PyTorch. It holds d numbers for each edge.

    Args:
        graph, h, negative_slope, residual: As for `fastmlr.propagate`.

    Returns:
        A tensor with the shape and dtype of `h`.

    Example:
        >>> import torch
        >>> from fastmlr import LabelGraph, reference
        >>> graph = LabelGraph.from_matrix(torch.tensor([[0.5, 0.5], [0, 1]]))
        >>> reference.propagate(graph, torch.tensor([[2.0], [4]])).tolist()
        [[3.0], [4.0]]
    """
    structure, values = graph._listed()
    if isinstance(structure, Structure):
        neighbours = precise(h)[..., structure.indices, :]  # [..., n, k, d]
        out = torch.einsum("nk,...nkd->...nd", precise(values), neighbours)
    else:
        terms = precise(values)[:, None] * precise(h)[..., structure.edges.sources.long(), :]
        out = sum_into(structure.n, structure.rows.long(), terms.transpose(0, -2)).transpose(0, -2)
    if negative_slope is not None:
        out = torch.nn.functional.leaky_relu(out, negative_slope)
    if residual is not None:
        out = out + precise(residual)
    return out.to(h.dtype).contiguous()
