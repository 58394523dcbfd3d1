from collections.abc import Sequence

import torch
from scipy import sparse
from torch import Tensor

from fastmlr._core import checks
from fastmlr.labels import Known
from fastmlr.ops._runtime import routing
from fastmlr.ops._runtime.routing import Backend
from fastmlr.ops.linear_svm.solution import Effort, Solution


def linear_svm(
    x: Tensor | sparse.csr_array,
    positives: sparse.csr_array,
    costs: Tensor,
    *,
    known: Known | None = None,
    ends: Sequence[int] | None = None,
    intercept: float = 1.0,
    effort: Effort = Effort((50, 50), 6, 1e-5, 0),  # noqa: B008
    backend: Backend = "auto",
) -> Solution:
    """A linear SVM with the squared hinge for each label: DCSPE's linear model.

    With the margin f = w·x + b·intercept − 1, each minimises (‖w‖² + b²) / 2 + Σ C·max(0, 1 ∓ f)²
    over the rows in which its label is known.

    Args:
        x: [rows, features], on the CPU. The default effort suits rows of about unit length.
        positives: [rows, labels], non-zero at each.
        costs: C, [rows].
        known: By default, every entry is.
        ends: A stage is solved on the first ends[0] rows, the next carries on to the first ends[1],
            and so on. By default there is one stage, on all rows.
        intercept: The value of the constant feature that carries the bias.
        effort: When to stop, and which weights to keep.
        backend: "auto", "cpu" or "reference".

    Returns:
        The biases and the weights of each stage.
    """
    rows = x.shape[0]
    if positives.shape[0] != rows:
        raise ValueError(f"positives must have x's {rows} rows, got {positives.shape[0]}")
    checks.shape("costs", costs, (rows,), "to match x")
    ends = [checks.integer("ends", end, 0, rows) for end in ends or [rows]]
    if ends != sorted(ends):
        raise ValueError(f"ends must rise, got {ends}")
    known = Known.everything(positives.shape) if known is None else known
    if known.shape != positives.shape:
        raise ValueError(f"known must have positives' shape {positives.shape}, got {known.shape}")
    positives = known.keep(sparse.csr_array(positives != 0))
    x = x.detach() if isinstance(x, Tensor) else x.tocsr()
    values = torch.from_numpy(x.data) if sparse.issparse(x) else x
    if not values.is_floating_point():
        raise TypeError(f"x must be floating-point, got {values.dtype}")
    if values.numel() and not all(end.isfinite() for end in values.aminmax()):
        raise ValueError("x must be finite, got NaN or an infinity")
    if len(wrong := costs[~((costs >= 0) & costs.isfinite())]):
        raise ValueError(f"costs must be finite and at least 0, got {float(wrong[0])}")
    launchers = routing.launchers(__name__, routing.choose(backend, None, "x", values))
    solution: Solution = launchers.linear_svm(x, positives, costs, known, ends, intercept, effort)
    return solution
