from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastmlr._core import checks
from fastmlr._graph import LabelGraph, check_graph
from fastmlr.ops._runtime import outputs, routing
from fastmlr.ops._runtime.registration import Operator, first_order_only, needs_gradient, save
from fastmlr.ops._runtime.routing import Backend
from fastmlr.ops.propagate import reference


def propagate(
    graph: LabelGraph,
    h: Tensor,
    *,
    negative_slope: float | None = None,
    residual: Tensor | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """ρ(A·H) + R, for label features `h` of shape [n, d] or [batch, n, d].

    ρ is a leaky ReLU if `negative_slope` is given. `residual` has the shape of `h`, and so has the
    result, in h's dtype. Gradients reach `h`, `residual` and the graph's values.
    """
    checks.tensor("h", h, (2, 3), "[n, d] or [batch, n, d]")
    check_labels(graph, "h", h, axis=-2)
    if negative_slope is not None:
        negative_slope = checks.number("negative_slope", negative_slope)
    if residual is not None:
        checks.tensor("residual", residual, (2, 3), "like that of h")
        checks.shape("residual", residual, h.shape, "like h")
        checks.same_device("residual", residual, "h", h)
    chosen = routing.choose_differentiable(backend, "triton", "h", h)
    if chosen == "reference":
        return reference.propagate(graph, h, negative_slope=negative_slope, residual=residual)
    return run(chosen, graph, h, residual, negative_slope, labels_last=False)


def check_labels(graph: LabelGraph, name: str, x: Tensor, axis: int) -> None:
    check_graph(graph)
    expected = list(x.shape)
    expected[axis] = graph.indices.shape[0]
    checks.shape(name, x, expected, "to match the graph's labels")
    checks.same_device(name, x, "graph", graph.indices)


def run(
    backend: str,
    graph: LabelGraph,
    h: Tensor,
    residual: Tensor | None,
    slope: float | None,
    labels_last: bool,
) -> Tensor:
    indices, values = graph.indices, graph.values
    offsets = edges = None
    if needs_gradient(h):
        offsets, edges = graph._structure.transpose(partial(_transpose, backend))
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        # Autograd cannot save the tensors of a graph that was made under inference mode.
        indices, values = (x.clone() if x.is_inference() else x for x in (indices, values))
    out: Tensor = _propagate(
        backend, indices, values, h, residual, slope, labels_last, offsets, edges
    )[0]
    return out


def allocate_transpose(indices: Tensor) -> tuple[Tensor, Tensor]:
    """Offsets [n + 1] and edges [n·k].

    `edges[offsets[j]:offsets[j + 1]]` are the flat positions in `indices` that hold j, ascending.
    """
    return indices.new_empty(indices.shape[0] + 1), indices.new_empty(indices.numel())


def allocate_signs(h: Tensor, wanted: bool) -> Tensor:
    """int32 [batch, ceil(d / 32), n]: bit c % 32 of word c // 32 is set where (A·H)[:, c] > 0."""
    n, d = h.shape[-2:]
    shape = (h.shape[0] if h.ndim == 3 else 1), (d + 31) // 32, n
    return h.new_empty(shape if wanted else (0,), dtype=torch.int32)


@Operator
def _transpose(backend: str, indices: Tensor) -> tuple[Tensor, Tensor]:
    return routing.launchers(__name__, backend).transpose(indices)


@_transpose.register_fake
def _(backend: str, indices: Tensor) -> Any:
    return allocate_transpose(indices)


@Operator
def _propagate(
    backend: str,
    indices: Tensor,
    values: Tensor,
    h: Tensor,
    residual: Tensor | None,
    slope: float | None,
    labels_last: bool,
    offsets: Tensor | None,  # this and `edges` are only kept for the backward pass
    edges: Tensor | None,
) -> tuple[Tensor, Tensor]:
    launchers = routing.launchers(__name__, backend)
    return launchers.propagate(indices, values, h, residual, slope, labels_last)


@_propagate.register_fake
def _(backend: str, _: Tensor, __: Tensor, h: Tensor, residual: Any, slope: Any, *___: Any) -> Any:
    return h.new_empty(h.shape), allocate_signs(h, slope is not None)


@Operator
def _propagate_backward(
    backend: str,
    offsets: Tensor,
    edges: Tensor,
    values: Tensor,
    upstream: Tensor,
    slope: float | None,
    signs: Tensor,
    labels_last: bool,
) -> Tensor:
    launchers = routing.launchers(__name__, backend)
    return launchers.propagate_backward(offsets, edges, values, upstream, slope, signs, labels_last)


@_propagate_backward.register_fake
def _(
    backend: str, offsets: Tensor, edges: Tensor, values: Tensor, upstream: Tensor, *_: Any
) -> Any:
    return upstream.new_empty(upstream.shape)


@Operator
def _edge_gradient(
    backend: str, indices: Tensor, h: Tensor, upstream: Tensor, slope: float | None, signs: Tensor
) -> Tensor:
    return routing.launchers(__name__, backend).edge_gradient(indices, h, upstream, slope, signs)


@_edge_gradient.register_fake
def _(backend: str, indices: Tensor, h: Tensor, *_: Any) -> Any:
    return outputs.floats(h, indices.shape)


class Propagate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        ctx.backend, indices, values, h, _, ctx.slope, ctx.labels_last, offsets, edges = arguments
        for_values, for_h = ctx.needs_input_grad[2:4]
        out, signs = _propagate(*arguments)
        values, h = values if for_h else None, h if for_values else None
        save(ctx, indices, values, h, signs, offsets, edges, constants=(signs,))
        return out, signs

    @staticmethod
    @first_order_only
    def backward(ctx: Any, upstream: Tensor, _: None) -> tuple[Tensor | None, ...]:
        indices, values, h, signs, offsets, edges = ctx.saved_tensors
        for_values, for_h, for_residual = ctx.needs_input_grad[2:5]
        values_gradient = h_gradient = None
        if for_values:
            pair = (h.T, upstream.T) if ctx.labels_last else (h, upstream)
            values_gradient = _edge_gradient(ctx.backend, indices, *pair, ctx.slope, signs)
        if for_h:
            if offsets is None:  # vmap hides requires_grad from the forward call
                offsets, edges = _transpose(ctx.backend, indices)
            h_gradient = _propagate_backward(
                ctx.backend, offsets, edges, values, upstream, ctx.slope, signs, ctx.labels_last
            )
        residual_gradient = upstream if for_residual else None
        return None, None, values_gradient, h_gradient, residual_gradient, None, None, None, None


_propagate.register_autograd(Propagate)
