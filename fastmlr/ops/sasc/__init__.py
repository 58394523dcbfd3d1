from torch import Tensor

from fastmlr._core import checks
from fastmlr._graph import LabelGraph
from fastmlr.ops._runtime import routing
from fastmlr.ops._runtime.routing import Backend
from fastmlr.ops.propagate import check_labels, run
from fastmlr.ops.sasc import reference


def sasc(graph: LabelGraph, probabilities: Tensor, *, backend: Backend = "auto") -> Tensor:
    """SCPNet's structure-aware semantic calibration p·Aᵀ, for `probabilities` [batch, n].

    Each label's score becomes the weighted sum of its neighbours' scores.
    """
    checks.tensor("probabilities", probabilities, (2,), "[batch, n]")
    check_labels(graph, "probabilities", probabilities, axis=-1)
    chosen = routing.choose_differentiable(backend, "triton", "probabilities", probabilities)
    if chosen == "reference":
        return reference.sasc(graph, probabilities)
    return run(chosen, graph, probabilities, None, None, labels_last=True)
