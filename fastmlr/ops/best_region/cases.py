import math
import random
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor

from fastmlr.ops._runtime import bfloat16
from fastmlr.ops._runtime.cases import (
    HARD_DATA,
    LONG,
    ODD_SIZES,
    Branch,
    Case,
    Form,
    Function,
    Problem,
    each_axis_long,
    relative_error,
    some,
)
from fastmlr.ops._runtime.reference_math import precise
from fastmlr.ops.best_region import best_region
from fastmlr.ops.best_region.reference import region_scores

_TEMPERATURE, _SCALE = 3.0, 30
_REGIONS = torch.ones(2, 4, 3)


def _case(batch: int, r: int, n: int, d: int, *options: str, data: str = "random") -> Case:
    return Case({"batch": batch, "r": r, "n": n, "d": d}, data, options)


class BestRegionProblem(Problem):
    """Under "frozen" the regions need no gradient, and under "forward" nothing does."""

    function = staticmethod(best_region)
    gpu_backend = "triton"
    routes: ClassVar = {"cpu": ("floats", "pairs") if bfloat16.UNIT else ()}
    options = ("competition",)
    checks: ClassVar = [
        _case(1, 1, 1, 1),
        _case(2, 3, 1, 5, "competition"),
        _case(53, 1, 9, 17, "competition"),
        _case(3, 85, 83, 70, "competition"),
        _case(3, 49, 37, 141),
        _case(2, 4, 150, 141, "competition", data="offset"),
        _case(11, 5, 270, 9, "competition", "frozen"),
        *(_case(2, 50, 21, 65, "competition", data=data) for data in HARD_DATA),
        _case(2, 50, 21, 65, data="duplicates"),
        _case(2, 7, 19, 18, "competition", "strided"),
    ]
    small = _case(2, 7, 19, 18, "competition")
    large: ClassVar = [
        _case(9, 196, 300, 130, "competition"),
        _case(1, 100, 5000, 70, "competition", data="clusters"),
        _case(200, 3, 600, 40),
    ]
    valid_arguments: ClassVar = {"regions": _REGIONS, "labels": _REGIONS[0]}
    bad_arguments: ClassVar = [
        ("regions", _REGIONS[0], ValueError),
        ("regions", _REGIONS.long(), TypeError),
        ("labels", _REGIONS[0].T, ValueError),
        ("temperature", 0, ValueError),
        ("temperature", 1e-50, ValueError),
        ("temperature", torch.tensor(3.0), TypeError),
    ]
    branches: ClassVar = [
        Branch("no competition", _case(2, 35, 70, 130), torch.float16),
        Branch("half types as they are", _case(2, 35, 20, 33, "competition"), torch.bfloat16),
        Branch("rows of several steps", _case(1, 3, 1100, 5, "competition")),
    ]
    busy = _case(64, 85, 3000, 64, "competition")
    memory_limit = _case(64, 196, 5000, 64, "competition", "frozen"), 64

    benchmarks: ClassVar = [
        _case(32, 85, 80, 768, "competition", "forward"),
        _case(32, 85, 80, 768, "competition", "frozen"),
        _case(32, 49, 300, 1024, "competition"),
        _case(16, 196, 5000, 512, "competition", "forward"),
    ]
    usual = _case(8, 85, 80, 768, "competition", "frozen")
    grid: ClassVar = {"batch": (1, 32), "r": (1, 85), "n": (2, 80, 2000), "d": (8, 768)}

    @classmethod
    def long_cases(cls) -> list[Case]:
        return [
            *each_axis_long(_case(2, 3, 5, 9)),
            *each_axis_long(_case(2, 3, 5, 9, *cls.options)),
        ]

    @classmethod
    def grid_cases(cls) -> list[Case]:
        return [Case(case.shape, options=cls.options) for case in super().grid_cases()]

    @classmethod
    def random_case(cls, draw: random.Random) -> Case:
        r, n, d = (draw.choice(ODD_SIZES) for _ in range(3))
        data = draw.choice(["random", *HARD_DATA])
        return _case(draw.randint(1, 3), r, n, d, *some(draw, "competition", "frozen"), data=data)

    def make_inputs(self, **sizes: int) -> dict[str, Tensor]:
        batch, r, n, d = (sizes[name] for name in ("batch", "r", "n", "d"))
        self.temperature = _TEMPERATURE if self.has("competition") else None
        length = math.sqrt(d) * (1000 if self.case.data == "offset" else 1)
        regions = self.points(r, d) / length
        self.batch = ()  # the labels have none
        labels = _SCALE * self.points(n, d) / length
        if r > LONG:  # a kernel that stops short of the last region misses a winner
            regions[:, :-1] /= 20
        if not self.has("forward"):
            self.upstream = self.normal(batch, n) / math.sqrt(n)  # half gradients stay finite
        return {
            "regions": self.leaf(regions, not (self.has("forward") or self.has("frozen"))),
            "labels": self.leaf(labels, not self.has("forward")),
        }

    def form(self, function: Function) -> Form:
        if self.temperature is None:
            return lambda regions, labels: function(regions, labels)
        return lambda regions, labels: function(regions, labels, temperature=self.temperature)

    def errors(self, form: Form) -> dict[str, float]:
        """Near ties may swap, so the true gradient is that of the regions that were chosen."""
        results = self.step(form)
        scores, indices = results.pop("value")
        best, r = self._best, self.case.shape["r"]
        if indices.shape != best.shape or not ((indices >= 0) & (indices < r)).all():
            return {"indices": math.inf}
        truth = self.step(
            lambda **inputs: self._table(**inputs).gather(1, indices[:, None])[:, 0],
            self.in_float64(),
        )
        return {
            "indices": relative_error(truth["value"], best),
            "value": relative_error(scores, best),
        } | {name: relative_error(x, truth[name]) for name, x in results.items()}

    @cached_property
    def _best(self) -> Tensor:
        return self._table(*(precise(x.detach()) for x in self.inputs.values())).amax(dim=1)

    def _table(self, regions: Tensor, labels: Tensor) -> Tensor:
        return region_scores(regions, labels, self.temperature)

    def rivals(self) -> dict[str, Form]:
        def literal(regions: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
            scores = regions @ labels.T
            if (t := self.temperature) is not None:
                level = (scores / t).logsumexp(dim=-1, keepdim=True) - math.log(len(labels))
                scores = scores - t * level
            return tuple(scores.max(dim=1))

        def log_softmax(regions: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
            best, indices = (regions @ (labels / _TEMPERATURE).T).log_softmax(dim=-1).max(dim=1)
            return _TEMPERATURE * (best + math.log(len(labels))), indices

        return {"literal": literal} | ({"log_softmax": log_softmax} if self.temperature else {})

    def flops(self) -> float:
        """The forward pass, and for the gradients each score's own region and label."""
        batch, r, n, d = (self.case.shape[name] for name in ("batch", "r", "n", "d"))
        return 2 * batch * n * d * (r + sum(x.requires_grad for x in self.inputs.values()))


PROBLEM = BestRegionProblem
