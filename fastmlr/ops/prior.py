from typing import Any

from torch import Tensor

from fastmlr import reference
from fastmlr._core import checks
from fastmlr._graph import LabelGraph, Structure
from fastmlr.backends import outputs
from fastmlr.backends.routing import Backend
from fastmlr.ops import registry


def topk_prior(
    embeddings: Tensor,
    k: int,
    *,
    s: float = 0.2,
    tau: float | None = None,
    metric: str = "cosine",
    backend: Backend = "auto",
) -> LabelGraph:
    """SCPNet's label prior: a graph from each label to itself and its k − 1 most similar others.

    `embeddings` is [n, d], or an [n, n] similarity with `metric="precomputed"`. A label keeps the
    weight 1 − s, and its neighbours share s in proportion to their positive similarities: that is
    Ā. With `tau` the result is A*, each row's softmax of Ā / τ over its non-zero slots.
    """
    checks.choice("metric", metric, ("cosine", "precomputed"))
    precomputed = metric == "precomputed"
    checks.tensor("embeddings", embeddings, (2,), "[n, n]" if precomputed else "[n, d]")
    n = embeddings.shape[0]
    if precomputed:
        checks.shape("embeddings", embeddings, (n, n), "for metric='precomputed'")
    k = checks.integer("k", k, 1, n)
    s = checks.number("s", s, low=0, below=1)
    tau = None if tau is None else checks.positive("tau", tau)
    chosen = registry.route(backend, "triton", "embeddings", embeddings)
    if chosen == "reference":
        return reference.topk_prior(embeddings, k, s=s, tau=tau, metric=metric)
    values, indices, _ = _prior(chosen, embeddings, k, s, tau, precomputed)
    return LabelGraph._trusted(Structure(indices), values)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.backend, source, _, ctx.s, ctx.tau, precomputed = inputs
    _, indices, kept = output
    ctx.mark_non_differentiable(indices, kept)
    ctx.save_for_backward(kept, indices, None if precomputed else source)


def _backward(ctx: Any, upstream: Tensor, *_: None) -> tuple[Tensor | None, ...]:
    kept, indices, embeddings = ctx.saved_tensors
    gradient = _prior_backward(ctx.backend, upstream, kept, indices, embeddings, ctx.s, ctx.tau)
    if embeddings is None:
        n = indices.shape[0]
        gradient = gradient.new_zeros(n, n).scatter_(1, indices, gradient)
    return None, gradient, None, None, None, None


_prior = registry.Kernel(
    "prior",
    "Tensor source, SymInt k, float s, float? tau, bool precomputed) -> (Tensor, Tensor, Tensor)",
    lambda source, k, *_: outputs.prior(source, k),
)
_prior_backward = registry.Kernel(
    "prior_backward",
    "Tensor upstream, Tensor kept, Tensor indices, Tensor? embeddings, float s, float? tau)"
    " -> Tensor",
    lambda upstream, kept, indices, embeddings, *_: outputs.floats(
        kept, kept.shape if embeddings is None else embeddings.shape
    ),
)
_prior.differentiate(_save, _backward)
