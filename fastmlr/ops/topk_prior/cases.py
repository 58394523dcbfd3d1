import importlib.util
import math
import random
from functools import cached_property, partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from fastmlr.ops._runtime.cases import (
    HARD_DATA,
    LONG,
    ODD_SIZES,
    Branch,
    Case,
    Form,
    Function,
    Ladder,
    Peer,
    Problem,
    each_axis_long,
    index_error,
    relative_error,
    some,
)
from fastmlr.ops._runtime.gpu_settings import OWN_PRODUCT
from fastmlr.ops._runtime.reference_math import result_dtype, unit_rows
from fastmlr.ops.topk_prior import topk_prior
from fastmlr.ops.topk_prior.reference import cosines, weigh

_S, _TAU = 0.2, 0.3
_CHUNK = 2048  # rows of similarities at a time, in the truth and in the chunked rival


class PriorProblem(Problem):
    function = staticmethod(topk_prior)
    gpu_backend = "triton"
    routes: ClassVar = {"triton": ("sliced", "packed", "vendor")}
    options = ("precomputed", "softmax", "backward")

    checks: ClassVar = [
        Case({"n": 1, "d": 1, "k": 1}, options=("backward",)),
        Case({"n": 20, "d": 5, "k": 20}, options=("softmax", "backward")),
        Case({"n": 80, "d": 300, "k": 62}, options=("softmax", "backward")),
        Case({"n": 411, "d": 19, "k": 9}, options=("backward",)),
        Case({"n": 131, "d": 8, "k": 17}, options=("precomputed", "softmax", "backward")),
        Case({"n": 45, "d": 8, "k": 45}, options=("precomputed", "backward")),
        *(Case({"n": 100, "d": 33, "k": 15}, data, ("backward",)) for data in HARD_DATA),
        Case({"n": 21, "d": 18, "k": 6}, options=("backward", "strided")),
    ]
    small = Case({"n": 21, "d": 18, "k": 6}, options=("softmax", "backward"))
    large: ClassVar = [
        Case({"n": 1100, "d": 40, "k": 33}, options=("softmax", "backward")),
        Case({"n": 1100, "d": 1, "k": 600}, options=("precomputed", "backward")),
    ]
    valid_arguments: ClassVar = {"embeddings": torch.ones(4, 3), "k": 2}
    bad_arguments: ClassVar = [
        *(("k", k, ValueError) for k in (0, 5)),
        *(("k", k, TypeError) for k in (2.0, True)),
        *(("s", s, ValueError) for s in (-0.1, 1, math.nan)),
        *(("tau", tau, ValueError) for tau in (0, -1, math.nan, math.inf)),
        ("tau", torch.tensor(0.2), TypeError),
        ("metric", "euclidean", ValueError),
        ("backend", "cuda", ValueError),
    ]
    branches: ClassVar = [
        Branch(
            "slices of a half type",
            Case({"n": 70, "d": 135, "k": 67}, options=("softmax", "backward")),
            torch.bfloat16,
        ),
        Branch(
            "given similarities in many groups",
            Case({"n": 290, "d": 1, "k": 3}, options=("precomputed",)),
            torch.float16,
        ),
        Branch(
            "gradient of given similarities",
            Case({"n": 9, "d": 1, "k": 4}, options=("precomputed", "backward")),
        ),
        Branch("two planes", Case({"n": 135, "d": 165, "k": 3}, "clusters"), route="packed"),
        Branch(
            "one plane",
            Case({"n": 21, "d": 5, "k": 4}, options=("softmax",)),
            torch.float16,
            route="packed",
        ),
        Branch("vendor", Case({"n": 21, "d": 5, "k": 4}), route="vendor"),
        Branch("gradient in pieces", Case({"n": 130, "d": 3, "k": 3}, options=("backward",))),
    ]
    busy = Case({"n": 9000, "d": 64, "k": 20}, options=("softmax", "backward"))
    gpu_only: ClassVar = [
        Case({"n": 110_000, "d": 32, "k": 32}, options=("softmax",)),
        Case({"n": 312, "d": 1024, "k": 312}, options=("softmax", "backward")),
        Case({"n": 1500, "d": 48, "k": 1500}, options=("backward",)),
    ]
    memory_limit = Case({"n": 100_000, "d": 128, "k": 32}), 300

    benchmarks: ClassVar = [
        Case({"n": 80, "d": 1024, "k": 62}, options=("softmax",), target=2),
        Case({"n": 2000, "d": 512, "k": 32}, options=("softmax", "backward"), target=4),
        Case({"n": 10_000, "d": 512, "k": 32}, options=("softmax",), target=4),
    ]
    ladders: ClassVar = {
        "most labels, to slice the depth": Ladder(
            "sliced",
            "packed",
            {n: Case({"n": n, "d": 768, "k": 60}) for n in (128, 256, 512, 1024)},
        ),
        OWN_PRODUCT: Ladder(
            "packed",
            "vendor",
            {n * n * 512: Case({"n": n, "d": 512, "k": 32}) for n in (1500, 5000, 15_000)},
        ),
    }
    usual = Case({"n": 1000, "d": 512, "k": 32})
    grid: ClassVar = {"n": (4, 20, 80, 312, 1000), "d": (8, 512), "k": (2, 20, 80, 312, 1000)}

    @classmethod
    def long_cases(cls) -> list[Case]:
        plain = Case({"n": 21, "d": 5, "k": 6}, options=("backward",))
        given = Case(plain.shape, options=("precomputed",))
        return [
            *(x for case in (plain, given) for x in each_axis_long(case, "n", size=LONG)),
            *each_axis_long(plain, "d"),
            # Only positive similarities have a weight, so those of a long k are all positive.
            Case({"n": LONG, "d": 5, "k": LONG}, "positive", ("long",)),
        ]

    @classmethod
    def random_case(cls, draw: random.Random) -> Case:
        # With one column, or one neighbour, the true gradient is only rounding error.
        n = draw.choice(ODD_SIZES)
        shape = {"n": n + 8, "d": draw.choice(ODD_SIZES) + 4, "k": draw.randint(1, n) + 7}
        return Case(shape, options=some(draw, *cls.options))

    def make_inputs(self, **sizes: int) -> dict[str, Tensor]:
        n, self.k = sizes["n"], sizes["k"]
        self.tau = _TAU if self.has("softmax") else None
        if self.has("backward"):
            # Nearly parallel embeddings have tiny gradients: float16 needs a loss scale for them.
            loss_scale = {"offset": 1e7, "clusters": 1e4}.get(self.case.data, 1)
            self.upstream = loss_scale * self.normal(n, self.k)
        source = self.points(n, n if self.has("precomputed") else sizes["d"])
        source = source.abs() if self.case.data == "positive" else source
        return {"source": self.leaf(source, self.has("backward"))}

    def form(self, function: Function) -> Form:
        settings = {"s": _S, "tau": self.tau}
        given = {"metric": "precomputed"} if self.has("precomputed") else {}

        def form(source: Tensor) -> tuple[Tensor, Tensor]:
            graph = function(source, self.k, **settings, **given)
            return graph.values, graph.indices

        return form

    def errors(self, form: Form) -> dict[str, float]:
        """Near ties may swap, so the neighbours are judged by their true similarities, and the
        values and the gradient are judged for the neighbours that were chosen."""
        best, source = self._best_similarities, self.in_float64()["source"]
        results = self.step(form)
        values, indices = results["value"]
        own = torch.arange(len(source), device=self.device)
        if (
            indices.shape != (len(own), self.k)
            or index_error(indices, len(own))
            or not torch.equal(indices[:, 0], own)
        ):
            return {"neighbours": math.inf}
        kept = self._kept(source, indices)
        true_values = weigh(indices, kept, _S, self.tau).values
        errors = {
            "neighbours": relative_error(kept, best),
            "value": relative_error(values, true_values),
        }
        if self.upstream is not None:
            (gradient,) = torch.autograd.grad(true_values, source, self.upstream.double())
            errors["d source"] = relative_error(results["d source"], gradient)
        return errors

    @cached_property
    def _best_similarities(self) -> Tensor:
        """[n, k − 1]: each label's highest similarities to the others."""
        source, best = self.in_float64()["source"].detach(), []
        unit = unit_rows(source)
        for rows in torch.arange(len(source), device=self.device).split(_CHUNK):
            similarity = source[rows] if self.has("precomputed") else unit[rows] @ unit.T
            best.append(similarity.scatter(1, rows[:, None], -math.inf).topk(self.k - 1).values)
        return torch.cat(best)

    def _kept(self, source: Tensor, indices: Tensor) -> Tensor:
        """[n, k − 1]: each label's similarities to the neighbours in `indices`."""
        if self.has("precomputed"):
            return source.gather(1, indices[:, 1:])
        unit = unit_rows(source)
        if len(unit) <= _CHUNK:
            return cosines(unit, unit).gather(1, indices[:, 1:])
        # Rows [chunk, 1, d] times their neighbours [chunk, d, k − 1].
        chunks = zip(unit.split(_CHUNK // 8), indices[:, 1:].split(_CHUNK // 8), strict=True)
        return torch.cat([cosines(rows[:, None], unit[chosen])[:, 0] for rows, chosen in chunks])

    def rivals(self) -> dict[str, Form]:
        settings: dict[str, Any] = {"k": self.k, "tau": self.tau, "given": self.has("precomputed")}
        return {"literal": partial(_literal, **settings), "chunked": partial(_chunked, **settings)}

    def peers(self) -> dict[str, Peer]:
        usable = self.device.type == "cpu" and self.dtype == torch.float32
        other_work = self.has("backward") or self.has("precomputed")
        if not usable or other_work or not importlib.util.find_spec("faiss"):
            return {}
        import faiss

        def search(source: Tensor) -> Any:
            unit = functional.normalize(source).numpy()
            return faiss.knn(unit, unit, self.k, faiss.METRIC_INNER_PRODUCT)

        def as_prior(found: Any) -> tuple[Tensor, Tensor]:
            similarities, indices = map(torch.from_numpy, found)
            return weigh(indices, similarities[:, 1:], _S, self.tau).values, indices

        return {"faiss": Peer(search, as_prior)}

    def flops(self) -> float:
        n, d = self.inputs["source"].shape
        return 0 if self.has("precomputed") else n * d * (n + 4 * self.k * self.has("backward"))


def _masked_softmax(weights: Tensor, tau: float | None) -> Tensor:
    if tau is None:
        return weights
    return (weights / tau).masked_fill(weights == 0, -math.inf).softmax(dim=1)


def _literal(source: Tensor, k: int, tau: float | None, given: bool) -> tuple[Tensor, Tensor]:
    """Dense n × n matrices throughout, as on the slides."""
    unit = source if given else functional.normalize(source)
    similarity = source if given else unit @ unit.T
    diagonal = torch.eye(len(source), dtype=torch.bool, device=source.device)
    indices = similarity.detach().masked_fill(diagonal, math.inf).topk(k).indices
    kept = torch.zeros_like(diagonal).scatter(1, indices[:, 1:], True)
    positive = similarity.relu() * kept
    weights = _S * positive / positive.sum(dim=1, keepdim=True).clamp_min(1e-30)
    weights = _masked_softmax(weights.masked_fill(diagonal, 1 - _S), tau)
    return weights.gather(1, indices).to(result_dtype(source)), indices


def _chunked(source: Tensor, k: int, tau: float | None, given: bool) -> tuple[Tensor, Tensor]:
    unit = source if given else functional.normalize(source)
    tops = []
    for start in range(0, len(source), _CHUNK // 2):
        rows = unit[start : start + _CHUNK // 2]
        similarity = rows.clone() if given else rows @ unit.T
        similarity.detach().diagonal(start).fill_(math.inf)  # slot 0 gets no gradient
        tops.append(similarity.topk(k))
    positive = torch.cat([top.values for top in tops])[:, 1:].to(result_dtype(source)).relu()
    weights = _S * positive / positive.sum(dim=1, keepdim=True).clamp_min(1e-30)
    weights = _masked_softmax(functional.pad(weights, (1, 0), value=1 - _S), tau)
    return weights, torch.cat([top.indices for top in tops])


PROBLEM = PriorProblem
