"""Each entry's loss and its slope. fastmlr/ops/label_loss/rule.py has the formulas."""

import triton
import triton.language as tl

from fastmlr.kernels.label_rows import find_rows, read_rows

STEP = tl.constexpr(128)  # entries of a row at a time
BCE, LSAN, ASL, SQUARED_HINGE, HILL, SPLC = map(tl.constexpr, range(6))
_SWITCHES = (
    "rows", "labels", "steps", "first_sum", "with_losses", "with_slopes", "bias_stride",
    "positive_stride", "class_stride", "row_stride", "kind",
)  # fmt: skip


@triton.jit
def _sigmoid(x: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """p = σ(x), 1 − p, and their logarithms. None of them cancels, however large x is."""
    e = tl.exp(-tl.abs(x))
    high = 1 / (1 + e)
    log_high = -tl.where(e < 0.01, e * (1 - e * (0.5 - e / 3)), tl.log(1 + e))
    above = x > 0
    p, q = tl.where(above, high, e * high), tl.where(above, e * high, high)
    return p, q, tl.where(above, log_high, log_high + x), tl.where(above, log_high - x, log_high)


@triton.jit
def _power(log_base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    return tl.where(exponent == 0, 1.0, tl.exp(exponent * log_base))


@triton.jit
def _focal(x: tl.tensor, gamma: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """−(1 − p)^γ log p, and its slope."""
    p, q, log_p, log_q = _sigmoid(x)
    weight = _power(log_q, gamma)
    return -weight * log_p, weight * (gamma * p * log_p - q)


@triton.jit
def _rectify(x: tl.tensor) -> tl.tensor:
    return tl.where(x <= 0, 0.0, x)  # NaN stays


@triton.jit
def _mix(t: tl.tensor, weight: tl.tensor, positive: tl.tensor, negative: tl.tensor) -> tl.tensor:
    """A side that does not count may be infinite."""
    return tl.where(t != 0, weight * t * positive, 0.0) + tl.where(t != 1, (1 - t) * negative, 0.0)


@triton.jit
def _entries(
    vector: tl.tensor, stride: int, places: tl.tensor, mask: tl.tensor, absent: int
) -> tl.tensor:
    """A stride of −1 stands for a vector that is not given."""
    return tl.load(vector + places * stride, mask & (stride >= 0), absent).to(tl.float32)


@triton.jit
def _both_sides(
    x: tl.tensor, is_known: tl.tensor, rule: tl.tuple
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The loss of a positive and its slope, and those of a negative.

    The kind of loss is the same for all programs, so its branches cost nothing and one compiled
    kernel serves them all. `cut` is the logit of ASL's clip, or of SPLC's threshold.
    """
    kind, margin, gamma, negative_gamma, clip, hill_weight, cut = rule
    if kind == SQUARED_HINGE:
        below, above = _rectify(1 - x), _rectify(1 + x)
        positive, positive_slope = below * below, -2 * below
        negative, negative_slope = above * above, 2 * above
    elif kind == ASL:
        p, q, log_p, log_q = _sigmoid(x)
        positive, positive_slope = _power(log_q, gamma) * -log_p, _power(log_q, gamma) * -q
        log_clipped = tl.where(clip == 0, log_p, tl.log(_rectify(p - clip)))
        quiet = tl.where(x <= cut, 0.0, _power(log_clipped, negative_gamma))
        negative = -quiet * tl.where(clip == 0, log_q, tl.log(q + clip))
        negative_slope = quiet * p * tl.where(clip == 0, 1.0, q / (q + clip))
    elif kind == HILL:
        p, q, log_p, log_q = _sigmoid(x)
        positive, positive_slope = _focal(x - margin, gamma)
        negative = (hill_weight - 1 + q) * p * p  # 1 − q stands for p where that would cancel
        negative_slope = (2 * hill_weight - 3 + 3 * q) * p * p * q
    elif kind == SPLC:
        positive, positive_slope = _focal(x - margin, gamma)
        sign = tl.where(~is_known & (x > cut), 1.0, -1.0)
        negative, negative_slope = _focal(sign * x, gamma)
        negative_slope *= sign
    else:
        p, q, log_p, log_q = _sigmoid(x)
        positive, positive_slope, negative, negative_slope = -log_p, -q, -log_q, p
    return positive, positive_slope, negative, negative_slope


@triton.jit(do_not_specialize=_SWITCHES)
def score_entries(
    sums: tl.tensor, logits: tl.tensor, losses: tl.tensor, slopes: tl.tensor,
    count: int, first: int, first_sum: int, x_row: int, x_column: tl.tensor,
    with_losses: int, with_slopes: int,
    sample: tl.tensor | None, sample_weights: tl.tensor | None,
    rows: int, labels: int, steps: int,
    targets: tl.tensor, target_offsets: tl.tensor, target_columns: tl.tensor,
    target_row: int, target_column: tl.tensor, target_background: float,
    known: tl.tensor | None, known_offsets: tl.tensor, known_columns: tl.tensor,
    known_row: int, known_column: int, known_background: float,
    bias: tl.tensor, positive_weights: tl.tensor, class_weights: tl.tensor, row_weights: tl.tensor,
    bias_stride: int, positive_stride: int, class_stride: int, row_stride: int,
    kind: int, smoothing: float, margin: float, gamma: float, negative_gamma: float,
    clip: float, hill_weight: float, cut: float, scale: float, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes some `steps` of its rows, and leaves their loss in `sums`.

    `logits`, `losses` and `slopes` are [rows, count], for the labels from `first` on, or for those
    from that place in `sample`. Every other argument covers all `labels`.
    """
    across = tl.cdiv(count, steps * STEP)
    begin = tl.program_id(0) % across * steps * STEP
    i = (tl.program_id(0) // across).to(tl.int64) * ROWS
    if ROWS > 1:  # for the interpreter; on a GPU, a scalar spares many changes of layout
        i += tl.arange(0, ROWS)[:, None]
    has_row, i = i < rows, tl.minimum(i, rows - 1)
    own_targets, fault = find_rows(
        (targets, target_offsets, target_columns, target_row, target_column, target_background),
        i, labels,
    )  # fmt: skip
    if known is not None:
        own_known, known_fault = find_rows(
            (known, known_offsets, known_columns, known_row, known_column, known_background),
            i, labels,
        )  # fmt: skip
        fault += known_fault
    row_weight = _entries(row_weights, row_stride, i, has_row, 1)
    total = tl.zeros((STEP,), tl.float32) + fault
    for start in range(begin, tl.minimum(begin + steps * STEP, count), STEP):
        j = start + tl.arange(0, STEP).to(tl.int64)
        has_label, inside = j < count, has_row & (j < count)
        x = tl.load(logits + i * x_row + j * x_column, inside, 0).to(tl.float32)
        label = first + j if sample is None else tl.load(sample + first + j, has_label, 0)
        x += _entries(bias, bias_stride, label, has_label, 0)
        boost = _entries(positive_weights, positive_stride, label, has_label, 1)
        weight = row_weight * _entries(class_weights, class_stride, label, has_label, 1)
        if sample_weights is not None:
            weight *= tl.load(sample_weights + first + j, has_label, 0)
        t = read_rows(own_targets, label, inside)
        t = tl.where(t < 0, 0.0, tl.where(t > 1, 1.0, t))
        if known is None:
            is_known = (t != 0) | (kind != SPLC)
        else:
            is_known = read_rows(own_known, label, inside) > 0
        t = smoothing + (1 - 2 * smoothing) * tl.where(is_known, t, 0.0)

        positive, positive_slope, negative, negative_slope = _both_sides(
            x, is_known, (kind, margin, gamma, negative_gamma, clip, hill_weight, cut)
        )
        counted = inside & (is_known | (kind == LSAN) | (kind == HILL) | (kind == SPLC))
        loss = tl.where(counted, weight * _mix(t, boost, positive, negative), 0.0) + fault
        slope = weight * _mix(t, boost, positive_slope, negative_slope)
        slope = tl.where(counted, scale * slope, 0.0) + fault  # so that no step is taken
        total += loss
        tl.store(losses + i * count + j, loss, inside & (with_losses != 0))
        tl.debug_barrier()  # `slopes` may be `logits`
        tl.store(slopes + i * count + j, slope, inside & (with_slopes != 0))
    tl.store(sums + first_sum + tl.program_id(0), scale * tl.sum(total))
