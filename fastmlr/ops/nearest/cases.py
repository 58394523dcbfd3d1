import importlib.util
import math
import random
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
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
    relative_error,
    some,
)
from fastmlr.ops._runtime.cpu import module
from fastmlr.ops._runtime.gpu_settings import OWN_PRODUCT
from fastmlr.ops._runtime.reference_math import precise, unit_rows
from fastmlr.ops.nearest import cpu, nearest
from fastmlr.ops.nearest.codebook import Codebook
from fastmlr.ops.nearest.reference import distance_table, excluded_mask

_CHUNK = 256  # queries at a time, in the truth and in the chunked rival


def sized(queries: int, n: int, d: int, k: int) -> dict[str, int]:
    return {"queries": queries, "n": n, "d": d, "k": k}


class SearchProblem(Problem):
    """What `nearest` and `linear_topk` share. The first two inputs are the queries and the rows.

    With the option "codebook", fastmlr gets a `Codebook`, and the rivals what they can prepare.
    """

    gpu_backend = "triton"
    routes: ClassVar = {"cpu": cpu.ROUTES, "triton": ("in place", "packed", "vendor")}
    differentiable = False
    own_option: ClassVar[str]
    largest_first: ClassVar[bool]

    busy = Case(sized(900, 9000, 64, 20))
    gpu_only: ClassVar = [Case(sized(70_000, 300, 16, 5)), Case(sized(1, 200_000, 16, 100))]
    usual = Case(sized(300, 13_000, 128, 100))
    grid: ClassVar = {
        "queries": (1, 9, 300),
        "n": (10, 500, 13_000),
        "d": (2, 128),
        "k": (1, 10, 500),
    }

    @classmethod
    def long_cases(cls) -> list[Case]:
        plain = Case(sized(21, 30, 9, 6))
        full = replace(plain, options=(cls.own_option, "exclude"))
        listing = replace(full, shape=full.shape | {"n": 2 * LONG})  # leaves rows to be found
        return [
            *each_axis_long(plain, "queries", "n", "d"),
            Case(sized(3, 2 * LONG, 9, LONG), options=("long",)),
            *each_axis_long(full, "queries", "n"),
            *each_axis_long(replace(plain, options=("codebook",)), "n"),
            *each_axis_long(listing, "excluded", size=LONG),
        ]

    @classmethod
    def random_case(cls, draw: random.Random) -> Case:
        queries, n, d = (draw.choice(ODD_SIZES) for _ in range(3))
        shape = sized(queries, n, d + 1, draw.randint(1, n))
        options = some(draw, cls.own_option, "codebook", "exclude")
        return Case(shape, draw.choice(["random", *HARD_DATA]), options)

    @abstractmethod
    def search_inputs(self, queries: Tensor, rows: Tensor) -> dict[str, Tensor]:
        """The inputs by the op's names for them, but for `exclude`."""

    @abstractmethod
    def rough_values(self, queries: Tensor, inputs: dict[str, Tensor]) -> Tensor:
        """A table [queries, n] in float64 that ranks as the op's values do, from a product."""

    @abstractmethod
    def values_at(self, queries: Tensor, indices: Tensor) -> Tensor:
        """The op's values for chosen rows [queries, k], in float64."""

    @property
    def metric(self) -> str:
        return "cosine" if self.has("cosine") else "euclidean"

    def make_inputs(self, **sizes: int) -> dict[str, Tensor]:
        count, n, self.k = sizes["queries"], sizes["n"], sizes["k"]
        queries, rows = self.points(count + n, sizes["d"]).split([count, n])
        inputs = self.search_inputs(self.leaf(queries, False), self.leaf(rows, False))
        if self.has("exclude"):  # the best row, repeats, padding and entries out of range
            table = self.rough_values(queries, inputs)
            best = table.topk(1, largest=self.largest_first).indices
            others = self.integers(n + 4, count, sizes.get("excluded", 9)) - 2
            inputs["exclude"] = torch.cat([others, best, best], dim=1)
        return inputs

    def form(self, function: Function) -> Form:
        settings = {"metric": "cosine"} if self.has("cosine") else {}
        first, second, *_ = self.inputs
        return lambda **x: function(x.pop(first), x.pop(second), self.k, **x, **settings)

    def ours(self, backend: Any) -> Form:
        form = super().ours(backend)
        if not self.has("codebook"):
            return form
        name, rows = list(self.inputs.items())[1]
        book = {name: Codebook(rows, metric=self.metric, backend=backend)}
        return lambda **inputs: form(**inputs | book)

    def errors(self, form: Form) -> dict[str, float]:
        """Near ties may swap, so the rows that were chosen are judged by their true values."""
        values, indices = self.step(form)["value"]
        best, found = self._best
        if not self._are_allowed(indices, found):
            return {"neighbours": math.inf}
        chosen = self._measure(indices)
        filler = -math.inf if self.largest_first else math.inf
        is_filled = values.shape == found.shape and (values[~found] == filler).all()
        return {
            "neighbours": relative_error(chosen[found], best[found]),
            "value": relative_error(values[found], best[found]) if is_filled else math.inf,
        }

    @cached_property
    def _best(self) -> tuple[Tensor, Tensor]:
        """The true values, and which of the k places are taken."""
        queries, rows, *_ = self.inputs.values()
        inputs = self.in_float64() if self.device.type != "mps" else self.inputs
        tops = []
        for first in range(0, len(queries), _CHUNK):
            part = slice(first, first + _CHUNK)
            costs = self.rough_values(queries[part], inputs)
            costs = costs.neg_() if self.largest_first else costs
            if self.has("exclude"):
                costs.masked_fill_(excluded_mask(inputs["exclude"][part], len(rows)), math.inf)
            tops.append(costs.topk(self.k, largest=False))
        costs, indices = map(torch.cat, zip(*tops, strict=True))
        return self._measure(indices), costs < math.inf

    def _measure(self, indices: Tensor) -> Tensor:
        queries = next(iter(self.inputs.values()))
        parts = queries.split(_CHUNK), indices.clamp_min(0).split(_CHUNK)
        return torch.cat(list(map(self.values_at, *parts)))

    def _are_allowed(self, indices: Tensor, found: Tensor) -> bool:
        """Distinct rows that are not excluded in the places that are taken, and −1 in the rest."""
        n = self.case.shape["n"]
        if indices.shape != found.shape or not indices.lt(n).all():
            return False
        if not torch.equal(indices.clamp_max(0), found.to(indices.dtype) - 1):
            return False
        ordered = indices.sort(dim=1).values
        clashes = (ordered.diff(dim=1) == 0) & (ordered[:, 1:] >= 0)
        if self.has("exclude"):
            left_out = (indices[:, :, None] == self.inputs["exclude"][:, None]).any(dim=2)
            clashes = torch.cat([clashes, left_out & found], dim=1)
        return not clashes.any()

    def top_by_torch(
        self, table: Callable[[Tensor], Tensor], queries: Tensor, exclude: Tensor | None, chunk: int
    ) -> tuple[Tensor, Tensor]:
        """The k best of table(queries), for `chunk` queries at a time."""
        if exclude is None and len(queries) <= chunk:
            return table(queries).topk(self.k, largest=self.largest_first)
        filler, tops = -math.inf if self.largest_first else math.inf, []
        for first in range(0, len(queries), chunk):
            values = table(queries[first : first + chunk])
            if exclude is not None:
                left_out = excluded_mask(exclude[first : first + chunk], values.shape[1])
                values.masked_fill_(left_out, filler)
            tops.append(values.topk(self.k, largest=self.largest_first))
        values, indices = map(torch.cat, zip(*tops, strict=True))
        return values, indices if exclude is None else indices.masked_fill(values == filler, -1)

    def chunks(self) -> dict[str, int]:
        """The rivals' numbers of queries at a time. A table under 32 MB needs no new pages."""
        count, small = self.case.shape["queries"], max(32, 6_000_000 // self.case.shape["n"])
        chunks = {"chunked": _CHUNK, "chunked to 24 MB": small}
        return {name: size for name, size in chunks.items() if size < count or name == "chunked"}

    def flops(self) -> float:
        return 2 * math.prod(self.case.shape[name] for name in ("queries", "n", "d"))


def search_targets(*options: str) -> list[Case]:
    has_vnni = module.byte_product() == "vnni"
    return [
        Case(sized(3000, 13_000, 128, 100), options=options, target=2.5),
        Case(sized(1, 50_000, 128, 10), options=options, target=1.2),
        Case(sized(32, 50_000, 128, 10), options=options, target=2.5),
        Case(sized(2000, 100_000, 384, 10), options=options, target=6 if has_vnni else 2.5),
    ]


WRONG_K_OR_EXCLUDE: list[tuple[str, Any, type[Exception]]] = [
    *(("k", k, ValueError) for k in (0, 5)),
    *(("k", k, TypeError) for k in (2.0, True)),
    ("exclude", [[0]] * 4, TypeError),
    *(("exclude", torch.ones(4, 4, dtype=x), TypeError) for x in (torch.bool, torch.float32)),
    ("exclude", torch.ones(4, 4, dtype=torch.int64).to_sparse(), TypeError),
    ("exclude", torch.arange(4), ValueError),
    ("exclude", torch.ones(3, 1, dtype=torch.int64), ValueError),
    ("exclude", torch.ones(4, 1, dtype=torch.int64, device="meta"), ValueError),
]


class NearestProblem(SearchProblem):
    function = staticmethod(nearest)
    own_option, largest_first = "cosine", False
    options = ("cosine",)

    checks: ClassVar = [
        Case(sized(1, 1, 1, 1)),
        Case(sized(3, 300, 40, 7), options=("cosine",)),
        Case(sized(101, 531, 19, 1)),
        Case(sized(20, 45, 270, 45), options=("cosine",)),
        Case(sized(33, 700, 2, 100)),
        *(
            Case(sized(21, 300, 33, 25), data, options)
            for data in HARD_DATA
            for options in ((), ("cosine",))
        ),
        Case(sized(17, 21, 18, 6), options=("strided",)),
        Case(sized(2, 1100, 37, 3), options=("codebook",)),
        Case(sized(50, 150, 40, 5), "duplicates", ("cosine", "codebook", "exclude")),
        Case(sized(5, 12, 3, 9), options=("exclude",)),
    ]
    small = Case(sized(7, 21, 18, 6), options=("exclude",))
    large: ClassVar = [
        Case(sized(300, 3000, 16, 300), "clusters"),
        Case(sized(9, 50, 20_000, 5), "clusters"),
        Case(sized(2, 30_000, 40, 9), options=("cosine", "codebook", "exclude")),
    ]
    valid_arguments: ClassVar = {"queries": torch.ones(4, 3), "codebook": torch.ones(4, 3), "k": 2}
    bad_arguments: ClassVar = [
        *WRONG_K_OR_EXCLUDE,
        ("metric", "precomputed", ValueError),
        ("codebook", torch.ones(4, 4), ValueError),
        ("codebook", torch.ones(4, 3, device="meta"), ValueError),
    ]
    branches: ClassVar = [
        Branch("in place", Case(sized(3, 900, 70, 9), options=("exclude",))),
        Branch("packed rows", Case(sized(49, 70, 5, 2), options=("codebook", "exclude"))),
        Branch("crowded tiles", Case(sized(70, 140, 20, 3), "clusters")),
        Branch("vendor", Case(sized(5, 140, 9, 3), "clusters", ("cosine",)), route="vendor"),
        Branch(
            "two blocks of queries", Case(sized(130, 70, 9, 3), options=("cosine",)), torch.bfloat16
        ),
    ]
    ladders: ClassVar = {
        "most queries, to read rows in place": Ladder(
            "in place",
            "packed",
            {q: Case(sized(q, 100_000, 128, 10), options=("codebook",)) for q in (16, 32, 64, 128)},
        ),
        OWN_PRODUCT: Ladder(
            "packed",
            "vendor",
            {q * 20_000 * 256: Case(sized(q, 20_000, 256, 10)) for q in (200, 1000, 5000)},
        ),
    }
    benchmarks: ClassVar = search_targets("codebook")

    @classmethod
    def grid_cases(cls) -> list[Case]:
        return [replace(case, options=("codebook",)) for case in super().grid_cases()]

    def search_inputs(self, queries: Tensor, rows: Tensor) -> dict[str, Tensor]:
        return {"queries": queries, "codebook": rows}

    def rough_values(self, queries: Tensor, inputs: dict[str, Tensor]) -> Tensor:
        queries, rows = precise(queries), precise(inputs["codebook"])
        if self.has("cosine"):
            queries, rows = unit_rows(queries), unit_rows(rows)
        queries, rows = queries - rows[0], rows - rows[0]  # an offset would cost digits
        return torch.addmm(rows.square().sum(dim=1), queries, rows.T, alpha=-2)

    def values_at(self, queries: Tensor, indices: Tensor) -> Tensor:
        return distance_table(queries[:, None], self.inputs["codebook"][indices], self.metric)[:, 0]

    def rivals(self) -> dict[str, Form]:
        prepared = self._prepare(self.inputs["codebook"]) if self.has("codebook") else None
        forms: dict[str, Form] = {"literal": self._literal}
        for name, chunk in self.chunks().items():
            forms[name] = partial(self._by_product, chunk=chunk, prepared=prepared)
        return forms

    def _literal(self, queries: Tensor, codebook: Tensor, exclude: Tensor | None = None) -> Any:
        def table(part: Tensor) -> Tensor:
            if self.has("cosine"):
                return 1 - functional.normalize(part) @ functional.normalize(codebook).T
            wide = torch.promote_types(part.dtype, torch.float32)  # cdist has no half types
            return torch.cdist(part.to(wide), codebook.to(wide))

        return self.top_by_torch(table, queries, exclude, len(queries))

    def _prepare(self, codebook: Tensor) -> tuple[Tensor, Tensor]:
        rows = functional.normalize(codebook) if self.has("cosine") else codebook
        return rows.T.contiguous() if self.has("codebook") else rows.T, rows.square().sum(dim=1)

    def _by_product(
        self, queries: Tensor, codebook: Tensor, exclude: Tensor | None = None, *,
        chunk: int, prepared: tuple[Tensor, Tensor] | None,
    ) -> Any:  # fmt: skip
        """Ranks by ‖c‖² − 2 q·c, and turns only the k best into distances."""
        columns, norms = prepared or self._prepare(codebook)
        queries = functional.normalize(queries) if self.has("cosine") else queries
        values, indices = self.top_by_torch(
            lambda part: torch.addmm(norms, part, columns, alpha=-2), queries, exclude, chunk
        )
        squares = values + queries.square().sum(dim=1, keepdim=True)
        return squares / 2 if self.has("cosine") else squares.clamp_min(0).sqrt(), indices

    def peers(self) -> dict[str, Peer]:
        usable = self.device.type == "cpu" and self.dtype == torch.float32
        plain = not (self.has("cosine") or self.has("exclude"))
        if not (usable and plain and importlib.util.find_spec("faiss")):
            return {}
        import faiss

        def search(queries: Tensor, codebook: Tensor) -> Any:
            return faiss.knn(queries.numpy(), codebook.numpy(), self.k)

        def as_distances(found: Any) -> tuple[Tensor, Tensor]:
            squares, indices = map(torch.from_numpy, found)
            return squares.sqrt(), indices

        return {"faiss": Peer(search, as_distances)}


PROBLEM = NearestProblem
