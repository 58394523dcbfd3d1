import math
import random
from typing import ClassVar

import torch
from torch import Tensor

from fastmlr.ops._runtime.cases import (
    HARD_DATA,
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
from fastmlr.ops._runtime.reference_math import distances, result_dtype
from fastmlr.ops.smacof_stress import smacof_stress
from fastmlr.ops.smacof_stress.reference import stress_by_rows

_POINTS, _PAIRS = torch.ones(4, 3), torch.ones(4, 4)


def _branch(
    name: str,
    batch: int,
    n: int,
    m: int,
    data: str,
    options: str,
    processors: int,
    blocks: tuple[int, ...],
    dtype: torch.dtype = torch.float32,
) -> Branch:
    case = Case({"batch": batch, "n": n, "m": m}, data, tuple(options.split()))
    return Branch(name, case, dtype, processors, blocks)


class StressProblem(Problem):
    function = staticmethod(smacof_stress)
    gpu_backend = "cuda"
    routes: ClassVar = {"cuda": ("fused", "vendor")}
    optional_sizes = ("batch",)
    checks: ClassVar = [
        Case({"n": 1, "m": 1}),
        Case({"n": 67, "m": 2}),
        Case({"n": 150, "m": 3}, "duplicates", ("weighted",)),
        Case({"n": 201, "m": 37}, options=("weighted",)),
        Case({"n": 40, "m": 300}),
        Case({"batch": 3, "n": 50, "m": 17}, options=("weighted",)),
        Case({"batch": 2, "n": 33, "m": 4}, options=("shared",)),
        *(Case({"n": 140, "m": 65}, data) for data in (*HARD_DATA, "optimum")),
        Case({"n": 21, "m": 18}, options=("weighted", "strided")),
    ]
    small = Case({"batch": 2, "n": 21, "m": 18}, options=("weighted",))
    large: ClassVar = [
        Case({"n": 700, "m": 2}, "clusters", ("weighted",)),
        Case({"n": 2070, "m": 3}),
        Case({"batch": 7, "n": 130, "m": 1}, options=("weighted",)),
        Case({"n": 600, "m": 20}, "clusters"),
        Case({"batch": 7, "n": 130, "m": 20}),
    ]
    valid_arguments: ClassVar = {"z": _POINTS, "dissimilarity": _PAIRS, "weights": _PAIRS}
    bad_arguments: ClassVar = [
        ("dissimilarity", _POINTS, ValueError),
        ("dissimilarity", _PAIRS[None], ValueError),
        ("weights", _PAIRS.to("meta"), ValueError),
        ("backend", "triton", ValueError),
    ]
    # The launches are (centre), pairs and finish. Pairs has batch × tiles × splits × parts blocks.
    branches: ClassVar = [
        _branch("narrow, whole strips", 2, 131, 3, "duplicates", "weighted", 2, (2 * 5, 5)),
        _branch(
            "narrow, split", 2, 68, 4, "clusters", "shared", 132, (2 * 3 * 3, 4), torch.bfloat16
        ),
        _branch("small tiles, far pairs", 1, 61, 37, "random", "", 2, (8, 2 * 2, 6)),
        _branch("small tiles, near pairs", 1, 99, 37, "clusters", "weighted", 5, (13, 4 * 2, 9)),
        _branch(
            "small tiles, parts",
            2,
            35,
            161,
            "clusters",
            "",
            32,
            (10, 2 * 2 * 2 * 4, 25),
            torch.float16,
        ),
        _branch("large tiles, whole strips", 1, 131, 133, "clusters", "weighted", 1, (17, 3, 36)),
        _branch("large tiles, split", 2, 132, 5, "duplicates", "", 4, (34, 2 * 3 * 2, 7)),
        _branch(
            "large tiles, half types",
            2,
            70,
            66,
            "offset",
            "weighted",
            1,
            (18, 2 * 2, 21),
            torch.float16,
        ),
        _branch("large tiles, optimum", 1, 130, 200, "optimum", "", 1, (17, 3, 52)),
    ]
    busy = Case({"n": 2100, "m": 70}, "clusters", ("weighted",))
    memory_limit = Case({"n": 16_384, "m": 64}), 100

    benchmarks: ClassVar = [
        Case({"n": 200, "m": 64}, target=3),
        Case({"n": 200, "m": 256}, target=3),
        Case({"n": 210, "m": 72}, target=3),
        Case({"batch": 32, "n": 200, "m": 64}, target=3),
        Case({"n": 4096, "m": 64}, target=4),
        Case({"n": 4096, "m": 256}, target=4),
        Case({"n": 200, "m": 128}, "duplicates", target=2),
    ]
    ladders: ClassVar = {
        OWN_PRODUCT: Ladder(
            "fused", "vendor", {n * n * 256: Case({"n": n, "m": 256}) for n in (500, 2000, 8000)}
        ),
    }
    usual = Case({"n": 200, "m": 64})
    grid: ClassVar = {"n": (2, 20, 200, 700), "m": (1, 2, 5, 64, 983)}

    @classmethod
    def long_cases(cls) -> list[Case]:
        plain = Case({"n": 5, "m": 5})
        weighted = Case({"batch": 1} | plain.shape, options=("weighted",))
        squares = (x for case in (plain, weighted) for x in each_axis_long(case, "n", size=LONG))
        return [*squares, *each_axis_long(plain, "m", "batch"), *each_axis_long(weighted, "batch")]

    @classmethod
    def random_case(cls, draw: random.Random) -> Case:
        shape = maybe_batch(draw) | {"n": draw.choice(ODD_SIZES), "m": draw.choice(ODD_SIZES)}
        return Case(shape, draw.choice(["random", *HARD_DATA]), some(draw, "weighted", "shared"))

    def make_inputs(self, **sizes: int) -> dict[str, Tensor]:
        n, m = sizes["n"], sizes["m"]
        pairs = (n, n) if self.has("shared") else (*self.batch, n, n)
        z = self.leaf(self.points(n, m))
        if self.case.data == "optimum":
            dissimilarity = distances(z.detach().double(), z.detach().double())
        else:
            dissimilarity = self.uniform(*pairs).mul_(math.sqrt(m))
        inputs = {"z": z, "dissimilarity": self.leaf(dissimilarity, False)}
        if self.has("weighted"):
            inputs["weights"] = self.leaf(self.uniform(*pairs), False)
        # A point is pulled by all the others, which for thousands would overflow float16.
        self.upstream = (0.5 + self.uniform(*self.batch)) / (16 if n >= LONG else 1)
        return inputs

    def form(self, function: Function) -> Form:
        if self.has("weighted"):
            return lambda z, dissimilarity, weights: function(z, dissimilarity, weights)
        return lambda z, dissimilarity: function(z, dissimilarity)

    def truth(self) -> dict[str, Tensor]:
        return self._by_rows(self.inputs["dissimilarity"])

    def cancelling_terms(self) -> dict[str, float]:
        terms = self._by_rows(torch.zeros_like(self.inputs["dissimilarity"]))
        # The value is a square, so its allowance is squared too.
        return {"value": 1e-6 * float(terms["value"].norm()), "d z": float(terms["d z"].norm())}

    def _by_rows(self, dissimilarity: Tensor) -> dict[str, Tensor]:
        """The reference, differentiated part by part so that nothing of size n² is kept."""
        z = self.inputs["z"].detach().double().requires_grad_()
        value, gradient = z.new_zeros(self.batch), torch.zeros_like(z)
        for part in stress_by_rows(z, dissimilarity, self.inputs.get("weights")):
            value += part.detach()
            gradient += torch.autograd.grad(part, z, self.upstream)[0]
        return {"value": value, "d z": gradient}

    def rivals(self) -> dict[str, Form]:
        return {"literal": _with_cdist, "gram": _with_gram}

    def flops(self) -> float:
        return 3 * self.inputs["z"].numel() * self.case.shape["n"]


def _weighted_sum(table: Tensor, dissimilarity: Tensor, weights: Tensor | None) -> Tensor:
    terms = (table - dissimilarity).square()
    if weights is not None:
        terms = terms * weights
    diagonal = torch.eye(terms.shape[-1], dtype=torch.bool, device=terms.device)
    return terms.masked_fill(diagonal, 0).sum(dim=(-2, -1), dtype=result_dtype(terms))


def _with_cdist(z: Tensor, dissimilarity: Tensor, weights: Tensor | None = None) -> Tensor:
    z = z.to(result_dtype(z))  # cdist has no half types
    return _weighted_sum(torch.cdist(z, z), dissimilarity, weights)


def _with_gram(z: Tensor, dissimilarity: Tensor, weights: Tensor | None = None) -> Tensor:
    norms = z.square().sum(dim=-1, keepdim=True)
    table = (norms + norms.mT - 2 * (z @ z.mT)).clamp_min(1e-12).sqrt()
    return _weighted_sum(table, dissimilarity, weights)


PROBLEM = StressProblem
