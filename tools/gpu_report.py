"""Builds the checkout offline, then tests, checks, sanitizes and times its GPU kernels.

It uses the torch of the Python that runs it, and installs nothing there. Without a GPU it
rehearses the same stages on the CPU kernels.
"""

import argparse
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
OPS = sorted(path.parent.name for path in ROOT.glob("fastmlr/ops/[!_]*/cases.py"))
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
FASTMLR = [sys.executable, "-m", "fastmlr"]
GRACE = 5  # seconds for an interrupted command to print what it has
LOG_BYTES = 2**20  # kept of each command's output
# An editable install's import hook would come before PYTHONPATH.
WITHOUT_EDITABLE_INSTALL = """import sys
sys.meta_path[:] = [hook for hook in sys.meta_path if "fastmlr" not in type(hook).__module__]
"""
_running: set[int] = set()  # process groups


@dataclass
class Step:
    name: str
    command: list[str]
    missing: str | None = None  # why it cannot run here
    refusal: str | None = None  # what the tool prints where it cannot work
    variables: dict[str, str] = field(default_factory=dict)


@dataclass
class Stage:
    name: str
    share: float  # of the time that is left when it starts
    steps: list[Step]
    at_once: bool = False
    writes_json: bool = False  # its commands take --json


@dataclass
class Outcome:
    status: str  # passed, failed, timed out or not run
    note: str = ""
    seconds: float = 0
    output: str = ""


def plan(scratch: Path, gpu: bool) -> list[Stage]:
    device = "cuda" if gpu else "cpu"
    no_gpu = None if gpu else "no GPU"
    no_kernels = no_gpu or _missing_tool("nvcc")
    install = [
        sys.executable, "-m", "pip", "install", "--verbose", "--no-index", "--no-deps",
        "--no-build-isolation", "--no-cache-dir", f"--target={scratch / 'site'}", str(ROOT),
    ]  # fmt: skip

    def tests(name: str, core_share: float, *arguments: str, missing: str | None = None) -> Step:
        workers = min(8, int(core_share * (os.cpu_count() or 1)))
        spread = [f"-n{workers}"] if workers > 1 and importlib.util.find_spec("xdist") else []
        command = [*PYTEST, *spread, *arguments, f"--device={device}"]
        return Step(name, command, missing, variables={"OMP_NUM_THREADS": "1"})

    def sanitizer(tool: str, chosen: str, missing: str | None) -> Step:
        # torch takes long to reach its first CUDA call, and makes some that are meant to fail.
        options = "--launch-timeout=0", "--report-api-errors=no", "--error-exitcode=1"
        selection = "tests/gpu/test_hardware.py", "-k", chosen
        return Step(
            tool,
            ["compute-sanitizer", f"--tool={tool}", *options, *PYTEST, *selection],
            missing or _missing_tool("compute-sanitizer"),
            refusal="Device not supported",
            variables={"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},  # or tensors share an allocation
        )

    def command(name: str, op: str, *options: str) -> list[str]:
        return [*FASTMLR, name, op, "--device", device, *options]

    triton_tests = ("tests/triton_kernels", "--backends=triton") if gpu else ("--backends=cpu",)
    cuda_tests = "tests/cuda_kernels/test_branches.py", "--backends=cuda", "-k", "cuda"
    suites = [
        tests("Triton ops" if gpu else "CPU ops", 1 / 2, "tests/ops", *triton_tests),
        tests("CUDA ops", 1 / 8, "tests/ops", *cuda_tests, missing=no_kernels),
        tests("hardware", 1 / 4, "tests/gpu/test_hardware.py", missing=no_gpu),
        tests("DCSPE", 0, "tests/dcspe/test_gpu.py", missing=no_gpu),
    ]
    # Triton's compiler places its own barriers around shared memory.
    sanitizers = [
        sanitizer("memcheck", "test_each_triton_branch or test_each_cuda_branch", no_gpu),
        sanitizer("racecheck", "test_each_cuda_branch", no_kernels),
        sanitizer("synccheck", "test_each_cuda_branch", no_kernels),
    ]
    # A process for each op, so that one op's crash costs only its own results.
    checks = [Step(op, command("check", op)) for op in OPS]
    benchmarks = [
        Step(f"{op}, {dtype}", command("bench", op, "--dtype", dtype, "--seconds", "0.4"))
        for dtype in ("float32", "bfloat16")
        for op in OPS
    ]
    return [
        Stage("build", 0.5, [Step("install", install), Step("info", [*FASTMLR, "info"])]),
        Stage("tests", 0.45, suites, at_once=True),
        Stage("check", 0.3, checks, at_once=True, writes_json=True),
        Stage("sanitizer", 0.35, sanitizers, at_once=True),
        Stage("bench", 1, benchmarks, writes_json=True),
    ]


def _missing_tool(name: str) -> str | None:
    return None if shutil.which(name) else f"{name} is not on PATH"


def run_step(step: Step, options: list[str], seconds: float, scratch: Path) -> Outcome:
    began = time.monotonic()
    if step.missing:
        return Outcome("not run", step.missing)
    if seconds <= 0:
        return Outcome("timed out", "no time was left to start it")
    # With a safe path, the checkout's unbuilt package is not imported from the working folder.
    variables = {
        "PYTHONPATH": str(scratch / "site"),
        "PYTHONSAFEPATH": "1",
        "PYTHONUNBUFFERED": "1",
    }
    with tempfile.TemporaryFile(dir=scratch) as log:
        process = subprocess.Popen(
            [*step.command, *options], cwd=ROOT, env=os.environ | variables | step.variables,
            stdin=subprocess.DEVNULL, stdout=log, stderr=log, process_group=0,
        )  # fmt: skip
        code = _wait(process, seconds)
        log.seek(max(0, log.seek(0, os.SEEK_END) - LOG_BYTES))
        output = log.read().decode(errors="replace")
    status, note = "passed", ""
    if step.refusal and step.refusal in output:
        status, note = "not run", step.refusal
    elif code is None:
        status = "timed out"
    elif code:
        status, note = "failed", f"exit status {code}"
    return Outcome(status, note, time.monotonic() - began, output)


def _wait(process: subprocess.Popen[bytes], seconds: float) -> int | None:
    """The exit status, or None if it had to be stopped. Nothing that it started runs on."""
    _running.add(process.pid)
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(GRACE)
        return None
    finally:
        _kill(process.pid)


def _kill(group: int) -> None:
    _running.discard(group)
    with suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)


def _abandon(number: int, _: object) -> None:
    """The commands have process groups of their own, which Ctrl-C does not reach."""
    for group in list(_running):
        _kill(group)
    sys.exit(128 + number)


def run_stage(stage: Stage, deadline: float, scratch: Path, out: Path) -> list[Outcome]:
    """Writes NAME.log and, for commands that take --json, their joined results as NAME.json."""
    parts = [scratch / f"{stage.name}-{number}.json" for number in range(len(stage.steps))]

    def run(number: int) -> Outcome:
        step, seconds = stage.steps[number], deadline - time.monotonic()
        if not stage.at_once:  # so that one which hangs leaves time for those after it
            seconds *= min(1, 3 / (len(parts) - number))
        options = ["--json", str(parts[number])] if stage.writes_json else []
        outcome = run_step(step, options, seconds, scratch)
        print(f"{stage.name}, {step.name}: {outcome.status} {outcome.note}".rstrip(), flush=True)
        return outcome

    with ThreadPoolExecutor(len(parts) if stage.at_once else 1) as pool:
        outcomes = list(pool.map(run, range(len(parts))))
    sections = (
        f"==== {step.name}: {outcome.status} {outcome.note}\n"
        f"$ {subprocess.list2cmdline(step.command)}\n{outcome.output}\n"
        for step, outcome in zip(stage.steps, outcomes, strict=True)
    )
    (out / f"{stage.name}.log").write_text("".join(sections), "utf-8")
    if found := [json.loads(part.read_text("utf-8")) for part in parts if part.exists()]:
        joined = found[-1] | {"results": [row for part in found for row in part["results"]]}
        (out / f"{stage.name}.json").write_text(json.dumps(joined, indent=2) + "\n", "utf-8")
    return outcomes


def report(stages: list[Stage], title: str, seconds: float, scratch: Path, out: Path) -> bool:
    """Runs every stage, whatever came of those before. True if nothing failed or timed out."""
    end = time.monotonic() + seconds - GRACE
    out.mkdir(parents=True, exist_ok=True)
    for stage in stages:  # an earlier report's files must not pass for this one's
        (out / f"{stage.name}.log").unlink(missing_ok=True)
        (out / f"{stage.name}.json").unlink(missing_ok=True)
    (scratch / "site").mkdir()
    (scratch / "site" / "sitecustomize.py").write_text(WITHOUT_EDITABLE_INSTALL)

    lines = [f"# {title}", "", "| Stage | Step | Result | Seconds | Note |", "|---" * 5 + "|"]
    good = True
    for stage in stages:
        (out / "summary.md").write_text("\n".join([*lines, "", "Unfinished.\n"]), "utf-8")
        now = time.monotonic()
        outcomes = run_stage(stage, now + stage.share * (end - now), scratch, out)
        for step, done in zip(stage.steps, outcomes, strict=True):
            cells = stage.name, step.name, done.status, f"{done.seconds:.0f}", done.note
            lines.append(f"| {' | '.join(cells)} |")
            good = good and done.status in ("passed", "not run")
    (out / "summary.md").write_text("\n".join([*lines, ""]), "utf-8")
    return good


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the folder for the eight result files")
    parser.add_argument("--seconds", type=float, default=520, help="the time for everything")
    arguments = parser.parse_args()
    if not importlib.util.find_spec("torch"):
        parser.error(f"{sys.executable} has no torch; use a Python that does (make PYTHON=...)")
    import torch

    gpu = torch.cuda.is_available()
    title = "GPU report" if gpu else "No GPU was found: a rehearsal on the CPU kernels"
    title += f" (torch {torch.__version__})"
    print(title, flush=True)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _abandon)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        scratch = Path(folder)
        good = report(plan(scratch, gpu), title, arguments.seconds, scratch, arguments.out)
    print(f"{'Nothing' if good else 'Something'} failed. See {arguments.out / 'summary.md'}.")
    sys.exit(not good)


if __name__ == "__main__":
    main()
