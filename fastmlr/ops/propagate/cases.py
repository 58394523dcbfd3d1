import random
import warnings
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from fastmlr._graph import LabelGraph
from fastmlr.ops._runtime.cases import (
    ODD_SIZES,
    Branch,
    Case,
    Form,
    Function,
    Problem,
    maybe_batch,
    some,
)
from fastmlr.ops.propagate import propagate

_SLOPE = 0.2
_EVERYTHING = ("leaky", "residual", "edges")  # "edges": the graph's values get a gradient
LARGEST_DENSE = 20_000
SMALL_GRAPH = LabelGraph(torch.zeros(4, 2, dtype=torch.int64), torch.ones(4, 2))
_H = torch.ones(4, 3)


class GraphProblem(Problem):
    gpu_backend = "triton"
    keeps_dtype = True
    eager_only = ("csr",)

    def make_graph(self, n: int, k: int) -> dict[str, Tensor]:
        if n <= 2048 and k <= n:  # distinct neighbours, as a prior has
            indices = self.uniform(n, n).argsort(dim=1)[:, :k]
        else:
            indices = self.integers(n, n, k)
        if self.case.data == "hubs":
            hubs = min(4, k, n)
            indices[:, :hubs] = torch.arange(hubs, device=self.device)
        values = self.leaf(self.uniform(n, k) * 2 / k, self.has("edges"))
        self.graph = LabelGraph(indices, values)
        return {"values": values}

    def dense(self) -> Tensor:
        return self.graph.to_dense().detach()

    def flops(self) -> float:
        assert self.upstream is not None
        return 2 * (2 + self.has("edges")) * self.upstream.numel() * self.case.shape["k"]

    def bytes(self) -> int:
        assert self.upstream is not None
        return super().bytes() + 2 * self.upstream.nbytes + 2 * self.graph.indices.nbytes


class PropagateProblem(GraphProblem):
    function = staticmethod(propagate)
    optional_sizes = ("batch",)
    options = _EVERYTHING

    checks: ClassVar = [
        Case({"n": 1, "k": 1, "d": 1}, options=_EVERYTHING),
        Case({"n": 20, "k": 20, "d": 200}, options=_EVERYTHING),
        Case({"n": 81, "k": 7, "d": 131}, options=_EVERYTHING),
        Case({"n": 53, "k": 9, "d": 3}, options=("edges",)),
        Case({"batch": 3, "n": 37, "k": 5, "d": 45}, options=_EVERYTHING),
        Case({"n": 1100, "k": 5, "d": 9}, "hubs", ("leaky",)),
        Case({"n": 60, "k": 11, "d": 64}, "offset", ("residual", "edges")),
        Case({"n": 21, "k": 4, "d": 35}, options=(*_EVERYTHING, "strided")),
    ]
    small = Case({"n": 21, "k": 4, "d": 35}, options=_EVERYTHING)
    large: ClassVar = [
        Case({"n": 3000, "k": 20, "d": 5}, "hubs", ("leaky", "edges")),
        Case({"n": 600, "k": 590, "d": 8}, options=("edges",)),
        Case({"n": 900, "k": 300, "d": 48}, options=("leaky", "residual")),
        Case({"batch": 2, "n": 300, "k": 3, "d": 304}, options=("leaky", "residual")),
        Case({"n": 4200, "k": 5, "d": 70}, options=("leaky",)),
        Case({"n": 200, "k": 150, "d": 600}, options=("leaky", "edges")),
    ]
    valid_arguments: ClassVar = {"graph": SMALL_GRAPH, "h": _H, "residual": _H}
    bad_arguments: ClassVar = [
        ("graph", torch.ones(4, 4), TypeError),
        ("h", _H.T, ValueError),
        ("h", _H.to("meta"), ValueError),
        ("residual", _H[None], ValueError),
        ("negative_slope", "0.2", TypeError),
    ]
    branches: ClassVar = [
        Branch(
            "plain hubs in a batch",
            Case({"batch": 2, "n": 200, "k": 5, "d": 35}, "hubs", ("edges",)),
        ),
        Branch(
            "leaky hubs in a batch",
            Case({"batch": 2, "n": 200, "k": 5, "d": 35}, "hubs", ("leaky",)),
            torch.bfloat16,
        ),
        Branch(
            "residual alone", Case({"n": 33, "k": 9, "d": 32}, options=("residual",)), torch.float16
        ),
        Branch(
            "edge gradient through the activation",
            Case({"batch": 2, "n": 3, "k": 2, "d": 65}, options=_EVERYTHING),
        ),
        Branch(
            "edge gradient in parts",
            Case({"batch": 6, "n": 35, "k": 9, "d": 65}, options=("leaky", "edges")),
            torch.bfloat16,
        ),
    ]
    busy = Case({"n": 9000, "k": 20, "d": 96}, "hubs", _EVERYTHING)
    gpu_only: ClassVar = [
        Case({"batch": 70_000, "n": 3, "k": 2, "d": 5}, options=("leaky", "edges"))
    ]

    benchmarks: ClassVar = [
        Case({"n": 80, "k": 62, "d": 2048}, options=("leaky",), target=1.3),
        Case({"n": 1000, "k": 32, "d": 512}, options=("leaky",), target=3),
        Case({"n": 1000, "k": 32, "d": 512}, "hubs", ("leaky",), target=3),
        Case({"n": 8192, "k": 32, "d": 512}, options=("leaky",), target=3),
        Case({"n": 8192, "k": 32, "d": 512}, "hubs", ("leaky",), target=3),
    ]
    usual = Case({"n": 1000, "k": 32, "d": 256})
    grid: ClassVar = {"n": (4, 80, 312, 1500), "k": (2, 20, 62, 312), "d": (1, 16, 256, 2048)}

    @classmethod
    def random_case(cls, draw: random.Random) -> Case:
        n = draw.choice(ODD_SIZES)
        shape = maybe_batch(draw) | {"n": n, "k": draw.randint(1, n), "d": draw.choice(ODD_SIZES)}
        return Case(shape, options=some(draw, *_EVERYTHING))

    def make_inputs(self, **sizes: int) -> dict[str, Tensor]:
        n, d = sizes["n"], sizes["d"]
        inputs = self.make_graph(n, sizes["k"]) | {"h": self.leaf(self.points(n, d))}
        if self.has("residual"):
            inputs["residual"] = self.leaf(self.normal(*self.batch, n, d))
        self.slope = _SLOPE if self.has("leaky") else None
        self.upstream = self.normal(*self.batch, n, d).to(self.dtype)
        if self.slope is not None:  # at the kink, rounding decides which slope applies
            h = inputs["h"].detach().float()
            values, indices = self.graph.values.detach().float(), self.graph.indices
            sums = torch.zeros_like(h)
            for slot in range(sizes["k"]):
                sums += values[:, slot, None] * h[..., indices[:, slot], :]
            self.upstream *= abs(sums) > 1e-5 * h.abs().mean()
        return inputs

    def form(self, function: Function) -> Form:
        def form(values: Tensor, h: Tensor, residual: Tensor | None = None) -> Tensor:
            graph = self.graph if values is self.graph.values else self.graph.with_values(values)
            return function(graph, h, negative_slope=self.slope, residual=residual)

        return form

    def truth(self) -> dict[str, Tensor]:
        """The reference holds n·k·d numbers, so it takes a few of the columns at a time."""
        assert self.upstream is not None
        inputs, form = self.in_float64(), self.ours("reference")
        leaves = {name: x for name, x in inputs.items() if x.requires_grad}
        width = max(1, 2**25 // self.graph.indices.numel())
        parts = []
        for start in range(0, self.case.shape["d"], width):
            columns = (..., slice(start, start + width))
            part = form(
                **{name: x if name == "values" else x[columns] for name, x in inputs.items()}
            )
            part.backward(self.upstream[columns].double())
            parts.append(part.detach())
        gradients = {f"d {name}": x.grad for name, x in leaves.items() if x.grad is not None}
        return {"value": torch.cat(parts, dim=-1), **gradients}

    def rivals(self) -> dict[str, Form]:
        """With the matrix and its transpose built beforehand, as a fixed graph allows."""
        graph, slope = self.graph, self.slope

        def layer(product: Form) -> Form:
            def form(values: Tensor, h: Tensor, residual: Tensor | None = None) -> Tensor:
                out = product(h) if slope is None else functional.leaky_relu(product(h), slope)
                return out if residual is None else out + residual

            return form

        forms = {}
        if len(graph.indices) <= LARGEST_DENSE:
            dense = self.dense()
            forms["literal"] = layer(lambda h: dense @ h)
        if not self.batch:
            forward, backward = compressed_rows(graph)
            products = bags(forward), bags(backward)
            forms["embedding_bag"] = layer(lambda h: FixedProduct.apply(h, *products))
            if self.dtype == torch.float32:
                forms["csr"] = layer(lambda h: FixedProduct.apply(h, forward.mm, backward.mm))
        return forms


class FixedProduct(torch.autograd.Function):
    """A·H with a ready transpose, which is much faster than autograd's own sparse backward."""

    @staticmethod
    def forward(ctx: Any, h: Tensor, forward: Form, backward: Form) -> Any:
        ctx.product = backward
        return forward(h)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        return ctx.product(upstream), None, None


def compressed_rows(graph: LabelGraph) -> tuple[Tensor, Tensor]:
    """A and Aᵀ as CSR tensors."""
    n, k = graph.indices.shape
    rows = torch.arange(n, device=graph.indices.device).repeat_interleave(k)
    positions = torch.stack([rows, graph.indices.flatten()])
    matrix = torch.sparse_coo_tensor(
        positions, graph.values.detach().flatten(), (n, n), check_invariants=True
    )
    with warnings.catch_warnings(action="ignore"):  # "CSR support is in beta"
        return matrix.coalesce().to_sparse_csr(), matrix.t().coalesce().to_sparse_csr()


def bags(matrix: Tensor) -> Form:
    columns, weights = matrix.col_indices().clone(), matrix.values().clone()
    starts = matrix.crow_indices()[:-1].clone()
    return lambda h: functional.embedding_bag(
        columns, h.detach().contiguous(), starts, mode="sum", per_sample_weights=weights
    )


PROBLEM = PropagateProblem
