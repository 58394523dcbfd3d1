import random
import warnings
from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from fastmlr._graph import LabelGraph, Structure
from fastmlr._graph.ragged import Ragged
from fastmlr.ops._runtime import bfloat16
from fastmlr.ops._runtime.cases import (
    LONG,
    ODD_SIZES,
    Branch,
    Case,
    Form,
    Function,
    Ladder,
    Problem,
    each_axis_long,
    maybe_batch,
    some,
)
from fastmlr.ops._runtime.gpu_settings import OWN_PRODUCT
from fastmlr.ops.propagate import propagate, reference

_SLOPE = 0.2
_EVERYTHING = ("leaky", "residual", "edges")
LARGEST_DENSE = 20_000
SMALL_GRAPH = LabelGraph(torch.zeros(4, 2, dtype=torch.int64), torch.ones(4, 2))
_H = torch.ones(4, 3)


class GraphProblem(Problem):
    """Our op gets a frozen graph, unless an option says "unfrozen" or "edges" (learned values).

    Rows have k slots. With the data "hubs", four labels are everyone's neighbours. With the data
    "cooccurrence", rows have about k edges, skewed both ways as among real labels, and the option
    "transposed" turns that graph around. The option "star" gives label 0 an edge to and from all.
    """

    gpu_backend = "triton"
    routes: ClassVar = {
        "cpu": ("gather", "dense", *bfloat16.ROUTES),
        "triton": ("gather", "dense", "vendor"),
    }
    keeps_dtype = True
    eager_only = ("csr",)

    @classmethod
    def long_cases(cls) -> list[Case]:
        """A row is long by naming its neighbours again and again, or as the centre of a star."""
        thin = {name: min(size, 5) for name, size in cls.small.shape.items()}
        others = [x for x in (*thin, *cls.optional_sizes) if x not in ("n", "k")]
        cases = each_axis_long(Case(thin, options=("star",)), "n", size=LONG)
        for case in (Case(thin), Case(thin, options=cls.small.options)):
            cases += [*each_axis_long(case, "n", "k", size=LONG), *each_axis_long(case, *others)]
        return cases

    def make_graph(self, n: int, k: int) -> dict[str, Tensor]:
        rows, sources = self.make_edges(n, k)
        self.structure: Structure | Ragged
        if self.case.data == "cooccurrence" or self.has("star"):
            if self.has("star"):
                everyone = torch.arange(n, device=self.device)
                rows = torch.cat([rows, everyone, 0 * everyone])
                sources = torch.cat([sources, 0 * everyone, everyone])
            places = (sources * n + rows if self.has("transposed") else rows * n + sources).unique()
            rows, sources = places // n, places % n
            self.structure = Ragged.of(n, rows, sources)
            values = self.uniform(len(rows)) * 2 / rows.bincount()[rows]
        else:
            self.structure, values = Structure(sources.view(n, k)), self.uniform(n, k) * 2 / k
        self.positions, self.values = (
            torch.stack([rows, sources]),
            self.leaf(values, self.has("edges")),
        )
        return {"values": self.values} if self.has("edges") else {}

    def make_edges(self, n: int, k: int) -> tuple[Tensor, Tensor]:
        """Each edge's row and source."""
        labels = torch.arange(n, device=self.device)
        if self.case.data == "cooccurrence":
            # At n = 8311 and k = 6, the longest row and column are near citeulike's 218 and 901.
            lengths = ((k - 1) * (1.1 * self.normal(n) - 0.6).exp()).round().clamp(max=n).long()
            rows = labels.repeat_interleave(lengths)
            ranks = (6 * (n / 6 + 1) ** self.uniform(len(rows)) - 6).long().clamp(0, n - 1)
            sources = self.uniform(n).argsort()[ranks]
            return torch.cat([labels, rows]), torch.cat([labels, sources])
        if n <= 2048 and k <= n:  # distinct neighbours, as a prior has
            indices = self.uniform(n, n).argsort(dim=1)[:, :k]
        else:
            indices = self.integers(n, n, k)
        if self.case.data == "hubs":
            hubs = min(4, k, n)
            indices[:, :hubs] = labels[:hubs]
        return labels.repeat_interleave(k), indices.flatten()

    def graph(self, values: Tensor | None = None) -> LabelGraph:
        """Not frozen."""
        return LabelGraph._trusted(self.structure, self.values if values is None else values)

    @abstractmethod
    def form_on(self, function: Function, graph: Callable[[Tensor | None], LabelGraph]) -> Form:
        """`graph` makes the op's first argument from the input `values`."""

    def form(self, function: Function) -> Form:
        return self.form_on(function, self.graph)

    def ours(self, backend: str) -> Form:
        if self.has("edges") or self.has("unfrozen"):
            return super().ours(backend)
        frozen = self.graph().frozen()
        return self.form_on(partial(self.function, backend=backend), lambda _: frozen)

    def truth(self) -> dict[str, Tensor]:
        return self.step(self.form(partial(self.function, backend="reference")), self.in_float64())

    def matrix(self, dtype: torch.dtype) -> Tensor:
        """A as a coalesced COO tensor."""
        n, values = self.structure.n, self.values.detach().flatten().to(dtype)
        return torch.sparse_coo_tensor(
            self.positions, values, (n, n), check_invariants=True
        ).coalesce()

    def compressed_rows(self) -> tuple[Tensor, Tensor]:
        """A and Aᵀ as CSR tensors."""
        with warnings.catch_warnings(action="ignore"):  # "CSR support is in beta"
            matrix = self.matrix(self.dtype)
            return matrix.to_sparse_csr(), matrix.t().coalesce().to_sparse_csr()

    def flops(self) -> float:
        assert self.upstream is not None
        columns = self.upstream.numel() / self.structure.n
        return 2 * (2 + self.has("edges")) * columns * self.structure.edge_count

    def bytes(self) -> int:
        """Each pass also reads a 4-byte source and weight for each edge."""
        assert self.upstream is not None
        return super().bytes() + 2 * self.upstream.nbytes + 16 * self.structure.edge_count


class PropagateProblem(GraphProblem):
    function = staticmethod(propagate)
    optional_sizes = ("batch",)
    options = ("leaky", "edges", "star")

    checks: ClassVar = [
        Case({"n": 1, "k": 1, "d": 1}, options=_EVERYTHING),
        Case({"n": 20, "k": 20, "d": 200}, options=_EVERYTHING),
        Case({"n": 81, "k": 7, "d": 131}, options=_EVERYTHING),
        Case({"n": 53, "k": 9, "d": 3}, options=("edges",)),
        Case({"batch": 3, "n": 37, "k": 5, "d": 45}, options=_EVERYTHING),
        Case({"n": 1100, "k": 2, "d": 9}, "hubs", ("leaky", "unfrozen")),
        Case({"n": 1100, "k": 3, "d": 16}, "cooccurrence", ("leaky", "residual", "star")),
        Case({"n": 150, "k": 4, "d": 33}, "cooccurrence", ("transposed", *_EVERYTHING)),
        Case({"batch": 2, "n": 53, "k": 40, "d": 70}, options=("leaky", "residual")),
        Case({"batch": 2, "n": 270, "k": 3, "d": 2}, options=("leaky", "residual", "strided")),
        Case({"n": 70, "k": 30, "d": 3}, options=("leaky", "residual", "strided")),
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
        Case({"batch": 2, "n": 2000, "k": 2, "d": 160}, options=("star", *_EVERYTHING)),
        Case({"n": 2000, "k": 9, "d": 200}, "cooccurrence", ("leaky", "star")),
        Case({"n": 9000, "k": 6, "d": 40}, "cooccurrence", ("leaky", "residual")),
        Case({"n": 40_000, "k": 3, "d": 19}, "cooccurrence", ("leaky", "transposed")),
        Case({"n": 5000, "k": 6, "d": 1}, "cooccurrence", ("leaky", "residual", "star")),
        Case({"batch": 2, "n": 500, "k": 300, "d": 1}),
        Case({"n": 500, "k": 300, "d": 70}, options=("leaky",)),
        Case({"batch": 2, "n": 700, "k": 300, "d": 5}, options=("leaky", "residual")),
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
            "learned hubs in a batch",
            Case({"batch": 2, "n": 140, "k": 3, "d": 35}, "hubs", ("edges",)),
        ),
        Branch(
            "a frozen star in a batch",
            Case({"batch": 2, "n": 200, "k": 2, "d": 35}, options=("leaky", "star")),
            torch.bfloat16,
        ),
        Branch(
            "a learned star",
            Case({"n": 200, "k": 2, "d": 5}, options=("star", *_EVERYTHING)),
            torch.float16,
        ),
        Branch(
            "dense, residual alone",
            Case({"n": 33, "k": 9, "d": 32}, options=("residual",)),
            torch.float16,
        ),
        Branch(
            "dense, leaky in a batch",
            Case({"batch": 2, "n": 35, "k": 30, "d": 33}, options=("leaky",)),
        ),
        Branch(
            "vendor",
            Case({"batch": 2, "n": 35, "k": 30, "d": 33}, options=("leaky",)),
            torch.bfloat16,
            route="vendor",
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
        Case({"n": 80, "k": 62, "d": 2048}, options=("leaky",), target=1.2),
        Case({"n": 1000, "k": 32, "d": 512}, options=("leaky",), target=2),
        Case({"n": 1000, "k": 32, "d": 512}, "hubs", ("leaky",), target=2),
        Case({"n": 8192, "k": 32, "d": 512}, options=("leaky",), target=2),
        Case({"n": 8192, "k": 32, "d": 512}, "hubs", ("leaky",), target=2),
        Case({"n": 8311, "k": 6, "d": 256}, "cooccurrence", ("leaky",), target=1.5),
        Case({"n": 8311, "k": 6, "d": 256}, "cooccurrence", ("leaky", "transposed"), target=1.5),
    ]
    ladders: ClassVar = {
        "most labels that are always dense": Ladder(
            "dense", "gather", {n: Case({"n": n, "k": 3, "d": 2048}) for n in (32, 64, 128)}
        ),
        "dense share": Ladder(
            "gather",
            "dense",
            {k / 500: Case({"n": 500, "k": k, "d": 512}) for k in (64, 128, 256, 500)},
        ),
        OWN_PRODUCT: Ladder(
            "dense",
            "vendor",
            {n * n * 1024: Case({"n": n, "k": n // 2, "d": 1024}) for n in (128, 256, 512, 1024)},
        ),
    }
    usual = Case({"n": 1000, "k": 32, "d": 256})
    grid: ClassVar = {"n": (4, 80, 312, 1500), "k": (2, 20, 62, 312), "d": (1, 16, 256, 2048)}

    @classmethod
    def random_case(cls, draw: random.Random) -> Case:
        n = draw.choice(ODD_SIZES)
        shape = maybe_batch(draw) | {"n": n, "k": draw.randint(1, n), "d": draw.choice(ODD_SIZES)}
        data = draw.choice(["random", "cooccurrence"])
        return Case(shape, data, some(draw, *_EVERYTHING, "unfrozen"))

    def make_inputs(self, **sizes: int) -> dict[str, Tensor]:
        n, d = sizes["n"], sizes["d"]
        inputs = self.make_graph(n, sizes["k"]) | {"h": self.leaf(self.points(n, d))}
        if self.has("residual"):
            inputs["residual"] = self.leaf(self.normal(*self.batch, n, d))
        self.slope = _SLOPE if self.has("leaky") else None
        self.upstream = self.normal(*self.batch, n, d).to(self.dtype)
        if self.slope is not None:  # at the kink, rounding decides which slope applies
            h = inputs["h"].detach().float().movedim(-2, 0)
            sums = (self.matrix(torch.float32) @ h.flatten(1)).view(h.shape).movedim(0, -2)
            self.upstream *= abs(sums) > 1e-5 * h.abs().mean()
        return inputs

    def form_on(self, function: Function, graph: Callable[[Tensor | None], LabelGraph]) -> Form:
        def form(h: Tensor, residual: Tensor | None = None, values: Tensor | None = None) -> Tensor:
            return function(graph(values), h, negative_slope=self.slope, residual=residual)

        return form

    def truth(self) -> dict[str, Tensor]:
        """The reference holds d numbers an edge, so it takes a few of the columns at a time."""
        assert self.upstream is not None
        inputs, form = self.in_float64(), self.form(reference.propagate)
        leaves = {name: x for name, x in inputs.items() if x.requires_grad}
        width = max(1, 2**25 // self.structure.edge_count)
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
        slope = self.slope

        def layer(product: Form) -> Form:
            def form(h: Tensor, residual: Tensor | None = None, **_: Tensor) -> Tensor:
                out = product(h) if slope is None else functional.leaky_relu(product(h), slope)
                return out if residual is None else out + residual

            return form

        forms = {}
        if self.structure.n <= LARGEST_DENSE:
            dense = self.matrix(self.dtype).to_dense()
            forms["literal"] = layer(lambda h: dense @ h)
        if not self.batch:
            forward, backward = self.compressed_rows()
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


def bags(matrix: Tensor) -> Form:
    columns, weights = matrix.col_indices().clone(), matrix.values().clone()
    starts = matrix.crow_indices()[:-1].clone()
    return lambda h: functional.embedding_bag(
        columns, h.detach().contiguous(), starts, mode="sum", per_sample_weights=weights
    )


PROBLEM = PropagateProblem
