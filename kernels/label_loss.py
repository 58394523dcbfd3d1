"""Each entry's loss and its slope. fastmlr/ops/label_loss/rule.py has the formulas."""

import triton
import triton.language as tl

ROWS, COLUMNS = tl.constexpr(8), tl.constexpr(128)
BCE, LSAN, ASL, SQUARED_HINGE, HILL, SPLC = map(tl.constexpr, range(6))
_SIZES = (
    "rows", "labels", "x_row", "target_row", "known_row", "out_row",
    "weighted", "with_losses", "with_slopes", "kind",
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


@triton.jit(do_not_specialize=_SIZES)
def score_entries(
    sums: tl.tensor, logits: tl.tensor, targets: tl.tensor, known: tl.tensor | None,
    positive_weights: tl.tensor, class_weights: tl.tensor, row_weights: tl.tensor,
    losses: tl.tensor, slopes: tl.tensor,
    rows: int, labels: int, x_row: int, x_column: int, target_row: int, target_column: int,
    known_row: int, known_column: int, out_row: int,
    weighted: int, with_losses: int, with_slopes: int,
    kind: int, smoothing: float, margin: float, gamma: float, negative_gamma: float,
    clip: float, hill_weight: float, cut: float, scale: float,
) -> None:  # fmt: skip
    """A program takes a tile of entries, and leaves the sum of their losses in `sums`.

    The kind of loss is the same for all programs, so its branches cost nothing and one compiled
    kernel serves them all. `cut` is the logit of ASL's clip, or of SPLC's threshold.
    """
    across = tl.cdiv(labels, COLUMNS)
    i = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    j = (tl.program_id(0) % across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (i < rows) & (j < labels)
    x = tl.load(logits + i * x_row + j * x_column, inside, 0).to(tl.float32)
    t = tl.load(targets + i * target_row + j * target_column, inside, 0).to(tl.float32)
    t = tl.where(t < 0, 0.0, tl.where(t > 1, 1.0, t))
    if known is None:
        is_known = (t != 0) | (kind != SPLC)
    else:
        is_known = tl.load(known + i * known_row + j * known_column, inside, 0).to(tl.float32) > 0
    t = smoothing + (1 - 2 * smoothing) * tl.where(is_known, t, 0.0)

    p, q, log_p, log_q = _sigmoid(x)
    positive, positive_slope, negative, negative_slope = -log_p, -q, -log_q, p
    if kind == SQUARED_HINGE:
        below, above = _rectify(1 - x), _rectify(1 + x)
        positive, positive_slope = below * below, -2 * below
        negative, negative_slope = above * above, 2 * above
    elif kind == ASL:
        positive, positive_slope = _power(log_q, gamma) * -log_p, _power(log_q, gamma) * -q
        log_clipped = tl.where(clip == 0, log_p, tl.log(_rectify(p - clip)))
        quiet = tl.where(x <= cut, 0.0, _power(log_clipped, negative_gamma))
        negative = -quiet * tl.where(clip == 0, log_q, tl.log(q + clip))
        negative_slope = quiet * p * tl.where(clip == 0, 1.0, q / (q + clip))
    elif kind == HILL:
        positive, positive_slope = _focal(x - margin, gamma)
        negative = (hill_weight - 1 + q) * p * p  # 1 − q stands for p where that would cancel
        negative_slope = (2 * hill_weight - 3 + 3 * q) * p * p * q
    elif kind == SPLC:
        positive, positive_slope = _focal(x - margin, gamma)
        sign = tl.where(~is_known & (x > cut), 1.0, -1.0)
        negative, negative_slope = _focal(sign * x, gamma)
        negative_slope *= sign

    by_label, by_row = (j < labels) & (weighted != 0), (i < rows) & (weighted != 0)
    weight = tl.load(class_weights + j, by_label, 1) * tl.load(row_weights + i, by_row, 1)
    positive_weight = tl.load(positive_weights + j, by_label, 1)
    counted = inside & (is_known | (kind == LSAN) | (kind == HILL) | (kind == SPLC))
    loss = tl.where(counted, weight * _mix(t, positive_weight, positive, negative), 0.0)
    slope = weight * _mix(t, positive_weight, positive_slope, negative_slope)
    tl.store(sums + tl.program_id(0), tl.sum(loss))
    tl.store(losses + i * out_row + j, loss, inside & (with_losses != 0))
    tl.debug_barrier()  # `slopes` may be `logits`
    tl.store(
        slopes + i * out_row + j, tl.where(counted, scale * slope, 0.0), inside & (with_slopes != 0)
    )
