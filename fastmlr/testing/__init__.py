"""Check a kernel against float64 or your own reference, and time it or a whole training step."""

from fastmlr.testing._benchmark import BenchReport, bench
from fastmlr.testing._check import CheckReport, check
from fastmlr.testing._compare import compare
from fastmlr.testing._hardware import describe_installation
from fastmlr.testing._measure import MismatchError
from fastmlr.testing._step_benchmark import StepReport, bench_step

__all__ = [
    "BenchReport",
    "CheckReport",
    "MismatchError",
    "StepReport",
    "bench",
    "bench_step",
    "check",
    "compare",
    "describe_installation",
]
