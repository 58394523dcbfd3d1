from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastmlr import reference
from fastmlr._core import checks
from fastmlr._graph import LabelGraph, check_graph
from fastmlr.backends import outputs
from fastmlr.backends.routing import Backend
from fastmlr.ops import registry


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
    _check_labels(graph, "h", h, axis=-2)
    if negative_slope is not None:
        negative_slope = checks.number("negative_slope", negative_slope)
    if residual is not None:
        checks.tensor("residual", residual, (2, 3), "like that of h")
        checks.shape("residual", residual, h.shape, "like h")
        checks.same_device("residual", residual, "h", h)
    chosen = registry.route(backend, "triton", "h", h)
    if chosen == "reference":
        return reference.propagate(graph, h, negative_slope=negative_slope, residual=residual)
    return _run(chosen, graph, h, residual, negative_slope, labels_last=False)


def sasc(graph: LabelGraph, probabilities: Tensor, *, backend: Backend = "auto") -> Tensor:
    """SCPNet's structure-aware semantic calibration p·Aᵀ, for `probabilities` [batch, n].

    Each label's score becomes the weighted sum of its neighbours' scores.
    """
    checks.tensor("probabilities", probabilities, (2,), "[batch, n]")
    _check_labels(graph, "probabilities", probabilities, axis=-1)
    chosen = registry.route(backend, "triton", "probabilities", probabilities)
    if chosen == "reference":
        return reference.sasc(graph, probabilities)
    return _run(chosen, graph, probabilities, None, None, labels_last=True)


def _check_labels(graph: LabelGraph, name: str, x: Tensor, axis: int) -> None:
    check_graph(graph)
    expected = list(x.shape)
    expected[axis] = graph.indices.shape[0]
    checks.shape(name, x, expected, "to match the graph's labels")
    checks.same_device(name, x, "graph", graph.indices)


def _run(
    backend: str,
    graph: LabelGraph,
    h: Tensor,
    residual: Tensor | None,
    slope: float | None,
    labels_last: bool,
) -> Tensor:
    indices, values = graph.indices, graph.values
    offsets = edges = None
    if registry.needs_gradient(h):
        offsets, edges = graph._structure.transpose(partial(_transpose, backend))
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        # Autograd cannot save the tensors of a graph that was made under inference mode.
        indices, values = (x.clone() if x.is_inference() else x for x in (indices, values))
    out: Tensor = _propagate(
        backend, indices, values, h, residual, slope, labels_last, offsets, edges
    )[0]
    return out


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.backend, indices, values, h, _, ctx.slope, ctx.labels_last, offsets, edges = inputs
    for_values, for_h = ctx.needs_input_grad[2:4]
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(
        indices, values if for_h else None, h if for_values else None, output[1], offsets, edges
    )


def _backward(ctx: Any, upstream: Tensor, _: None) -> tuple[Tensor | None, ...]:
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


_transpose = registry.Kernel("transpose", "Tensor indices) -> (Tensor, Tensor)", outputs.transpose)
_propagate = registry.Kernel(
    "propagate",
    "Tensor indices, Tensor values, Tensor h, Tensor? residual, float? slope, bool labels_last, "
    "Tensor? offsets, Tensor? edges) -> (Tensor, Tensor)",
    lambda indices, values, h, residual, slope, labels_last: (
        h.new_empty(h.shape),
        outputs.signs(h, slope is not None),
    ),
    saved_only=2,
)
_propagate_backward = registry.Kernel(
    "propagate_backward",
    "Tensor offsets, Tensor edges, Tensor values, Tensor upstream, float? slope, Tensor signs, "
    "bool labels_last) -> Tensor",
    lambda offsets, edges, values, upstream, *_: upstream.new_empty(upstream.shape),
)
_edge_gradient = registry.Kernel(
    "edge_gradient",
    "Tensor indices, Tensor h, Tensor upstream, float? slope, Tensor signs) -> Tensor",
    lambda indices, h, *_: outputs.floats(h, indices.shape),
)
_propagate.differentiate(_save, _backward)
