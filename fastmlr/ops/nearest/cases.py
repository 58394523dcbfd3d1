import importlib.util
import math
import random
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from fastmlr.ops._runtime.cases import (
    HARD_DATA,
    ODD_SIZES,
    Branch,
    Case,
    Form,
    Function,
    Peer,
    Problem,
    index_error,
    relative_error,
    some,
)
from fastmlr.ops.nearest import nearest
from fastmlr.ops.nearest.reference import distance_table

_CHUNK = 512  # queries at a time, in the truth and in the chunked rival


class NearestProblem(Problem):
    function = staticmethod(nearest)
    gpu_backend = "triton"
    differentiable = False
    options = ("cosine",)

    checks: ClassVar = [
        Case({"queries": 1, "n": 1, "d": 1, "k": 1}),
        Case({"queries": 3, "n": 300, "d": 40, "k": 7}, options=("cosine",)),
        Case({"queries": 101, "n": 531, "d": 19, "k": 1}),
        Case({"queries": 20, "n": 45, "d": 270, "k": 45}, options=("cosine",)),
        Case({"queries": 33, "n": 700, "d": 2, "k": 100}),
        *(
            Case({"queries": 21, "n": 300, "d": 33, "k": 25}, data, options)
            for data in HARD_DATA
            for options in ((), ("cosine",))
        ),
        Case({"queries": 17, "n": 21, "d": 18, "k": 6}, options=("strided",)),
    ]
    small = Case({"queries": 17, "n": 21, "d": 18, "k": 6})
    large: ClassVar = [
        Case({"queries": 300, "n": 3000, "d": 16, "k": 300}, "clusters"),
        Case({"queries": 9, "n": 50, "d": 20_000, "k": 5}, "clusters"),
    ]
    valid_arguments: ClassVar = {"queries": torch.ones(4, 3), "codebook": torch.ones(4, 3), "k": 2}
    bad_arguments: ClassVar = [
        *(("k", k, ValueError) for k in (0, 5)),
        *(("k", k, TypeError) for k in (2.0, True)),
        ("metric", "precomputed", ValueError),
        ("codebook", torch.ones(4, 4), ValueError),
        ("codebook", torch.ones(4, 3, device="meta"), ValueError),
    ]
    branches: ClassVar = [
        Branch("split columns", Case({"queries": 3, "n": 600, "d": 130, "k": 9})),
        Branch(
            "two blocks of queries",
            Case({"queries": 130, "n": 70, "d": 9, "k": 3}, options=("cosine",)),
            torch.bfloat16,
        ),
    ]
    busy = Case({"queries": 900, "n": 9000, "d": 64, "k": 20})
    gpu_only: ClassVar = [
        Case({"queries": 70_000, "n": 300, "d": 16, "k": 5}),
        Case({"queries": 1, "n": 200_000, "d": 16, "k": 100}),
    ]

    benchmarks: ClassVar = [Case({"queries": 3000, "n": 13_000, "d": 128, "k": 100}, target=2.5)]
    usual = Case({"queries": 300, "n": 13_000, "d": 128, "k": 100})
    grid: ClassVar = {
        "queries": (1, 9, 300),
        "n": (10, 500, 13_000),
        "d": (2, 128),
        "k": (1, 10, 500),
    }

    @classmethod
    def random_case(cls, draw: random.Random) -> Case:
        queries, n, d = (draw.choice(ODD_SIZES) for _ in range(3))
        shape = {"queries": queries, "n": n, "d": d + 1, "k": draw.randint(1, n)}
        return Case(shape, draw.choice(["random", *HARD_DATA]), some(draw, "cosine"))

    def make_inputs(self, **sizes: int) -> dict[str, Tensor]:
        self.k, self.metric = sizes["k"], "cosine" if self.has("cosine") else "euclidean"
        counts = [sizes["queries"], sizes["n"]]
        queries, codebook = self.points(sum(counts), sizes["d"]).split(counts)
        return {"queries": self.leaf(queries, False), "codebook": self.leaf(codebook, False)}

    def form(self, function: Function) -> Form:
        settings = {"metric": "cosine"} if self.has("cosine") else {}
        return lambda queries, codebook: function(queries, codebook, self.k, **settings)

    def errors(self, form: Form) -> dict[str, float]:
        """Near ties may swap, so the rows that were chosen are judged by their true distances."""
        distances, indices = self.step(form)["value"]
        queries, codebook = self.inputs.values()
        if index_error(indices, len(codebook)):
            return {"neighbours": math.inf}
        best, chosen = [], []
        for part, part_indices in zip(queries.split(_CHUNK), indices.split(_CHUNK), strict=True):
            table = distance_table(part, codebook, self.metric)
            best.append(table.topk(self.k, largest=False).values)
            chosen.append(table.gather(1, part_indices))
        return {
            "neighbours": relative_error(torch.cat(chosen), torch.cat(best)),
            "value": relative_error(distances, torch.cat(best)),
        }

    def rivals(self) -> dict[str, Form]:
        settings: dict[str, Any] = {"k": self.k, "cosine": self.has("cosine")}
        return {"literal": partial(_literal, **settings), "chunked": partial(_chunked, **settings)}

    def peers(self) -> dict[str, Peer]:
        usable = self.device.type == "cpu" and self.dtype == torch.float32
        if not usable or self.has("cosine") or not importlib.util.find_spec("faiss"):
            return {}
        import faiss

        def search(queries: Tensor, codebook: Tensor) -> Any:
            return faiss.knn(queries.numpy(), codebook.numpy(), self.k)

        def as_distances(found: Any) -> tuple[Tensor, Tensor]:
            squares, indices = map(torch.from_numpy, found)
            return squares.sqrt(), indices

        return {"faiss": Peer(search, as_distances)}

    def flops(self) -> float:
        return 2 * self.case.shape["queries"] * self.inputs["codebook"].numel()


def _literal(queries: Tensor, codebook: Tensor, k: int, cosine: bool) -> tuple[Tensor, ...]:
    if cosine:
        table = 1 - functional.normalize(queries) @ functional.normalize(codebook).T
    else:
        table = torch.cdist(queries.float(), codebook.float())  # cdist has no half types
    return tuple(table.topk(k, largest=False))


def _chunked(queries: Tensor, codebook: Tensor, k: int, cosine: bool) -> tuple[Tensor, ...]:
    """Ranks by ‖c‖² − 2 q·c, and turns only the k best into distances."""
    if cosine:
        queries, codebook = functional.normalize(queries), functional.normalize(codebook)
    norms = codebook.square().sum(dim=1)
    tops = [
        torch.addmm(norms, part, codebook.T, alpha=-2).topk(k, largest=False)
        for part in queries.split(_CHUNK)
    ]
    squares = torch.cat([top.values for top in tops]) + queries.square().sum(dim=1, keepdim=True)
    distances = squares / 2 if cosine else squares.clamp_min(0).sqrt()
    return distances, torch.cat([top.indices for top in tops])


PROBLEM = NearestProblem
