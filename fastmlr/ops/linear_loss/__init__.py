from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastmlr._core import checks, compat
from fastmlr._core.sparse_gradients import guard_optimisers
from fastmlr.ops._runtime import outputs, routing
from fastmlr.ops._runtime.registration import (
    Operator,
    chain,
    changes_nothing,
    first_order_only,
    needs_gradient,
    save,
)
from fastmlr.ops._runtime.routing import Backend
from fastmlr.ops.label_loss import choose
from fastmlr.ops.label_loss.labels import (
    AnyLabels,
    LabelIndices,
    Labels,
    check_labels,
    for_kernels,
)
from fastmlr.ops.label_loss.rule import REDUCTIONS, Rule
from fastmlr.ops.linear_loss import reference, sampling

Layer = tuple[Tensor, Tensor, Tensor | None]  # hidden, weight and bias
_VECTORS = ("bias", "pos_weight", "class_weight", "row_weight")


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
    backend: Backend = "auto",
) -> Tensor:
    """A multi-label loss of the logits hidden·weightᵀ + bias, without storing them.

    One pass gives the value and the gradients. Where the loss has no slope at easy negatives, as
    ASL and the hinge have none, the CPU kernels skip their work.

    With `negatives`, a step's cost does not grow with the labels. It takes the batch's own labels,
    which are positive in any of its rows, and that many of the others at random, weighted to stand
    for them all. The loss and its gradients are then right on average. Those of `weight` and `bias`
    are sparse tensors with the sample's rows alone, for an optimiser of `fastmlr.optim`.

    With ℓ⁺ and ℓ⁻ the costs of a positive and a negative, x a logit and t its target, it sums

        row_weight_i · class_weight_j · (pos_weight_j · t_ij · ℓ⁺(x_ij) + (1 − t_ij) · ℓ⁻(x_ij))

    - A target is clamped to [0, 1]. A NaN one gives NaN, unless `known` leaves it out.
    - An index outside [−1, labels) raises on the CPU. On a GPU that would mean waiting for the
      device, so the loss and the weight's gradient hold NaN, and a row optimiser leaves out the
      step.
    - Sparse tensors as targets are coalesced at each call, so they suit neither `torch.compile` nor
      a CUDA graph. `LabelIndices` suits both.
    - "auto" takes the reference, which stores the logits, for `reduction="none"` and where targets
      or weights need a gradient.
    - Gradients are summed in float32, so a half-precision weight needs that copy too, except in
      bfloat16 on the CPU for up to 256 rows. There torch cannot add up sparse gradients in float16,
      and raises; bfloat16 accumulates.
    - Smoothing gives every entry a slope, so nothing is skipped.

    Of R other labels, each is drawn with the chance `negatives` / R, and all of them if that is 1
    or more. Checkpointing draws the same sample again from torch's seed, but does not restore a
    `generator`. On the CPU the sample's size depends on the data, which ends a compiled graph there
    unless `fullgraph=True`. On a GPU it has a place for each listed target too, and those that
    padding and repeats leave free go to further negatives.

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
        negatives: How many labels to draw, at least 1. By default, and with `reduction="none"`,
            all labels count and the gradients are dense. So is the gradient of a weight or bias
            that was computed from other tensors.
        generator: Draws the sample, in place of torch's own generator for the device.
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
        >>> loss = fastmlr.linear_loss(hidden, weight, positives, negatives=10)
        >>> (gradient,) = torch.autograd.grad(loss, weight)
        >>> round(loss.item(), 4), gradient.values().shape  # the batch's 2 labels, and 10 others
        (0.6931, torch.Size([12, 8]))
    """
    checks.tensor("hidden", hidden, (2,), "[batch, d]")
    checks.tensor("weight", weight, (2,), "[labels, d]")
    (rows, d), (labels, width) = hidden.shape, weight.shape
    if width != d:
        checks.shape("weight", weight, (labels, d), "to match hidden")
    checks.same_device("weight", weight, "hidden", hidden)
    shape, weights = (rows, labels), (pos_weight, class_weight, row_weight)
    vectors = {}
    for name, vector in zip(_VECTORS, (bias, *weights), strict=True):
        if vector is not None:
            checks.tensor(name, vector, (1,), "[batch]" if name == "row_weight" else "[labels]")
            size = rows if name == "row_weight" else labels
            checks.shape(name, vector, (size,), "to match the logits")
            checks.same_device(name, vector, "hidden", hidden)
            if name != "bias":
                vectors[name] = vector
    check_labels("targets", targets, shape, hidden)
    if known is not None:
        check_labels("known", known, shape, hidden)
    checks.choice("reduction", reduction, REDUCTIONS)
    smoothing = checks.number("smoothing", smoothing, low=0, below=0.5)
    if negatives is not None:
        negatives = checks.integer("negatives", negatives, 1)
    if not (generator is None or isinstance(generator, torch.Generator)):
        raise TypeError(f"generator must be a torch.Generator, got {type(generator).__name__}")
    rule, reduction = reference.settle(loss, smoothing, reduction)
    name, widest = ("weight", weight) if weight.dtype == torch.float64 else ("hidden", hidden)
    chosen = choose(backend, name, widest, targets=targets, **vectors)
    if reduction == "none":  # its result is as large as the logits, so there is nothing to gain
        checks.choice("backend with reduction='none'", backend, ("auto", "reference"))
        chosen = "reference"

    if chosen == "reference":
        return reference.linear_loss(
            hidden, weight, targets, bias=bias, loss=rule, known=known, reduction=reduction,
            pos_weight=pos_weight, class_weight=class_weight, row_weight=row_weight,
            negatives=negatives, generator=generator,
        )  # fmt: skip
    matrices = for_kernels(targets), for_kernels(known)
    sample, sparse = None, (False, False)
    if negatives is not None:
        draws = sampling.random_draws(matrices[0], labels, negatives, generator)
        only_positives = isinstance(targets, LabelIndices) and not matrices[0].inverted
        own: Any = matrices[0].columns if only_positives else sampling.positive_columns(*matrices)
        fixed_size = sampling.has_fixed_size(matrices[0].columns)
        sample = sampling.Sample(*_sample_labels(chosen, own, labels, draws, fixed_size))
        # Few of torch's backward formulas take a sparse gradient, so only a leaf is given one.
        sparse = weight.is_leaf, bias is None or bias.is_leaf
    sampled = (None, None) if sample is None else sample
    listed = matrices[0].values, matrices[0].columns, matrices[1].values, matrices[1].columns
    if compat.is_plain_call(hidden) and compat.are_plain((weight, bias, *weights, *listed)):
        launch = partial(
            routing.launchers(__name__, chosen).linear_loss,
            (hidden, weight, bias), weights, *matrices, rule, reduction, sample=sample,
        )  # fmt: skip
        direct: Tensor = (
            LinearLossDirectly.apply((chosen, launch, sampled[0], sparse), hidden, weight, bias)
            if torch.is_grad_enabled()
            else launch((False, False, False))[0]
        )
        return direct
    value: Tensor = _linear_loss(
        chosen, hidden, weight, bias, *sampled, *weights, *matrices[0], *matrices[1],
        rule.kind, list(rule[1:]), reduction, *sparse, *map(needs_gradient, (hidden, weight, bias)),
    )[0]  # fmt: skip
    return value


@Operator
def _sample_labels(
    backend: str, positives: Tensor, labels: int, draws: Tensor, fixed_size: bool
) -> tuple[Tensor, Tensor]:
    """A size that depends on the data ends a compiled graph, unless `fullgraph=True`. The compiler
    then meets this function itself, and is kept out of the kernel's launcher.
    """
    launch = torch.compiler.disable(_draw) if torch.compiler.is_compiling() else _draw
    sampled_labels, weights = launch(backend, positives, labels, draws, fixed_size)
    return sampled_labels, weights


def _draw(backend: str, *arguments: Any) -> Any:
    guard_optimisers()
    return routing.launchers(__name__, backend).sample_labels(*arguments)


@_sample_labels.register_fake
def _(backend: str, positives: Tensor, labels: int, draws: Tensor, fixed_size: bool) -> Any:
    size = draws.shape[0] - 1 if fixed_size else torch.library.get_ctx().new_dynamic_size(min=1)
    return draws.new_empty(size), draws.new_empty(size, dtype=torch.float32)


def allocate(
    hidden: Tensor, labels: int, wanted: tuple[bool, ...], weight_dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The loss, and its gradients for `hidden` and for that many rows of the weight and bias.

    A bfloat16 weight has its gradient in that type, which has float32's range in half the memory.
    """
    dtype = weight_dtype if weight_dtype == torch.bfloat16 else torch.float32
    return (
        outputs.floats(hidden, ()),
        outputs.floats(hidden, hidden.shape, wanted[0]),
        hidden.new_empty((labels, hidden.shape[1]) if wanted[1] else (0,), dtype=dtype),
        outputs.floats(hidden, (labels,), wanted[2]),
    )


def as_given(layer: Layer, *gradients: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """On the CPU, a part of the layer that is in bfloat16 gets its gradient in bfloat16.

    Those for float16 stay in float32 until they are scaled, as they could underflow.
    """
    for_hidden, for_weight, for_bias = (
        gradient.bfloat16() if (layer[1] if x is None else x).dtype == torch.bfloat16 else gradient
        for x, gradient in zip(layer, gradients, strict=True)
    )
    return for_hidden, for_weight, for_bias


@Operator
def _linear_loss(
    backend: str,
    hidden: Tensor, weight: Tensor, bias: Tensor | None,
    sampled_labels: Tensor | None, sample_weights: Tensor | None,
    pos_weight: Tensor | None, class_weight: Tensor | None, row_weight: Tensor | None,
    targets: Tensor, target_offsets: Tensor | None, target_columns: Tensor | None,
    targets_inverted: bool,
    known: Tensor | None, known_offsets: Tensor | None, known_columns: Tensor | None,
    known_inverted: bool,
    kind: int, settings: list[float], reduction: str,
    sparse_weight: bool, sparse_bias: bool,  # the form that the backward pass gives their gradients
    with_hidden: bool, with_weight: bool, with_bias: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """With a sample, the weight's and the bias's gradients have a row for each of its labels."""
    sample = None
    if sampled_labels is not None and sample_weights is not None:
        sample = sampling.Sample(sampled_labels, sample_weights)
    return routing.launchers(__name__, backend).linear_loss(
        (hidden, weight, bias),
        (pos_weight, class_weight, row_weight),
        Labels(targets, target_offsets, target_columns, targets_inverted),
        Labels(known, known_offsets, known_columns, known_inverted),
        Rule(kind, *settings),
        reduction,
        (with_hidden, with_weight, with_bias),
        sample,
    )


@_linear_loss.register_fake
def _(backend: str, hidden: Tensor, weight: Tensor, bias: Any, sampled: Any, *rest: Any) -> Any:
    labels = (weight if sampled is None else sampled).shape[0]
    value, *gradients = allocate(hidden, labels, rest[-3:], weight.dtype)
    return value, *(as_given((hidden, weight, bias), *gradients) if backend == "cpu" else gradients)


def _keep_layout(ctx: Any, weight: Tensor, bias: Tensor | None, sparse: tuple[bool, ...]) -> None:
    """What turns the gradients of a sample's rows into those of the whole weight and bias."""
    ctx.labels, ctx.sparse = weight.shape[0], sparse
    ctx.dtypes = weight.dtype, None if bias is None else bias.dtype


@first_order_only
def _backward(ctx: Any, upstream: Tensor, *_: None) -> tuple[Tensor | None, ...]:
    """The kernel gave the gradients with the value, so this only scales them."""
    wanted, unscaled = ctx.needs_input_grad, changes_nothing(upstream)
    sampled_labels, *gradients = ctx.saved_tensors
    for place in range(3):
        if not wanted[place + 1]:
            gradients[place] = None
        elif not unscaled:
            gradients[place] = chain(gradients[place], upstream, ctx.backend)
    if sampled_labels is not None:
        gradients[1:] = [
            None if x is None else _for_all(ctx.labels, sampled_labels, x.to(dtype), sparse)
            for x, dtype, sparse in zip(gradients[1:], ctx.dtypes, ctx.sparse, strict=True)
        ]
    return None, *gradients, *[None] * (len(wanted) - 4)


class LinearLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        ctx.backend, _, weight, bias, sampled_labels = arguments[:5]
        if sampled_labels is not None:
            _keep_layout(ctx, weight, bias, arguments[-5:-3])
        wanted = ctx.needs_input_grad[1:4]  # vmap hides these from `linear_loss`
        value, *gradients = _linear_loss(*arguments[:-3], *wanted)
        save(ctx, sampled_labels, *gradients, constants=tuple(gradients))
        return value, *gradients

    backward = staticmethod(_backward)


class LinearLossDirectly(torch.autograd.Function):
    """For a small layer, handing every argument to an operator takes longer than the kernel."""

    @staticmethod
    def forward(ctx: Any, call: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        ctx.backend, launch, sampled_labels, sparse = call
        if sampled_labels is not None:
            _keep_layout(ctx, weight, bias, sparse)
        value, *gradients = launch(ctx.needs_input_grad[1:])
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(sampled_labels, *gradients)
        return value

    backward = staticmethod(_backward)


def _for_all(labels: int, sampled_labels: Tensor, rows: Tensor, sparse: bool) -> Tensor:
    """A gradient for all the labels, which is 0 outside the sample's `rows`."""
    shape = labels, *rows.shape[1:]
    if not sparse:
        return rows.new_zeros(shape).index_copy_(0, sampled_labels, rows)
    return torch.sparse_coo_tensor(
        sampled_labels[None].clone(),  # its own, as torch may later write into a gradient
        rows, shape, device=rows.device, is_coalesced=True, check_invariants=False,
    )  # fmt: skip


_linear_loss.register_autograd(LinearLoss)
compat.call_backward_directly(LinearLossDirectly)
