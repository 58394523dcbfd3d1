import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fastmlr._graph.ragged import Edges
from fastmlr.ops._runtime import bfloat16, routing
from fastmlr.ops._runtime.cpu import module
from fastmlr.ops._runtime.crossovers import CROSSOVERS
from fastmlr.ops.propagate import Product

_FIGURES = CROSSOVERS["propagate", "cpu"]
_FEW_COLUMNS = 2  # up to these, both routes take a column at a time
_MOST_BFLOAT16_LABELS = 3000  # the matrices of both passes then take 36 MB
_bfloat16_matrices = WeakIdKeyDictionary()  # by `Edges.weights`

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
    forced = route = routing.forced_route()
    in_pairs = bfloat16.UNIT is not None and bfloat16.takes_pairs(
        forced, _pairs_win(edges, like, n, d, labels_last), like
    )
    if route not in ("gather", "dense"):
        route = "dense" if in_pairs else _fastest_route(edges, like, n, d, labels_last)
    if route == "gather":
        kernel = partial(module.gather, offsets, sources, places, weights, labels_last)
    else:
        along_labels = (
            not in_pairs
            and d > _FEW_COLUMNS
            and (
                d < _FIGURES["fewest columns for vectors along them"]
                or (labels_last and n <= _FIGURES["most labels for sasc without transposing"])
            )
        )
        matrix = dense_transposed if along_labels else dense
        if matrix is None:
            matrix = module.densify(offsets, sources, places, weights, n, along_labels)
        kernel = partial(module.dense_product, matrix, along_labels, in_pairs, labels_last)
    if bfloat16.UNIT and _takes_vendor(forced, edges, like, n):
        if weights not in _bfloat16_matrices:
            matrix = module.densify(offsets, sources, places, weights, n, False)
            _bfloat16_matrices[weights] = matrix[:, :n].bfloat16()
        # A product with the identity applies the activation and the residual.
        labels = torch.arange(n, device=like.device)[:, None]
        finish = partial(module.gather, None, labels, None, torch.ones_like(labels).float(), False)
        kernel = partial(_in_bfloat16, _bfloat16_matrices[weights], labels_last, finish, kernel)
    return kernel


def _pairs_win(edges: Edges, x: Tensor, n: int, d: int, labels_last: bool) -> bool:
    share = "dense share for pairs" if edges.dense is not None else "share to repay a matrix"
    return (
        d >= _FIGURES["fewest columns for pairs"]
        and n * x.numel() >= _FIGURES["fewest multiply-adds for pairs"]
        and (not labels_last or n >= _FIGURES["fewest labels for sasc in pairs"])
        and edges.sources.numel() >= _FIGURES[share] * n * n
    )


def _takes_vendor(forced: str | None, edges: Edges, x: Tensor, n: int) -> bool:
    """Only a frozen graph repays the matrix."""
    wins = (
        bfloat16.UNIT == "AMX"
        and n * x.numel() >= _FIGURES["fewest multiply-adds for AMX"]
        and x.numel() >= _FIGURES["fewest columns for AMX"] * n
        and len(edges.sources) >= _FIGURES["dense share for AMX"] * n * n
    )
    serves = edges.weights is not None and n <= _MOST_BFLOAT16_LABELS
    return serves and bfloat16.takes_vendor(forced, wins, x)


def _in_bfloat16(
    matrix: Tensor, labels_last: bool, finish: Product, own_kernel: Product,
    x: Tensor, residual: Tensor | None, slope: float | None, signs: Tensor | None,
) -> Any:  # fmt: skip
    """The vendor's product. Autocast leaves alone one that is given its output."""
    rounded = (x if signs is None else finish(x, None, slope, signs)).detach().bfloat16()
    factors = (rounded, matrix.T) if labels_last else (matrix, rounded)
    sums = torch.matmul(*factors, out=rounded.new_empty(x.shape))
    # A NaN or an infinity in x has reached every label, with an edge to it or without.
    if not math.isfinite(sums.select(-1 if labels_last else -2, 0).sum()):
        return own_kernel(x, residual, slope, signs)
    sums = sums.to(x.dtype)
    if signs is None and not (residual is None and slope is None):
        return finish(sums, residual, slope, None)
    return sums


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
    if d <= _FEW_COLUMNS and n <= _FIGURES["most labels within the L2 cache"]:
        share = _FIGURES["dense share at one or two columns, within the L2 cache"]
    elif d <= _FEW_COLUMNS:
        share = _FIGURES["dense share at one or two columns"]
    elif n <= _FIGURES["most labels within the L1 cache"] and not labels_last:
        share = _FIGURES["dense share within the L1 cache"]
    return "dense" if count >= share * n * n else "gather"
