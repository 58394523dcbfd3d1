"""The CUDA branches of the ops' cases.py.

The launch settings depend on the number of multiprocessors, so a branch says how many there are.
"""

from support import each

from fastmlr.ops._runtime import cuda
from fastmlr.testing._ops import OPS


def plan_for(processors, patch):
    patch.setattr(cuda, "_processors", lambda _: processors)


class OpBranch:
    def __init__(self, op, branch):
        self.op = op
        self.name, self.case, self.dtype, self.processors, self.blocks, _ = branch

    def __str__(self):
        return f"{self.op}: {self.name}"

    def problem(self, patch, device):
        plan_for(self.processors, patch)
        return OPS[self.op](self.case, device, self.dtype)


BRANCHES = [OpBranch(op, x) for op, x in each("branches") if OPS[op].gpu_backend == "cuda"]
NAMED = {str(branch): branch for branch in BRANCHES}
