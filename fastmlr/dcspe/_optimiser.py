"""AdamW as one fused call. The class in torch.optim would spend seconds importing the compiler."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from fastmlr.ops._runtime.cpu import module

_MOMENTUM, _MEMORY, _EPSILON = 0.9, 0.99, 1e-8


class AdamW:
    """The rate is a tensor and no step waits for the device, so a CUDA graph can hold a step.

    A weight with sparse gradients is updated only in the rows that they name.
    """

    def __init__(self, parameters: Sequence[Tensor], weight_decay: float) -> None:
        self._parameters, self._weight_decay = parameters, weight_decay
        self.rate, self._steps = parameters[0].new_zeros(()), parameters[0].new_zeros(())
        self._squares = [torch.zeros_like(x) for x in parameters]
        # By a parameter's place: for a dense one its momentum and the count that `adamw` raises,
        # and for a sparse one the step at which each row was last updated.
        self._dense_state: dict[int, tuple[Tensor, Tensor]] = {}
        self._last_touched: dict[int, Tensor] = {}

    @torch.no_grad()
    def step(self, gradients: Sequence[Tensor]) -> None:
        self._steps += 1
        dense = []
        for place, gradient in enumerate(gradients):
            if gradient.is_sparse:
                self._step_rows(place, gradient.indices()[0], gradient.values())
                continue
            parameter = self._parameters[place]
            if place not in self._dense_state:
                self._dense_state[place] = torch.zeros_like(parameter), self._steps - 1
            mean, count = self._dense_state[place]
            dense.append((parameter, gradient.contiguous(), mean, self._squares[place], count))
        parameters, contiguous, means, squares, counts = map(list, zip(*dense, strict=True))
        adamw(
            parameters, contiguous, means, squares, [], counts, fused=True, capturable=True,
            lr=self.rate, beta1=_MOMENTUM, beta2=_MEMORY, weight_decay=self._weight_decay,
            eps=_EPSILON, amsgrad=False, maximize=False,
        )  # fmt: skip

    def _step_rows(self, place: int, rows: Tensor, gradient: Tensor) -> None:
        """Moves a row at once as far as momentum would over the next steps, and catches up on
        the decay that it missed.
        """
        weight, squares = self._parameters[place], self._squares[place]
        if place not in self._last_touched:
            self._last_touched[place] = torch.zeros(len(weight), dtype=torch.int32)
        rate, step = float(self.rate), int(self._steps)
        module.update_rows(
            weight.detach(), squares, self._last_touched[place], rows, gradient, step, _MEMORY,
            1 - rate * self._weight_decay, rate * (1 - _MEMORY**step) ** 0.5, _EPSILON,
        )  # fmt: skip
