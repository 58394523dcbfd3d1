from typing import Any

import torch
from torch import Tensor

from fastmlr._core import checks
from fastmlr.ops._runtime import bfloat16, outputs, routing
from fastmlr.ops._runtime.crossovers import CROSSOVERS
from fastmlr.ops._runtime.registration import Operator, first_order_only, save
from fastmlr.ops._runtime.routing import Backend
from fastmlr.ops.best_region import reference

# Under competition the backward pass needs most scores again, which costs a whole product. On the
# CPU, a table of them that is no larger than this is kept instead.
MOST_KEPT_SCORES = 2**23


def best_region(
    regions: Tensor, labels: Tensor, *, temperature: float | None = None, backend: Backend = "auto"
) -> tuple[Tensor, Tensor]:
    """Each label's highest score over a photo's regions, in memory that is linear in the labels.

    A score is a dot product. With a temperature T, the labels compete: each region's scores s are
    first lowered by T · log mean exp(s / T).

    Nothing is normalised: for scaled cosines, pass unit regions, and unit labels times the scale.
    To learn T, divide the labels by it, pass `temperature=1` and multiply the scores by it. The
    choice of region counts as a constant in the gradient.

    Under competition, a CPU call that wants a gradient keeps up to 32 MB of the scores. Past that
    it computes them again, which is four products to PyTorch's three. At the widths of real towers
    the products take most of the time, so the op saves more memory than time.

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
    trains = torch.is_grad_enabled() and (regions.requires_grad or labels.requires_grad)
    with_table = trains and chosen == "cpu" and temperature is not None
    if with_table and regions.shape[0] * regions.shape[1] * labels.shape[0] > MOST_KEPT_SCORES:
        with_table = False
    in_pairs = chosen == "cpu" and bfloat16.UNIT is not None and _takes_pairs(regions, labels)
    scores, indices, _ = _best_region(chosen, regions, labels, temperature, with_table, in_pairs)
    return scores, indices


def _takes_pairs(regions: Tensor, labels: Tensor) -> bool:
    (batch, r, d), figures = regions.shape, CROSSOVERS["best_region", "cpu"]
    wins = (
        regions.numel() * labels.shape[0] >= figures["fewest multiply-adds for pairs"]
        and batch * r >= figures["fewest rows for pairs"]
        and d >= figures["least width for pairs"]
    )
    return bfloat16.takes_pairs(routing.forced_route(), wins, regions, labels)


@Operator
def _best_region(
    backend: str,
    regions: Tensor,
    labels: Tensor,
    temperature: float | None,
    with_table: bool,
    in_pairs: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The scores, the indices, and a flat table for the backward pass, which may be empty."""
    launchers = routing.launchers(__name__, backend)
    return launchers.best_region(regions, labels, temperature, with_table, in_pairs)


@_best_region.register_fake
def _(backend: str, regions: Tensor, labels: Tensor, _: Any, with_table: bool, __: bool) -> Any:
    (batch, r, _d), n = regions.shape, labels.shape[0]
    return *outputs.selection(regions, n), outputs.floats(regions, (batch * r * n,), with_table)


@Operator
def _best_region_backward(
    backend: str,
    upstream: Tensor,
    indices: Tensor,
    table: Tensor,
    regions: Tensor,
    labels: Tensor,
    temperature: float | None,
    with_regions: bool,
    with_labels: bool,
    in_pairs: bool,
) -> tuple[Tensor, Tensor]:
    """The gradients of the regions and of the labels."""
    return routing.launchers(__name__, backend).best_region_backward(
        upstream, indices, table, regions, labels, temperature, with_regions, with_labels, in_pairs
    )


@_best_region_backward.register_fake
def _(backend: str, *arguments: Any) -> Any:
    regions, labels, temperature, *wanted, _ = arguments[-6:]
    kept = torch.bfloat16 if backend == "cpu" and temperature is not None else None
    return tuple(
        outputs.floats(x, x.shape, on).to(kept if x.dtype == kept else torch.float32)
        for x, on in zip((regions, labels), wanted, strict=True)
    )


class BestRegion(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        backend: str,
        regions: Tensor,
        labels: Tensor,
        temperature: float | None,
        with_table: bool,
        in_pairs: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        scores, indices, table = _best_region(
            backend, regions, labels, temperature, with_table, in_pairs
        )
        ctx.backend, ctx.temperature, ctx.in_pairs = backend, temperature, in_pairs
        save(ctx, indices, table, regions, labels, constants=(indices, table))
        return scores, indices, table

    @staticmethod
    @first_order_only
    def backward(ctx: Any, upstream: Tensor, *_: None) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad[1:3]
        gradients = _best_region_backward(
            ctx.backend, upstream, *ctx.saved_tensors, ctx.temperature, *wanted, ctx.in_pairs
        )
        of_regions, of_labels = (x if on else None for x, on in zip(gradients, wanted, strict=True))
        return None, of_regions, of_labels, None, None, None


_best_region.register_autograd(BestRegion)
