import math
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from fastmlr.ops.stress import smacof_stress
from fastmlr.reference._common import distances
from fastmlr.reference._stress import stress_by_rows
from fastmlr.validation.problem import HARD_DATA, Case, Form, Problem


class StressProblem(Problem):
    op = "smacof_stress"
    gpu_backend = "cuda"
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
    ]
    benchmarks: ClassVar = [
        Case({"n": 200, "m": 64}, target=3),
        Case({"n": 200, "m": 256}, target=3),
        Case({"batch": 32, "n": 200, "m": 64}, target=3),
        Case({"n": 4096, "m": 64}, target=4),
        Case({"n": 4096, "m": 256}, target=4),
        Case({"n": 200, "m": 128}, "duplicates", target=2),
    ]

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
        self.upstream = 0.5 + self.uniform(*self.batch)
        return inputs

    def ours(self, backend: Any) -> Form:
        return partial(smacof_stress, backend=backend)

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
    return terms.masked_fill(diagonal, 0).sum(dim=(-2, -1), dtype=torch.float32)


def _with_cdist(z: Tensor, dissimilarity: Tensor, weights: Tensor | None = None) -> Tensor:
    z = z.float()  # cdist has no half types
    return _weighted_sum(torch.cdist(z, z), dissimilarity, weights)


def _with_gram(z: Tensor, dissimilarity: Tensor, weights: Tensor | None = None) -> Tensor:
    norms = z.square().sum(dim=-1, keepdim=True)
    table = (norms + norms.mT - 2 * (z @ z.mT)).clamp_min(1e-12).sqrt()
    return _weighted_sum(table, dissimilarity, weights)
