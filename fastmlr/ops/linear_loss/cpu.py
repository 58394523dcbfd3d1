import torch
from torch import Tensor

from fastmlr.ops._runtime import bfloat16, routing
from fastmlr.ops._runtime.cpu import module
from fastmlr.ops._runtime.crossovers import CROSSOVERS
from fastmlr.ops.label_loss.cpu import flatten
from fastmlr.ops.label_loss.labels import Labels
from fastmlr.ops.label_loss.rule import REDUCTIONS, Rule
from fastmlr.ops.linear_loss import cpu_vendor as vendor
from fastmlr.ops.linear_loss.cpu_vendor import Layer, Results
from fastmlr.ops.linear_loss.sampling import Sample, sampled_columns, sampled_weights

_FIGURES = CROSSOVERS["linear_loss", "cpu"]
_SKIPPING_SHARES = {
    None: _FIGURES["most non-zero share of a tile to skip the rest"],
    "dense": -1.0,
    "skipping": 1.0,
}
_MOST_DIRECT = 8  # rows or labels: the kernel's `kMostDirect`


def sample_labels(positives: Tensor, labels: int, draws: Tensor, fixed_size: bool) -> Sample:
    return Sample(*module.sample_labels(positives, labels, draws))


def linear_loss(
    layer: Layer,
    weights: tuple[Tensor | None, ...],
    targets: Labels,
    known: Labels,
    rule: Rule,
    reduction: str,
    wanted: tuple[bool, bool, bool],
    sample: Sample | None,
) -> Results:
    route, chosen = routing.forced_route(), None
    share: float | None = _SKIPPING_SHARES.get(route, _SKIPPING_SHARES[None])
    if sample is not None:
        # The kernel gathers the weight's rows, and the columns of sparse labels.
        chosen, weights = sample.labels, sampled_weights(weights, sample)
        layer = layer[0], layer[1], None if layer[2] is None else layer[2].index_select(0, chosen)
        targets, known = (
            sampled_columns(x, chosen) if x.columns is None else x for x in (targets, known)
        )
    elif route not in ("dense", "skipping") and all(x is None for x in weights):
        rows, labels = layer[0].shape[0], layer[1].shape[0]
        wins = bfloat16.UNIT and (route == "bfloat16" if route else vendor.wins_in_bfloat16(layer))
        if wins and vendor.serves_in_bfloat16(layer, (targets, known), rule):
            return vendor.in_bfloat16(layer, targets, known, rule, reduction, wanted)
        wins = route == "direct" if route else _direct_wins(rows, labels, layer[1])
        if wins and min(rows, labels) <= _MOST_DIRECT and rows * labels <= vendor.MOST_LOGITS:
            share = None
        elif (
            route == "vendor" or vendor.wins_in_float32(layer, rule)
        ) and vendor.serves_in_float32(layer):
            return vendor.in_float32(layer, targets, known, rule, reduction, wanted)
    value, for_hidden, for_weight, for_bias = module.linear_loss(
        *layer, *weights, *flatten(targets), *flatten(known), *rule, REDUCTIONS.index(reduction),
        share, *wanted, chosen,
    )  # fmt: skip
    if layer[1].dtype == torch.bfloat16:  # as the bfloat16 route gives it
        for_weight = for_weight.bfloat16()
    return value, for_hidden, for_weight, for_bias


def _direct_wins(rows: int, labels: int, weight: Tensor) -> bool:
    if rows <= _FIGURES["most rows, to go direct"]:  # it would have to copy any other weight
        return weight.dtype == torch.float32 and weight.is_contiguous()
    return labels <= _MOST_DIRECT and weight.shape[1] >= _FIGURES["least width, to go direct"]
