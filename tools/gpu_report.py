"""Builds the checkout offline, then tests, checks, sanitizes, tunes and times its GPU kernels.

It uses the torch of the Python that runs it, and installs nothing there. Without a GPU it
rehearses the same stages on small shapes.
"""

import argparse
import hashlib
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
OPS = sorted(path.parent.name for path in ROOT.glob("fastmlr/ops/[!_]*/cases.py"))
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
FASTMLR = [sys.executable, "-m", "fastmlr"]
ROWS = [sys.executable, "bench/gpu_rows.py"]
BUILD = ROOT / "build" / "gpu-report"  # kept, so that a later run of other stages need not build
GRACE = 5  # seconds for an interrupted command to print what it has
LOG_BYTES = 2**20  # kept of each command's output
# An editable install's import hook would come before PYTHONPATH.
WITHOUT_EDITABLE_INSTALL = """import sys
sys.meta_path[:] = [hook for hook in sys.meta_path if "fastmlr" not in type(hook).__module__]
"""
_running: set[int] = set()  # process groups
_saving = threading.Lock()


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
    seconds: float  # the most that it may take
    steps: list[Step]
    at_once: bool = False
    writes_json: bool = False  # its commands take --json, and their results are joined


@dataclass
class Outcome:
    status: str  # passed, failed, timed out, not run or unfinished
    note: str = ""
    seconds: float = 0
    output: str = ""


def plan(scratch: Path, out: Path, gpu: bool) -> list[Stage]:
    device = "cuda" if gpu else "cpu"
    no_gpu = None if gpu else "no GPU"
    no_kernels = no_gpu or _missing_tool("nvcc")
    install = [
        sys.executable, "-m", "pip", "install", "--verbose", "--no-index", "--no-deps",
        "--no-build-isolation", "--no-cache-dir", f"--target={scratch / 'site'}",
        f"--config-settings=build-dir={scratch / 'objects'}", str(ROOT),
    ]  # fmt: skip
    if not gpu:
        install.append("--config-settings=cmake.define.FASTMLR_CUDA=OFF")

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

    def check(name: str, *arguments: str) -> Step:
        return Step(name, [*FASTMLR, "check", *arguments, "--device", device])

    def rows(stage: str, groups: list[list[str]]) -> list[Step]:
        """A process for each group of ops, so that a crash costs only the rest of its group."""
        return [
            Step(", ".join(ops) or stage, [*ROWS, stage, str(out), *ops])
            for ops in (groups if gpu else [[]])
        ]

    op_tests = "tests/ops", "tests/triton_kernels", "--backends=triton"
    if not gpu:
        op_tests = "tests/ops/test_accuracy.py", "-k", "test_check_cases"
    cuda_tests = "tests/cuda_kernels/test_branches.py", "--backends=cuda", "-k", "cuda"
    suites = [
        tests("Triton ops" if gpu else "CPU ops", 1 / 2, *op_tests),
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
    checks = [check(op, op) for op in OPS] if gpu else [check("every op", "--dtype", "float32")]
    # Ops that share kernels share a process, which compiles those once.
    families = [
        ["topk_prior"], ["nearest", "linear_topk"], ["propagate", "sasc"],
        ["linear_loss", "label_loss"], ["smacof_stress", "smacof", "dcca_penalty"],
    ]  # fmt: skip
    return [  # under nine minutes each, and an hour in all
        Stage("build", 500, [Step("install", install), Step("info", [*FASTMLR, "info"])]),
        Stage("tests", 520, suites, at_once=True),
        Stage("check", 240, checks, at_once=True, writes_json=True),
        Stage("sanitizer", 240, sanitizers, at_once=True),
        Stage("tune", 520, rows("tune", families)),
        Stage("bench", 300, rows("bench", families)),
        Stage("large", 300, rows("large", families)),
        Stage("compiled", 520, rows("compiled", families)),
        Stage("dcspe", 200, rows("dcspe", [[]])),
        Stage("scpnet", 200, rows("scpnet", [[]])),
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


def run_stage(stage: Stage, scratch: Path, out: Path, title: str) -> bool:
    """Saves each step's log, results and outcome as it ends. True if none failed or timed out."""
    deadline = time.monotonic() + stage.seconds - GRACE
    log, joined = out / f"{stage.name}.log", out / f"{stage.name}.json"
    for old in (log, joined, out / f"{stage.name}.jsonl"):  # they must not pass for this run's
        old.unlink(missing_ok=True)
    outcomes = [Outcome("unfinished") for _ in stage.steps]
    summarise(stage, outcomes, out, title)

    def run(number: int) -> None:
        step, seconds = stage.steps[number], deadline - time.monotonic()
        if not stage.at_once:  # so that one which hangs leaves time for those after it
            seconds *= min(1, 2 / (len(outcomes) - number))
        part = scratch / f"{stage.name}-{number}.json"
        part.unlink(missing_ok=True)
        done = run_step(step, ["--json", str(part)] if stage.writes_json else [], seconds, scratch)
        with _saving:
            print(f"{stage.name}, {step.name}: {done.status} {done.note}".rstrip(), flush=True)
            with log.open("a", encoding="utf-8") as file:
                file.write(f"==== {step.name}: {done.status} {done.note}\n")
                file.write(f"$ {subprocess.list2cmdline(step.command)}\n{done.output}\n")
            if part.exists():
                found = _read(part)
                _write(
                    joined, found | {"results": _read(joined).get("results", []) + found["results"]}
                )
            outcomes[number] = done
            summarise(stage, outcomes, out, title)

    with ThreadPoolExecutor(len(outcomes) if stage.at_once else 1) as pool:
        list(pool.map(run, range(len(outcomes))))
    return all(done.status in ("passed", "not run") for done in outcomes)


def summarise(stage: Stage, outcomes: list[Outcome], out: Path, title: str) -> None:
    """Rewrites summary.md, keeping the stages of earlier runs into the same folder."""
    stages = _read(out / "summary.json")
    stages[stage.name] = [
        [step.name, done.status, f"{done.seconds:.0f}", done.note]
        for step, done in zip(stage.steps, outcomes, strict=True)
    ]
    _write(out / "summary.json", stages)
    lines = [f"# {title}", "", "| Stage | Step | Result | Seconds | Note |", "|---" * 5 + "|"]
    lines += [f"| {' | '.join([name, *row])} |" for name, rows in stages.items() for row in rows]
    (out / "summary.md").write_text("\n".join([*lines, ""]), "utf-8")


def _read(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_text("utf-8"))) if path.exists() else {}


def _write(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", "utf-8")


def fingerprint(title: str) -> str:
    """Of all that a build depends on."""
    digest = hashlib.sha256(f"{title} {sys.executable}".encode())
    sources = [ROOT / "pyproject.toml", ROOT / "CMakeLists.txt"]
    sources += [
        path for name in ("fastmlr", "kernels", "csrc") for path in (ROOT / name).rglob("*")
    ]
    for path in sorted(sources):
        if path.is_file() and path.suffix not in (".pyc", ".so"):
            digest.update(str(path).encode() + path.read_bytes())
    return digest.hexdigest()


def report(stages: list[Stage], chosen: list[str], title: str, scratch: Path, out: Path) -> bool:
    """Runs the chosen stages, whatever came of those before. True if nothing failed or timed out.

    The first stage is the build. It is also run where the last one was of other sources.
    """
    build, site, stamp = stages[0], scratch / "site", scratch / "built"
    out.mkdir(parents=True, exist_ok=True)
    good, sources = True, fingerprint(title)
    if build.name in chosen or not stamp.exists() or stamp.read_text() != sources:
        stamp.unlink(missing_ok=True)
        shutil.rmtree(site, ignore_errors=True)
        site.mkdir(parents=True)
        (site / "sitecustomize.py").write_text(WITHOUT_EDITABLE_INSTALL)
        if good := run_stage(build, scratch, out, title):
            stamp.write_text(sources)
    for stage in stages[1:]:
        if stage.name in chosen:
            good = run_stage(stage, scratch, out, title) and good
    return good


def main() -> None:
    names = [stage.name for stage in plan(BUILD, BUILD, False)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the folder for the results")
    parser.add_argument("stages", nargs="*", help=f"by default all: {' '.join(names)}")
    parser.add_argument("--seconds", type=float, help="for each stage, in place of its own limit")
    arguments = parser.parse_args()
    if unknown := set(arguments.stages) - set(names):
        parser.error(f"no stage is called {', '.join(sorted(unknown))}; they are {' '.join(names)}")
    if not importlib.util.find_spec("torch"):
        parser.error(f"{sys.executable} has no torch; use a Python that does (make PYTHON=...)")
    import torch

    gpu, out = torch.cuda.is_available(), arguments.out.resolve()
    title = "GPU report" if gpu else "No GPU was found: a rehearsal on small shapes"
    title += f" (torch {torch.__version__})"
    print(title, flush=True)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _abandon)
    stages = plan(BUILD, out, gpu)
    for stage in stages:
        stage.seconds = arguments.seconds or stage.seconds
    good = report(stages, arguments.stages or names, title, BUILD, out)
    print(f"{'Nothing' if good else 'Something'} failed. See {arguments.out / 'summary.md'}.")
    sys.exit(not good)


if __name__ == "__main__":
    main()
