from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastmlr._core import checks, compat
from fastmlr._graph import LabelGraph, Structure, check_graph
from fastmlr._graph.ragged import Edges, Ragged, most_pieces
from fastmlr.ops._runtime import outputs, routing
from fastmlr.ops._runtime.registration import Operator, first_order_only, needs_gradient, save
from fastmlr.ops._runtime.routing import Backend
from fastmlr.ops.propagate import reference

# What a back end's `product` returns for some edges and inputs of one shape and dtype. It takes
# (x, residual, slope, None) to ρ(A·x) + residual and, with a slope, also to the signs of A·x.
# It takes (gradient, None, slope, signs) back through ρ, and then times A.
Product = Callable[[Tensor, Tensor | None, float | None, Tensor | None], Any]

_MOST_SHAPES = 64  # for which a frozen graph remembers its products
_SIGN_WORDS = {"cpu": torch.int16, "triton": torch.int32}


def propagate(
    graph: LabelGraph,
    h: Tensor,
    *,
    negative_slope: float | None = None,
    residual: Tensor | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """ρ(A·H) + R: each label's features become the weighted sum of its neighbours' features.

    A graph convolution is `propagate(graph, h @ w)`. The cost follows the number of edges, and is
    least on `graph.frozen()`. Gradients reach `h`, `residual` and the graph's values.

    Args:
        graph: A, over n labels.
        h: Label features [n, d] or [batch, n, d].
        negative_slope: Makes ρ a leaky ReLU with this slope. None leaves ρ out.
        residual: R, with the shape of `h`.
        backend: "auto", "cpu", "triton" or "reference".

    Returns:
        A tensor with the shape and dtype of `h`.

    Example:
        >>> import torch
        >>> import fastmlr
        >>> graph = fastmlr.LabelGraph.from_matrix(torch.tensor([[0.5, 0.5], [0, 1]])).frozen()
        >>> fastmlr.propagate(graph, torch.tensor([[2.0], [-8]]), negative_slope=0.25).tolist()
        [[-0.75], [-2.0]]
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
    if x.shape[axis] != graph._structure.n:
        expected = list(x.shape)
        expected[axis] = graph._structure.n
        checks.shape(name, x, expected, "to match the graph's labels")
    checks.same_device(name, x, "graph", graph._values)


def run(
    backend: str,
    graph: LabelGraph,
    h: Tensor,
    residual: Tensor | None,
    slope: float | None,
    labels_last: bool,
) -> Tensor:
    """With `labels_last`, h and the result are [d, n]."""
    if graph._prepared is not None and _is_plain_call(h, residual):
        key = backend, h.shape, h.dtype, labels_last, routing.forced_route()
        call = graph._calls.get(key) or _prepare_call(graph, key, backend, h, labels_last)
        if torch.is_grad_enabled() and (h.requires_grad or needs_gradient(residual)):
            return PropagateFrozen.apply(h, residual, slope, call)
        result = call.forward(h, residual, slope, None)
        return result if slope is None else result[0]
    structure, values = graph._listed()
    if graph._prepared is None and torch.is_grad_enabled():
        values = _savable(values)
    if isinstance(structure, Structure):
        indices = _savable(structure.indices) if needs_gradient(values) else structure.indices
        edges, transposed = list(Edges(None, indices)), []
        if needs_gradient(h):
            transposed = list(structure.transpose(partial(_transposed_edges, backend)))
    else:
        edges, transposed = list(structure.edges), list(structure.transposed)
    out: Tensor = _propagate(backend, values, h, residual, slope, labels_last, edges, transposed)[0]
    return out


class _Call(NamedTuple):
    """Both passes over a frozen graph, with their routes chosen."""

    forward: Product
    backward: Product
    backend: str
    ragged: Ragged
    labels_last: bool


def _prepare_call(
    graph: LabelGraph, key: object, backend: str, h: Tensor, labels_last: bool
) -> _Call:
    ragged, product = graph._listed()[0], routing.launchers(__name__, backend).product
    assert isinstance(ragged, Ragged)
    forward = product(ragged.edges, None, h, labels_last)
    backward = product(ragged.transposed, None, h, labels_last)
    if len(graph._calls) >= _MOST_SHAPES:
        graph._calls.clear()
    call = graph._calls[key] = _Call(forward, backward, backend, ragged, labels_last)
    return call


def _is_plain_call(x: Tensor, residual: Tensor | None = None) -> bool:
    """Whether nothing traces or transforms this call, so that it need not be an operator's."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    return compat.is_plain(x) and (residual is None or compat.is_plain(residual))


def _savable(x: Tensor) -> Tensor:
    """Autograd cannot save the tensors of a graph that was made under inference mode."""
    return x.clone() if not torch.compiler.is_compiling() and x.is_inference() else x


def allocate_signs(backend: str, h: Tensor, wanted: bool) -> Tensor:
    """[batch, words, n]: in words of b bits, bit c % b of word c // b says (A·H)[:, c] > 0."""
    dtype = _SIGN_WORDS[backend]
    if not wanted:
        return h.new_empty(0, dtype=dtype)
    (n, d), bits = h.shape[-2:], 8 * dtype.itemsize
    return h.new_empty((h.shape[0] if h.ndim == 3 else 1, (d + bits - 1) // bits, n), dtype=dtype)


def _transposed_edges(backend: str, indices: Tensor) -> Edges:
    return Edges(*_transpose(backend, indices))


@Operator
def _transpose(backend: str, indices: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The first five parts of `Edges`, with no wait for the device. The CPU needs only three."""
    return routing.launchers(__name__, backend).transpose(indices)


@_transpose.register_fake
def _(backend: str, indices: Tensor) -> Any:
    n, count = indices.shape[0], indices.numel()
    narrow = partial(indices.new_empty, dtype=torch.int32)
    balancing = (n, most_pieces(count)) if backend == "triton" else (0, 0)
    return (
        indices.new_empty(n + 1),
        narrow(count),
        indices.new_empty(count),
        *map(narrow, balancing),
    )


@Operator
def _propagate(
    backend: str,
    values: Tensor,
    h: Tensor,
    residual: Tensor | None,
    slope: float | None,
    labels_last: bool,
    edges: list[Tensor | None],
    transposed: list[Tensor | None],  # only kept for the backward pass
) -> tuple[Tensor, Tensor]:
    """The result, and the signs of A·H."""
    choose = routing.launchers(__name__, backend).product
    result = choose(Edges._make(edges), values, h, labels_last)(h, residual, slope, None)
    return (result, allocate_signs(backend, h, False)) if slope is None else result


@_propagate.register_fake
def _(backend: str, values: Tensor, h: Tensor, residual: Any, slope: Any, *_: Any) -> Any:
    return h.new_empty(h.shape), allocate_signs(backend, h, slope is not None)


@torch.library.register_vmap("fastmlr::propagate")
def _(info: Any, axes: Any, *arguments: Any) -> Any:
    """One call after another. torch does that by itself only where no argument is a list."""

    def pick(x: Any, axis: Any, at: int) -> Any:
        if isinstance(axis, list | tuple):
            return [pick(*pair, at) for pair in zip(x, axis, strict=True)]
        return x if axis is None else x.select(axis, at)

    operator = torch.ops.fastmlr.propagate
    results = [operator(*pick(arguments, axes, at)) for at in range(info.batch_size)]
    return tuple(torch.stack(parts) for parts in zip(*results, strict=True)), (0, 0)


@Operator
def _propagate_backward(
    backend: str,
    values: Tensor | None,
    upstream: Tensor,
    slope: float | None,
    signs: Tensor | None,
    labels_last: bool,
    offsets: Tensor | None,  # from here on, the `Edges` of the transpose
    sources: Tensor,
    places: Tensor | None,
    schedule: Tensor | None,
    pieces: Tensor | None,
    weights: Tensor | None,
    dense: Tensor | None,
    dense_transposed: Tensor | None,
) -> Tensor:
    """The gradient of h, with the shape and dtype of `upstream`."""
    edges = Edges(offsets, sources, places, schedule, pieces, weights, dense, dense_transposed)
    choose = routing.launchers(__name__, backend).product
    return choose(edges, values, upstream, labels_last)(upstream, None, slope, signs)


@_propagate_backward.register_fake
def _(backend: str, values: Any, upstream: Tensor, *_: Any) -> Any:
    return upstream.new_empty(upstream.shape)


@Operator
def _edge_gradient(
    backend: str,
    offsets: Tensor | None,
    sources: Tensor,
    h: Tensor,
    upstream: Tensor,
    slope: float | None,
    signs: Tensor | None,
) -> Tensor:
    """The float32 gradient of the graph's values. h and `upstream` are [..., n, d]."""
    launchers = routing.launchers(__name__, backend)
    return launchers.edge_gradient(offsets, sources, h, upstream, slope, signs)


@_edge_gradient.register_fake
def _(backend: str, offsets: Any, sources: Tensor, h: Tensor, *_: Any) -> Any:
    return outputs.floats(h, sources.shape)


class Propagate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        ctx.backend, values, h, _, ctx.slope, ctx.labels_last, edges, ctx.transposed = arguments
        ctx.edges = edges = Edges._make(edges)
        for_values, for_h = ctx.needs_input_grad[1:3]
        out, signs = _propagate(*arguments)
        frozen = edges.weights is not None
        save(
            ctx,
            values if for_h and not frozen else None,
            h if for_values else None,
            edges.sources
            if for_values
            else None,  # saved, so that autograd notices a change in place
            None if ctx.slope is None else signs,
            constants=(signs,),
        )
        return out, signs

    @staticmethod
    @first_order_only
    def backward(ctx: Any, upstream: Tensor, _: None) -> tuple[Tensor | None, ...]:
        values, h, sources, signs = ctx.saved_tensors
        backend, slope, labels_last = ctx.backend, ctx.slope, ctx.labels_last
        for_values, for_h, for_residual = ctx.needs_input_grad[1:4]
        values_gradient = h_gradient = None
        if for_values:
            pair = (h.T, upstream.T) if labels_last else (h, upstream)
            values_gradient = _edge_gradient(
                backend, ctx.edges.offsets, sources, *pair, slope, signs
            )
        if for_h:
            # There is no transpose if vmap hid requires_grad from `run`.
            transposed = ctx.transposed or _transposed_edges(backend, ctx.edges.sources)
            h_gradient = _propagate_backward(
                backend, values, upstream, slope, signs, labels_last, *transposed
            )
        residual_gradient = upstream if for_residual else None
        return None, values_gradient, h_gradient, residual_gradient, None, None, None, None


_propagate.register_autograd(Propagate)


class PropagateFrozen(torch.autograd.Function):
    """`Propagate` without the operators. On a small graph they take longer than the kernels."""

    @staticmethod
    def forward(
        ctx: Any, h: Tensor, residual: Tensor | None, slope: float | None, call: _Call
    ) -> Any:
        ctx.call, ctx.slope = call, slope
        if slope is None:
            return call.forward(h, residual, None, None)
        out, signs = call.forward(h, residual, slope, None)
        ctx.save_for_backward(signs)
        return out

    @staticmethod
    @first_order_only
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        call, slope, (for_h, for_residual, _, _) = ctx.call, ctx.slope, ctx.needs_input_grad
        signs = None if slope is None else ctx.saved_tensors[0]
        if not for_h:
            gradient = None
        elif _is_plain_call(upstream):
            gradient = call.backward(upstream, None, slope, signs)
        else:
            gradient = _propagate_backward(
                call.backend, None, upstream, slope, signs, call.labels_last,
                *call.ragged.transposed,
            )  # fmt: skip
        return gradient, upstream if for_residual else None, None, None
