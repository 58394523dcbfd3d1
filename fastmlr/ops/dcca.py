from typing import Any

import torch
from torch import Tensor

from fastmlr import reference
from fastmlr._core import checks
from fastmlr.backends import outputs
from fastmlr.backends.routing import Backend
from fastmlr.ops import registry


def dcca_penalty(p: Tensor, e: Tensor, *, alpha: float = 0.5, backend: Backend = "auto") -> Tensor:
    """The deep CCA penalty ‖P − E‖² + α (‖PᵀP − I‖² + ‖EᵀE − I‖²), in Frobenius norms.

    `p` and `e` are [n, m] for a scalar, or [batch, n, m] for one value each.
    """
    checks.tensor("p", p, (2, 3), "[n, m] or [batch, n, m]")
    checks.tensor("e", e, (2, 3), "[n, m] or [batch, n, m]")
    checks.shape("e", e, p.shape, "like p")
    checks.same_device("e", e, "p", p)
    alpha = checks.number("alpha", alpha, low=0)
    name, widest = ("e", e) if e.dtype == torch.float64 else ("p", p)
    chosen = registry.route(backend, "cuda", name, widest)
    if chosen == "reference":
        return reference.dcca_penalty(p, e, alpha=alpha)
    with_p, with_e = registry.needs_gradient(p), registry.needs_gradient(e)
    value: Tensor = _dcca(chosen, p, e, alpha, with_p, with_e)[0]
    return value


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*output[1:])


def _backward(ctx: Any, upstream: Tensor, *_: None) -> tuple[Tensor | None, ...]:
    p_gradient, e_gradient = (
        registry.scale(gradient, upstream) if needed else None
        for gradient, needed in zip(ctx.saved_tensors, ctx.needs_input_grad[1:3], strict=True)
    )
    return None, p_gradient, e_gradient, None, None, None


_dcca = registry.Kernel(
    "dcca",
    "Tensor p, Tensor e, float alpha, bool with_p, bool with_e) -> (Tensor, Tensor, Tensor)",
    lambda p, e, alpha, with_p, with_e: outputs.dcca(p, with_p, with_e),
)
_dcca.differentiate(_save, _backward)
