"""One training step, which on a GPU is captured as a CUDA graph."""

import torch
from torch import Tensor

from fastmlr.dcspe._batches import label_source, source
from fastmlr.dcspe._network import DCSPENetwork
from fastmlr.dcspe._objective import Objective
from fastmlr.encoders.base import Matrix
from fastmlr.labels import LabelMatrix
from fastmlr.ops._runtime.routing import Backend
from fastmlr.optim import RowAdam

_STEPS_BEFORE_CAPTURE = 3  # they create the optimiser's state and the libraries' workspaces
_MOMENTUM, _MEMORY = 0.9, 0.99


class Step:
    """Called with `batch_size` row numbers and a learning rate. `total` adds up the DCSPE loss."""

    def __init__(
        self,
        network: DCSPENetwork,
        objective: Objective,
        x: Matrix,
        labels: LabelMatrix,
        batch_size: int,
        weight_decay: float,
        backend: Backend = "auto",
    ) -> None:
        self._network, self._objective = network, objective
        self._parameters = list(network.parameters())
        self._rate, self.total = self._parameters[0].new_zeros(2)
        groups = [{"params": [x]} for x in self._parameters]
        self._optimiser = RowAdam(
            groups, self._rate, betas=(_MOMENTUM, _MEMORY), weight_decay=weight_decay,
            backend=backend,
        )  # fmt: skip
        self._device = device = self.total.device
        self._x = source(x, device, batch_size)
        self._labels = label_source(labels, device, batch_size)
        self._rows = torch.zeros(batch_size, dtype=torch.int64, device=device)
        self._graph: torch.cuda.CUDAGraph | None = None
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._done = 0

    def __call__(self, rows: Tensor, rate: float) -> None:
        self._rows.copy_(rows)
        self._rate.fill_(rate)
        self._done += 1
        if self._stream is None:
            return self._run()
        with torch.cuda.device(self._device):
            if self._done <= _STEPS_BEFORE_CAPTURE:
                self._stream.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(self._stream):
                    self._run()
                return torch.cuda.current_stream().wait_stream(self._stream)
            if self._graph is None:
                self._graph = torch.cuda.CUDAGraph()
                if self._network.generator is not None:
                    self._graph.register_generator_state(self._network.generator)
                with torch.cuda.graph(self._graph, stream=self._stream):
                    self._run()
            self._graph.replay()

    def _run(self) -> None:
        rows, network = self._rows, self._network
        losses = self._objective.losses(network, self._x(rows), self._labels(rows), rows)
        gradients = torch.autograd.grad(losses, self._parameters, materialize_grads=True)
        for group, gradient in zip(self._optimiser.param_groups, gradients, strict=True):
            group["params"][0].grad = gradient
            if gradient.is_sparse:  # a row moves at once as far as momentum would take it later
                group.update(betas=(0, _MEMORY), catch_up=True)
        self._optimiser.step()
        self._optimiser.zero_grad()
        self.total += losses[0].detach()
