"""The vendor's products around one fused kernel, a chunk of labels at a time.

Both gradients are sums over the same slopes, along different axes. One kernel could add them up
only with atomics, whose order is not fixed, or by computing the logits twice.
"""

import math

import torch
from torch import Tensor

from fastmlr.ops._runtime import vendor
from fastmlr.ops._runtime.triton import floats
from fastmlr.ops.label_loss.labels import Labels
from fastmlr.ops.label_loss.rule import Rule
from fastmlr.ops.label_loss.triton import chunks, faults, score
from fastmlr.ops.linear_loss import allocate, sampling


def sample_labels(
    positives: Tensor, labels: int, draws: Tensor, fixed_size: bool
) -> sampling.Sample:
    chosen, weights = sampling.sample_labels(positives, labels, draws, fixed_size)
    return sampling.Sample(chosen, weights.float())


def linear_loss(
    layer: tuple[Tensor, Tensor, Tensor | None],
    weights: tuple[Tensor | None, ...],
    targets: Labels,
    known: Labels,
    rule: Rule,
    reduction: str,
    wanted: tuple[bool, bool, bool],
    sample: sampling.Sample | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    hidden, weight, bias = (None if x is None else x.detach() for x in layer)
    assert hidden is not None
    assert weight is not None
    (rows, d), labels = hidden.shape, len(weight)
    # Half types go to the tensor cores as they are, and the slopes are then rounded to them.
    dtype = hidden.dtype if hidden.dtype == weight.dtype else torch.float32
    hidden, scale = hidden.to(dtype), 1 / (rows * labels) if reduction == "mean" else 1.0
    total = faults(targets, known, hidden, labels)
    if sample is not None:
        labels = len(sample.labels)
        bias, weights = sampling.sampled_vectors(bias, weights, sample)
        targets, known = (sampling.sampled_columns(x, sample.labels) for x in (targets, known))
    value, hidden_gradient, weight_gradient, bias_gradient = allocate(hidden, labels, wanted)
    positive, classes, own = (
        value.new_ones(size) if x is None else floats(x)
        for x, size in zip(weights, (labels, labels, rows), strict=True)
    )
    if sample is not None:  # a bad index then spoils the gradients too, so no step is taken
        own = own + total.float()
    hidden_gradient.zero_()
    for part in chunks(max(rows, d), labels):
        own_weight = weight[part if sample is None else sample.labels[part]].to(dtype)
        logits = vendor.product(hidden, own_weight.T)
        if bias is not None:
            logits += bias[part]
        slopes = logits
        total += score(
            logits, part, targets, known, rule, (positive, classes, own), scale, None, slopes
        )
        if wanted[2]:
            torch.sum(slopes, dim=0, out=bias_gradient[part])
        largest = None
        if dtype == torch.float16 and any(wanted[:2]):  # the slopes of a mean would underflow
            largest = torch.linalg.vector_norm(slopes, math.inf).clamp_min(1e-30)
            slopes /= largest
        slopes = slopes.to(dtype)
        if wanted[0]:
            hidden_gradient += _times(vendor.product(slopes, own_weight), largest)
        if wanted[1]:
            _times(vendor.product(slopes.T, hidden, weight_gradient[part]), largest)
    return value.copy_(total), hidden_gradient, weight_gradient, bias_gradient


def _times(x: Tensor, factor: Tensor | None) -> Tensor:
    return x if factor is None else x.mul_(factor)
