"""Registration of the kernels as torch.ops.fastmlr.*, and what their autograd rules share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fastmlr.backends import routing

_library = torch.library.Library("fastmlr", "DEF")


class Kernel:
    """The back ends' launcher `name` as an operator, whose first argument names the back end.

    The last `saved_only` arguments are for the backward pass, and do not reach the launcher.
    """

    def __init__(
        self, name: str, signature: str, fake: Callable[..., Any], saved_only: int = 0
    ) -> None:
        self._name, self._end = name, -saved_only or None
        _library.define(f"{name}(str backend, {signature}", tags=torch.Tag.pt2_compliant_tag)
        _library.impl(name, self._launch, "CompositeExplicitAutograd")
        self._operator = getattr(torch.ops.fastmlr, name).default
        torch.library.register_fake(
            self._operator, lambda _, *arguments: fake(*arguments[: self._end]), lib=_library
        )
        self._with_autograd = self._launch

    def __call__(self, *arguments: Any) -> Any:
        """Plain eager calls go around the dispatcher, which costs more than a small kernel."""
        if torch.compiler.is_compiling() or torch._C._get_tracing_state():
            return self._operator(*arguments)
        recording = False
        for x in arguments:
            if isinstance(x, Tensor):
                if _needs_dispatch(x) or x.is_neg() or x._is_zerotensor():
                    return self._operator(*arguments)
                recording = recording or x.requires_grad
        if recording and torch.is_grad_enabled():
            return self._with_autograd(*arguments)
        return self._launch(*arguments)

    def _launch(self, backend: str, *arguments: Any) -> Any:
        return getattr(routing.launchers(backend), self._name)(*arguments[: self._end])

    def differentiate(self, save: Callable[..., None], backward: Callable[..., Any]) -> None:
        """Gives the kernel a first derivative, and makes asking for a second one an error."""

        def setup(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
            ctx.set_materialize_grads(False)
            save(ctx, inputs, output)

        def forward(ctx: Any, *inputs: Any) -> Any:
            output = self._launch(*inputs)
            setup(ctx, inputs, output)
            return output

        def first_order_only(ctx: Any, *upstream: Tensor | None) -> Any:
            if torch.is_grad_enabled():
                raise RuntimeError(
                    f"fastmlr's {self._name} kernels have no second derivative "
                    "(create_graph=True); pass backend='reference'"
                )
            for gradient in upstream:
                if gradient is not None:
                    return backward(ctx, *upstream)
            return (None,) * len(ctx.needs_input_grad)

        torch.library.register_autograd(
            self._operator, first_order_only, setup_context=setup, lib=_library
        )
        methods = {"forward": staticmethod(forward), "backward": staticmethod(first_order_only)}
        function: Any = type(self._name.capitalize(), (torch.autograd.Function,), methods)
        self._with_autograd = function.apply


# True for subclasses, for the wrappers of torch.func, and under any dispatch mode.
_needs_dispatch = torch._C._dispatch_isTensorSubclassLike


def route(backend: str, gpu_backend: str, name: str, x: Tensor) -> str:
    """`routing.choose` for a differentiable op. A kernel would drop forward-mode tangents."""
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
