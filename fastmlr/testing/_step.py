"""A wide output layer's whole training step, ours and plain PyTorch's. bench/ times these too."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fastmlr import optim
from fastmlr.nn import LinearLoss
from fastmlr.ops.label_loss.labels import LabelIndices

_BATCHES = 64  # taken in turn, so that their labels' rows do not stay in the caches


@dataclass(frozen=True)
class Setting:
    n: int = 100_000  # labels
    batch: int = 256
    d: int = 256
    negatives: int = 1024
    positives: int = 5  # of each row
    device: torch.device | str = "cpu"
    dtype: torch.dtype = torch.float32
    optimiser: str = "RowAdam"  # of our sampled step
    backend: Any = "auto"
    rate: float = 1e-3

    @property
    def placement(self) -> dict[str, Any]:
        return {"device": self.device, "dtype": self.dtype}


class TrainingStep:
    """Each call takes the next batch through BCE, its gradients and the optimiser."""

    def __init__(
        self,
        setting: Setting,
        loss: Callable[[Tensor, Tensor], Tensor],  # of hidden, and labels [batch, positives]
        optimiser: torch.optim.Optimizer,
    ) -> None:
        self.loss, self.optimiser = loss, optimiser
        self.weight, self.bias = optimiser.param_groups[0]["params"]
        seeded: dict[str, Any] = {"generator": torch.Generator(setting.device).manual_seed(0)}
        with torch.no_grad():  # so that every kind of step starts alike
            self.weight.uniform_(-(setting.d**-0.5), setting.d**-0.5, **seeded)
            self.bias.zero_()
        self.hidden = torch.randn(setting.batch, setting.d, **setting.placement, **seeded)
        self.hidden.requires_grad_()  # as an encoder's output does
        shape = _BATCHES, setting.batch, setting.positives
        labels = torch.randint(setting.n, shape, device=setting.device, **seeded)
        self.batches = itertools.cycle(labels.unbind())

    def __call__(self) -> Tensor:
        self.hidden.grad = None
        self.optimiser.zero_grad()
        loss = self.loss(self.hidden, next(self.batches))
        loss.backward()
        self.optimiser.step()
        return loss.detach()


def _ours(setting: Setting, sampled: bool) -> TrainingStep:
    head = LinearLoss(
        setting.d, setting.n, negatives=setting.negatives if sampled else None,
        backend=setting.backend, **setting.placement,
    )  # fmt: skip
    if sampled:
        kind = getattr(optim, setting.optimiser)
        optimiser = kind(head.parameters(), setting.rate, backend=setting.backend)
    else:
        optimiser = torch.optim.AdamW(head.parameters(), setting.rate, fused=True)
    return TrainingStep(setting, lambda x, labels: head(x, LabelIndices(labels)), optimiser)


def _plain(setting: Setting) -> TrainingStep:
    layer = nn.Linear(setting.d, setting.n, **setting.placement)
    targets = torch.zeros(setting.batch, setting.n, device=setting.device)
    earlier = targets.new_zeros((setting.batch, setting.positives), dtype=torch.int64)

    def loss(hidden: Tensor, labels: Tensor) -> Tensor:
        targets.scatter_(1, earlier, 0).scatter_(1, labels, 1)  # cheaper than clearing it all
        earlier.copy_(labels)
        return functional.binary_cross_entropy_with_logits(layer(hidden).float(), targets)

    optimiser = torch.optim.AdamW(layer.parameters(), setting.rate, fused=True)
    return TrainingStep(setting, loss, optimiser)


def _hand_sampled(setting: Setting) -> TrainingStep:
    """The same estimate in plain PyTorch, with no work of size n either."""
    n = setting.n
    weight, bias = (nn.Embedding(n, x, sparse=True, **setting.placement) for x in (setting.d, 1))

    def loss(hidden: Tensor, labels: Tensor) -> Tensor:
        own, places = labels.unique(return_inverse=True)
        drawn = torch.randint(n, (setting.negatives,), device=hidden.device).unique()
        drawn = drawn[torch.isin(drawn, own, assume_unique=True, invert=True)]
        chosen = torch.cat([own, drawn])
        logits = functional.linear(hidden, weight(chosen), bias(chosen)[:, 0]).float()
        shares = logits.new_ones(len(chosen))
        shares[len(own) :] = (n - len(own)) / max(len(drawn), 1)
        targets = torch.zeros_like(logits).scatter_(1, places, 1)
        total = functional.binary_cross_entropy_with_logits(
            logits, targets, shares, reduction="sum"
        )
        return total / (len(hidden) * n)

    optimiser = torch.optim.SparseAdam([weight.weight, bias.weight], setting.rate)
    return TrainingStep(setting, loss, optimiser)


STEPS: dict[str, Callable[[Setting], TrainingStep]] = {
    "fastmlr": partial(_ours, sampled=True),
    "unsampled": partial(_ours, sampled=False),
    "hand-sampled": _hand_sampled,
    "plain": _plain,
}
