from torch import Tensor

from fastmlr._graph import LabelGraph
from fastmlr.ops.propagate.reference import propagate


def sasc(graph: LabelGraph, probabilities: Tensor) -> Tensor:
    """p·Aᵀ in plain PyTorch.

    Args:
        graph, probabilities: As for `fastmlr.sasc`.

    Returns:
        [batch, n], in the dtype of `probabilities`.

    Example:
        >>> import torch
        >>> from fastmlr import LabelGraph, reference
        >>> graph = LabelGraph.from_matrix(torch.tensor([[0.5, 0.5], [0, 1]]))
        >>> reference.sasc(graph, torch.tensor([[0.25, 0.75]])).tolist()
        [[0.5, 0.75]]
    """
    return propagate(graph, probabilities.T).T.contiguous()
