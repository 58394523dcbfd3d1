import torch
from torch import Tensor

from fastmlr.ops._runtime import routing
from fastmlr.ops._runtime.cpu import module
from fastmlr.ops._runtime.crossovers import CROSSOVERS
from fastmlr.ops.label_loss.cpu import flatten, label_loss
from fastmlr.ops.label_loss.labels import Labels
from fastmlr.ops.label_loss.rule import NAMED, REDUCTIONS, Rule
from fastmlr.ops.linear_loss.sampling import Sample, sampled_columns, sampled_weights

_FIGURES = CROSSOVERS["linear_loss", "cpu"]
_SKIPPING_SHARES = {
    None: _FIGURES["most non-zero share of a tile to skip the rest"],
    "dense": -1.0,
    "skipping": 1.0,
}
_SKIPPING_KINDS = NAMED["asl"].kind, NAMED["squared_hinge"].kind
_MOST_STORED_LOGITS = 2**22  # with their slopes, 32 MB

Layer = tuple[Tensor, Tensor, Tensor | None]  # hidden, weight and bias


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
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    route, chosen = routing.forced_route(), None
    if sample is not None:
        # The kernel gathers the weight's rows, and the columns of sparse labels.
        chosen, weights = sample.labels, sampled_weights(weights, sample)
        layer = layer[0], layer[1], None if layer[2] is None else layer[2].index_select(0, chosen)
        targets, known = (
            sampled_columns(x, chosen) if x.columns is None else x for x in (targets, known)
        )
    elif (
        route == "vendor" or (route not in ("dense", "skipping") and _vendor_wins(layer, rule))
    ) and _vendor_serves(layer, weights):
        return _by_vendor(layer, targets, known, rule, reduction, wanted)
    share = _SKIPPING_SHARES.get(route, _SKIPPING_SHARES[None])
    return module.linear_loss(
        *layer, *weights, *flatten(targets), *flatten(known), *rule, REDUCTIONS.index(reduction),
        share, *wanted, chosen,
    )  # fmt: skip


def _vendor_wins(layer: Layer, rule: Rule) -> bool:
    rows, (labels, d) = layer[0].shape[0], layer[1].shape
    if labels <= _FIGURES["most labels, for the vendor's products"]:
        return rows * d >= _FIGURES["fewest hidden values with that few labels"]
    return d >= _FIGURES["least width with any labels"] and rule.kind not in _SKIPPING_KINDS


def _vendor_serves(layer: Layer, weights: tuple[Tensor | None, ...]) -> bool:
    """Only a small unweighted layer, and only while torch multiplies in full float32."""
    return (
        layer[0].shape[0] * layer[1].shape[0] <= _MOST_STORED_LOGITS
        and all(x is None or x.dtype == torch.float32 for x in layer)
        and all(x is None for x in weights)
        and torch.backends.mkldnn.matmul.fp32_precision in ("none", "ieee")  # type: ignore[attr-defined]
    )


def _by_vendor(
    layer: Layer, targets: Labels, known: Labels, rule: Rule, reduction: str,
    wanted: tuple[bool, bool, bool],
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """Autocast leaves alone a product that is given its output, which grows to fit."""
    hidden, weight, bias = layer
    logits, for_hidden, for_weight, for_bias = (hidden.new_empty(0) for _ in range(4))
    with torch.no_grad():
        torch.mm(hidden, weight.T, out=logits)
        if bias is not None:
            logits += bias
        value, slopes = label_loss(logits, targets, known, rule, reduction, any(wanted))
        if wanted[0]:
            torch.mm(slopes, weight, out=for_hidden)
        if wanted[1]:
            torch.mm(slopes.T, hidden, out=for_weight)
        if wanted[2]:
            torch.sum(slopes, dim=0, out=for_bias)
    return value, for_hidden, for_weight, for_bias
