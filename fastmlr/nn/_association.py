from itertools import pairwise

from torch import Tensor, nn

from fastmlr._core import checks
from fastmlr._graph import LabelGraph
from fastmlr.nn._graph_conv import GraphConv
from fastmlr.ops._runtime.routing import Backend


class SemanticAssociation(nn.Module):
    """SCPNet's residual GCN over label features.

    At depth 3 it is z + A·ρ(A·ρ(A·z·W₁)·W₂)·W₃, twice as wide inside. Its `layers` are
    `GraphConv`s that share one frozen copy of the graph.

    Args:
        graph: A, over n labels.
        features: The width of z and of the result.
        depth: The number of layers.
        negative_slope: Of the leaky ReLU ρ between them.
        zero_init: Starts the last weights at zero, so that the module starts as the identity.
        backend: As for `propagate`.

    Example:
        >>> import torch
        >>> import fastmlr
        >>> z = torch.randn(20, 8)
        >>> module = fastmlr.nn.SemanticAssociation(fastmlr.topk_prior(z, 4), 8, zero_init=True)
        >>> torch.equal(module(z), z)
        True
    """

    def __init__(
        self,
        graph: LabelGraph,
        features: int,
        *,
        depth: int = 3,
        negative_slope: float = 0.2,
        zero_init: bool = False,
        backend: Backend = "auto",
    ) -> None:
        super().__init__()
        hidden = [2 * checks.integer("features", features, 1)]
        widths = [features, *hidden * (checks.integer("depth", depth, 1) - 1), features]
        slopes = [*[negative_slope] * (depth - 1), None]
        layers = [
            GraphConv(graph, *pair, negative_slope=slope, backend=backend)
            for pair, slope in zip(pairwise(widths), slopes, strict=True)
        ]
        if zero_init:
            nn.init.zeros_(layers[-1].linear.weight)
        self.layers = nn.ModuleList(layers)

    def forward(self, z: Tensor) -> Tensor:
        """Applies the layers.

        Args:
            z: Label features [n, features] or [batch, n, features].

        Returns:
            A tensor with the shape of `z`.
        """
        *inner, last = self.layers
        h = z
        for layer in inner:
            h = layer(h)
        return last(h, residual=z)
