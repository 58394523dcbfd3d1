"""What an op's cases.py is made of. `fastmlr.testing`, bench/ and the tests read them all alike."""

import itertools
import math
import random
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

Function = Callable[..., Any]  # has the op's own signature, less `backend`
Form = Callable[..., Any]  # takes a problem's `inputs` by name; `Problem.form` makes one
HARD_DATA = ("duplicates", "clusters", "offset")
# On both sides of the vector and tile sizes.
ODD_SIZES = (1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 47, 49, 63, 64, 65, 97, 129)
# Past 4,096 and 65,536 by enough that dropping the rest shows in the half types too. The first is
# for an axis whose square a plain implementation may hold in memory.
LONG, VERY_LONG = 4501, 70_001


@dataclass(frozen=True)
class Case:
    """Sizes, the kind of data, and on/off options such as "weighted".

    Every op knows the option "strided", under which its inputs are stored column by column.
    """

    shape: dict[str, int]
    data: str = "random"
    options: tuple[str, ...] = ()
    target: float | None = field(default=None, compare=False)  # on the CPU, over best torch

    @property
    def is_long(self) -> bool:
        return "long" in self.options

    def __str__(self) -> str:
        sizes = ",".join(f"{name}={size}" for name, size in self.shape.items())
        return " ".join([sizes, *([] if self.data == "random" else [self.data]), *self.options])


class Branch(NamedTuple):
    """A small case that takes one way through the GPU launcher."""

    name: str
    case: Case
    dtype: torch.dtype = torch.float32
    processors: int = 132  # CUDA only: the multiprocessors to plan for
    blocks: tuple[int, ...] = ()  # CUDA only: of each launch, which shows that the way was taken
    route: str | None = None  # Triton only: forced, where `auto` would need a large case


class Ladder(NamedTuple):
    """Cases on both sides of a GPU crossover, by which the GPU report measures it."""

    below: str  # the route up to the crossover
    above: str
    rungs: dict[float, Case]  # by the quantity that is compared, in rising order


class Peer(NamedTuple):
    """Another library's nearest equivalent. Only `form` is timed."""

    form: Form
    as_result: Callable[[Any], Any]  # turns what it returns into what our form returns


def tolerance(dtype: torch.dtype) -> float:
    return {torch.float64: 1e-8, torch.float32: 1e-4}.get(dtype, 1e-2)


def relative_error(result: Tensor | None, truth: Tensor, cancelling: float = 0) -> float:
    """‖error‖ / ‖truth‖; infinite for a missing result, a NaN or a wrong shape.

    Where the truth vanishes at an optimum, `cancelling` is the size of the terms that cancel. At
    float32's tolerance, that allows an error of 10⁻⁶ of them.
    """
    if result is None or result.shape != truth.shape:
        return math.inf
    error = float((result.detach().double() - truth.detach()).norm())
    scale = float(truth.detach().double().norm()) + cancelling / 100
    if error == 0:
        return 0
    return error / scale if scale > 0 and math.isfinite(error) else math.inf


def index_error(indices: Tensor, n: int) -> float:
    """0 if each row holds distinct indices in [0, n), otherwise infinite."""
    ordered = indices.sort(dim=1).values
    valid = ordered.min() >= 0 and ordered.max() < n and (ordered.diff(dim=1) > 0).all()
    return 0 if valid else math.inf


def each_axis_long(case: Case, *axes: str, size: int = VERY_LONG) -> list[Case]:
    """The case with one of `axes`, by default of all its sizes, made long at a time."""
    options = *case.options, "long"
    return [Case(case.shape | {x: size}, case.data, options) for x in axes or case.shape]


def some(draw: random.Random, *options: str) -> tuple[str, ...]:
    return tuple(option for option in options if draw.random() < 0.5)


def maybe_batch(draw: random.Random) -> dict[str, int]:
    return draw.choice([{}, {"batch": draw.randint(1, 3)}])


class Problem(ABC):
    """A subclass describes an op. An instance is one of its cases, with seeded inputs on a device.

    The inputs may be replaced until the first call of `errors`, which keeps the float64 truth.
    """

    # What the op is.
    function: ClassVar[Any]  # the op itself, as a staticmethod
    gpu_backend: ClassVar[str | None]
    routes: ClassVar[dict[str, tuple[str, ...]]] = {}  # by back end; see `routing.forced_route`
    differentiable: ClassVar[bool] = True
    in_step: ClassVar[bool] = True  # compiles as one graph, and never waits for the device
    keeps_dtype: ClassVar[bool] = False  # otherwise its result is at least float32
    optional_sizes: ClassVar[tuple[str, ...]] = ()
    options: ClassVar[tuple[str, ...]] = ()  # those that change which kernels are compiled
    variants: ClassVar[tuple[str, ...]] = ()  # options that exclude each other, the default first

    # For `check`, and the tests.
    checks: ClassVar[list[Case]]  # small, odd and hard; the fourth is a typical one
    small: ClassVar[Case]  # uses every input and gradient that the op has
    large: ClassVar[list[Case]] = []  # the CPU kernels split these into many tasks
    valid_arguments: ClassVar[dict[str, Any]]  # of one right call
    bad_arguments: ClassVar[list[tuple[str, Any, type[Exception]]]]  # each replaces one of those
    branches: ClassVar[list[Branch]] = []
    busy: ClassVar[Case | None] = None  # on a GPU: more blocks than run at once
    gpu_only: ClassVar[list[Case]] = []  # too large for an interpreter
    memory_limit: ClassVar[tuple[Case, int] | None] = None  # the extra MB that a step may take

    # For `bench`, and bench/.
    benchmarks: ClassVar[list[Case]]  # the first also gives the sizes that --shape leaves out
    usual: ClassVar[Case]  # an everyday size, whose n is then multiplied to show growth
    grid: ClassVar[dict[str, tuple[int, ...]]]  # no combination of these may lose to PyTorch
    ladders: ClassVar[dict[str, Ladder]] = {}  # by the crossover's name in `CROSSOVERS`
    eager_only: ClassVar[tuple[str, ...]] = ()  # rivals that can be neither compiled nor captured

    op: ClassVar[str]  # the function's name, which is also its folder's

    def __init_subclass__(cls) -> None:
        if hasattr(cls, "function"):
            cls.op = cls.function.__name__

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

    @classmethod
    @abstractmethod
    def random_case(cls, draw: random.Random) -> Case:
        """A small case of `ODD_SIZES`, for the property tests."""

    @classmethod
    def long_cases(cls) -> list[Case]:
        """For `check`: every axis of every argument is long in one of these, and the rest thin.

        Those without options are for a kernel that computes only the plainest form of the op.
        """
        plain = each_axis_long(Case(cls.small.shape))
        return [*plain, *(each_axis_long(cls.small) if cls.small.options else [])]

    @classmethod
    def name_of(cls, case: Case) -> str:
        """In `check`'s reports. It starts with the variant, so that "bce*" selects by it."""
        variant = [x for x in case.options if x in cls.variants][:1] or cls.variants[:1]
        others = tuple(x for x in case.options if x not in variant)
        return " ".join([*variant, str(replace(case, options=others))])

    @classmethod
    def grid_cases(cls) -> list[Case]:
        shapes = (
            dict(zip(cls.grid, x, strict=True)) for x in itertools.product(*cls.grid.values())
        )
        return [Case(shape) for shape in shapes if shape.get("k", 0) <= shape["n"]]

    @abstractmethod
    def make_inputs(self, **sizes: int) -> dict[str, Tensor]:
        """Those that are to get a gradient require one. Also sets `upstream`."""

    @abstractmethod
    def form(self, function: Function) -> Form:
        """Calls `function` as a user would, and returns a tensor or a tuple that starts with one.

        Arguments go by position unless they are keyword-only, so a user's function may name them
        as it likes. What an op prepares once is prepared here, where a forced route reaches it.
        """

    @abstractmethod
    def rivals(self) -> dict[str, Form]:
        """Plain-PyTorch forms. The one named "literal" follows the paper."""

    @abstractmethod
    def flops(self) -> float:
        """The floating-point operations that a step needs, with symmetry counted."""

    def peers(self) -> dict[str, Peer]:
        """Other libraries' forms, where they are installed."""
        return {}

    def ours(self, backend: str) -> Form:
        return self.form(partial(self.function, backend=backend))

    def step(self, form: Form, inputs: dict[str, Tensor] | None = None) -> dict[str, Any]:
        """The form's "value", and each input's gradient as "d <name>": None where it gave none."""
        inputs = inputs or self.inputs
        value = form(**inputs)
        results = {"value": value}
        if self.upstream is not None:
            output = value if isinstance(value, Tensor) else value[0]
            leaves = {f"d {name}": x for name, x in inputs.items() if x.requires_grad}
            gradients: Any = [None] * len(leaves)
            if output.requires_grad and output.shape == self.upstream.shape:
                wanted = list(leaves.values())
                gradients = torch.autograd.grad(output, wanted, self.upstream, allow_unused=True)
            results |= zip(leaves, gradients, strict=True)
        return results

    def errors(self, form: Form) -> dict[str, float]:
        """The relative error of each result of a step."""
        truth, results = self._truth, self.step(form)
        cancelling = self.cancelling_terms() if self.case.data == "optimum" else {}
        return {
            name: relative_error(results[name], truth[name], cancelling.get(name, 0))
            for name in truth
        }

    def tolerance(self) -> float:
        return tolerance(self.dtype)

    @cached_property
    def _truth(self) -> dict[str, Tensor]:
        return self.truth()

    def truth(self) -> dict[str, Tensor]:
        return self.step(self.ours("reference"), self.in_float64())

    def cancelling_terms(self) -> dict[str, float]:
        return {}

    def in_float64(self) -> dict[str, Tensor]:
        return {
            name: x.detach().double().requires_grad_(x.requires_grad)
            if x.is_floating_point()
            else x
            for name, x in self.inputs.items()
        }

    def bytes(self) -> int:
        """The inputs read once and their gradients written once."""
        return sum(x.nbytes * (1 + x.requires_grad) for x in self.inputs.values())

    def has(self, option: str) -> bool:
        return option in self.case.options

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, device=self.device, dtype=torch.float32)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator, device=self.device, dtype=torch.float32)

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
        x = x.to(self.dtype)
        x = x.mT.contiguous().mT if self.has("strided") and x.ndim > 1 else x.contiguous()
        return x.requires_grad_(requires_grad)
