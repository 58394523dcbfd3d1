from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fastmlr._core import compat
from fastmlr._core.sparse_gradients import guard_optimisers
from fastmlr.ops._runtime.reference_math import precise, result_dtype
from fastmlr.ops.label_loss.labels import AnyLabels, Labels, for_kernels
from fastmlr.ops.label_loss.reference import entry_losses
from fastmlr.ops.label_loss.rule import Rule, find_rule
from fastmlr.ops.linear_loss import sampling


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
    negatives: int | None = None,
    generator: torch.Generator | None = None,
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
        negatives: S. Then j runs over the batch's own labels and S of the R others, whose c_j is
            multiplied by R / S.
        generator: Draws those.

    Returns:
        The loss that `fastmlr.linear_loss` defines.

    Example:
        >>> import torch, fastmlr
        >>> fastmlr.reference.linear_loss(torch.ones(2, 3), torch.zeros(2, 3), torch.eye(2))
        tensor(0.6931)
    """
    rule, reduction = settle(loss, smoothing, reduction)
    labels = weight.shape[0]
    if negatives is not None and reduction != "none":
        matrices = for_kernels(targets), for_kernels(known)
        sample = _draw_sample(*matrices, labels, negatives, generator)
        targets, known = (
            _columns(given, matrix, sample.labels)
            for given, matrix in zip((targets, known), matrices, strict=True)
        )
        hidden = hidden + 0 * sample.weights[0]  # a bad index's NaN reaches the weight's gradient
        weight, bias = _rows(weight, sample.labels), _rows(bias, sample.labels)
        weights = pos_weight, class_weight, row_weight
        pos_weight, class_weight, row_weight = sampling.sampled_weights(weights, sample)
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
    if reduction != "none":
        losses = losses.sum() / (hidden.shape[0] * labels if reduction == "mean" else 1)
    return losses.to(torch.promote_types(result_dtype(hidden), weight.dtype))


def _draw_sample(
    targets: Labels, known: Labels, labels: int, negatives: int, generator: torch.Generator | None
) -> sampling.Sample:
    if not torch.compiler.is_compiling():
        guard_optimisers()
    draws = sampling.random_draws(targets, labels, negatives, generator)
    positives = sampling.positive_columns(targets, known)
    fixed_size = sampling.has_fixed_size(targets.columns)
    chosen, weights = sampling.sample_labels(positives, labels, draws, fixed_size)
    for name, columns in {"targets": targets.columns, "known": known.columns}.items():
        if columns is None:
            continue
        invalid = ((columns < -1) | (columns >= labels)).any()
        if columns.is_cpu and not torch.compiler.is_compiling() and invalid:
            raise ValueError(f"{name} must hold label indices below {labels}, or -1")
        weights = weights.masked_fill(invalid, torch.nan)  # where raising would wait
    return sampling.Sample(chosen, weights)


def _columns(given: AnyLabels | None, matrix: Labels, chosen: Tensor) -> Any:
    """Dense, and with its gradient where it was given dense."""
    if matrix.offsets is None:
        return given.index_select(1, chosen) if isinstance(given, Tensor) else None
    rows = matrix.offsets.shape[0] - 1
    return sampling.sampled_columns(matrix, chosen).block(rows, 0, chosen.shape[0])


def _rows(x: Tensor | None, chosen: Tensor) -> Any:
    """x[chosen], with a sparse gradient for a leaf."""
    if x is None:
        return None
    sparse = x.is_leaf and not compat.in_functional_gradient()
    if x.ndim == 1:
        return torch.gather(x, 0, chosen, sparse_grad=sparse)
    return functional.embedding(chosen, x, sparse=sparse)


def settle(loss: object, smoothing: float, reduction: str) -> tuple[Rule, str]:
    """A module's own smoothing and reduction hold where the call's are left at their defaults."""
    rule = find_rule(loss)
    if smoothing:
        rule = Rule(rule.kind, smoothing, *rule[2:])
    return rule, getattr(loss, "reduction", reduction) if reduction == "mean" else reduction
