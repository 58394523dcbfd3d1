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
from fastmlr.ops._runtime.gpu_sorting import stable_sort
from fastmlr.ops._runtime.triton import blocks, launch
from fastmlr.ops.label_loss.labels import Labels
from fastmlr.ops.label_loss.rule import Rule
from fastmlr.ops.label_loss.triton import Scorer
from fastmlr.ops.linear_loss import allocate
from fastmlr.ops.linear_loss.sampling import Sample

CHUNK_BYTES = 60 * 10**6


def sample_labels(positives: Tensor, labels: int, draws: Tensor, fixed_size: bool) -> Sample:
    own, own_count = draws.new_empty(positives.shape[0] + 1), draws.new_empty(())
    ordered = stable_sort(positives)[0]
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
    (hidden, weight), bias = (x.detach() for x in layer[:2]), layer[2]
    (rows, d), labels = hidden.shape, weight.shape[0]
    # Half types go to the tensor cores as they are, and the slopes are then rounded to them.
    dtype = hidden.dtype if hidden.dtype == weight.dtype else torch.float32
    hidden, count = hidden.to(dtype), labels if sample is None else sample.labels.shape[0]
    value, for_hidden, for_weight, for_bias = allocate(hidden, count, wanted, weight.dtype)
    copies_rows = sample is not None or weight.dtype != dtype
    width = CHUNK_BYTES // (rows * (4 if dtype == torch.float32 else 6) + 8 * d * copies_rows)
    width = width - width % 128 or max(1, width)  # whole tiles of the vendor's product
    widths = [min(width, count - first) for first in range(0, count, width)]
    matrices, vectors = (targets, known), (bias, *weights)
    scorer = Scorer(hidden, labels, widths, matrices, rule, reduction, vectors, sample)

    def take_chunk(first: int) -> None:
        def own(x: Tensor) -> Tensor:
            return x if count <= width else x[first : first + width]

        if sample is None:
            own_weight = own(weight).to(dtype)
            logits = vendor.product(hidden, own_weight.T)
        else:
            logits, own_weight = _sampled_logits(hidden, weight, own(sample.labels))
        slopes = logits.new_empty(logits.shape, dtype=dtype) if dtype == torch.bfloat16 else logits
        scorer.score(logits, None, slopes if any(wanted) else None)
        if wanted[2]:
            torch.sum(slopes, dim=0, dtype=torch.float32, out=own(for_bias))
        largest = None
        if dtype == torch.float16 and any(wanted[:2]):  # the slopes of a mean would underflow
            largest = torch.linalg.vector_norm(slopes, math.inf).clamp_min(1e-30)
            slopes = slopes.div_(largest).to(dtype)
        if wanted[0]:
            part = _times(
                vendor.product(slopes, own_weight, None if first else for_hidden), largest
            )
            if first:
                for_hidden.add_(part)
        if wanted[1]:
            _times(vendor.product(slopes.T, hidden, own(for_weight)), largest)

    for first in range(0, count, width):
        take_chunk(first)  # in a function, so that its blocks are freed before the next are made
    scorer.add_up(value)
    return value, for_hidden, for_weight, for_bias


def _sampled_logits(hidden: Tensor, weight: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The products with these labels' rows of the weight, and those rows in hidden's type."""
    (rows, d), count = hidden.shape, labels.shape[0]
    logits, gathered = outputs.floats(hidden, (rows, count)), hidden.new_empty(count, d)
    depth = 32 if d % 16 == 0 else 16  # rows that are not aligned take more registers to load
    launch(
        kernels.sampled_logits, (blocks(rows, kernels.SIDE) * blocks(count, kernels.SIDE),),
        logits, gathered, hidden, weight, labels, rows, count, d, *hidden.stride(),
        *weight.stride(), "tf32x3" if hidden.dtype == torch.float32 else "tf32", depth,
        stages=3, warps=4,
    )  # fmt: skip
    return logits, gathered


def _times(x: Tensor, factor: Tensor | None) -> Tensor:
    return x if factor is None else x.mul_(factor)
