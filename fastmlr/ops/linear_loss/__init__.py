from typing import Any

import torch
from torch import Tensor

from fastmlr._core import checks, compat
from fastmlr.ops._runtime import outputs, routing
from fastmlr.ops._runtime.registration import (
    Operator,
    chain,
    first_order_only,
    needs_gradient,
    save,
)
from fastmlr.ops._runtime.routing import Backend
from fastmlr.ops.label_loss import choose
from fastmlr.ops.label_loss.labels import AnyLabels, Labels, check_labels, for_kernels
from fastmlr.ops.label_loss.rule import REDUCTIONS, Rule
from fastmlr.ops.linear_loss import reference
from fastmlr.ops.linear_loss.buffered import AddedAtOnce, AddedInBackward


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
    weight_gradient: Tensor | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """A multi-label loss of the logits hidden·weightᵀ + bias, without storing them.

    One pass gives the value and the gradients. It is exact: no label is sampled. Where the loss has
    no slope at easy negatives, as ASL and the hinge have none, the CPU kernels skip their work.

    Args:
        hidden: [batch, d].
        weight: [labels, d], as `torch.nn.Linear` holds it.
        targets: [batch, labels] as a dense or sparse tensor, or a `LabelIndices`. A target t
            between 0 and 1 costs t times a positive's loss and 1 − t times a negative's.
        bias: [labels].
        loss: "bce", "asl", "squared_hinge", "hill" or "splc", or a label loss of `fastmlr.nn`.
        known: Which labels are known, in any of the forms of `targets`. Each loss treats the others
            as its module does.
        reduction: "mean" or "sum" over all batch × labels entries; or "none", which stores them.
            Left at "mean", it gives way to a module's own.
        pos_weight: [labels]. Multiplies the loss of each label's positives.
        class_weight: [labels]. Multiplies all of each label's loss.
        row_weight: [batch]. Multiplies each row's loss.
        smoothing: In [0, 0.5). Targets of 0 and 1 become `smoothing` and 1 − `smoothing`.
        weight_gradient: A contiguous float32 [labels, d] that you keep, such as `weight.grad`. By
            the end of the backward pass the weight's gradient has been added to it, in place of
            going through autograd, so no tensor of that size is made. Zero it before this call, not
            between the call and `backward`: the CPU kernels add to it at once.
        backend: "auto", "cpu", "triton" or "reference".

    Returns:
        A scalar in at least float32, or with `reduction="none"` [batch, labels].

    Example:
        >>> import torch, fastmlr
        >>> hidden, weight = torch.ones(2, 8), torch.zeros(1000, 8, requires_grad=True)
        >>> positives = fastmlr.LabelIndices(torch.tensor([[3, 999], [3, -1]]))
        >>> loss = fastmlr.linear_loss(hidden, weight, positives, loss="squared_hinge")
        >>> loss.backward()
        >>> round(loss.item(), 4), weight.grad[3:5, 0]  # label 3 is pulled up, and label 4 down
        (1.0, tensor([-0.0020,  0.0020]))
    """
    checks.tensor("hidden", hidden, (2,), "[batch, d]")
    checks.tensor("weight", weight, (2,), "[labels, d]")
    rows, labels = shape = hidden.shape[0], weight.shape[0]
    checks.shape("weight", weight, (labels, hidden.shape[1]), "to match hidden")
    checks.same_device("weight", weight, "hidden", hidden)
    weights = {"pos_weight": pos_weight, "class_weight": class_weight, "row_weight": row_weight}
    for name, vector in ({"bias": bias} | weights).items():
        if vector is not None:
            checks.tensor(name, vector, (1,), "[batch]" if name == "row_weight" else "[labels]")
            size = rows if name == "row_weight" else labels
            checks.shape(name, vector, (size,), "to match the logits")
            checks.same_device(name, vector, "hidden", hidden)
    check_labels("targets", targets, shape, hidden)
    if known is not None:
        check_labels("known", known, shape, hidden)
    checks.choice("reduction", reduction, REDUCTIONS)
    smoothing = checks.number("smoothing", smoothing, low=0, below=0.5)
    rule, reduction = reference.settle(loss, smoothing, reduction)
    name, widest = ("weight", weight) if weight.dtype == torch.float64 else ("hidden", hidden)
    chosen = choose(backend, name, widest, targets=targets, **weights)
    if reduction == "none":  # its result is as large as the logits, so there is nothing to gain
        checks.choice("backend with reduction='none'", backend, ("auto", "reference"))
        chosen = "reference"

    if weight_gradient is not None and _check_buffer(weight_gradient, weight):
        if chosen == "cpu" and _is_eager(hidden, weight, weight_gradient):
            rest = (
                tuple(weights.values()),
                for_kernels(targets),
                for_kernels(known),
                rule,
                reduction,
            )
            return AddedAtOnce.apply(hidden, weight, bias, weight_gradient, rest)
        weight = AddedInBackward.apply(weight, weight_gradient)
    if chosen == "reference":
        return reference.linear_loss(
            hidden, weight, targets, bias=bias, loss=rule, known=known, reduction=reduction,
            pos_weight=pos_weight, class_weight=class_weight, row_weight=row_weight,
        )  # fmt: skip
    value: Tensor = _linear_loss(
        chosen, hidden, weight, bias, *weights.values(), *for_kernels(targets), *for_kernels(known),
        rule.kind, list(rule[1:]), reduction, *map(needs_gradient, (hidden, weight, bias)),
    )[0]  # fmt: skip
    return value


def _is_eager(*tensors: Tensor) -> bool:
    return not torch.compiler.is_compiling() and all(map(compat.is_plain, tensors))


def _check_buffer(buffer: Tensor, weight: Tensor) -> bool:
    """Whether this call has a gradient for it."""
    checks.tensor("weight_gradient", buffer, (2,), "[labels, d]")
    checks.shape("weight_gradient", buffer, weight.shape, "like weight")
    checks.same_device("weight_gradient", buffer, "weight", weight)
    if buffer.dtype != torch.promote_types(weight.dtype, torch.float32):
        raise TypeError(
            f"weight_gradient must be float32, or float64 beside such a weight, got {buffer.dtype}"
        )
    if not buffer.is_contiguous() or buffer.requires_grad:
        raise ValueError(
            "weight_gradient must be contiguous and need no gradient, got one that is not"
        )
    return needs_gradient(weight)


def allocate(
    hidden: Tensor, weight: Tensor, wanted: tuple[bool, ...]
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The loss, and its gradients for `hidden`, `weight` and the bias."""
    return (
        outputs.floats(hidden, ()),
        outputs.floats(hidden, hidden.shape, wanted[0]),
        outputs.floats(hidden, weight.shape, wanted[1]),
        outputs.floats(hidden, weight.shape[:1], wanted[2]),
    )


@Operator
def _linear_loss(
    backend: str,
    hidden: Tensor, weight: Tensor, bias: Tensor | None,
    pos_weight: Tensor | None, class_weight: Tensor | None, row_weight: Tensor | None,
    targets: Tensor, target_offsets: Tensor | None, target_columns: Tensor | None,
    targets_inverted: bool,
    known: Tensor | None, known_offsets: Tensor | None, known_columns: Tensor | None,
    known_inverted: bool,
    kind: int, settings: list[float], reduction: str,
    with_hidden: bool, with_weight: bool, with_bias: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    return routing.launchers(__name__, backend).linear_loss(
        (hidden, weight, bias),
        (pos_weight, class_weight, row_weight),
        Labels(targets, target_offsets, target_columns, targets_inverted),
        Labels(known, known_offsets, known_columns, known_inverted),
        Rule(kind, *settings),
        reduction,
        (with_hidden, with_weight, with_bias),
    )


@_linear_loss.register_fake
def _(backend: str, hidden: Tensor, weight: Tensor, *rest: Any) -> Any:
    return allocate(hidden, weight, wanted=rest[-3:])


class LinearLoss(torch.autograd.Function):
    """The kernel gives the gradients with the value, so the backward pass only scales them."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        wanted = ctx.needs_input_grad[1:4]  # vmap hides these from `linear_loss`
        value, *gradients = _linear_loss(*arguments[:-3], *wanted)
        save(ctx, *gradients, constants=tuple(gradients))
        return value, *gradients

    @staticmethod
    @first_order_only
    def backward(ctx: Any, upstream: Tensor, *_: None) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad
        hidden, weight, bias = (
            chain(gradient, upstream) if needed else None
            for gradient, needed in zip(ctx.saved_tensors, wanted[1:4], strict=True)
        )
        return None, hidden, weight, bias, *[None] * (len(wanted) - 4)


_linear_loss.register_autograd(LinearLoss)
