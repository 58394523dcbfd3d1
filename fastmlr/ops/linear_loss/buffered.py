"""Two ways to add the weight's gradient to a buffer of the caller's, in place of returning it."""

from typing import Any

import torch
from torch import Tensor

from fastmlr._core import compat
from fastmlr.ops._runtime import routing
from fastmlr.ops._runtime.registration import first_order_only


class AddedAtOnce(torch.autograd.Function):
    """The CPU kernel adds it during the forward call, as if the loss were not to be scaled.

    If the backward pass brings another factor than 1, a second call makes up the difference.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        buffer: Tensor,
        rest: tuple[Any, ...],
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias)
        ctx.buffer, ctx.writes, ctx.rest = buffer, compat.write_count(buffer), rest
        value, *ctx.gradients = _run(ctx, (hidden, weight, bias), 1)
        ctx.added = 1  # times the gradient, that no backward pass has accounted for
        return value

    @staticmethod
    @first_order_only
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.added and compat.write_count(ctx.buffer) != ctx.writes:
            raise RuntimeError(
                "weight_gradient was changed between linear_loss and backward, and may have lost "
                "what was added to it; zero it before the call"
            )
        layer, missing = ctx.saved_tensors, upstream.item() - ctx.added
        if missing:
            _run(ctx, layer, missing)
        ctx.added = 0
        hidden, _, bias = (
            x * upstream if needed and x.numel() else None
            for x, needed in zip(ctx.gradients, ctx.needs_input_grad[:3], strict=True)
        )
        return hidden, None, bias, None, None


def _run(ctx: Any, layer: tuple[Any, ...], factor: float) -> tuple[Tensor, ...]:
    """Adds `factor` times the weight's gradient."""
    (positive, classes, rows), *rest = ctx.rest
    if factor != 1:
        rows = factor * (
            layer[0].new_ones(len(layer[0]), dtype=torch.float32) if rows is None else rows.float()
        )
    wanted = ctx.needs_input_grad[0], False, ctx.needs_input_grad[2]
    launchers = routing.launchers(__package__, "cpu")
    return launchers.linear_loss(layer, (positive, classes, rows), *rest, wanted, ctx.buffer)


class AddedInBackward(torch.autograd.Function):
    """Passes the weight on, and catches its gradient. A GPU's allocator makes that one cheap."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, buffer: Tensor) -> Tensor:
        ctx.buffer = buffer
        return weight.to(buffer.dtype).view_as(weight)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, None]:
        ctx.buffer.add_(upstream)
        return None, None
