"""Check your own kernel for one of fastmlr's ops against float64, and time it."""

from fastmlr.testing._benchmark import BenchReport, bench
from fastmlr.testing._check import CheckReport, check
from fastmlr.testing._measure import MismatchError

__all__ = ["BenchReport", "CheckReport", "MismatchError", "bench", "check"]
