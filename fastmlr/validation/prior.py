import importlib.util
import math
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from fastmlr.ops.prior import topk_prior
from fastmlr.reference._common import unit_rows
from fastmlr.reference._prior import weigh
from fastmlr.validation.problem import HARD_DATA, Case, Form, Problem, index_error, relative_error

_S, _TAU = 0.2, 0.3
_CHUNK = 2048  # rows of similarities at a time, in the truth and in the chunked rival


class PriorProblem(Problem):
    op = "topk_prior"
    gpu_backend = "triton"
    checks: ClassVar = [
        Case({"n": 1, "d": 1, "k": 1}, options=("backward",)),
        Case({"n": 20, "d": 5, "k": 20}, options=("softmax", "backward")),
        Case({"n": 80, "d": 300, "k": 62}, options=("softmax", "backward")),
        Case({"n": 411, "d": 19, "k": 9}, options=("backward",)),
        Case({"n": 131, "d": 8, "k": 17}, options=("precomputed", "softmax", "backward")),
        Case({"n": 45, "d": 8, "k": 45}, options=("precomputed", "backward")),
        *(Case({"n": 100, "d": 33, "k": 15}, data, ("backward",)) for data in HARD_DATA),
    ]
    benchmarks: ClassVar = [
        Case({"n": 80, "d": 1024, "k": 62}, options=("softmax",), target=2),
        Case({"n": 2000, "d": 512, "k": 32}, options=("softmax", "backward"), target=2),
        Case({"n": 10_000, "d": 512, "k": 32}, options=("softmax",), target=4),
    ]

    def make_inputs(self, **sizes: int) -> dict[str, Tensor]:
        n, self.k = sizes["n"], sizes["k"]
        self.tau = _TAU if self.has("softmax") else None
        if self.has("backward"):
            # Nearly parallel embeddings have tiny gradients: float16 needs a loss scale for them.
            loss_scale = {"offset": 1e7, "clusters": 1e4}.get(self.case.data, 1)
            self.upstream = loss_scale * self.normal(n, self.k)
        source = self.points(n, n if self.has("precomputed") else sizes["d"])
        return {"source": self.leaf(source, self.has("backward"))}

    def ours(self, backend: Any) -> Form:
        metric = "precomputed" if self.has("precomputed") else "cosine"

        def form(source: Tensor) -> tuple[Tensor, Tensor]:
            graph = topk_prior(source, self.k, s=_S, tau=self.tau, metric=metric, backend=backend)
            return graph.values, graph.indices

        return form

    def errors(self, form: Form) -> dict[str, float]:
        """Near ties may swap, so the neighbours are judged by their true similarities, and the
        values and the gradient are judged for the neighbours that were chosen."""
        results = self.step(form)
        values, indices = results["value"]
        own = torch.arange(len(indices), device=self.device)
        if index_error(indices, len(indices)) or not torch.equal(indices[:, 0], own):
            return {"neighbours": math.inf}
        source = self.in_float64()["source"]
        best, chosen, true_values = [], [], []
        for rows in own.split(_CHUNK):
            if self.has("precomputed"):
                similarity = source[rows]
            else:
                similarity = unit_rows(source[rows]) @ unit_rows(source).T
            kept = similarity.gather(1, indices[rows, 1:])
            weights = weigh(indices[rows], kept, _S, self.tau).values
            if self.upstream is not None:
                weights.backward(self.upstream[rows].double())
            others = similarity.detach().scatter(1, rows[:, None], -math.inf)
            best.append(others.topk(self.k - 1).values)
            chosen.append(kept.detach())
            true_values.append(weights.detach())
        errors = {
            "neighbours": relative_error(torch.cat(chosen), torch.cat(best)),
            "value": relative_error(values, torch.cat(true_values)),
        }
        if source.grad is not None:
            errors["d source"] = relative_error(results["d source"], source.grad)
        return errors

    def rivals(self) -> dict[str, Form]:
        settings: dict[str, Any] = {"k": self.k, "tau": self.tau, "given": self.has("precomputed")}
        return {"literal": partial(_literal, **settings), "chunked": partial(_chunked, **settings)}

    def peers(self) -> dict[str, Form]:
        usable = self.device.type == "cpu" and self.dtype == torch.float32
        if not usable or self.has("backward") or not importlib.util.find_spec("faiss"):
            return {}
        import faiss

        def search(source: Tensor) -> Any:
            unit = functional.normalize(source).numpy()
            return faiss.knn(unit, unit, self.k, faiss.METRIC_INNER_PRODUCT)

        return {"faiss": search}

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
    return weights.gather(1, indices).float(), indices


def _chunked(source: Tensor, k: int, tau: float | None, given: bool) -> tuple[Tensor, Tensor]:
    unit = source if given else functional.normalize(source)
    tops = []
    for start in range(0, len(source), _CHUNK // 2):
        rows = unit[start : start + _CHUNK // 2]
        similarity = rows.clone() if given else rows @ unit.T
        similarity.detach().diagonal(start).fill_(math.inf)  # slot 0 gets no gradient
        tops.append(similarity.topk(k))
    positive = torch.cat([top.values for top in tops])[:, 1:].float().relu()
    weights = _S * positive / positive.sum(dim=1, keepdim=True).clamp_min(1e-30)
    weights = _masked_softmax(functional.pad(weights, (1, 0), value=1 - _S), tau)
    return weights, torch.cat([top.indices for top in tops])
