"""Check a kernel against float64 or your own reference, and time it or a whole training step."""

from fastmlr.testing._benchmark import BenchReport, bench
from fastmlr.testing._check import CheckReport, check
from fastmlr.testing._compare import compare
from fastmlr.testing._hardware import describe_installation
from fastmlr.testing._measure import MismatchError

__all__ = [
    "BenchReport",
    "CheckReport",
    "MismatchError",
    "bench",
    "check",
    "compare",
    "describe_installation",
]
