import math
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from fastmlr.ops.dcca import dcca_penalty
from fastmlr.validation.problem import HARD_DATA, Case, Form, Problem

_ALPHA = 0.3


class DccaProblem(Problem):
    op = "dcca_penalty"
    gpu_backend = "cuda"
    optional_sizes = ("batch",)
    checks: ClassVar = [
        Case({"n": 1, "m": 1}),
        Case({"n": 1, "m": 70}),
        Case({"n": 201, "m": 37}),
        Case({"n": 35, "m": 283}),
        Case({"n": 270, "m": 261}),
        Case({"batch": 3, "n": 50, "m": 17}),
        Case({"batch": 2, "n": 9, "m": 33}),
        *(Case({"n": 140, "m": 65}, data) for data in (*HARD_DATA, "optimum")),
    ]
    benchmarks: ClassVar = [
        Case({"n": 200, "m": 64}, target=2.5),
        Case({"n": 200, "m": 983}, target=2.5),
        Case({"n": 4096, "m": 256}, target=2.5),
    ]

    def make_inputs(self, **sizes: int) -> dict[str, Tensor]:
        n, m = sizes["n"], sizes["m"]
        # Scaled so that the Gram terms and ‖P − E‖² both count, and half gradients stay finite.
        scale = (1e-3 if self.case.data == "offset" else 1.5) / math.sqrt(max(n, m))
        p, e = scale * self.points(n, m), scale * self.points(n, m)
        if self.case.data == "optimum":
            p = torch.linalg.qr(p).Q
            e = p.clone()
        self.upstream = 0.5 + self.uniform(*self.batch)
        return {"p": self.leaf(p), "e": self.leaf(e)}

    def ours(self, backend: Any) -> Form:
        return partial(dcca_penalty, alpha=_ALPHA, backend=backend)

    def cancelling_terms(self) -> dict[str, float]:
        norm = float(self.inputs["p"].detach().double().norm())
        gradient = (2 + 4 * _ALPHA) * norm
        return {"value": 1e-6 * norm**2, "d p": gradient, "d e": gradient}

    def rivals(self) -> dict[str, Form]:
        forms: dict[str, Form] = {"literal": _literal}
        if self.case.shape["n"] < self.case.shape["m"]:
            forms["smaller gram"] = _wide
        return forms

    def flops(self) -> float:
        return 6 * self.inputs["p"].numel() * min(self.case.shape["n"], self.case.shape["m"])


def _square_norm(x: Tensor) -> Tensor:
    return x.square().sum(dim=(-2, -1), dtype=torch.float32)


def _whitening(x: Tensor) -> Tensor:
    return _square_norm(x.mT @ x - torch.eye(x.shape[-1], dtype=x.dtype, device=x.device))


def _literal(p: Tensor, e: Tensor) -> Tensor:
    return _square_norm(p - e) + _ALPHA * (_whitening(p) + _whitening(e))


def _wide(p: Tensor, e: Tensor) -> Tensor:
    n, m = p.shape[-2:]
    return _square_norm(p - e) + _ALPHA * (_whitening(p.mT) + _whitening(e.mT) + 2 * (m - n))
