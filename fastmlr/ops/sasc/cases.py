import random
from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor

from fastmlr._graph import LabelGraph
from fastmlr.ops._runtime.cases import (
    ODD_SIZES,
    Branch,
    Case,
    Form,
    Function,
    some,
)
from fastmlr.ops.propagate.cases import (
    LARGEST_DENSE,
    SMALL_GRAPH,
    FixedProduct,
    GraphProblem,
    bags,
)
from fastmlr.ops.sasc import sasc


class SascProblem(GraphProblem):
    function = staticmethod(sasc)
    options = ("edges", "star")

    checks: ClassVar = [
        Case({"batch": 1, "n": 1, "k": 1}, options=("edges",)),
        Case({"batch": 70, "n": 20, "k": 20}, options=("edges",)),
        Case({"batch": 19, "n": 81, "k": 7}, options=("edges",)),
        Case({"batch": 2, "n": 600, "k": 5}, "hubs"),
        Case({"batch": 50, "n": 150, "k": 90}),
        Case({"batch": 17, "n": 200, "k": 4}, "cooccurrence", ("star", "unfrozen")),
        Case({"batch": 19, "n": 21, "k": 4}, options=("edges", "strided")),
    ]
    small = Case({"batch": 19, "n": 21, "k": 4}, options=("edges",))
    large: ClassVar = [
        Case({"batch": 200, "n": 400, "k": 300}),
        Case({"batch": 100, "n": 5000, "k": 6}, "cooccurrence", ("star",)),
    ]
    valid_arguments: ClassVar = {"graph": SMALL_GRAPH, "probabilities": torch.ones(3, 4)}
    bad_arguments: ClassVar = [("probabilities", torch.ones(4, 3), ValueError)]
    branches: ClassVar = [
        Branch("frozen", Case({"batch": 33, "n": 140, "k": 3}, "hubs"), torch.float16),
        Branch("dense", Case({"batch": 33, "n": 35, "k": 20})),
        Branch("vendor", Case({"batch": 33, "n": 35, "k": 20}), route="vendor"),
        Branch("learned", Case({"batch": 3, "n": 20, "k": 3}, options=("edges",)), torch.bfloat16),
    ]
    busy = Case({"batch": 96, "n": 9000, "k": 20}, "hubs", ("edges",))

    benchmarks: ClassVar = [
        Case({"batch": 128, "n": 80, "k": 62}),
        Case({"batch": 128, "n": 8192, "k": 32}, target=2),
    ]
    usual = Case({"batch": 128, "n": 1000, "k": 32})
    grid: ClassVar = {"batch": (1, 16, 128, 1024), "n": (4, 80, 312, 1500), "k": (2, 20, 62, 312)}

    @classmethod
    def random_case(cls, draw: random.Random) -> Case:
        n = draw.choice(ODD_SIZES)
        shape = {"batch": draw.choice(ODD_SIZES), "n": n, "k": draw.randint(1, n)}
        return Case(shape, draw.choice(["random", "cooccurrence"]), some(draw, "edges", "unfrozen"))

    def make_inputs(self, **sizes: int) -> dict[str, Tensor]:
        shape = sizes["batch"], sizes["n"]
        self.upstream = self.normal(*shape).to(self.dtype)
        probabilities = self.leaf(self.uniform(*shape))
        return self.make_graph(sizes["n"], sizes["k"]) | {"probabilities": probabilities}

    def form_on(self, function: Function, graph: Callable[[Tensor | None], LabelGraph]) -> Form:
        return lambda probabilities, values=None: function(graph(values), probabilities)

    def rivals(self) -> dict[str, Form]:
        def transposing(*products: Form) -> Form:
            return lambda probabilities, **_: FixedProduct.apply(probabilities.T, *products).T

        forward, backward = self.compressed_rows()
        forms = {"embedding_bag": transposing(bags(forward), bags(backward))}
        if self.dtype == torch.float32:
            forms["csr"] = transposing(forward.mm, backward.mm)
        if self.structure.n <= LARGEST_DENSE:
            dense = self.matrix(self.dtype).to_dense()
            forms["literal"] = lambda probabilities, **_: probabilities @ dense.T
        return forms


PROBLEM = SascProblem
