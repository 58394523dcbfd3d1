from typing import Any

import torch
from torch import Tensor

from fastmlr._core import checks
from fastmlr._graph import LabelGraph, Structure
from fastmlr._graph.matrices import check_matrix, sparse_entries
from fastmlr.ops._runtime import outputs, routing
from fastmlr.ops._runtime.registration import Operator
from fastmlr.ops._runtime.routing import Backend
from fastmlr.ops.cooccurrence_prior import reference


def cooccurrence_prior(
    Y: Any, k: int, *, s: float = 0.2, tau: float | None = None, backend: Backend = "auto"
) -> LabelGraph:
    """A graph from each label to itself and the k − 1 labels that most often occur with it.

    It is `topk_prior` of the similarity a_ij = (rows with both i and j) / (rows with i), but stores
    nothing of size labels². Slots that no co-occurring label fills have the weight 0.

    Args:
        Y: [rows, labels] of 0 and 1: a SciPy, NumPy or torch matrix, sparse or dense.
        k: The slots of a row, from 1 to the number of labels.
        s: The weight that a label's neighbours share, in [0, 1). The label keeps 1 − s.
        tau: If given, each row becomes its softmax at this temperature.
        backend: "auto", "cpu" or "reference". The kernel counts on the CPU wherever Y is.

    Returns:
        A float32 graph on the device of Y, with indices and values [labels, k].

    Example:
        >>> import numpy as np
        >>> import fastmlr
        >>> Y = np.array([[1, 1, 0], [1, 1, 0], [1, 1, 1], [0, 0, 1]])
        >>> graph = fastmlr.cooccurrence_prior(Y, k=3, s=0.5)
        >>> graph.indices[0].tolist(), graph.values[0].tolist()
        ([0, 1, 2], [0.5, 0.375, 0.125])
    """
    checks.choice("backend", backend, ("auto", "cpu", "reference"))
    if isinstance(Y, Tensor):
        check_matrix("Y", Y, "[rows, labels]")
    else:
        Y = sparse_entries("Y", Y, "[rows, labels]")
    k = checks.integer("k", k, 1, Y.shape[1])
    s = checks.number("s", s, low=0, below=1)
    tau = None if tau is None else checks.positive("tau", tau)
    if backend == "reference":
        return reference.cooccurrence_prior(Y, k, s=s, tau=tau)
    values, indices = _cooccurrence_prior(Y.detach(), k, s, tau)
    return LabelGraph._trusted(Structure(indices), values)


@Operator
def _cooccurrence_prior(Y: Tensor, k: int, s: float, tau: float | None) -> tuple[Tensor, Tensor]:
    """The values and the indices."""
    return routing.launchers(__name__, "cpu").cooccurrence_prior(Y, k, s, tau)


@_cooccurrence_prior.register_fake
def _(Y: Tensor, k: int, *_: Any) -> Any:
    return outputs.selection(torch.empty(Y.shape[1], device=Y.device), k)
