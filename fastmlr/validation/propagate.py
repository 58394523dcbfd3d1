import warnings
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from fastmlr._graph import LabelGraph
from fastmlr.ops.propagate import propagate, sasc
from fastmlr.validation.problem import Case, Form, Problem

_SLOPE = 0.2
_EVERYTHING = ("leaky", "residual", "edges")  # "edges": the graph's values get a gradient
_LARGEST_DENSE = 20_000


class _GraphProblem(Problem):
    gpu_backend = "triton"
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


class PropagateProblem(_GraphProblem):
    op = "propagate"
    optional_sizes = ("batch",)
    checks: ClassVar = [
        Case({"n": 1, "k": 1, "d": 1}, options=_EVERYTHING),
        Case({"n": 20, "k": 20, "d": 200}, options=_EVERYTHING),
        Case({"n": 81, "k": 7, "d": 131}, options=_EVERYTHING),
        Case({"n": 53, "k": 9, "d": 3}, options=("edges",)),
        Case({"batch": 3, "n": 37, "k": 5, "d": 45}, options=_EVERYTHING),
        Case({"n": 1100, "k": 5, "d": 9}, "hubs", ("leaky",)),
        Case({"n": 60, "k": 11, "d": 64}, "offset", ("residual", "edges")),
    ]
    benchmarks: ClassVar = [
        Case({"n": 80, "k": 62, "d": 2048}, options=("leaky",), target=1.3),
        Case({"n": 1000, "k": 32, "d": 512}, options=("leaky",), target=3),
        Case({"n": 1000, "k": 32, "d": 512}, "hubs", ("leaky",), target=3),
        Case({"n": 8192, "k": 32, "d": 512}, options=("leaky",), target=3),
        Case({"n": 8192, "k": 32, "d": 512}, "hubs", ("leaky",), target=3),
    ]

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

    def ours(self, backend: Any) -> Form:
        def form(values: Tensor, h: Tensor, residual: Tensor | None = None) -> Tensor:
            graph = self.graph if values is self.graph.values else self.graph.with_values(values)
            return propagate(
                graph, h, negative_slope=self.slope, residual=residual, backend=backend
            )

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
        if len(graph.indices) <= _LARGEST_DENSE:
            dense = self.dense()
            forms["literal"] = layer(lambda h: dense @ h)
        if not self.batch:
            forward, backward = _compressed_rows(graph)
            bags = _bags(forward), _bags(backward)
            forms["embedding_bag"] = layer(lambda h: _FixedProduct.apply(h, *bags))
            if self.dtype == torch.float32:
                forms["csr"] = layer(lambda h: _FixedProduct.apply(h, forward.mm, backward.mm))
        return forms


class SascProblem(_GraphProblem):
    op = "sasc"
    checks: ClassVar = [
        Case({"batch": 1, "n": 1, "k": 1}, options=("edges",)),
        Case({"batch": 70, "n": 20, "k": 20}, options=("edges",)),
        Case({"batch": 19, "n": 81, "k": 7}, options=("edges",)),
        Case({"batch": 2, "n": 600, "k": 5}, "hubs"),
    ]
    benchmarks: ClassVar = [
        Case({"batch": 128, "n": 80, "k": 62}),
        Case({"batch": 128, "n": 8192, "k": 32}),
    ]

    def make_inputs(self, **sizes: int) -> dict[str, Tensor]:
        shape = sizes["batch"], sizes["n"]
        self.upstream = self.normal(*shape).to(self.dtype)
        probabilities = self.leaf(self.uniform(*shape))
        return self.make_graph(sizes["n"], sizes["k"]) | {"probabilities": probabilities}

    def ours(self, backend: Any) -> Form:
        def form(values: Tensor, probabilities: Tensor) -> Tensor:
            graph = self.graph if values is self.graph.values else self.graph.with_values(values)
            return sasc(graph, probabilities, backend=backend)

        return form

    def rivals(self) -> dict[str, Form]:
        forward, backward = map(_bags, _compressed_rows(self.graph))
        forms: dict[str, Form] = {
            "embedding_bag": lambda values, probabilities: (
                _FixedProduct.apply(probabilities.T, forward, backward).T
            )
        }
        if len(self.graph.indices) <= _LARGEST_DENSE:
            dense = self.dense()
            forms["literal"] = lambda values, probabilities: probabilities @ dense.T
        return forms


class _FixedProduct(torch.autograd.Function):
    """A·H with a ready transpose, which is much faster than autograd's own sparse backward."""

    @staticmethod
    def forward(ctx: Any, h: Tensor, forward: Form, backward: Form) -> Any:
        ctx.product = backward
        return forward(h)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        return ctx.product(upstream), None, None


def _compressed_rows(graph: LabelGraph) -> tuple[Tensor, Tensor]:
    """A and Aᵀ as CSR tensors."""
    n, k = graph.indices.shape
    rows = torch.arange(n, device=graph.indices.device).repeat_interleave(k)
    positions = torch.stack([rows, graph.indices.flatten()])
    matrix = torch.sparse_coo_tensor(
        positions, graph.values.detach().flatten(), (n, n), check_invariants=True
    )
    with warnings.catch_warnings(action="ignore"):  # "CSR support is in beta"
        return matrix.coalesce().to_sparse_csr(), matrix.t().coalesce().to_sparse_csr()


def _bags(matrix: Tensor) -> Form:
    columns, weights = matrix.col_indices().clone(), matrix.values().clone()
    starts = matrix.crow_indices()[:-1].clone()
    return lambda h: functional.embedding_bag(
        columns, h.detach().contiguous(), starts, mode="sum", per_sample_weights=weights
    )
