"""A small case for each way that the ops can be launched.

The launch settings depend on the number of multiprocessors, so a case names the number to plan for.
"""

from dataclasses import dataclass

import torch

from fastmlr.backends import routing
from fastmlr.validation import OPS
from fastmlr.validation.problem import Case


def plan_for(processors, patch):
    patch.setattr(routing.launchers("cuda"), "_processors", lambda _: processors)


@dataclass(frozen=True)
class Branch:
    op: str
    name: str
    case: Case
    processors: int
    blocks: tuple[int, ...]  # of each launch, which shows that the case takes the branch it names
    dtype: torch.dtype = torch.float32

    def __str__(self):
        return f"{self.op}: {self.name}"

    def problem(self, patch, device):
        plan_for(self.processors, patch)
        return OPS[self.op](self.case, device, self.dtype)


def _stress(name, batch, n, m, data, options, *rest):
    case = Case({"batch": batch, "n": n, "m": m}, data, tuple(options.split()))
    return Branch("smacof_stress", name, case, *rest)


def _dcca(name, batch, n, m, data, *rest):
    return Branch("dcca_penalty", name, Case({"batch": batch, "n": n, "m": m}, data), *rest)


HALF, BRAIN = torch.float16, torch.bfloat16

# The launches are (centre), pairs and finish. Pairs has batch × tiles × splits × parts blocks.
STRESS = [
    _stress("narrow, whole strips", 2, 131, 3, "duplicates", "weighted", 2, (2 * 5, 5)),
    _stress("narrow, split", 2, 68, 4, "clusters", "shared", 132, (2 * 3 * 3, 4), BRAIN),
    _stress("small tiles, far pairs", 1, 61, 37, "random", "", 2, (8, 2 * 2, 6)),
    _stress("small tiles, near pairs", 1, 99, 37, "clusters", "weighted", 5, (13, 4 * 2, 9)),
    _stress("small tiles, parts", 2, 35, 161, "clusters", "", 32, (10, 2 * 2 * 2 * 4, 25), HALF),
    _stress("large tiles, whole strips", 1, 131, 133, "clusters", "weighted", 1, (17, 3, 36)),
    _stress("large tiles, split", 2, 132, 5, "duplicates", "", 4, (34, 2 * 3 * 2, 7)),
    _stress("large tiles, half types", 2, 70, 66, "offset", "weighted", 1, (18, 2 * 2, 21), HALF),
    _stress("large tiles, optimum", 1, 130, 200, "optimum", "", 1, (17, 3, 52)),
]

# The launches are pack, Gram and gradient. Gram has batch × 2 × triangle × slices blocks.
DCCA = [
    _dcca("small tiles, tall", 2, 70, 37, "random", 132, (12, 2 * 2 * 3, 26)),
    _dcca("small tiles, wide, sliced", 2, 35, 283, "random", 132, (36, 2 * 2 * 3 * 3, 74), BRAIN),
    _dcca("large tiles, tall", 1, 140, 132, "clusters", 1, (25, 2 * 6, 19)),
    _dcca("large tiles, wide", 2, 67, 99, "offset", 1, (24, 2 * 2 * 3, 18), HALF),
    _dcca("large tiles, sliced", 1, 390, 70, "optimum", 6, (39, 2 * 3 * 3, 29)),
    _dcca("small tiles, many slices", 1, 2200, 3, "random", 132, (69, 2 * 18, 139)),
    _dcca("slices that keep sums short", 1, 8300, 2, "offset", 1, (260, 2 * 3, 521)),
]

BRANCHES = [*STRESS, *DCCA]
NAMED = {str(branch): branch for branch in BRANCHES}
