"""Registration of the kernels as torch.ops.fastmlr.*, and what their autograd rules share."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fastmlr.backends import routing

_library = torch.library.Library("fastmlr", "DEF")


def define(name: str, signature: str, fake: Callable[..., Any], saved_only: int = 0) -> Any:
    """Registers the back ends' launcher `name`, behind a first argument that names the back end.

    The last `saved_only` arguments are for the backward pass, and do not reach the launcher.
    """
    _library.define(f"{name}(str backend, {signature}", tags=torch.Tag.pt2_compliant_tag)
    end = -saved_only or None

    def launch(backend: str, *arguments: Any) -> Any:
        return getattr(routing.launchers(backend), name)(*arguments[:end])

    _library.impl(name, launch, "CompositeExplicitAutograd")
    op = getattr(torch.ops.fastmlr, name).default
    torch.library.register_fake(op, lambda _, *arguments: fake(*arguments[:end]), lib=_library)
    return op


def differentiate(op: Any, save: Callable[..., None], backward: Callable[..., Any]) -> None:
    """Gives `op` a first derivative, and makes asking for a second one an error."""

    @wraps(backward)
    def first_order_only(ctx: Any, *upstream: Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError(
                f"the kernels of {op.name()} have no second derivative (create_graph=True); "
                "pass backend='reference'"
            )
        if all(gradient is None for gradient in upstream):
            return (None,) * len(ctx.needs_input_grad)
        return backward(ctx, *upstream)

    def setup(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.set_materialize_grads(False)
        save(ctx, inputs, output)

    torch.library.register_autograd(op, first_order_only, setup_context=setup, lib=_library)


def route(backend: str, gpu_backend: str, name: str, x: Tensor) -> str:
    """`routing.choose` for a differentiable op. Forward-mode tangents would not survive a kernel."""
    if forward_ad._current_level >= 0 and backend != "reference":
        raise RuntimeError(
            "the kernels have no forward-mode derivative; pass backend='reference', "
            f"got backend={backend!r}"
        )
    return routing.choose(backend, gpu_backend, name, x)


def needs_gradient(x: Tensor | None) -> bool:
    return x is not None and x.requires_grad and torch.is_grad_enabled()


def scale(gradient: Tensor, upstream: Tensor) -> Tensor:
    """The chain rule for a loss whose gradient [..., n, m] came with its value [...]."""
    if gradient.numel() == 0:  # vmap hides requires_grad from the forward call
        raise RuntimeError("this gradient was not computed; batch the call in place of using vmap")
    return gradient * (upstream[:, None, None] if upstream.ndim else upstream)
