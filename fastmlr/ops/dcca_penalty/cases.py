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
)
from fastmlr.ops._runtime.gpu_settings import OWN_PRODUCT
from fastmlr.ops._runtime.reference_math import result_dtype
from fastmlr.ops.dcca_penalty import dcca_penalty

_ALPHA = 0.3
_VIEW = torch.ones(4, 3)


def _branch(
    name: str,
    batch: int,
    n: int,
    m: int,
    data: str,
    processors: int,
    blocks: tuple[int, ...],
    dtype: torch.dtype = torch.float32,
) -> Branch:
    return Branch(name, Case({"batch": batch, "n": n, "m": m}, data), dtype, processors, blocks)


class DccaProblem(Problem):
    function = staticmethod(dcca_penalty)
    gpu_backend = "cuda"
    routes: ClassVar = {"cuda": ("fused", "vendor")}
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
        Case({"n": 21, "m": 18}, options=("strided",)),
    ]
    small = Case({"batch": 2, "n": 21, "m": 18})
    large: ClassVar = [
        Case({"n": 200, "m": 983}),
        Case({"n": 100_000, "m": 6}, "offset"),
        Case({"n": 6, "m": 1500}),
        Case({"n": 530, "m": 520}),
        Case({"batch": 7, "n": 130, "m": 40}),
    ]
    valid_arguments: ClassVar = {"p": _VIEW, "e": _VIEW}
    bad_arguments: ClassVar = [("e", _VIEW.T, ValueError), ("alpha", -1, ValueError)]
    # The launches are pack, Gram and gradient. Gram has batch × 2 × triangle × slices blocks.
    branches: ClassVar = [
        _branch("small tiles, tall", 2, 70, 37, "random", 132, (12, 2 * 2 * 3, 26)),
        _branch(
            "small tiles, wide, sliced",
            2,
            35,
            283,
            "random",
            132,
            (36, 2 * 2 * 3 * 3, 74),
            torch.bfloat16,
        ),
        _branch("large tiles, tall", 1, 140, 132, "clusters", 1, (25, 2 * 6, 19)),
        _branch("large tiles, wide", 2, 67, 99, "offset", 1, (24, 2 * 2 * 3, 18), torch.float16),
        _branch("large tiles, sliced", 1, 390, 70, "optimum", 6, (39, 2 * 3 * 3, 29)),
        _branch("small tiles, many slices", 1, 2200, 3, "random", 132, (69, 2 * 18, 139)),
        _branch("slices that keep sums short", 1, 8300, 2, "offset", 1, (260, 2 * 3, 521)),
    ]
    busy = Case({"n": 9000, "m": 270})

    benchmarks: ClassVar = [
        Case({"n": 200, "m": 64}, target=2.5),
        Case({"n": 200, "m": 983}, target=2.5),
        Case({"n": 4096, "m": 256}, target=2.5),
    ]
    ladders: ClassVar = {
        OWN_PRODUCT: Ladder(
            "fused",
            "vendor",
            {4096 * m * m: Case({"n": 4096, "m": m}) for m in (128, 256, 512, 1024, 2048)},
        ),
    }
    usual = Case({"n": 200, "m": 983})
    grid: ClassVar = {"n": (1, 20, 200, 2000), "m": (1, 8, 64, 983)}

    @classmethod
    def long_cases(cls) -> list[Case]:
        plain = Case({"n": 5, "m": 3})
        return [*each_axis_long(plain, "n", "batch"), *each_axis_long(plain, "m", size=LONG)]

    @classmethod
    def random_case(cls, draw: random.Random) -> Case:
        shape = maybe_batch(draw) | {"n": draw.choice(ODD_SIZES), "m": draw.choice(ODD_SIZES)}
        return Case(shape, draw.choice(["random", *HARD_DATA]))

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

    def form(self, function: Function) -> Form:
        return lambda p, e: function(p, e, alpha=_ALPHA)

    def truth(self) -> dict[str, Tensor]:
        """With a long m, by the n × n Gram matrices in place of the reference's m × m ones."""
        is_wide = self.case.shape["m"] >= LONG
        return self.step(_wide, self.in_float64()) if is_wide else super().truth()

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
    return x.square().sum(dim=(-2, -1), dtype=result_dtype(x))


def _whitening(x: Tensor) -> Tensor:
    return _square_norm(x.mT @ x - torch.eye(x.shape[-1], dtype=x.dtype, device=x.device))


def _literal(p: Tensor, e: Tensor) -> Tensor:
    return _square_norm(p - e) + _ALPHA * (_whitening(p) + _whitening(e))


def _wide(p: Tensor, e: Tensor) -> Tensor:
    n, m = p.shape[-2:]
    return _square_norm(p - e) + _ALPHA * (_whitening(p.mT) + _whitening(e.mT) + 2 * (m - n))


PROBLEM = DccaProblem
