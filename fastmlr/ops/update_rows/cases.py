import math
import random
from typing import ClassVar

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from fastmlr.ops._runtime.cases import (
    ODD_SIZES,
    VERY_LONG,
    Branch,
    Case,
    Form,
    Function,
    Problem,
    relative_error,
    some,
)
from fastmlr.ops._runtime.reference_math import result_dtype
from fastmlr.ops.update_rows import update_rows
from fastmlr.ops.update_rows.update import Rule, Update

_STEPS_SO_FAR = 6


def _case(n: int, d: int, k: int, *options: str, data: str = "random") -> Case:
    """A gradient for k of n rows. They rise, unless the data is "duplicates"."""
    return Case({"n": n, "d": d, "k": k}, data, options)


class UpdateProblem(Problem):
    """The gradient is the input. Each step carries on from the weight and state of the last."""

    function = staticmethod(update_rows)
    gpu_backend = "triton"
    differentiable = in_step = False
    options = ("adagrad",)

    checks: ClassVar = [
        _case(1, 1, 1),
        _case(33, 17, 33, "dense"),
        _case(40, 1, 21, "adagrad", data="duplicates"),
        _case(300, 70, 45),
        _case(20, 129, 50, "catch-up", "strided", data="duplicates"),
        _case(70, 19, 9, "catch-up", "no momentum"),
        _case(65, 260, 17, "adagrad", "catch-up"),
        _case(9, 31, 9, "adagrad", "dense", "strided"),
    ]
    small = _case(20, 9, 12, "catch-up", data="duplicates")
    large: ClassVar = [
        _case(100_003, 9, 20_001, "catch-up", data="duplicates"),
        _case(11, 70_001, 7, "adagrad"),
        _case(5001, 131, 5001, "dense"),
    ]
    valid_arguments: ClassVar = {"updates": []}
    bad_arguments: ClassVar = [("updates", None, TypeError)]
    branches: ClassVar = [
        Branch("Adam, on rows that repeat", checks[4], torch.bfloat16),
        Branch("Adam, on every row", checks[1], torch.float16),
        Branch("Adagrad", checks[6]),
    ]
    gpu_only: ClassVar = [_case(200_000, 768, 5000, "adagrad", data="duplicates")]

    benchmarks: ClassVar = [
        _case(100_000, 256, 2304),
        _case(100_000, 256, 2304, "adagrad"),
        _case(2000, 512, 2000, "dense"),
    ]
    usual = _case(10_000, 128, 1000)
    grid: ClassVar = {"n": (2000, 50_000), "d": (1, 64, 768), "k": (100, 2000)}
    eager_only = ("literal", "fused AdamW")

    @classmethod
    def long_cases(cls) -> list[Case]:
        shapes = (VERY_LONG, 3, 999), (9, VERY_LONG, 4), (2 * VERY_LONG, 3, VERY_LONG)
        return [
            *(_case(*shape, *rule, "long") for shape in shapes for rule in ((), ("adagrad",))),
            _case(VERY_LONG, 3, 1, "dense", "long"),
            _case(999, 3, VERY_LONG, "catch-up", "long", data="duplicates"),
        ]

    @classmethod
    def random_case(cls, draw: random.Random) -> Case:
        n, d = draw.choices(ODD_SIZES, k=2)
        options = some(draw, "adagrad", "dense", "catch-up", "no momentum")
        return _case(n, d, draw.randint(1, n), *options, data=draw.choice(["random", "duplicates"]))

    def make_inputs(self, **sizes: int) -> dict[str, Tensor]:
        n, d, k = sizes["n"], sizes["d"], sizes["k"]
        adam = not self.has("adagrad")
        momentum = 0.9 * (adam and not self.has("no momentum"))
        # A rate this large makes the step as plain to see as the weight.
        self.rule = Rule("adam" if adam else "adagrad", 0.5, momentum, 0.99, 1e-8, 0.1)
        self.start = {
            "weight": self.normal(n, d).to(self.dtype),
            "means": self.normal(n, d) if momentum else None,
            "squares": 0.1 + self.uniform(*(n, d)[: 1 + adam]),
            "last_steps": self.integers(_STEPS_SO_FAR + 1, n) if self.has("catch-up") else None,
        }
        self._restart(self.dtype)
        if self.has("dense"):
            return {"gradient": self.leaf(self.normal(n, d), False)}
        rising = self.uniform(n).argsort()[:k].sort().values
        rows = self.integers(n, k) if self.case.data == "duplicates" else rising
        return {"gradient": self.leaf(self.normal(len(rows), d), False), "rows": rows}

    def _restart(self, dtype: torch.dtype) -> None:
        state = result_dtype(torch.empty(0, dtype=dtype))
        dtypes = {"weight": dtype, "means": state, "squares": state, "last_steps": torch.int32}
        self.state = {"step": torch.tensor(_STEPS_SO_FAR, device=self.device)} | {
            name: x.to(dtypes[name], copy=True) for name, x in self.start.items() if x is not None
        }

    def form(self, function: Function) -> Form:
        def step(gradient: Tensor, rows: Tensor | None = None) -> Tensor:
            own = self.state
            state = own.get("means"), own["squares"], own.get("last_steps"), own["step"]
            return function([Update(own["weight"], rows, gradient, *state, self.rule, 0)])

        return step

    def truth(self) -> dict[str, Tensor]:
        self._restart(torch.float64)
        return super().truth() | self.state

    def errors(self, form: Form) -> dict[str, float]:
        """In the rows that the gradient names. Any change to another row fails."""
        truth, rows = self._truth, self.inputs.get("rows", slice(None))
        self._restart(self.dtype)
        errors = {"value": relative_error(self.step(form)["value"], truth["value"])}
        errors["step"] = relative_error(self.state["step"], truth["step"])
        for name in self.state.keys() - {"step"}:
            found, others = self.state[name], self.state[name].to(truth[name].dtype, copy=True)
            others[rows] = truth[name][rows]
            spared = torch.equal(others, truth[name])
            errors[name] = relative_error(found[rows], truth[name][rows]) if spared else math.inf
        return errors

    def rivals(self) -> dict[str, Form]:
        _, rate, beta1, beta2, epsilon, decay = self.rule

        def literal(gradient: Tensor, rows: Tensor | None = None) -> Tensor:
            """For rows that do not repeat, and do not catch up."""
            own, g, step = self.state, gradient.float(), int(self.state["step"].add_(1))
            new = {
                name: x if rows is None else x.index_select(0, rows)
                for name, x in own.items()
                if x.ndim
            }
            if self.has("adagrad"):
                mean, spread = g, new["squares"].add_(g.square().mean(dim=1)).sqrt()[:, None]
            else:
                mean = new["means"].lerp_(g.to(new["means"].dtype), 1 - beta1)
                spread = new["squares"].mul_(beta2).addcmul_(g, g, value=1 - beta2).sqrt()
                spread /= math.sqrt(1 - beta2**step)
            size = float(rate) / (1 - beta1**step)
            new["weight"].mul_(1 - rate * decay).addcdiv_(mean, spread.add_(epsilon), value=-size)
            if rows is not None:
                for name, x in new.items():
                    own[name].index_copy_(0, rows, x)
            return g.norm()

        def fused(gradient: Tensor) -> Tensor:
            own, count = self.state, self.state["step"].float()
            own["step"] += 1
            adamw(
                [own["weight"]], [gradient], [own["means"]], [own["squares"]], [], [count],
                fused=True, lr=rate, beta1=beta1, beta2=beta2, weight_decay=decay, eps=epsilon,
                amsgrad=False, maximize=False,
            )  # fmt: skip
            return gradient.norm()

        plain = self.case.options == ("dense",) and self.dtype == torch.float32
        return {"literal": literal} | ({"fused AdamW": fused} if plain else {})

    def flops(self) -> float:
        return 12 * self.inputs["gradient"].numel()

    def bytes(self) -> int:
        """The gradient read, and its rows of the weight and state read and written."""
        gradient = self.inputs["gradient"]
        a_row = sum(x[0].nbytes for x in self.state.values() if x.ndim)
        return gradient.nbytes + 2 * len(gradient) * a_row


PROBLEM = UpdateProblem
