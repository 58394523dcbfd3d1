"""Launchers of the C++ kernels in csrc/cpu."""

import importlib
import os
from typing import Any

import torch
from torch import Tensor

from fastmlr.backends import outputs
from fastmlr.backends.native import address, batched_shape, matrix

_module = importlib.import_module("fastmlr._cpu")  # after torch, to share its OpenMP runtime
_KERNELS: dict[str, Any] = _module.instruction_sets()

INSTRUCTION_SETS = tuple(_KERNELS)  # those that this processor runs, best first
THREADED: bool = _module.threaded


def instruction_set() -> str:
    name = os.environ.get("FASTMLR_CPU_ISA") or INSTRUCTION_SETS[0]
    if name not in _KERNELS:
        raise ValueError(
            "FASTMLR_CPU_ISA must be an instruction set that this processor runs "
            f"({', '.join(INSTRUCTION_SETS)}), got {name!r}"
        )
    return name


def _workspace(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu")


def _launch(kernel: str, *arguments: object) -> None:
    getattr(_KERNELS[instruction_set()], kernel)(torch.get_num_threads(), _workspace, *arguments)


def _floats(x: Tensor) -> Tensor:
    return x.float().contiguous()


def stress(
    z: Tensor, dissimilarity: Tensor, weights: Tensor | None, with_gradient: bool
) -> tuple[Tensor, Tensor]:
    z = _floats(z)
    value, gradient = outputs.stress(z, with_gradient)
    _launch(
        "stress", *batched_shape(z), address(z), matrix(dissimilarity), matrix(weights),
        address(value), address(gradient),
    )  # fmt: skip
    return value, gradient


def dcca(
    p: Tensor, e: Tensor, alpha: float, with_p: bool, with_e: bool
) -> tuple[Tensor, Tensor, Tensor]:
    p, e = _floats(p), _floats(e)
    results = outputs.dcca(p, with_p, with_e)
    _launch("dcca", *batched_shape(p), alpha, *map(address, (p, e, *results)))
    return results


def nearest(queries: Tensor, codebook: Tensor, k: int, cosine: bool) -> tuple[Tensor, Tensor]:
    queries, codebook = _floats(queries), _floats(codebook)
    results = outputs.nearest(queries, k)
    _launch(
        "nearest", len(queries), *codebook.shape, k, cosine,
        *map(address, (queries, codebook, *results)),
    )  # fmt: skip
    return results


def prior(
    source: Tensor, k: int, s: float, tau: float | None, precomputed: bool
) -> tuple[Tensor, Tensor, Tensor]:
    embeddings, similarity = (None, source) if precomputed else (_floats(source), None)
    values, indices, kept = outputs.prior(source, k)
    _launch(
        "prior", *source.shape, k, s, tau or 0, address(embeddings), matrix(similarity),
        *map(address, (indices, values, kept)),
    )  # fmt: skip
    return values, indices, kept


def prior_backward(
    upstream: Tensor,
    kept: Tensor,
    indices: Tensor,
    embeddings: Tensor | None,
    s: float,
    tau: float | None,
) -> Tensor:
    """The float32 gradient of the embeddings or, without them, of the kept similarities."""
    n, k = kept.shape
    upstream, kept, indices = _floats(upstream), kept.contiguous(), indices.contiguous()
    gradient = kept_gradient = outputs.floats(kept, (n, k))
    offsets = edges = None
    if embeddings is not None:
        embeddings = _floats(embeddings)
        gradient = torch.empty_like(embeddings)
        offsets, edges = transpose(indices)
    _launch(
        "prior_backward", n, gradient.shape[1], k, s, tau or 0,
        *map(address, (upstream, kept, kept_gradient, embeddings, indices, offsets, edges)),
        address(gradient),
    )  # fmt: skip
    return gradient


def transpose(indices: Tensor) -> tuple[Tensor, Tensor]:
    indices = indices.contiguous()
    results = outputs.transpose(indices)
    _module.transpose(*indices.shape, *map(address, (indices, *results)))
    return results


def propagate(
    indices: Tensor,
    values: Tensor,
    h: Tensor,
    residual: Tensor | None,
    slope: float | None,
    labels_last: bool,
) -> tuple[Tensor, Tensor]:
    """ρ(A·H) + R in h's dtype, and the signs of A·H. With `labels_last`, h and out are [d, n]."""
    signs = outputs.signs(h, slope is not None)
    out = _gather(indices.contiguous(), values, None, None, h, residual, slope, signs, labels_last)
    return out, signs


def propagate_backward(
    offsets: Tensor,
    edges: Tensor,
    values: Tensor,
    upstream: Tensor,
    slope: float | None,
    signs: Tensor,
    labels_last: bool,
) -> Tensor:
    """The gradient of h, with the shape and dtype of `upstream`."""
    return _gather(None, values, offsets, edges, upstream, None, slope, signs, labels_last)


def _gather(
    indices: Tensor | None,
    values: Tensor,
    offsets: Tensor | None,
    edges: Tensor | None,
    h: Tensor,
    residual: Tensor | None,
    slope: float | None,
    signs: Tensor,
    labels_last: bool,
) -> Tensor:
    values, out = _floats(values), outputs.floats(h, h.shape)
    features = h.T if labels_last else h
    _launch(
        "propagate", *batched_shape(features), values.shape[1],
        address(indices), address(values), address(offsets), address(edges),
        matrix(features), matrix(residual), slope or 0, address(signs), address(out), labels_last,
    )  # fmt: skip
    return out if h.dtype == torch.float32 else out.to(h.dtype)


def edge_gradient(
    indices: Tensor, h: Tensor, upstream: Tensor, slope: float | None, signs: Tensor
) -> Tensor:
    """The float32 gradient of the graph's values. h and `upstream` are [..., n, d]."""
    indices, h = indices.contiguous(), _floats(h)
    gradient = outputs.floats(h, indices.shape)
    _launch(
        "edge_gradient", *batched_shape(h), indices.shape[1], address(indices), address(h),
        matrix(upstream), slope or 0, address(signs), address(gradient),
    )  # fmt: skip
    return gradient


def radii(bits: Tensor, k: int) -> Tensor:
    """For contiguous int64 `bits` [words, n], each column's distance to its k-th nearest other."""
    out = bits.new_empty(bits.shape[1], dtype=torch.int32)
    _launch("radii", *bits.shape, k, address(bits), address(out))
    return out


def multiply_add(rounds: int) -> float:
    """Keeps every thread's FMA units busy, and returns the floating-point operations done."""
    return float(_KERNELS[instruction_set()].multiply_add(torch.get_num_threads(), rounds))
