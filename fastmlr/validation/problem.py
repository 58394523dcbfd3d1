"""What every op's cases have in common: their inputs, a step, and its error against float64."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor

Form = Callable[..., Any]  # one way to compute an op, from the problem's inputs
HARD_DATA = ("duplicates", "clusters", "offset")


@dataclass(frozen=True)
class Case:
    """Sizes, the kind of data, and on/off options such as "weighted"."""

    shape: dict[str, int]
    data: str = "random"
    options: tuple[str, ...] = ()
    target: float | None = field(default=None, compare=False)  # on the CPU, over best torch

    def __str__(self) -> str:
        sizes = ",".join(f"{name}={size}" for name, size in self.shape.items())
        return " ".join([sizes, *([] if self.data == "random" else [self.data]), *self.options])


def tolerance(dtype: torch.dtype) -> float:
    return 1e-2 if dtype in (torch.float16, torch.bfloat16) else 1e-4


def relative_error(result: Tensor, truth: Tensor, cancelling: float = 0) -> float:
    """‖error‖ / ‖truth‖; infinite for a NaN or a wrong shape.

    Where the truth vanishes at an optimum, `cancelling` is the size of the terms that cancel. At
    float32's tolerance, that allows an error of 10⁻⁶ of them.
    """
    if result.shape != truth.shape:
        return math.inf
    error = float((result.detach().double() - truth.detach()).norm())
    scale = float(truth.detach().norm()) + cancelling / 100
    if error == 0:
        return 0
    return error / scale if scale > 0 and math.isfinite(error) else math.inf


def index_error(indices: Tensor, n: int) -> float:
    """0 if each row holds distinct indices in [0, n), otherwise infinite."""
    ordered = indices.sort(dim=1).values
    valid = ordered.min() >= 0 and ordered.max() < n and (ordered.diff(dim=1) > 0).all()
    return 0 if valid else math.inf


class Problem(ABC):
    """One case of one op, with seeded inputs on a device."""

    op: ClassVar[str]
    gpu_backend: ClassVar[str]
    checks: ClassVar[list[Case]]  # small, odd and hard
    benchmarks: ClassVar[list[Case]]  # the first also gives the sizes that --shape leaves out
    optional_sizes: ClassVar[tuple[str, ...]] = ()
    eager_only: ClassVar[tuple[str, ...]] = ()  # rivals that can be neither compiled nor captured

    def __init__(
        self,
        case: Case,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.float32,
        seed: int = 0,
    ) -> None:
        self.case, self.device, self.dtype = case, torch.device(device), dtype
        self.generator = torch.Generator(device).manual_seed(seed)
        self.batch = (case.shape["batch"],) if "batch" in case.shape else ()
        self.upstream: Tensor | None = None  # the output's gradient; None for a forward-only case
        self.inputs = self.make_inputs(**case.shape)

    @abstractmethod
    def make_inputs(self, **sizes: int) -> dict[str, Tensor]:
        """Those that are to get a gradient require one. Also sets `upstream`."""

    @abstractmethod
    def ours(self, backend: Any) -> Form:
        """The public function."""

    @abstractmethod
    def rivals(self) -> dict[str, Form]:
        """Plain-PyTorch forms. The one named "literal" follows the paper."""

    @abstractmethod
    def flops(self) -> float:
        """The floating-point operations that a step needs, with symmetry counted."""

    def peers(self) -> dict[str, Form]:
        """Other libraries' forms, where they are installed."""
        return {}

    def step(self, form: Form, inputs: dict[str, Tensor] | None = None) -> dict[str, Any]:
        """The form's "value", and each input's gradient as "d <name>"."""
        inputs = inputs or self.inputs
        value = form(**inputs)
        results = {"value": value}
        leaves = {name: x for name, x in inputs.items() if x.requires_grad}
        if self.upstream is not None:
            output = value if isinstance(value, Tensor) else value[0]
            gradients = torch.autograd.grad(output, list(leaves.values()), self.upstream)
            results |= {f"d {name}": x for name, x in zip(leaves, gradients, strict=True)}
        return results

    def errors(self, form: Form) -> dict[str, float]:
        """The relative error of each result of a step."""
        results, truth = self.step(form), self.truth()
        cancelling = self.cancelling_terms() if self.case.data == "optimum" else {}
        return {
            name: relative_error(results[name], truth[name], cancelling.get(name, 0))
            for name in truth
        }

    def truth(self) -> dict[str, Tensor]:
        return self.step(self.ours("reference"), self.in_float64())

    def cancelling_terms(self) -> dict[str, float]:
        return {}

    def in_float64(self) -> dict[str, Tensor]:
        return {
            name: x.detach().double().requires_grad_(x.requires_grad)
            for name, x in self.inputs.items()
        }

    def bytes(self) -> int:
        """The inputs read once and their gradients written once."""
        return sum(x.nbytes * (1 + x.requires_grad) for x in self.inputs.values())

    def has(self, option: str) -> bool:
        return option in self.case.options

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, device=self.device)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator, device=self.device)

    def integers(self, below: int, *shape: int) -> Tensor:
        return torch.randint(below, shape, generator=self.generator, device=self.device)

    def points(self, n: int, width: int) -> Tensor:
        """[..., n, width] float32 rows of the case's kind of data."""
        rows = self.normal(*self.batch, n, width)
        if self.case.data == "duplicates":
            return rows[..., self.integers(min(n, 20), n), :]
        if self.case.data == "clusters":
            return rows[..., self.integers(min(n, 4), n), :] + 1e-3 * self.normal(*rows.shape)
        if self.case.data == "offset":
            return rows + 1000
        return rows

    def leaf(self, x: Tensor, requires_grad: bool = True) -> Tensor:
        return x.to(self.dtype).contiguous().requires_grad_(requires_grad)
