"""The ops inside the rest of PyTorch: autocast, compilation, threads and workers."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import IN_STEP, assert_same_bits, output_of, small_problem
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

from fastmlr.testing._ops import OPS

pytestmark = pytest.mark.parametrize("op", IN_STEP)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_changes_nothing(op, dtype, backend, device):
    problem = small_problem(op, device, dtype)
    form = problem.ours(backend)
    with torch.autocast(device.type, dtype=torch.bfloat16):
        results = problem.step(form)
    assert_same_bits(results, problem.step(form))
    assert output_of(results["value"]).dtype == (dtype if problem.keeps_dtype else torch.float32)


@pytest.mark.large
def test_the_default_dtype_and_device_change_nothing(op, backend, device):
    problem = small_problem(op, device)
    form = problem.ours(backend)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            results = problem.step(form)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same_bits(results, problem.step(form))


@pytest.mark.large
def test_lazily_negated_inputs(op, backend, device):
    problem = small_problem(op, device)
    form = problem.ours(backend)
    views = {name: (-x)._neg_view() for name, x in problem.inputs.items()}
    assert_same_bits(form(**views), form(**problem.inputs))


@pytest.mark.large
@pytest.mark.kernels_only
def test_the_same_bits_from_several_python_threads(op, backend, device):
    problems = [OPS[op](OPS[op].checks[3], device, seed=seed) for seed in range(3)]

    def run(problem):
        return problem.step(problem.ours(backend))

    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(run, problems * 3))
    assert_same_bits(results, [run(problem) for problem in problems] * 3)


@pytest.mark.large
@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_a_forked_worker_after_a_call_in_the_parent(op):
    problem = OPS[op](OPS[op].checks[3])

    def run(_):
        return output_of(problem.ours("cpu")(**problem.inputs)).detach()

    parent = run(None)
    loader = DataLoader(
        [0], num_workers=1, collate_fn=run, timeout=300, multiprocessing_context="fork"
    )
    torch.testing.assert_close(next(iter(loader)), parent)


@pytest.mark.large
@pytest.mark.parametrize(
    ("name", "dynamic"), [("auto", False), ("auto", True), ("reference", False)]
)
def test_compiles_as_one_graph(op, name, dynamic, device):
    torch.compiler.reset()
    problem = small_problem(op, device)
    form = problem.ours(name)
    compiled = torch.compile(form, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    torch.testing.assert_close(problem.step(compiled), problem.step(form))


class OperatorCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "fastmlr":
            self.calls.append((func, args))
        return func(*args, **(kwargs or {}))


@pytest.mark.large
def test_opcheck_passes_on_the_calls_of_a_real_step(op, device):
    problem = small_problem(op, device)
    with OperatorCalls() as recorder:
        problem.step(problem.ours("auto"))
    assert recorder.calls
    for operator, arguments in recorder.calls:
        forward = not any(word in operator.name() for word in ("backward", "gradient"))
        copies = [
            x.detach().requires_grad_(forward and x.requires_grad) if torch.is_tensor(x) else x
            for x in arguments
        ]
        torch.library.opcheck(operator, copies)
