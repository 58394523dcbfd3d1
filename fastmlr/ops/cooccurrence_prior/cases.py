import math
import random
import warnings
from typing import ClassVar

import torch
from torch import Tensor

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
    tolerance,
)
from fastmlr.ops.cooccurrence_prior import cooccurrence_prior
from fastmlr.ops.topk_prior.reference import weigh

_S, _TAU = 0.2, 0.3
_DRAWS = 5  # of labels for each row
_BLOCK = 2**22  # counts at a time, in the sparse rival
_LARGEST_DENSE = 2**26  # entries of Y


class CooccurrenceProblem(Problem):
    """Label frequencies fall off as in real data, or with the data "crowded" half of Y is 1."""

    function = staticmethod(cooccurrence_prior)
    gpu_backend = None
    differentiable = in_step = False

    checks: ClassVar = [
        Case({"rows": 1, "n": 1, "k": 1}),
        Case({"rows": 3, "n": 40, "k": 40}, options=("sparse",)),
        Case({"rows": 70, "n": 19, "k": 7}, "crowded", ("softmax", "strided")),
        Case({"rows": 900, "n": 300, "k": 12}, options=("sparse", "softmax")),
        Case({"rows": 900, "n": 300, "k": 12}),
    ]
    small = checks[2]
    large: ClassVar = [
        Case({"rows": 3000, "n": 700, "k": 9}, options=("sparse",)),
        Case({"rows": 3000, "n": 270, "k": 200}, "crowded"),
    ]
    valid_arguments: ClassVar = {"Y": torch.eye(4), "k": 2}
    bad_arguments: ClassVar = [
        ("Y", [[0, 1]], TypeError),
        ("Y", torch.ones(4), ValueError),
        ("Y", torch.ones(0, 4), ValueError),
        ("Y", torch.eye(4).to(torch.complex64), TypeError),
        ("Y", -torch.eye(4), ValueError),
        ("Y", 2 * torch.eye(4).long(), ValueError),
        ("Y", torch.eye(4) / 0, ValueError),
        ("k", 5, ValueError),
        ("s", 1, ValueError),
        ("tau", 0, ValueError),
        ("backend", "triton", ValueError),
    ]
    memory_limit = Case({"rows": 20_000, "n": 20_000, "k": 32}, options=("sparse",)), 60

    benchmarks: ClassVar = [
        Case({"rows": 20_000, "n": 2000, "k": 32}, options=("sparse",)),
        Case({"rows": 80_000, "n": 80, "k": 62}),
    ]
    usual = Case({"rows": 5000, "n": 300, "k": 32}, options=("sparse",))
    grid: ClassVar = {"rows": (100, 10_000), "n": (6, 80, 983), "k": (2, 62)}
    eager_only = ("literal", "csr")

    @classmethod
    def long_cases(cls) -> list[Case]:
        dense = Case({"rows": 30, "n": 19, "k": 7}, "crowded")
        sparse = Case({"rows": 400, "n": 19, "k": 7}, options=("sparse",))
        return [
            *(x for case in (dense, sparse) for x in each_axis_long(case, "rows")),
            *each_axis_long(sparse, "n", size=LONG),
            Case({"rows": 30, "n": LONG, "k": LONG}, "crowded", ("long",)),
        ]

    @classmethod
    def random_case(cls, draw: random.Random) -> Case:
        n = draw.choice(ODD_SIZES)
        shape = {"rows": draw.choice(ODD_SIZES), "n": n, "k": draw.randint(1, n)}
        return Case(shape, draw.choice(["random", "crowded"]), some(draw, "sparse", "softmax"))

    def make_inputs(self, **sizes: int) -> dict[str, Tensor]:
        rows, n = sizes["rows"], sizes["n"]
        self.k, self.tau = sizes["k"], _TAU if self.has("softmax") else None
        if self.case.data == "crowded":
            places = (self.uniform(rows * n) < 0.5).nonzero()[:, 0]
        else:
            labels = ((n + 1) ** self.uniform(rows, _DRAWS)).long().clamp(1, n) - 1
            places = (torch.arange(rows, device=self.device)[:, None] * n + labels).unique()
        self.sparse = torch.sparse_coo_tensor(
            torch.stack([places // n, places % n]),
            places.new_ones(len(places), dtype=self.dtype),
            (rows, n),
            check_invariants=True,
        ).coalesce()
        if self.has("sparse"):  # not an input, as only dense tensors can be copied and compared
            return {"Y": places.new_zeros(1, dtype=self.dtype)}
        return {"Y": self.leaf(self.sparse.to_dense(), False)}

    def form(self, function: Function) -> Form:
        def form(Y: Tensor) -> tuple[Tensor, Tensor]:
            graph = function(self.sparse if self.has("sparse") else Y, self.k, s=_S, tau=self.tau)
            return graph.values, graph.indices

        return form

    def errors(self, form: Form) -> dict[str, float]:
        """Counts tie exactly, so the neighbours must be the very same."""
        (values, indices), (true_values, true_indices) = (
            self.step(form)["value"],
            self._truth["value"],
        )
        same = indices.shape == true_indices.shape and torch.equal(indices, true_indices)
        return {"neighbours": 0 if same else math.inf, "value": relative_error(values, true_values)}

    def tolerance(self) -> float:
        """The graph is float32, whatever the dtype of the 0s and 1s."""
        return tolerance(torch.float32)

    def rivals(self) -> dict[str, Form]:
        rows, n = self.sparse.shape
        own = torch.arange(n, device=self.device)[:, None]

        def best_others(counts: Tensor, own: Tensor) -> tuple[Tensor, Tensor]:
            keys = (counts.long() * n - torch.arange(n, device=self.device)).scatter_(1, own, -n)
            others = keys.topk(self.k - 1).indices  # ties go to the lower label
            return torch.cat([own, others], dim=1), counts.gather(1, others)

        def result(indices: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
            return weigh(indices, kept, _S, self.tau).values, indices

        with warnings.catch_warnings(action="ignore"):  # "CSR support is in beta"
            members = self.sparse.float()
            right = members.to_sparse_csr()
            parts = own.split(max(1, _BLOCK // n))
            lefts = [members.index_select(1, part[:, 0]).t().to_sparse_csr() for part in parts]

        def csr(Y: Tensor) -> tuple[Tensor, Tensor]:
            chosen = map(best_others, ((left @ right).to_dense() for left in lefts), parts)
            return result(*map(torch.cat, zip(*chosen, strict=True)))

        forms: dict[str, Form] = {"csr": csr} if self.has("sparse") else {}
        if not forms or max(rows, n) * n <= _LARGEST_DENSE:
            dense = members.to_dense()
            forms["literal"] = lambda Y: result(*best_others(dense.T @ dense, own))
        return forms

    def flops(self) -> float:
        return 0  # it counts


PROBLEM = CooccurrenceProblem
