"""Which labels a sampled step takes, in plain PyTorch. The kernels choose the same ones.

A batch's own labels are all taken. The R others are ranked, and the ranks cut into S runs of nearly
equal length. One rank is drawn from each run, and all are then turned by one random offset, modulo
R. So no label comes twice, each has the chance S / R, and the work does not depend on R.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastmlr.ops._runtime.reference_math import precise
from fastmlr.ops.label_loss.labels import Labels


class Sample(NamedTuple):
    labels: Tensor  # int64, strictly rising
    weights: Tensor  # 1 for the batch's own labels, and R / S for the drawn ones


def has_fixed_size(target_columns: Tensor | None) -> bool:
    """Counting a batch's own labels would wait for a GPU. There, the sample has a place for each
    listed target, and the places that padding and repeats leave free go to further negatives.
    """
    return target_columns is not None and not target_columns.is_cpu


def random_draws(
    targets: Labels, labels: int, negatives: int, generator: torch.Generator | None
) -> Tensor:
    """The offset, and then a number for each label that may have to be drawn."""
    assert targets.values is not None
    if targets.inverted:  # nearly every label is the batch's own, so all are taken
        negatives = labels
    elif has_fixed_size(targets.columns):
        negatives = negatives + targets.values.shape[0]
    shape, device = (min(negatives, labels) + 1,), targets.values.device
    if generator is None:  # beside that keyword, torch.compile takes no symbolic shape
        return torch.randint(2**62, shape, device=device)
    return torch.randint(2**62, shape, generator=generator, device=device)


def positive_columns(targets: Labels, known: Labels) -> Tensor:
    """The batch's own labels in any order, with repeats and −1s. A NaN counts, so that it shows."""
    values = targets.values
    assert values is not None
    if targets.columns is not None:
        return targets.columns.masked_fill(values <= 0, -1)
    if values.dtype == torch.bool:
        values = values.view(torch.uint8)
    elif (is_known := known.block(values.shape[0], 0, values.shape[1])) is not None:
        values = values.masked_fill(values.isnan() & ~(is_known > 0), 0)
    return (~(values.amax(dim=0) <= 0)).nonzero()[:, 0]


def sample_labels(positives: Tensor, labels: int, draws: Tensor, fixed_size: bool) -> Sample:
    """From `positive_columns` and `random_draws`. An index out of range counts as padding."""
    positives = torch.cat([positives, positives.new_full((1,), -1)])  # never empty
    own = positives.masked_fill((positives < 0) | (positives >= labels), labels).sort().values
    own = own.masked_fill(own.diff(prepend=own[:1] - 1) == 0, labels).sort().values
    own_count = (own < labels).sum()
    size: Any = draws.shape[0] - 1  # symbolic under torch.compile
    if not fixed_size:
        size = torch.sym_min(labels, torch.sym_max(own_count.item(), 0) + size)
    others, drawn = (labels - own_count).clamp(min=1), (size - own_count).clamp(min=1)

    places = torch.arange(size, device=own.device)
    runs = (places - own_count).clamp(min=0)
    starts, ends = runs * others // drawn, (runs + 1) * others // drawn
    ranks = (starts + draws[runs + 1] % (ends - starts) + draws[0] % others) % others
    others_below = own - torch.arange(own.shape[0], device=own.device)
    passed = torch.searchsorted(others_below.masked_fill(own == labels, labels), ranks, right=True)

    is_own = places < own_count
    chosen, order = torch.where(is_own, own[places * is_own], ranks + passed).sort()
    return Sample(chosen, torch.where(is_own[order], 1, precise(others) / drawn))


def sampled_columns(matrix: Labels, chosen: Tensor) -> Labels:
    """The columns `chosen`, numbered from 0. Only `Labels.block` may read a sparse result, as the
    entries of all other columns become padding where they stand.
    """
    if matrix.values is None:
        return matrix
    if matrix.columns is None:
        return Labels(matrix.values.index_select(1, chosen))
    places = torch.searchsorted(chosen, matrix.columns).clamp(max=chosen.shape[0] - 1)
    columns = places.masked_fill(chosen[places] != matrix.columns, -1)
    return Labels(matrix.values, matrix.offsets, columns, matrix.inverted)


def sampled_weights(
    weights: tuple[Tensor | None, ...], sample: Sample
) -> tuple[Tensor | None, ...]:
    """The weights of positives, classes and rows for the sample's labels, times its own."""
    positive, classes = (
        None if x is None else x.index_select(0, sample.labels) for x in weights[:2]
    )
    return positive, sample.weights if classes is None else classes * sample.weights, weights[2]
