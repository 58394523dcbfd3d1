from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from fastmlr.ops._runtime.cases import HARD_DATA, Branch, Case, Form
from fastmlr.ops._runtime.reference_math import precise
from fastmlr.ops.linear_topk import linear_topk
from fastmlr.ops.nearest.cases import WRONG_K_OR_EXCLUDE, SearchProblem, search_targets, sized


class LinearTopkProblem(SearchProblem):
    function = staticmethod(linear_topk)
    own_option, largest_first = "bias", True

    checks: ClassVar = [
        Case(sized(1, 1, 1, 1)),
        Case(sized(3, 300, 40, 7), options=("bias",)),
        Case(sized(101, 331, 19, 1)),
        Case(sized(9, 45, 270, 45), options=("bias",)),
        *(Case(sized(7, 300, 33, 25), data, ("bias",)) for data in HARD_DATA),
        Case(sized(7, 21, 18, 6), options=("strided",)),
        Case(sized(2, 1100, 37, 3), options=("codebook", "bias", "exclude")),
        Case(sized(5, 12, 3, 9), options=("exclude",)),
    ]
    small = Case(sized(7, 21, 18, 6), options=("bias", "exclude"))
    large: ClassVar = [Case(sized(40, 9000, 48, 20), options=("bias", "exclude"))]
    valid_arguments: ClassVar = {"hidden": torch.ones(4, 3), "weight": torch.ones(4, 3), "k": 2}
    bad_arguments: ClassVar = [
        *WRONG_K_OR_EXCLUDE,
        ("weight", torch.ones(3, 4), ValueError),
        ("weight", torch.ones(4, 3, device="meta"), ValueError),
        *(("bias", bias, TypeError) for bias in (0.5, torch.arange(4))),
        *(("bias", torch.ones(shape), ValueError) for shape in ((3,), (1, 4))),
        ("bias", torch.ones(4, device="meta"), ValueError),
    ]
    branches: ClassVar = [
        Branch("in place", Case(sized(2, 800, 35, 9), options=("bias",)), torch.float16),
    ]
    benchmarks: ClassVar = search_targets("bias")

    @classmethod
    def grid_cases(cls) -> list[Case]:
        return [replace(case, options=("bias",)) for case in super().grid_cases()]

    def search_inputs(self, queries: Tensor, rows: Tensor) -> dict[str, Tensor]:
        inputs = {"hidden": queries, "weight": rows}
        if self.has("bias"):
            inputs["bias"] = self.leaf(self.normal(len(rows)), False)
        return inputs

    def rough_values(self, queries: Tensor, inputs: dict[str, Tensor]) -> Tensor:
        bias = precise(inputs["bias"]) if self.has("bias") else None
        return functional.linear(precise(queries), precise(inputs["weight"]), bias)

    def values_at(self, queries: Tensor, indices: Tensor) -> Tensor:
        scores = (precise(queries)[:, None] * precise(self.inputs["weight"][indices])).sum(dim=2)
        return scores + self.inputs["bias"][indices] if self.has("bias") else scores

    def rivals(self) -> dict[str, Form]:
        count = self.case.shape["queries"]
        chunks = {name: size for name, size in self.chunks().items() if size < count}
        return {
            name: partial(self._by_product, chunk)
            for name, chunk in ({"literal": count} | chunks).items()
        }

    def _by_product(
        self, chunk: int, hidden: Tensor, weight: Tensor, bias: Tensor | None = None,
        exclude: Tensor | None = None,
    ) -> Any:  # fmt: skip
        return self.top_by_torch(
            lambda x: functional.linear(x, weight, bias), hidden, exclude, chunk
        )


PROBLEM = LinearTopkProblem
