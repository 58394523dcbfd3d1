import random
from typing import Any, ClassVar

import torch
from torch import Tensor

from fastmlr.ops._runtime.cases import (
    LONG,
    ODD_SIZES,
    Case,
    Form,
    Function,
    Peer,
    Problem,
    each_axis_long,
    relative_error,
    some,
)
from fastmlr.ops._runtime.reference_math import distances, result_dtype
from fastmlr.ops.smacof import reference, smacof

_TRUE_WIDTH = 8  # of the points that are to be mapped, so that no fit is perfect
_SETTLES_AT = 1e-3  # `eps` under the option "stopping"; otherwise every iteration is run


class SmacofProblem(Problem):
    function = staticmethod(smacof)
    gpu_backend = "cuda"
    differentiable = in_step = False

    checks: ClassVar = [
        Case({"n": 5, "m": 1, "iterations": 1}),
        Case({"n": 67, "m": 2, "iterations": 6}),
        Case({"n": 50, "m": 3, "iterations": 6}, options=("weighted",)),
        Case({"n": 41, "m": 5, "iterations": 6}, options=("strided",)),
        Case({"n": 60, "m": 2, "iterations": 4}, "duplicates"),
        Case({"n": 30, "m": 2, "iterations": 300}, options=("stopping",)),
    ]
    small = checks[2]
    valid_arguments: ClassVar = {"dissimilarity": torch.ones(4, 4)}
    bad_arguments: ClassVar = [
        ("dissimilarity", torch.ones(4, 3), ValueError),
        ("n_components", 0, ValueError),
        ("weights", torch.ones(3, 3), ValueError),
        ("init", torch.ones(4, 3), ValueError),
        ("max_iter", 0, ValueError),
        ("eps", -1, ValueError),
    ]

    benchmarks: ClassVar = [Case({"n": 2000, "m": 2, "iterations": 10})]
    usual = Case({"n": 200, "m": 2, "iterations": 10})
    grid: ClassVar = {"n": (20, 200, 700), "m": (2, 5), "iterations": (20,)}
    eager_only = ("literal",)

    @classmethod
    def long_cases(cls) -> list[Case]:
        plain = Case({"n": 9, "m": 2, "iterations": 1})
        return [*each_axis_long(plain, "n", size=LONG), *each_axis_long(plain, "m")]

    @classmethod
    def random_case(cls, draw: random.Random) -> Case:
        shape = {"n": draw.choice(ODD_SIZES) + 8, "m": draw.randint(2, 6), "iterations": 3}
        return Case(shape, options=some(draw, "weighted"))

    def make_inputs(self, **sizes: int) -> dict[str, Tensor]:
        n = sizes["n"]
        self.eps = _SETTLES_AT if self.has("stopping") else 0
        points = self.points(n, _TRUE_WIDTH)
        inputs = {"dissimilarity": distances(points, points), "init": self.uniform(n, sizes["m"])}
        if self.has("weighted"):
            inputs["weights"] = 0.1 + self.uniform(n, n)
        return {name: self.leaf(x, False) for name, x in inputs.items()}

    def form(self, function: Function) -> Form:
        sizes = self.case.shape
        settings = {"n_components": sizes["m"], "max_iter": sizes["iterations"], "eps": self.eps}
        return lambda dissimilarity, **given: function(dissimilarity, **settings, **given)

    def truth(self) -> dict[str, Any]:
        """The reference's own loop, which `backend="reference"` does not run."""
        if self.case.shape["n"] >= LONG:  # that loop's pseudo-inverse would take a minute
            return super().truth()
        return self.step(self.form(reference.smacof), self.in_float64())

    def errors(self, form: Form) -> dict[str, float]:
        true_points, true_stress, true_iterations = self._truth["value"]
        points, stress, iterations = self.step(form)["value"]
        return {
            "points": relative_error(points, true_points),
            "stress": relative_error(
                torch.tensor(stress, dtype=torch.float64),
                torch.tensor(true_stress, dtype=torch.float64),
            ),
            "iterations": abs(iterations / true_iterations - 1),
        }

    def rivals(self) -> dict[str, Form]:
        return {} if self.has("weighted") else {"literal": self._literal}

    def _literal(self, dissimilarity: Tensor, init: Tensor) -> tuple[Tensor, float, int]:
        """The Guttman transform with unit weights, and scikit-learn's rule for stopping."""
        delta, z = (x.to(result_dtype(x)) for x in (dissimilarity, init))
        d, stresses = distances(z, z), list[float]()
        while len(stresses) < self.case.shape["iterations"]:
            ratios = (delta / d).nan_to_num_(0, 0, 0)
            z = (ratios.sum(dim=1, keepdim=True) * z - ratios @ z) / len(z)
            d = distances(z, z)
            stresses.append(float((d - delta).square_().sum()) / 2)
            spread = len(z) * float(z.square().sum())
            if len(stresses) > 1 and stresses[-2] - stresses[-1] < self.eps * spread:
                break
        return z, stresses[-1], len(stresses)

    def peers(self) -> dict[str, Peer]:
        if self.device.type != "cpu" or self.has("weighted"):
            return {}
        from sklearn import manifold

        delta, start = (x.numpy() for x in self.in_float64().values())
        settings = {"max_iter": self.case.shape["iterations"], "eps": self.eps, "n_init": 1}

        def fit(**_: Tensor) -> Any:
            return manifold.smacof(
                delta, init=start, normalized_stress=False, return_n_iter=True, **settings
            )

        return {"scikit-learn": Peer(fit, lambda found: (torch.from_numpy(found[0]), *found[1:]))}

    def flops(self) -> float:
        return 3 * self.case.shape["m"] * self.case.shape["n"] ** 2 * self.case.shape["iterations"]

    def bytes(self) -> int:
        return super().bytes() * self.case.shape["iterations"]


PROBLEM = SmacofProblem
