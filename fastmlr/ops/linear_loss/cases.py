import math
import random
from functools import cached_property, partial
from statistics import NormalDist
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from fastmlr.ops._runtime import bfloat16
from fastmlr.ops._runtime.cases import (
    HARD_DATA,
    LONG,
    ODD_SIZES,
    Branch,
    Case,
    Form,
    Function,
    each_axis_long,
    relative_error,
    some,
)
from fastmlr.ops._runtime.reference_math import result_dtype
from fastmlr.ops._runtime.registration import chain
from fastmlr.ops.label_loss.cases import (
    BAD_LABELS,
    MOST_POSITIVES,
    PLAIN,
    TARGETS,
    LabelProblem,
    random_options,
)
from fastmlr.ops.label_loss.rule import NAMED
from fastmlr.ops.linear_loss import linear_loss, reference

_SHARES = {"1%": 0.01, "5%": 0.05}  # kinds of data: how much of the gradient is not zero
_FLAT_BELOW = {"asl": math.log(0.05 / 0.95), "squared_hinge": -1}  # a negative's logit
_CHUNK = 2048  # labels at a time, in the chunked rival
_TYPICAL = {"batch": 37, "n": 203, "d": 45}
_ALIGNED = _TYPICAL | {"d": 48, "negatives": 20}


class LinearLossProblem(LabelProblem):
    """Further options: "unbiased"; and "weighted", for all three weights and smoothing.

    A case with the size "negatives" is judged on the sample that the function itself has drawn,
    which the rows of its weight's gradient show.
    """

    function = staticmethod(linear_loss)
    routes: ClassVar = {"cpu": ("dense", "skipping", "direct", "vendor", *bfloat16.ROUTES)}
    optional_sizes = ("negatives",)
    eager_only = ("chunked", "sampled")

    checks: ClassVar = [
        Case({"batch": 1, "n": 1, "d": 1}),
        Case({"batch": 5, "n": 300, "d": 16}, options=("indices", "unbiased", "sum")),
        Case({"batch": 270, "n": 19, "d": 150}, options=("sparse",)),
        *(Case(_TYPICAL, options=(name, "known")) for name in NAMED),
        *(Case(_TYPICAL, "1%", (name, "indices")) for name in _FLAT_BELOW),
        Case(_TYPICAL, options=("soft", "weighted")),
        *(Case(_TYPICAL, data) for data in HARD_DATA),
        Case({"batch": 21, "n": 18, "d": 17}, options=("strided",)),
        *(
            Case(_TYPICAL | {"n": 1003, "negatives": 70}, data, options)
            for data, options in (
                ("random", ("indices", "unbiased", "sum")),
                ("random", ("hill", "sparse", "known", "weighted")),
                ("random", ("splc", "strided")),
                ("5%", ("asl", "indices")),
            )
        ),
        Case({"batch": 3, "n": 40, "d": 16, "negatives": 1}, options=("indices",)),
        Case({"batch": 3, "n": 40, "d": 16, "negatives": 50}, options=("indices", "known")),
    ]
    small = Case({"batch": 5, "n": 21, "d": 18}, options=("indices", "known", "weighted"))
    large: ClassVar = [
        Case({"batch": 600, "n": 1100, "d": 48}, "5%", ("squared_hinge", "indices")),
        Case({"batch": 300, "n": 500, "d": 133}, options=("known", "weighted")),
        Case({"batch": 40, "n": 50, "d": 40_000}, "5%", ("asl",)),
        Case({"batch": 600, "n": 3000, "d": 40, "negatives": 500}, "popular", ("indices",)),
    ]
    valid_arguments: ClassVar = {
        "hidden": torch.ones(4, 2),
        "weight": torch.ones(3, 2),
        "targets": TARGETS,
    }
    bad_arguments: ClassVar = [
        *BAD_LABELS,
        ("weight", torch.ones(2, 3), ValueError),
        *((name, torch.ones(4), ValueError) for name in ("bias", "pos_weight", "class_weight")),
        ("row_weight", torch.ones(3), ValueError),
        ("pos_weight", 2.0, TypeError),
        ("smoothing", 0.5, ValueError),
        ("negatives", 0, ValueError),
        ("negatives", 0.5, TypeError),
        ("generator", 0, TypeError),
    ]
    branches: ClassVar = [
        Branch("weights", Case(_TYPICAL, options=("sparse", "known", "weighted")), torch.bfloat16),
        Branch("sampled", Case(_TYPICAL | {"negatives": 20}, options=("indices", "weighted"))),
        Branch(
            "sampled, half",
            Case(_TYPICAL | {"batch": 70, "n": 700, "negatives": 300}, options=("sparse", "known")),
            torch.bfloat16,
        ),
        *(
            Branch(f"sampled, aligned {x}", Case(_ALIGNED, options=("indices",)), x)
            for x in (torch.float32, torch.float16)
        ),
    ]
    busy = Case({"batch": 300, "n": 30_000, "d": 64}, options=("indices", "known", "weighted"))

    benchmarks: ClassVar = [
        *(
            Case({"batch": 256, "n": n, "d": d}, options=("indices",), target=2)
            for n, d in ((10_000, 256), (100_000, 512))
        ),
        *(
            Case({"batch": 256, "n": n, "d": d}, share, (name, "indices"), target)
            for name, share, target in (("squared_hinge", "1%", 4), ("asl", "5%", 2.5))
            for n, d in ((10_000, 512), (100_000, 256))
        ),
    ]
    usual = Case({"batch": 128, "n": 1000, "d": 256})
    grid: ClassVar = {"batch": (1, 32, 1024), "n": (6, 80, 3000), "d": (8, 300, 2048)}

    @classmethod
    def random_case(cls, draw: random.Random) -> Case:
        shape = {name: draw.choice(ODD_SIZES) for name in ("batch", "n", "d")}
        options = *random_options(draw), *some(draw, "unbiased", "weighted", "sum")
        if draw.random() < 0.3:
            shape |= {"n": 10 * shape["n"], "negatives": draw.choice(ODD_SIZES)}
        return Case(shape, draw.choice(["random", "5%", *HARD_DATA]), options)

    @classmethod
    def name_of(cls, case: Case) -> str:
        return ("sampled " if "negatives" in case.shape else "") + super().name_of(case)

    @classmethod
    def long_cases(cls) -> list[Case]:
        sampled = Case({"batch": 5, "n": 300, "d": 8, "negatives": 9}, "popular", ("indices",))
        many = Case(sampled.shape | {"n": 100_003}, options=("indices", "weighted"))
        return [
            *super().long_cases(),
            *each_axis_long(sampled, "batch", "n", "d", size=LONG),
            *each_axis_long(many, "negatives"),
        ]

    def make_inputs(self, **sizes: int) -> dict[str, Tensor]:
        rows, n, d = sizes["batch"], sizes["n"], sizes["d"]
        self.batch = ()  # the batch is of rows, not of problems
        inputs, hidden = self.make_labels(rows, n), self.points(rows, d)
        if not self.has("unbiased"):
            bias = self.normal(n)
            if self.case.data in _SHARES and self.loss in _FLAT_BELOW:
                above = NormalDist().inv_cdf(1 - _SHARES[self.case.data])
                bias.fill_(_FLAT_BELOW[self.loss] - above)
            inputs["bias"] = self.leaf(bias)
        self.weights: dict[str, Any] = {}
        if self.has("weighted"):
            lengths = {"pos_weight": n, "class_weight": n, "row_weight": rows}
            self.weights = {name: 2 * self.uniform(x) for name, x in lengths.items()}
            self.weights["smoothing"] = 0.1
        scale = 0.7 if self.has("weighted") else 1  # a user's step brings 1
        if self.dtype == torch.float16:  # a loss scale keeps the gradients within its range
            scale *= 1 / 32 if self.has("sum") else math.sqrt(rows * n)
        self.upstream = hidden.new_full((), scale)
        weight = self.normal(n, d) / (hidden.square().mean() * d).sqrt()  # logits of variance 1
        return inputs | {"hidden": self.leaf(hidden), "weight": self.leaf(weight)}

    def form(self, function: Function) -> Form:
        settings = self.settings() | self.weights
        if "negatives" in self.case.shape:
            settings["negatives"] = self.case.shape["negatives"]

        def form(targets: Tensor, hidden: Tensor, weight: Tensor, **bias: Tensor) -> Tensor:
            return function(hidden, weight, self.targets(targets), **bias, **settings)

        return form

    def errors(self, form: Form) -> dict[str, float]:
        if "negatives" not in self.case.shape:
            return super().errors(form)
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            results = self.step(form)
        weights = self._sample_weights(results["d weight"])
        if weights is None:
            return {"sample": math.inf}
        settings = self.weights | {"class_weight": weights * self.weights.get("class_weight", 1)}
        exact = partial(reference.linear_loss, **self.settings() | settings)
        truth = self.step(exact, self.in_float64())
        return {
            name: relative_error(None if x is None else x.to_dense(), truth[name])
            for name, x in results.items()
        }

    def _sample_weights(self, gradient: Tensor | None) -> Tensor | None:
        """Each label's weight in the sample that `gradient` names; None for no right sample."""
        if gradient is None or not gradient.is_sparse or gradient.sparse_dim() != 1:
            return None
        own = (self.inputs["targets"] > 0).any(dim=0)
        taken = torch.zeros_like(own).index_fill_(0, gradient.coalesce().indices()[0], True)
        others, drawn = int((~own).sum()), int((taken & ~own).sum())
        negatives = self.case.shape["negatives"]
        spare = self.case.shape["batch"] * MOST_POSITIVES - int(own.sum())  # a GPU's free places
        most = negatives + (0 if self.device.type == "cpu" else max(spare, 0))
        if (own & ~taken).any() or not min(negatives, others) <= drawn <= most:
            return None
        return torch.where(own, 1, taken.double() * others / max(drawn, 1))

    def rivals(self) -> dict[str, Form]:
        """They are given dense targets, made beforehand."""
        if self.has("weighted"):
            return {}
        if "negatives" in self.case.shape:
            return {} if self.has("known") else {"sampled": self._sampled_by_hand}
        forms: dict[str, Form] = {
            name: partial(_layer_then_loss, loss) for name, loss in self.plain_losses().items()
        }
        if self.loss in _BY_HAND and not (
            self.has("known") or self.has("sum") or self.has("unbiased")
        ):
            forms["chunked"] = lambda targets, bias, hidden, weight: _Chunked.apply(
                hidden, weight, bias, targets, _BY_HAND[self.loss]
            )
        return forms

    def _sampled_by_hand(
        self, targets: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        """Its own labels, too, are found beforehand."""
        own, others = self._own_and_others
        order = torch.randperm(len(others), device=self.device)
        chosen = torch.cat([own, others[order[: self.case.shape["negatives"]]]])
        weights = torch.ones_like(chosen, dtype=result_dtype(hidden))
        weights[len(own) :] = len(others) / max(len(chosen) - len(own), 1)
        rows = functional.embedding(chosen, weight, sparse=True)
        biases = None if bias is None else torch.gather(bias, 0, chosen, sparse_grad=True)
        losses = _layer_then_loss(PLAIN[self.loss], targets[:, chosen], hidden, rows, biases)
        return (losses * weights).sum() / (1 if self.has("sum") else targets.numel())

    @cached_property
    def _own_and_others(self) -> tuple[Tensor, Tensor]:
        own = (self.inputs["targets"] > 0).any(dim=0)
        return own.nonzero()[:, 0], (~own).nonzero()[:, 0]

    def _labels_taken(self) -> int:
        if "negatives" not in self.case.shape:
            return self.case.shape["n"]
        own, others = self._own_and_others
        return len(own) + min(len(others), self.case.shape["negatives"])

    def flops(self) -> float:
        share = _SHARES.get(self.case.data, 1) if self.loss in _FLAT_BELOW else 1
        return 2 * self.inputs["hidden"].numel() * self._labels_taken() * (1 + 2 * share)

    def bytes(self) -> int:
        hidden, targets = self.inputs["hidden"], self.inputs["targets"]
        layer = sum(x.nbytes for name, x in self.inputs.items() if name in ("weight", "bias"))
        taken = layer * self._labels_taken() // self.case.shape["n"]
        return 2 * (hidden.nbytes + taken) + (targets.nbytes if self.listed is None else 0)


def _layer_then_loss(
    loss: Function, targets: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    dtype = result_dtype(hidden)
    return loss(functional.linear(hidden, weight, bias).to(dtype), targets.to(dtype))


def _bce(x: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
    loss = functional.binary_cross_entropy_with_logits(x, t, reduction="sum")
    return loss, x.sigmoid_().sub_(t)


def _hinge(x: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
    signs = t.mul(-2).add_(1)
    shortfall = x.mul_(signs).add_(1).relu_()
    return shortfall.flatten() @ shortfall.flatten(), shortfall.mul_(signs).mul_(2)


def _asl(x: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
    p = x.sigmoid_()
    q, clipped = 1 - p, (p - 0.05).relu_()
    likelihood, weight = torch.lerp(1 - clipped, p, t), torch.lerp(clipped.square_(), q, t)
    loss = -(weight.flatten() @ likelihood.log().flatten())
    return loss, weight.mul_(p).mul_(q).div_(likelihood).mul_(1 - 2 * t)


_BY_HAND = {"bce": _bce, "squared_hinge": _hinge, "asl": _asl}  # the sum of losses, and the slopes


class _Chunked(torch.autograd.Function):
    """A loop over chunks of labels that stay in cache, with the gradients written by hand."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, loss: Function
    ) -> Tensor:
        dtype, scale = result_dtype(hidden), 1 / targets.numel()
        hidden, weight, bias = hidden.to(dtype), weight.to(dtype), bias.to(dtype)
        gradients = torch.zeros_like(hidden), torch.empty_like(weight), torch.empty_like(bias)
        total, scaled = hidden.new_zeros(()), hidden * scale
        for first in range(0, len(weight), _CHUNK):
            part = slice(first, first + _CHUNK)
            logits = torch.addmm(bias[part], hidden, weight[part].T).to(dtype)  # after autocast
            value, slopes = loss(logits, targets[:, part].to(dtype))
            total += value
            gradients[0].addmm_(slopes, weight[part], alpha=scale)
            torch.mm(slopes.T, scaled, out=gradients[1][part])
            torch.mul(slopes.sum(dim=0), scale, out=gradients[2][part])
        ctx.save_for_backward(*gradients)
        return total * scale

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        return *(chain(x, upstream) for x in ctx.saved_tensors), None, None


PROBLEM = LinearLossProblem
