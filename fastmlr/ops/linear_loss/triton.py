"""The vendor's products around one fused kernel, a chunk of labels at a time.

Both gradients are sums over the same slopes, along different axes. One kernel could add them up
only with atomics, whose order is not fixed, or by computing the logits twice. A sample's logits
come from a kernel that gathers the weight's rows.
"""

import math

import torch
from torch import Tensor

from fastmlr.kernels import sampled_labels as kernels
from fastmlr.ops._runtime import outputs, vendor
from fastmlr.ops._runtime.triton import blocks, floats, launch
from fastmlr.ops.label_loss.labels import Labels
from fastmlr.ops.label_loss.rule import Rule
from fastmlr.ops.label_loss.triton import chunks, faults, score
from fastmlr.ops.linear_loss import allocate
from fastmlr.ops.linear_loss.sampling import Sample, sampled_columns, sampled_weights


def sample_labels(positives: Tensor, labels: int, draws: Tensor, fixed_size: bool) -> Sample:
    own, own_count = draws.new_empty(len(positives) + 1), draws.new_empty(())
    ordered = positives.sort().values
    launch(kernels.list_own_labels, (1,), own, own_count, ordered, len(ordered), labels)
    size = len(draws) - 1 if fixed_size else min(labels, int(own_count) + len(draws) - 1)
    sample = Sample(draws.new_empty(size), outputs.floats(draws, (size,)))
    programs = blocks(size, kernels.BLOCK)
    launch(kernels.draw_labels, (programs,), *sample, own, own_count, draws, size, labels)
    return sample


def linear_loss(
    layer: tuple[Tensor, Tensor, Tensor | None],
    weights: tuple[Tensor | None, ...],
    targets: Labels,
    known: Labels,
    rule: Rule,
    reduction: str,
    wanted: tuple[bool, bool, bool],
    sample: Sample | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    hidden, weight, bias = (None if x is None else x.detach() for x in layer)
    assert hidden is not None
    assert weight is not None
    (rows, d), labels = hidden.shape, len(weight)
    # Half types go to the tensor cores as they are, and the slopes are then rounded to them.
    dtype = hidden.dtype if hidden.dtype == weight.dtype else torch.float32
    hidden, scale = hidden.to(dtype), 1 / (rows * labels) if reduction == "mean" else 1.0
    total = fault = faults(targets, known, hidden, labels)
    if sample is not None:
        labels, weights = len(sample.labels), sampled_weights(weights, sample)
    value, hidden_gradient, weight_gradient, bias_gradient = allocate(hidden, labels, wanted)
    positive, classes, own = (
        value.new_ones(size) if x is None else floats(x)
        for x, size in zip(weights, (labels, labels, rows), strict=True)
    )
    hidden_gradient.zero_()
    for part in chunks(max(rows, d), labels):
        if sample is None:
            own_weight = weight[part].to(dtype)
            logits = vendor.product(hidden, own_weight.T)
            if bias is not None:
                logits += bias[part]
            entries = [x.block(rows, part.start, part.stop) for x in (targets, known)]
        else:
            logits, own_weight = _sampled_logits(hidden, weight, bias, sample.labels[part])
            entries = [_sampled_entries(x, rows, sample.labels[part]) for x in (targets, known)]
        slopes, own_weights = logits, (positive[part], classes[part], own)
        total = total + score(logits, entries, rule, own_weights, scale, None, slopes)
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
    if sample is not None:  # a bad index spoils the gradients too, so that no step is taken
        for gradient in (hidden_gradient, weight_gradient, bias_gradient):
            gradient[:1] += fault
    return value.copy_(total), hidden_gradient, weight_gradient, bias_gradient


def _sampled_logits(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor
) -> tuple[Tensor, Tensor]:
    """The logits of these labels, and their rows of the weight in hidden's type."""
    (rows, d), count = hidden.shape, len(labels)
    logits, gathered = outputs.floats(hidden, (rows, count)), hidden.new_empty(count, d)
    launch(
        kernels.sampled_logits, (blocks(rows, kernels.SIDE) * blocks(count, kernels.SIDE),),
        logits, gathered, hidden, weight, weight if bias is None else bias, labels, rows, count, d,
        *hidden.stride(), *weight.stride(), 0 if bias is None else bias.stride(0),
        int(bias is not None), "tf32x3" if hidden.dtype == torch.float32 else "tf32",
        stages=2,
    )  # fmt: skip
    return logits, gathered


def _sampled_entries(matrix: Labels, rows: int, labels: Tensor) -> Tensor | None:
    if matrix.columns is None:
        return sampled_columns(matrix, labels).values
    block = outputs.floats(labels, (rows, len(labels)))
    programs = blocks(rows, kernels.ROWS) * blocks(len(labels), kernels.COLUMNS)
    launch(
        kernels.sampled_entries, (programs,), block, *matrix[:3], labels, rows, len(labels),
        float(matrix.inverted),
    )  # fmt: skip
    return block


def _times(x: Tensor, factor: Tensor | None) -> Tensor:
    return x if factor is None else x.mul_(factor)
