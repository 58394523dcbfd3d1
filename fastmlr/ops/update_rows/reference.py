"""Shapes depend on no value, so that even this never waits for the device."""

from typing import Any

import torch
from torch import Tensor

from fastmlr.ops._runtime.reference_math import precise
from fastmlr.ops.update_rows.update import Merged, Update, as_matrix

_LOW_32_BITS = 2**32 - 1
_DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}  # of a float32


def merge(rows: Tensor | None, gradient: Tensor, height: int) -> Merged:
    """Each copy of a repeated row gets the sum of all, so they all give that row one new value."""
    if rows is None:
        return Merged(None, gradient, precise(gradient).norm())
    rows, order = rows.sort(stable=True)
    firsts, gradient = torch.searchsorted(rows, rows), precise(gradient[order])
    sums = torch.zeros_like(gradient).index_put_((firsts,), gradient, accumulate=True)
    inside = rows.clamp(0, height - 1)
    return Merged(inside, sums[firsts], sums.norm().masked_fill((inside != rows).any(), torch.nan))


def apply(update: Update, merged: Merged, sound: Tensor | None) -> None:
    """Changes nothing where the scalar `sound` is false."""
    weight, rule, g = torch.atleast_1d(update.weight), update.rule, precise(merged.gradient)
    rows = torch.arange(len(weight), device=g.device) if merged.rows is None else merged.rows
    sound = g.new_ones((), dtype=torch.bool) if sound is None else sound

    def read(x: Tensor) -> Tensor:
        return precise(as_matrix(torch.atleast_1d(x)[rows]))

    def write(x: Tensor, new: Tensor) -> None:
        old = (x := torch.atleast_1d(x))[rows]
        x[rows] = torch.where(sound, new.to(x.dtype).reshape(old.shape), old)

    step = update.step + 1
    t, waited = precise(step), g.new_ones(())
    if update.last_steps is not None:
        waited = precise((step - update.last_steps[rows, None].long()) & _LOW_32_BITS)
        write(update.last_steps, step.expand(len(rows)))

    if rule.kind == "adagrad":
        square = read(update.squares) + g.square().mean(dim=1, keepdim=True)
        direction = g / (square.sqrt() + rule.epsilon)
    else:
        mean = g
        if update.means is not None:
            mean = rule.beta1**waited * read(update.means) + (1 - rule.beta1) * g
            write(update.means, mean)
        square = rule.beta2**waited * read(update.squares) + (1 - rule.beta2) * g.square()
        spread = (square / (1 - rule.beta2**t)).sqrt()
        direction = mean / (1 - rule.beta1**t) / (spread + rule.epsilon)
    write(update.squares, square)

    rate = rule.rate * torch.ones_like(t)
    moved = (1 - rate * rule.weight_decay).clamp(min=0) ** waited * read(weight) - rate * direction
    if weight.dtype in _DROPPED_BITS:
        places = rows[:, None] * g.shape[1] + torch.arange(g.shape[1], device=g.device)
        noise = _scramble(places + _scramble(_scramble(update.seed + 1) + step))
        moved = _round_at_random(moved.float(), noise, _DROPPED_BITS[weight.dtype])
    write(weight, moved)
    update.step.add_(sound)


def _round_at_random(x: Tensor, noise: Tensor, dropped: int) -> Tensor:
    """Noise in the dropped bits carries into the kept ones as often as keeps the mean at x."""
    bits = (x.view(torch.int32) + (noise >> (32 - dropped)).int()) >> dropped << dropped
    return torch.where(x.isnan(), x, bits.view(torch.float32))


def _scramble(x: Any) -> Any:
    """32 random bits from x's lowest 32. These are MurmurHash3's last steps."""
    x = x & _LOW_32_BITS
    x = (x ^ (x >> 16)) * 0x85EBCA6B & _LOW_32_BITS
    x = (x ^ (x >> 13)) * 0xC2B2AE35 & _LOW_32_BITS
    return x ^ (x >> 16)
