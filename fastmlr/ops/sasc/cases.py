import random
from typing import ClassVar

import torch
from torch import Tensor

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
    compressed_rows,
)
from fastmlr.ops.sasc import sasc


class SascProblem(GraphProblem):
    function = staticmethod(sasc)
    options = ("edges",)

    checks: ClassVar = [
        Case({"batch": 1, "n": 1, "k": 1}, options=("edges",)),
        Case({"batch": 70, "n": 20, "k": 20}, options=("edges",)),
        Case({"batch": 19, "n": 81, "k": 7}, options=("edges",)),
        Case({"batch": 2, "n": 600, "k": 5}, "hubs"),
        Case({"batch": 19, "n": 21, "k": 4}, options=("edges", "strided")),
    ]
    small = Case({"batch": 19, "n": 21, "k": 4}, options=("edges",))
    valid_arguments: ClassVar = {"graph": SMALL_GRAPH, "probabilities": torch.ones(3, 4)}
    bad_arguments: ClassVar = [("probabilities", torch.ones(4, 3), ValueError)]
    branches: ClassVar = [
        Branch("labels last", Case({"batch": 33, "n": 140, "k": 3}, "hubs"), torch.float16)
    ]
    busy = Case({"batch": 96, "n": 9000, "k": 20}, "hubs", ("edges",))

    benchmarks: ClassVar = [
        Case({"batch": 128, "n": 80, "k": 62}),
        Case({"batch": 128, "n": 8192, "k": 32}),
    ]
    usual = Case({"batch": 128, "n": 1000, "k": 32})
    grid: ClassVar = {"batch": (1, 16, 128, 1024), "n": (4, 80, 312, 1500), "k": (2, 20, 62, 312)}

    @classmethod
    def random_case(cls, draw: random.Random) -> Case:
        n = draw.choice(ODD_SIZES)
        shape = {"batch": draw.choice(ODD_SIZES), "n": n, "k": draw.randint(1, n)}
        return Case(shape, options=some(draw, "edges"))

    def make_inputs(self, **sizes: int) -> dict[str, Tensor]:
        shape = sizes["batch"], sizes["n"]
        self.upstream = self.normal(*shape).to(self.dtype)
        probabilities = self.leaf(self.uniform(*shape))
        return self.make_graph(sizes["n"], sizes["k"]) | {"probabilities": probabilities}

    def form(self, function: Function) -> Form:
        def form(values: Tensor, probabilities: Tensor) -> Tensor:
            graph = self.graph if values is self.graph.values else self.graph.with_values(values)
            return function(graph, probabilities)

        return form

    def rivals(self) -> dict[str, Form]:
        forward, backward = map(bags, compressed_rows(self.graph))
        forms: dict[str, Form] = {
            "embedding_bag": lambda values, probabilities: (
                FixedProduct.apply(probabilities.T, forward, backward).T
            )
        }
        if len(self.graph.indices) <= LARGEST_DENSE:
            dense = self.dense()
            forms["literal"] = lambda values, probabilities: probabilities @ dense.T
        return forms


PROBLEM = SascProblem
