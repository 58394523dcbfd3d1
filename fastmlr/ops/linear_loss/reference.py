import torch
from torch import Tensor

from fastmlr.ops._runtime.reference_math import precise, result_dtype
from fastmlr.ops.label_loss.labels import AnyLabels
from fastmlr.ops.label_loss.reference import entry_losses, reduce
from fastmlr.ops.label_loss.rule import Rule, find_rule


def linear_loss(
    hidden: Tensor,
    weight: Tensor,
    targets: AnyLabels,
    *,
    bias: Tensor | None = None,
    loss: object = "bce",
    known: AnyLabels | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
    class_weight: Tensor | None = None,
    row_weight: Tensor | None = None,
    smoothing: float = 0,
) -> Tensor:
    """Σ_ij r_i c_j (w_j t_ij ℓ⁺(x_ij) + (1 − t_ij) ℓ⁻(x_ij)), with x = H·Wᵀ + b in full.

    Args:
        hidden: H, [batch, d].
        weight: W, [labels, d].
        targets: t, [batch, labels].
        bias: b, [labels].
        loss: Gives ℓ⁺ and ℓ⁻.
        known: [batch, labels].
        reduction: "mean", "sum" or "none".
        pos_weight: w, [labels].
        class_weight: c, [labels].
        row_weight: r, [batch].
        smoothing: Moves each t towards ½.

    Returns:
        The loss that `fastmlr.linear_loss` defines.

    Example:
        >>> import torch, fastmlr
        >>> fastmlr.reference.linear_loss(torch.ones(2, 3), torch.zeros(2, 3), torch.eye(2))
        tensor(0.6931)
    """
    rule, reduction = settle(loss, smoothing, reduction)
    logits = precise(hidden) @ precise(weight).T
    if bias is not None:
        logits = logits + precise(bias)
    losses = entry_losses(
        logits, targets, known, rule, 1 if pos_weight is None else precise(pos_weight)
    )
    if class_weight is not None:
        losses = losses * precise(class_weight)
    if row_weight is not None:
        losses = losses * precise(row_weight)[:, None]
    return reduce(losses, reduction).to(torch.promote_types(result_dtype(hidden), weight.dtype))


def settle(loss: object, smoothing: float, reduction: str) -> tuple[Rule, str]:
    """A module's own smoothing and reduction hold where the call's are left at their defaults."""
    rule = find_rule(loss)
    if smoothing:
        rule = Rule(rule.kind, smoothing, *rule[2:])
    return rule, getattr(loss, "reduction", reduction) if reduction == "mean" else reduction
