from typing import Any

import torch
from torch import Tensor

from fastmlr import reference
from fastmlr._core import checks
from fastmlr.backends import outputs
from fastmlr.backends.routing import Backend
from fastmlr.ops import registry


def smacof_stress(
    z: Tensor, dissimilarity: Tensor, weights: Tensor | None = None, *, backend: Backend = "auto"
) -> Tensor:
    """The stress Σ_{i≠j} w_ij (‖z_i − z_j‖ − δ_ij)², over ordered pairs.

    `z` is [n, m] for a scalar, or [batch, n, m] for one value each. `dissimilarity` and `weights`
    are [n, n] or [batch, n, n], and need not be symmetric. Only the reference has their gradients,
    so `auto` takes it when they need one.
    """
    checks.tensor("z", z, (2, 3), "[n, m] or [batch, n, m]")
    _check_pairs("dissimilarity", dissimilarity, z)
    if weights is not None:
        _check_pairs("weights", weights, z)
    chosen = registry.route(backend, "cuda", "z", z)
    if chosen == "reference" or (
        backend == "auto"
        and (registry.needs_gradient(dissimilarity) or registry.needs_gradient(weights))
    ):
        return reference.smacof_stress(z, dissimilarity, weights)
    value: Tensor = _stress(chosen, z, dissimilarity, weights, registry.needs_gradient(z))[0]
    return value


def stress_and_gradient(
    z: Tensor, dissimilarity: Tensor, weights: Tensor | None, chosen: str
) -> tuple[Tensor, Tensor]:
    """For a loop that has checked its arguments and chosen its back end, and needs no autograd."""
    if chosen != "reference":
        value, gradient = _stress(chosen, z, dissimilarity, weights, True)
        return value, gradient
    z = z.detach().requires_grad_()
    with torch.enable_grad():
        value = reference.smacof_stress(z, dissimilarity, weights)
    return value.detach(), torch.autograd.grad(value, z)[0]


def _check_pairs(name: str, pairs: Tensor, z: Tensor) -> None:
    checks.tensor(name, pairs, (2, z.ndim), "[n, n]" if z.ndim == 2 else "[n, n] or [batch, n, n]")
    n = z.shape[-2]
    checks.shape(name, pairs, (n, n) if pairs.ndim == 2 else (z.shape[0], n, n), "to match z")
    checks.same_device(name, pairs, "z", z)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    if any(ctx.needs_input_grad[2:4]):
        raise ValueError(
            "dissimilarity and weights have gradients only with backend='auto' or 'reference', "
            f"got backend={inputs[0]!r}; detach them if they are constants"
        )
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(output[1])


def _backward(ctx: Any, upstream: Tensor, _: None) -> tuple[Tensor | None, ...]:
    return None, registry.scale(ctx.saved_tensors[0], upstream), None, None, None


_stress = registry.Kernel(
    "stress",
    "Tensor z, Tensor dissimilarity, Tensor? weights, bool with_gradient) -> (Tensor, Tensor)",
    lambda z, dissimilarity, weights, with_gradient: outputs.stress(z, with_gradient),
)
_stress.differentiate(_save, _backward)
