"""`compare`: any function against any reference, with no op behind them."""

import copy
import math
from typing import Any

import torch
from torch import Tensor

from fastmlr._core import checks
from fastmlr.ops._runtime import cases
from fastmlr.ops._runtime.cases import Function
from fastmlr.testing import _subjects
from fastmlr.testing._check import CheckReport, Verdict, describe_error, recording_gradients
from fastmlr.testing._ops import dtype_name


def compare(
    function: Function,
    reference: Function,
    inputs: tuple[Any, ...],
    *,
    tolerance: float | None = None,
) -> CheckReport:
    """Compares the values and gradients of any two functions, on your own inputs.

    The reference runs in float64 if it can. Each function gets its own copy of the inputs, and
    starts from the same random state. Whole numbers, infinities and NaNs must match exactly.

    Args:
        function: Returns tensors or numbers: one, or tuples, lists and dicts of them.
        reference: Returns the same. An input may be changed in place only if it does so too.
        inputs: Their arguments. Gradients are compared for the tensors that require one.
        tolerance: The limit on ‖error‖ / ‖truth‖. By default `check`'s, for the narrowest
            floating-point type among the inputs.

    Returns:
        A `CheckReport` with one result. An exception from `function` fails it.

    Example:
        >>> import torch, fastmlr
        >>> x = torch.tensor([0.5, 2.0], requires_grad=True)
        >>> fastmlr.testing.compare(lambda x: x * x.sigmoid(), torch.nn.SiLU(), (x,)).passed
        True
        >>> report = fastmlr.testing.compare(lambda x: x * x.detach(), torch.square, (x,))
        >>> report.failures[0].cause
        'd input 0 is 5.0e-01 off (limit 1e-04)'
    """
    names = str(_subjects.users(function)), str(_subjects.users(reference, "reference"))
    if not isinstance(inputs, (tuple, list)):
        raise TypeError(f"inputs must be a tuple of arguments, got {type(inputs).__name__}")
    tensors = [x for x in inputs if isinstance(x, Tensor)]
    floats = (x.dtype for x in tensors if x.is_floating_point())
    dtype = max(floats, key=cases.tolerance, default=torch.float32)
    limit = cases.tolerance(dtype) if tolerance is None else tolerance
    limit = checks.number("tolerance", limit, low=0)

    with recording_gradients(tensors[0].device if tensors else torch.device("cpu")):
        try:
            truth, precision = _results(reference, inputs, widen=True), "in float64"
        except (RuntimeError, TypeError):  # such as a module whose weights are float32
            truth, precision = _results(reference, inputs), "in the inputs' types"
        errors, fault = {}, None
        try:
            results = _results(function, inputs)
            errors = {name: _error(results.get(name), x) for name, x in truth.items()}
            if extra := [name for name in results if name not in truth]:
                fault = f"gave a {extra[0]}, which the reference does not"
        except Exception as error:
            fault = describe_error(error)
    if not truth:
        raise ValueError(f"reference must return a tensor or change an input; {names[1]} does not")
    case = precision if any(x.requires_grad for x in tensors) else f"{precision}; values only"
    verdict = Verdict(
        names[0], f"against {names[1]}", dtype_name(dtype), case, errors, limit, fault
    )
    return CheckReport([verdict])


def _results(function: Function, inputs: Any, widen: bool = False) -> dict[str, Tensor]:
    """By name: the values, the gradients, and the inputs that were changed in place."""
    copies = [_copy(x, widen) if isinstance(x, Tensor) else x for x in inputs]
    tensors = {f"input {place}": x for place, x in enumerate(copies) if isinstance(x, Tensor)}
    before = {name: x.detach().clone() for name, x in tensors.items()}
    leaves = {f"d {name}": x for name, x in tensors.items() if x.requires_grad}
    with torch.random.fork_rng({x.device.index for x in tensors.values() if x.is_cuda}):
        results = _named_tensors("value", function(*copies))
        outputs = [x for name, x in results.items() if x.requires_grad]
        gradients: Any = [None] * len(leaves)
        if outputs and leaves:
            upstream = [_upstream(name, x) for name, x in results.items() if x.requires_grad]
            wanted = list(leaves.values())
            gradients = torch.autograd.grad(outputs, wanted, upstream, allow_unused=True)
    for (name, x), gradient in zip(leaves.items(), gradients, strict=True):
        results[name] = torch.zeros_like(x) if gradient is None else gradient
    return results | {
        f"changed {name}": x for name, x in tensors.items() if _error(x, before[name])
    }


def _copy(x: Tensor, widen: bool) -> Tensor:
    values = copy.deepcopy(x.detach())  # unlike a clone, it keeps any strides
    values = values.double() if widen and x.is_floating_point() else values
    return values.requires_grad_(x.requires_grad)


def _named_tensors(name: str, value: Any) -> dict[str, Tensor]:
    if isinstance(value, (tuple, list, dict)):
        parts = value.items() if isinstance(value, dict) else enumerate(value)
        return {
            x: y for key, part in parts for x, y in _named_tensors(f"{name} {key}", part).items()
        }
    if value is None:
        return {}
    return {name: torch.as_tensor(value, dtype=torch.float64 if type(value) is float else None)}


def _upstream(name: str, output: Tensor) -> Tensor:
    """Uneven, so that a backward pass that ignores it fails, and exact in every type."""
    generator = torch.Generator().manual_seed(sum(name.encode()))
    return (torch.randint(17, 64, output.shape, generator=generator, device="cpu") / 64).to(output)


def _error(result: Tensor | None, truth: Tensor) -> float:
    if result is None or result.shape != truth.shape:
        return math.inf
    result, truth = result.detach().to_dense().to(truth.device), truth.detach().to_dense()
    if truth.is_complex():
        result, truth = (
            torch.view_as_real(x.to(truth.dtype).resolve_conj()) for x in (result, truth)
        )
    if not truth.is_floating_point():
        return 0 if (result == truth).all() else math.inf
    finite = truth.isfinite()
    if not (finite | (result == truth) | (result.isnan() & truth.isnan())).all():
        return math.inf
    return cases.relative_error(result[finite], truth[finite])
