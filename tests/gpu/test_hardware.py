"""What only a GPU can show: streams, graph capture, compilation, repeatable bits and memory."""

from collections import Counter
from functools import partial

import pytest
import torch
from cuda_kernels.branches import BRANCHES as CUDA_BRANCHES
from support import assert_near, assert_same_bits, output_of, small_problem
from triton_kernels.branches import BRANCHES as TRITON_BRANCHES

from fastmlr.ops._runtime import routing
from fastmlr.ops._runtime.cases import Case, tolerance
from fastmlr.ops.label_loss import label_loss
from fastmlr.testing._ops import OPS
from fastmlr.testing._timing import capture

GPU = torch.device("cuda")
pytestmark = pytest.mark.skipif(
    not (torch.cuda.is_available() and routing.has_kernels(GPU)),
    reason="needs an NVIDIA GPU of compute capability 8.0 or later",
)

BUSY = {op: OPS[op].busy for op in OPS if OPS[op].busy}
every_op = pytest.mark.parametrize("op", BUSY)
DELAY = 10**8  # clock cycles; the host gets far ahead of a stream that waits this long


def kernels_of(problem):
    if not routing.INSTALLED[problem.gpu_backend]:
        pytest.skip(f"the {problem.gpu_backend} back end is not installed")
    return problem.ours(problem.gpu_backend)


@pytest.fixture(params=["small", "busy"])
def make_problem(request, op):
    if request.param == "small":
        return partial(small_problem, op, GPU)
    return partial(OPS[op], BUSY[op], GPU)


def results_of(problem, form):
    """Detached, so that no autograd graph ties a later step to this one's stream."""
    results = problem.step(form)
    value = results.pop("value")
    return [
        x.detach() for x in (*([value] if torch.is_tensor(value) else value), *results.values())
    ]


@torch.no_grad()
def overwrite(problem, inputs):
    for name, x in problem.inputs.items():
        x.copy_(inputs[name])


@every_op
def test_work_waits_its_turn_on_the_current_stream(make_problem):
    problem, later = make_problem(), make_problem(seed=1).inputs
    form, side = kernels_of(problem), torch.cuda.Stream()
    for _ in range(2):  # the first pass compiles and allocates, either of which may synchronise
        overwrite(problem, make_problem().inputs)
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(DELAY)
            overwrite(problem, later)
            results = results_of(problem, form)
        torch.cuda.synchronize()
    assert_same_bits(results, results_of(problem, form))


def test_a_graph_shared_by_two_streams():
    """The second must not use a transpose that the first has yet to build."""
    slow, fast = torch.cuda.Stream(), torch.cuda.Stream()
    for seed in range(2):
        problem = OPS["propagate"](BUSY["propagate"], GPU, seed=seed)
        form, results = kernels_of(problem), []
        torch.cuda.synchronize()
        for stream, delay in (slow, DELAY), (fast, 0):
            with torch.cuda.stream(stream):
                torch.cuda._sleep(delay)
                results.append(results_of(problem, form))
        torch.cuda.synchronize()
        assert_same_bits(*results)


@every_op
def test_a_captured_step_replays_on_new_inputs(make_problem):
    problem, results = make_problem(), []
    form = kernels_of(problem)
    replay = capture(lambda: results.append(results_of(problem, form)))
    for seed in (1, 2):
        overwrite(problem, make_problem(seed=seed).inputs)
        replay()
        assert_same_bits(results[-1], results_of(problem, form))


def test_a_replay_keeps_what_its_step_owns():
    total = torch.zeros((), device=GPU)
    replay = capture(partial(lambda x: total.copy_(x.sum()), torch.ones(2**24, device=GPU)))
    torch.cuda.empty_cache()
    replay()
    assert total == 2**24


@every_op
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_nothing_waits_for_the_device(make_problem):
    problem = make_problem()
    form = kernels_of(problem)
    torch.cuda.set_sync_debug_mode("error")
    try:
        problem.step(form)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@every_op
@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_autocast_changes_no_bit(half, make_problem):
    problem = make_problem()
    form = kernels_of(problem)
    with torch.autocast(GPU.type, dtype=half):
        results = results_of(problem, form)
    assert_same_bits(results, results_of(problem, form))


@every_op
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inductor_compiles_one_graph(op, mode):
    torch.compiler.reset()
    problem = small_problem(op, GPU)
    form = kernels_of(problem)
    compiled = torch.compile(problem.ours("auto"), fullgraph=True, mode=mode)
    for _ in range(3):  # "reduce-overhead" warms up, records a CUDA graph, then replays it
        torch.compiler.cudagraph_mark_step_begin()
        torch.testing.assert_close(results_of(problem, compiled), results_of(problem, form))


@every_op
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_full_card_is_right_and_repeats_its_bits(op, dtype):
    problem = OPS[op](BUSY[op], GPU, dtype)
    form = kernels_of(problem)
    assert max(problem.errors(form).values()) <= tolerance(dtype)
    first = results_of(problem, form)
    for _ in range(20):
        assert_same_bits(results_of(problem, form), first)


def assert_independent_of_new_memory(problem):
    form = kernels_of(problem)
    with torch.random.fork_rng([GPU]):  # so that a sampled loss draws the same labels again
        first = results_of(problem, form)
    torch.use_deterministic_algorithms(True)  # also fills every new tensor with NaN, or a maximum
    try:
        second = results_of(problem, form)
    finally:
        torch.use_deterministic_algorithms(False)
    assert_same_bits(second, first)


# These two take every launch branch with no float64 reference, so compute-sanitizer runs them.
@pytest.mark.parametrize("name", TRITON_BRANCHES)
def test_each_triton_branch_repeats_its_bits(name):
    op, case, dtype, route = TRITON_BRANCHES[name]
    with routing.forcing(route):
        assert_independent_of_new_memory(OPS[op](case, GPU, dtype))


@pytest.mark.parametrize("branch", CUDA_BRANCHES, ids=str)
def test_each_cuda_branch_repeats_its_bits(branch, monkeypatch):
    if not routing.INSTALLED["cuda"]:
        pytest.skip("the cuda back end is not installed")
    assert_independent_of_new_memory(branch.problem(monkeypatch, GPU))


@pytest.mark.parametrize("op", [op for op in BUSY if OPS[op].gpu_backend == "triton"])
def test_fifty_label_counts_need_few_kernels(op, monkeypatch):
    function = pytest.importorskip("triton").runtime.JITFunction
    run, launched = function.run, set()

    def note(self, *arguments, **options):
        launched.add((self.__name__, run(self, *arguments, **options).hash))

    monkeypatch.setattr(function, "run", note)
    monkeypatch.setattr("fastmlr.ops._runtime.triton.COMPILED", {})
    for n in range(20, 470, 9):
        problem = OPS[op](Case(BUSY[op].shape | {"n": n}, options=BUSY[op].options), GPU)
        problem.step(kernels_of(problem))
    assert max(Counter(name for name, _ in launched).values()) <= 2


def test_a_remembered_launch_is_not_taken_for_other_addresses_types_or_strides():
    pytest.importorskip("triton")
    targets = torch.rand(16, 256, device=GPU)
    for dtype in (torch.float32, torch.bfloat16) * 2:
        storage = torch.randn(2 * 16 * 256, device=GPU, dtype=dtype)
        for offset, strides in (0, (256, 1)), (1, (256, 1)), (0, (256, 2)):
            logits = storage.as_strided((16, 256), strides, offset)
            assert_near(*(label_loss(logits, targets, backend=x) for x in ("triton", "reference")))


@pytest.mark.parametrize("op", [op for op in BUSY if OPS[op].memory_limit])
def test_extra_memory(op):
    case, megabytes = OPS[op].memory_limit
    problem = OPS[op](case, GPU)
    form, before = kernels_of(problem), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    problem.step(form)
    assert torch.cuda.max_memory_allocated() - before <= 1e6 * megabytes


@every_op
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_a_device_that_is_not_the_current_one(op):
    problem = small_problem(op, "cuda:1")
    form = kernels_of(problem)
    assert max(problem.errors(form).values()) <= 1e-4
    assert output_of(form(**problem.inputs)).device.index == 1
    assert torch.cuda.current_device() == 0
