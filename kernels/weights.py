"""Rows of the prior from their kept similarities, and the gradient of that step, in float64.

`kept` points to each row's k similarities; slot 0, the label itself, holds 0. A `tau` of 0 stands
for no softmax.
"""

import triton
import triton.language as tl

from fastmlr.kernels.rows import ROWS, inverse_norms, own_rows

SLOTS = tl.constexpr(64)  # of each row at a time


@triton.jit
def _positive_parts(
    kept: tl.tensor, live: tl.tensor, start: tl.tensor, k: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """SLOTS of max(a, 0), which keeps NaN; their slots; and a mask."""
    slots = start + tl.arange(0, SLOTS)[None, :]
    present = live[:, None] & (slots < k)
    similarities = tl.load(kept[:, None] + slots, mask=present, other=0.0)
    return tl.where(similarities <= 0, 0.0, similarities).to(tl.float64), slots, present


@triton.jit
def _weights(positive: tl.tensor, slots: tl.tensor, terms: tl.tuple, tau: tl.tensor) -> tl.tensor:
    own, scale, top, sharpness, share = terms
    weights = tl.where(slots == 0, own[:, None], scale[:, None] * positive)
    if tau > 0:
        powers = tl.exp(((weights - top[:, None]) * sharpness[:, None]).to(tl.float32))
        weights = tl.where(weights == 0, 0.0, powers.to(tl.float64)) * share[:, None]
    return weights


@triton.jit
def _row_terms(
    kept: tl.tensor, live: tl.tensor, k: tl.tensor, s: tl.tensor, tau: tl.tensor
) -> tuple[tl.tuple, tl.tensor]:
    """For each row (Ā_ii, s / σ, the largest of Ā, 1 / τ, 1 / the softmax's sum), and σ."""
    sums = tl.full((live.shape[0], SLOTS), 0, tl.float64)
    for start in range(0, k, SLOTS):
        sums += _positive_parts(kept, live, start, k)[0]
    sigma = tl.sum(sums, 1)
    given = (sigma != 0).to(tl.float64) * s
    own, scale = 1 - given, given / tl.where(sigma == 0, 1.0, sigma)
    best = tl.load(kept + 1, mask=live & (k > 1), other=0.0)  # similarities descend
    top = tl.maximum(own, scale * best.to(tl.float64))
    sharpness, share = tl.full(live.shape, 1, tl.float64), tl.full(live.shape, 1, tl.float64)
    if tau > 0:
        sharpness /= tau
        sums = tl.full((live.shape[0], SLOTS), 0, tl.float64)
        for start in range(0, k, SLOTS):
            positive, slots, _ = _positive_parts(kept, live, start, k)
            sums += _weights(positive, slots, (own, scale, top, sharpness, share), tau)
        share /= tl.sum(sums, 1)
    return (own, scale, top, sharpness, share), sigma


@triton.jit
def write_weights(
    kept: tl.tensor, values: tl.tensor, live: tl.tensor, k: tl.tensor, s: tl.tensor, tau: tl.tensor
) -> None:
    terms = _row_terms(kept, live, k, s, tau)[0]
    for start in range(0, k, SLOTS):
        positive, slots, present = _positive_parts(kept, live, start, k)
        weights = _weights(positive, slots, terms, tau)
        tl.store(values[:, None] + slots, weights.to(tl.float32), mask=present)


@triton.jit
def _slopes(
    upstream: tl.tensor, kept: tl.tensor, live: tl.tensor, start: tl.tensor, k: tl.tensor,
    terms: tl.tuple, tau: tl.tensor, mean: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """τ times the gradient of Ā, and then what `_positive_parts` returns."""
    positive, slots, present = _positive_parts(kept, live, start, k)
    slopes = tl.load(upstream[:, None] + slots, mask=present, other=0.0).to(tl.float64)
    if tau > 0:
        slopes = _weights(positive, slots, terms, tau) * (slopes - mean[:, None])
    return slopes, positive, slots, present


@triton.jit(do_not_specialize=["n", "k"])
def kept_gradient(
    upstream: tl.tensor, kept: tl.tensor, gradient: tl.tensor,  # [n, k]
    embeddings: tl.tensor | None,  # [n, d]
    scales: tl.tensor | None,  # [n]: gets 1 / ‖embedding‖, for the next kernels
    n: tl.tensor, k: tl.tensor, d: tl.tensor | None, s: tl.float64, tau: tl.float64,
) -> None:  # fmt: skip
    rows, live = own_rows(n)
    incoming, similarities = upstream + rows * k, kept + rows * k
    terms, sigma = _row_terms(similarities, live, k, s, tau)
    mean = tl.full((ROWS,), 0, tl.float64)  # of the upstream gradient, under A*
    if tau > 0:
        sums = tl.full((ROWS, SLOTS), 0, tl.float64)
        for start in range(0, k, SLOTS):
            sums += _slopes(incoming, similarities, live, start, k, terms, tau, mean)[0]
        mean = tl.sum(sums, 1)

    moments = tl.full((ROWS, SLOTS), 0, tl.float64)
    for start in range(0, k, SLOTS):
        parts = _slopes(incoming, similarities, live, start, k, terms, tau, mean)
        moments += parts[0] * parts[1]
    offset, gain = tl.sum(moments, 1) / sigma, terms[1] * terms[3]
    for start in range(0, k, SLOTS):
        slopes, positive, slots, present = _slopes(
            incoming, similarities, live, start, k, terms, tau, mean
        )
        result = tl.where(positive == 0, 0.0, gain[:, None] * (slopes - offset[:, None]))
        tl.store(gradient + rows[:, None] * k + slots, result.to(tl.float32), mask=present)
    if embeddings is not None:
        tl.store(scales + rows, inverse_norms(embeddings + rows * d, live, d), mask=live)
