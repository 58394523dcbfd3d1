from typing import Any

import torch
from torch import Tensor

from fastmlr._core import checks
from fastmlr.ops._runtime import outputs, routing
from fastmlr.ops._runtime.registration import Operator, first_order_only, save
from fastmlr.ops._runtime.routing import Backend
from fastmlr.ops.best_region import reference


def best_region(
    regions: Tensor, labels: Tensor, *, temperature: float | None = None, backend: Backend = "auto"
) -> tuple[Tensor, Tensor]:
    """Each label's highest score over a photo's regions, with no table of all the scores.

    A score is a dot product. With a temperature T, the labels compete: each region's scores s are
    first lowered by T · log mean exp(s / T).

    Args:
        regions: The features of each photo's regions, [batch, r, d].
        labels: The labels' features, [n, d].
        temperature: T, above 0; or None for no competition.
        backend: "auto", "cpu", "triton" or "reference".

    Returns:
        The scores, in at least float32, and their regions' int64 indices, both [batch, n]. A tie
        goes to the lower index.

    Example:
        >>> import torch, fastmlr
        >>> regions = torch.tensor([[[5.0, 4.0], [0.0, 3.0]]])
        >>> fastmlr.best_region(regions, torch.eye(2))
        (tensor([[5., 4.]]), tensor([[0, 0]]))
        >>> fastmlr.best_region(regions, torch.eye(2), temperature=1)[1]  # 3 beats 0; 4 loses to 5
        tensor([[0, 1]])
    """
    checks.tensor("regions", regions, (3,), "[batch, r, d]")
    checks.tensor("labels", labels, (2,), "[n, d]")
    checks.shape("labels", labels, (labels.shape[0], regions.shape[2]), "to match regions")
    checks.same_device("labels", labels, "regions", regions)
    if temperature is not None:
        temperature = checks.positive("temperature", temperature)
        checks.number("temperature", temperature, 1e-30, 1e30)  # it and its inverse are float32
    name, widest = ("labels", labels) if labels.dtype == torch.float64 else ("regions", regions)
    chosen = routing.choose_differentiable(backend, "triton", name, widest, "best_region")
    if chosen == "reference":
        return reference.best_region(regions, labels, temperature=temperature)
    result: tuple[Tensor, Tensor] = _best_region(chosen, regions, labels, temperature)
    return result


@Operator
def _best_region(
    backend: str, regions: Tensor, labels: Tensor, temperature: float | None
) -> tuple[Tensor, Tensor]:
    return routing.launchers(__name__, backend).best_region(regions, labels, temperature)


@_best_region.register_fake
def _(backend: str, regions: Tensor, labels: Tensor, _: float | None) -> Any:
    return outputs.selection(regions, labels.shape[0])


@Operator
def _best_region_backward(
    backend: str,
    upstream: Tensor,
    indices: Tensor,
    regions: Tensor,
    labels: Tensor,
    temperature: float | None,
    with_regions: bool,
    with_labels: bool,
) -> tuple[Tensor, Tensor]:
    """The float32 gradients of the regions and of the labels."""
    return routing.launchers(__name__, backend).best_region_backward(
        upstream, indices, regions, labels, temperature, with_regions, with_labels
    )


@_best_region_backward.register_fake
def _(backend: str, _: Tensor, __: Tensor, regions: Tensor, labels: Tensor, *rest: Any) -> Any:
    with_regions, with_labels = rest[1:]
    return (
        outputs.floats(regions, regions.shape, with_regions),
        outputs.floats(labels, labels.shape, with_labels),
    )


class BestRegion(torch.autograd.Function):
    """Only the indices are kept. The backward pass computes again the scores that it needs."""

    @staticmethod
    def forward(
        ctx: Any, backend: str, regions: Tensor, labels: Tensor, temperature: float | None
    ) -> tuple[Tensor, Tensor]:
        scores, indices = _best_region(backend, regions, labels, temperature)
        ctx.backend, ctx.temperature = backend, temperature
        save(ctx, indices, regions, labels, constants=(indices,))
        return scores, indices

    @staticmethod
    @first_order_only
    def backward(ctx: Any, upstream: Tensor, _: None) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad[1:3]
        gradients = _best_region_backward(
            ctx.backend, upstream, *ctx.saved_tensors, ctx.temperature, *wanted
        )
        return None, gradients[0] if wanted[0] else None, gradients[1] if wanted[1] else None, None


_best_region.register_autograd(BestRegion)
