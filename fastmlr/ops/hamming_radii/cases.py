import random
from typing import ClassVar

import torch
from scipy import sparse
from torch import Tensor

from fastmlr.ops._runtime.cases import (
    LONG,
    ODD_SIZES,
    Case,
    Form,
    Function,
    Problem,
    each_axis_long,
)
from fastmlr.ops.hamming_radii import hamming_radii

_SHARES = {"random": 0.5, "sparse": 0.02, "dense": 0.9}  # of the labels that a set has
_CHUNK = 1024  # rows of distances at a time, in the rival


class RadiiProblem(Problem):
    function = staticmethod(hamming_radii)
    gpu_backend = None
    differentiable = in_step = False

    checks: ClassVar = [
        Case({"n": 2, "labels": 1, "k": 1}),
        Case({"n": 70, "labels": 64, "k": 69}),
        Case({"n": 65, "labels": 65, "k": 3}, "sparse"),
        Case({"n": 600, "labels": 200, "k": 10}, "sparse"),
        Case({"n": 513, "labels": 130, "k": 1}, "dense"),
    ]
    small = checks[2]
    valid_arguments: ClassVar = {"sets": sparse.eye_array(4, format="csr"), "k": 2}
    bad_arguments: ClassVar = [
        ("k", 0, ValueError),
        ("k", 4, ValueError),
        ("backend", "cuda", ValueError),
    ]

    benchmarks: ClassVar = [Case({"n": 4000, "labels": 983, "k": 10}, "sparse")]
    usual = Case({"n": 1000, "labels": 159, "k": 10}, "sparse")
    grid: ClassVar = {"n": (200, 2000), "labels": (6, 80, 983), "k": (10,)}
    eager_only = ("literal",)

    @classmethod
    def long_cases(cls) -> list[Case]:
        plain = Case({"n": 9, "labels": 70, "k": 3})
        return [
            *each_axis_long(plain, "labels"),
            *each_axis_long(plain, "n", size=LONG),
            Case({"n": LONG, "labels": 70, "k": LONG - 1}, options=("long",)),
        ]

    @classmethod
    def random_case(cls, draw: random.Random) -> Case:
        n = draw.choice(ODD_SIZES)
        shape = {"n": n + 1, "labels": draw.choice(ODD_SIZES), "k": draw.randint(1, n)}
        return Case(shape, draw.choice(list(_SHARES)))

    def make_inputs(self, **sizes: int) -> dict[str, Tensor]:
        members = self.uniform(sizes["n"], sizes["labels"]) < _SHARES[self.case.data]
        self.sets, self.k = sparse.csr_array(members.cpu().numpy()), sizes["k"]
        return {"members": self.leaf(members, False)}  # the same sets, as the rival takes them

    def form(self, function: Function) -> Form:
        return lambda members: function(self.sets, self.k)

    def errors(self, form: Form) -> dict[str, float]:
        """Whole numbers, so any difference fails."""
        right = torch.equal(self.step(form)["value"].cpu().long(), self._truth["value"].long())
        return {"value": 0 if right else torch.inf}

    def rivals(self) -> dict[str, Form]:
        def literal(members: Tensor) -> Tensor:
            members = members.float()  # a half type would round the counts
            sizes, radii = members.sum(dim=1), []
            for rows, own in zip(members.split(_CHUNK), sizes.split(_CHUNK), strict=True):
                table = torch.addmm(sizes, rows, members.T, alpha=-2)
                radii.append(table.topk(self.k + 1, largest=False).values[:, -1] + own)
            return torch.cat(radii)

        return {"literal": literal}

    def flops(self) -> float:
        return 0  # it counts bits


PROBLEM = RadiiProblem
