import torch
from torch import Tensor, nn

from fastmlr._core import checks
from fastmlr._graph import LabelGraph, Structure, check_graph
from fastmlr.ops._runtime.routing import Backend
from fastmlr.ops.propagate import propagate


class GraphModule(nn.Module):
    """Holds a copy of a graph as buffers, so that it moves and is saved with the module."""

    indices: Tensor
    values: Tensor

    def __init__(self, graph: LabelGraph) -> None:
        super().__init__()
        check_graph(graph)
        self.register_buffer("indices", graph.indices.clone())
        self.register_buffer("values", graph.values.detach().clone())
        self._structure = Structure(self.indices)
        self.register_load_state_dict_post_hook(_check_loaded_graph)

    @property
    def graph(self) -> LabelGraph:
        if torch.compiler.is_compiling():
            return LabelGraph._trusted(Structure(self.indices), self.values)
        if self._structure.indices is not self.indices:  # the module has moved
            self._structure = Structure(self.indices)
        return LabelGraph._trusted(self._structure, self.values)


def _check_loaded_graph(module: GraphModule, _: object) -> None:
    LabelGraph(module.indices, module.values)


class GraphConv(GraphModule):
    """A graph convolution ρ(A·H·W) + R with no bias, for `h` of [n, in] or [batch, n, in].

    It propagates on the narrower side of W. The graph is a constant: to learn its values, call
    `propagate` directly.
    """

    def __init__(
        self,
        graph: LabelGraph,
        in_features: int,
        out_features: int,
        *,
        negative_slope: float | None = None,
        backend: Backend = "auto",
    ) -> None:
        super().__init__(graph)
        self.linear = nn.Linear(
            checks.integer("in_features", in_features, 1),
            checks.integer("out_features", out_features, 1),
            bias=False,
            device=graph.values.device,
        )
        self.negative_slope = negative_slope
        self.backend = backend

    def forward(self, h: Tensor, residual: Tensor | None = None) -> Tensor:
        slope, backend = self.negative_slope, self.backend
        if self.linear.out_features <= self.linear.in_features:
            return propagate(
                self.graph, self.linear(h), negative_slope=slope, residual=residual, backend=backend
            )
        out: Tensor = self.linear(propagate(self.graph, h, backend=backend))
        if slope is not None:
            out = nn.functional.leaky_relu(out, slope)
        return out if residual is None else out + residual
