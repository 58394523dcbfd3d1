import math

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from fastmlr.ops._runtime.reference_math import precise, result_dtype
from fastmlr.ops.label_loss.labels import AnyLabels, to_dense
from fastmlr.ops.label_loss.rule import ASL, HILL, SPLC, SQUARED_HINGE, Rule, find_rule


def label_loss(
    logits: Tensor,
    targets: AnyLabels,
    known: AnyLabels | None = None,
    *,
    loss: object = "bce",
    reduction: str = "mean",
) -> Tensor:
    """The loss that `Rule` defines."""
    losses = entry_losses(precise(logits), targets, known, find_rule(loss))
    return reduce(losses, reduction).to(result_dtype(logits))


def reduce(losses: Tensor, reduction: str) -> Tensor:
    if reduction == "none":
        return losses
    return losses.mean() if reduction == "mean" else losses.sum()


def entry_losses(
    x: Tensor,
    targets: AnyLabels,
    known: AnyLabels | None,
    rule: Rule,
    pos_weight: Tensor | float = 1,
) -> Tensor:
    """t·ℓ⁺(x) + (1 − t)·ℓ⁻(x), for logits [rows, labels] in the working precision."""
    t = to_dense(targets, x.shape[1]).to(x.dtype).clamp(0, 1)
    if known is None:
        unknown = (t == 0) & (rule.kind == SPLC)
    else:
        unknown = ~(to_dense(known, x.shape[1]) > 0)
    t = rule.smoothing + (1 - 2 * rule.smoothing) * t.masked_fill(unknown, 0)
    if rule.ignores_unknown:
        x = x.masked_fill(unknown, 0)  # so that a NaN there reaches no gradient
    positive, negative = _positive_and_negative(x, unknown, rule)
    # A side that does not count may be infinite.
    positive = positive.masked_fill((t == 0) & positive.isinf(), 0)
    negative = negative.masked_fill((t == 1) & negative.isinf(), 0)
    losses = pos_weight * t * positive + (1 - t) * negative
    return losses.masked_fill(unknown, 0) if rule.ignores_unknown else losses


def _positive_and_negative(x: Tensor, unknown: Tensor, rule: Rule) -> tuple[Tensor, Tensor]:
    if rule.kind == SQUARED_HINGE:
        return (1 - x).relu().square(), (1 + x).relu().square()
    if rule.kind == HILL:
        # (weight − p)·p² as a polynomial in q = 1 − p where p is large, so that nothing cancels.
        p, q, weight = x.sigmoid(), (-x).sigmoid(), rule.hill_weight
        large = weight - 1 + q * (3 - 2 * weight + q * (weight - 3 + q))
        negative = torch.where(x > 0, large, (weight - p) * p.square())
        return _focal(x - rule.margin, rule.gamma), negative
    if rule.kind == SPLC:
        relabelled = unknown & (x.sigmoid() > rule.threshold)
        negative = _focal(torch.where(relabelled, x, -x), rule.gamma)
        return _focal(x - rule.margin, rule.gamma), negative
    log_p, log_absent = logsigmoid(x), logsigmoid(-x)
    if rule.kind != ASL:
        return -log_p, -log_absent
    if rule.clip:
        log_absent = log_absent.logaddexp(x.new_full((), math.log(rule.clip))).clamp(max=0)
    clipped = (x.detach().sigmoid() - rule.clip).clamp(min=0)
    positive_weight = (-x.detach()).sigmoid() ** rule.gamma
    return -positive_weight * log_p, -(clipped**rule.negative_gamma) * log_absent


def _focal(x: Tensor, gamma: float) -> Tensor:
    """−(1 − p)^γ log p. Through logarithms, as the power's own gradient is infinite at p = 1."""
    return -torch.exp(gamma * logsigmoid(-x)) * logsigmoid(x)
