from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastmlr._graph.ragged import Edges
from fastmlr.ops._runtime import routing
from fastmlr.ops._runtime.cpu import module
from fastmlr.ops._runtime.crossovers import CROSSOVERS
from fastmlr.ops.propagate import Product

_FIGURES = CROSSOVERS["propagate", "cpu"]

edge_gradient = module.edge_gradient


def transpose(indices: Tensor) -> tuple[Tensor, ...]:
    unused = (indices.new_empty(0, dtype=torch.int32) for _ in range(2))
    return *module.transpose(indices), *unused


def product(edges: Edges, values: Tensor | None, like: Tensor, labels_last: bool) -> Product:
    offsets, sources, places, _, _, weights, dense, dense_transposed = edges
    if weights is None:
        assert values is not None
        weights = values if offsets is None else values.flatten()
    d, n = like.shape if labels_last else (like.shape[-1], like.shape[-2])
    route = routing.forced_route()
    if route not in ("gather", "dense"):
        route = _fastest_route(edges, like, n, d, labels_last)
    if route == "gather":
        kernel = partial(module.gather, offsets, sources, places, weights, labels_last)
    else:
        along_labels = d < _FIGURES["fewest columns for vectors along them"] or (
            labels_last and n <= _FIGURES["most labels for sasc without transposing"]
        )
        matrix = dense_transposed if along_labels else dense
        if matrix is None:
            matrix = module.densify(offsets, sources, places, weights, n, along_labels)
        kernel = partial(module.dense_product, matrix, along_labels, labels_last)
    return kernel if like.dtype == torch.float32 else partial(_in_own_dtype, kernel)


def _in_own_dtype(kernel: Product, x: Tensor, *rest: Any) -> Any:
    """The kernels write float32."""
    result = kernel(x, *rest)
    return result.to(x.dtype) if isinstance(result, Tensor) else (result[0].to(x.dtype), result[1])


def _fastest_route(edges: Edges, x: Tensor, n: int, d: int, labels_last: bool) -> str:
    count: float = edges.sources.numel()
    if edges.dense is None:  # it would have to be built for this one call
        worthwhile = x.numel() >= _FIGURES["fewest columns to repay a matrix"] * n
        return (
            "dense"
            if worthwhile and count >= _FIGURES["share to repay a matrix"] * n * n
            else "gather"
        )
    if labels_last:
        count += _FIGURES["edges a row that transposing costs"] * n
    share = _FIGURES["dense share"]
    if d <= 2:
        share = _FIGURES["dense share at one or two columns"]
    elif n <= _FIGURES["most labels within the L1 cache"] and not labels_last:
        share = _FIGURES["dense share within the L1 cache"]
    return "dense" if count >= share * n * n else "gather"
