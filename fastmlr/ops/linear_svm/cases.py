import random
from typing import Any, ClassVar

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from fastmlr.labels import Known
from fastmlr.ops._runtime.cases import (
    LONG,
    ODD_SIZES,
    Case,
    Form,
    Function,
    Problem,
    each_axis_long,
    relative_error,
    some,
)
from fastmlr.ops._runtime.reference_math import precise, result_dtype
from fastmlr.ops.linear_svm import linear_svm

_INTERCEPT = 0.5
_TOTAL_COST = 20  # at most, so that a few passes solve a problem of any size to 10⁻⁴


def _case(n: int, d: int, labels: int, *options: str) -> Case:
    return Case({"n": n, "d": d, "labels": labels}, options=options)


class SvmProblem(Problem):
    function = staticmethod(linear_svm)
    gpu_backend = None
    differentiable = in_step = False

    checks: ClassVar = [
        _case(1, 1, 1),
        _case(33, 5, 17, "strided", "two stages"),
        _case(9, 70, 3, "sparse", "few known"),
        _case(120, 31, 19, "sparse"),
        _case(65, 9, 33, "sparse", "most known", "two stages"),
    ]
    small = _case(12, 5, 3, "sparse", "most known", "two stages")
    valid_arguments: ClassVar = {
        "x": torch.eye(4),
        "positives": sparse.eye_array(4, format="csr"),
        "costs": torch.ones(4),
    }
    bad_arguments: ClassVar = [
        ("positives", sparse.eye_array(3, format="csr"), ValueError),
        ("costs", torch.ones(5), ValueError),
        ("costs", -torch.ones(4), ValueError),
        ("x", torch.eye(4).log(), ValueError),
        ("x", sparse.eye_array(4, dtype=int), TypeError),
        ("known", Known.everything((3, 4)), ValueError),
        ("ends", [5], ValueError),
        ("ends", [3, 2], ValueError),
        ("backend", "triton", ValueError),
    ]

    benchmarks: ClassVar = [_case(2000, 500, 100, "sparse")]
    usual = _case(500, 100, 20, "sparse")
    grid: ClassVar = {"n": (200, 2000), "d": (16, 200), "labels": (6, 80)}
    eager_only = ("literal",)

    @classmethod
    def random_case(cls, draw: random.Random) -> Case:
        options = some(draw, "sparse", "two stages", draw.choice(["few known", "most known"]))
        n, d, labels = draw.choices(ODD_SIZES[:16], k=3)
        return _case(n, d, labels, *options)

    @classmethod
    def long_cases(cls) -> list[Case]:
        return each_axis_long(Case(cls.small.shape), size=LONG)

    def make_inputs(self, **sizes: int) -> dict[str, Tensor]:
        n, d, labels = sizes["n"], sizes["d"], sizes["labels"]
        x = self.normal(n, d) * (self.uniform(n, d) < (0.2 if self.has("sparse") else 1))
        x = torch.nn.functional.normalize(x)
        positives = x @ self.normal(d, labels) + self.normal(n, labels) / 2 > 0.5
        share = 0.3 if self.has("few known") else 0.8 if self.has("most known") else 1
        self.known = Known.of((self.uniform(n, labels) < share).cpu().numpy())
        self.positives = self.known.keep(sparse.csr_array(positives.float().cpu().numpy()))
        self.ends = [n // 2, n] if self.has("two stages") else [n]
        costs = (0.5 + self.uniform(n)) * min(1, _TOTAL_COST / n)
        return {"x": self.leaf(x, False), "costs": costs}

    def form(self, function: Function) -> Form:
        def solve(x: Tensor, costs: Tensor) -> Any:
            rows = x.cpu()
            if self.has("sparse"):
                rows = sparse.csr_array(rows.to(result_dtype(x)).numpy())
            settings = {"known": self.known, "ends": self.ends, "intercept": _INTERCEPT}
            return function(rows, self.positives, costs.cpu(), **settings)

        return solve

    def errors(self, form: Form) -> dict[str, float]:
        """Of the biases and weights together, as all of a small problem's weights may be 0."""

        def flat(solution: Any) -> Tensor:
            weights = np.stack([x.toarray() for x in solution[1]])
            return torch.cat([solution[0].cpu().flatten(), torch.from_numpy(weights).flatten()])

        return {"value": relative_error(flat(self.step(form)["value"]), flat(self._truth["value"]))}

    def rivals(self) -> dict[str, Form]:
        signs = torch.tensor(2 * self.positives.toarray() - 1, device=self.device)

        def literal(x: Tensor, costs: Tensor) -> Any:
            """One stage, with every label known, by torch's L-BFGS, which stalls in float32."""
            x, costs = torch.nn.functional.pad(precise(x), (0, 1), value=_INTERCEPT), precise(costs)
            w = x.new_zeros(x.shape[1], signs.shape[1])
            solver = torch.optim.LBFGS(
                [w], max_iter=100, history_size=10, line_search_fn="strong_wolfe"
            )

            def objective() -> Tensor:
                gaps = (1 - signs * (x @ w - 1)).relu_()
                w.grad = w - 2 * x.T @ (costs[:, None] * gaps * signs)
                return w.square().sum() / 2 + costs @ gaps.square().sum(dim=1)

            solver.step(objective)
            return w[-1] * _INTERCEPT - 1, [sparse.csr_array(w[:-1].cpu().numpy())]

        return {"literal": literal}

    def flops(self) -> float:
        return 0  # the passes depend on the data


PROBLEM = SvmProblem
