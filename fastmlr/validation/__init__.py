"""Private. Each op's cases, described once for `check`, `bench`, bench/ and the tests."""

from fastmlr.validation.dcca import DccaProblem
from fastmlr.validation.nearest import NearestProblem
from fastmlr.validation.prior import PriorProblem
from fastmlr.validation.problem import Problem
from fastmlr.validation.propagate import PropagateProblem, SascProblem
from fastmlr.validation.stress import StressProblem

OPS: dict[str, type[Problem]] = {
    problem.op: problem
    for problem in (
        PriorProblem,
        PropagateProblem,
        SascProblem,
        StressProblem,
        DccaProblem,
        NearestProblem,
    )
}
