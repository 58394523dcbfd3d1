import math

import torch
from torch import Tensor

from fastmlr.kernels import label_loss as kernels
from fastmlr.ops._runtime import outputs
from fastmlr.ops._runtime.triton import blocks, launch
from fastmlr.ops.label_loss import allocate
from fastmlr.ops.label_loss.labels import Labels
from fastmlr.ops.label_loss.rule import ASL, Rule

# Of a chunk of labels. Four float32 chunks, such as logits, slopes, targets and a mask, are 64 MB.
CHUNK_ENTRIES = 2**22 - 2**18

Weights = tuple[Tensor, Tensor, Tensor]  # float32, for positives [labels], classes and rows


def label_loss(
    logits: Tensor, targets: Labels, known: Labels, rule: Rule, reduction: str, with_gradient: bool
) -> tuple[Tensor, Tensor]:
    rows, labels = logits.shape
    value, gradient = allocate(logits, reduction, with_gradient)
    scale = 1 / logits.numel() if reduction == "mean" else 1.0
    dense = targets.offsets is None and known.offsets is None
    total = faults(targets, known, logits, labels)
    for part in chunks(rows, labels) if not dense else [slice(0, labels)]:
        losses = value[:, part] if reduction == "none" else None
        slopes = gradient[:, part] if with_gradient else None
        entries = [x.block(rows, part.start, part.stop) for x in (targets, known)]
        total += score(logits[:, part], entries, rule, None, scale, losses, slopes)
    if reduction == "none":
        return value if dense else value.add_(faults(targets, known, logits, labels)), gradient
    return value.copy_(total), gradient


def chunks(rows: int, labels: int) -> list[slice]:
    width = max(1, CHUNK_ENTRIES // rows)
    width -= width % 128 if width > 128 else 0  # whole tiles of the vendor's product
    return [slice(first, min(first + width, labels)) for first in range(0, labels, width)]


def faults(targets: Labels, known: Labels, like: Tensor, labels: int) -> Tensor:
    """A float64 0, or NaN if a label index is out of range: raising would wait for the device."""
    total = like.new_zeros((), dtype=torch.float64)
    for columns in (targets.columns, known.columns):
        if columns is not None:
            total.masked_fill_(((columns < -1) | (columns >= labels)).any(), math.nan)
    return total


def score(
    logits: Tensor,
    entries: list[Tensor | None],
    rule: Rule,
    weights: Weights | None,
    scale: float,
    losses: Tensor | None,
    slopes: Tensor | None,
) -> Tensor:
    """The float64 loss. `entries` are the dense targets and mask, and `slopes` may be `logits`."""
    rows, labels = logits.shape
    target_block, known_block = entries
    assert target_block is not None
    written = slopes if slopes is not None else losses
    programs = blocks(rows, kernels.ROWS) * blocks(labels, kernels.COLUMNS)
    sums = outputs.floats(logits, (programs,))
    positive, classes, own = weights or (sums,) * 3
    probability = rule.clip if rule.kind == ASL else rule.threshold
    launch(
        kernels.score_entries, (programs,), sums, logits, _readable(target_block),
        _readable(known_block), positive, classes, own,
        sums if losses is None else losses, sums if slopes is None else slopes,
        rows, labels, *logits.stride(), *target_block.stride(),
        *(logits if known_block is None else known_block).stride(),
        0 if written is None else written.stride(0),
        int(weights is not None), int(losses is not None), int(slopes is not None),
        rule.kind, *map(float, (rule.smoothing, rule.margin, rule.gamma, rule.negative_gamma)),
        float(rule.clip), float(rule.hill_weight), _logit(probability), scale, warps=4,
    )  # fmt: skip
    return sums.sum(dtype=torch.float64) * scale


def _readable(block: Tensor | None) -> Tensor | None:
    return block.view(torch.uint8) if block is not None and block.dtype == torch.bool else block


def _logit(p: float) -> float:
    """Finite, because Triton would take an infinite argument for a float64."""
    return math.log(p / (1 - p)) if 0 < p < 1 else math.copysign(3e38, p - 0.5)
