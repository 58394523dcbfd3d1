from torch import Tensor

from fastmlr._graph import LabelGraph
from fastmlr.ops.propagate.reference import propagate


def sasc(graph: LabelGraph, probabilities: Tensor) -> Tensor:
    """p·Aᵀ"""
    return propagate(graph, probabilities.T).T.contiguous()
