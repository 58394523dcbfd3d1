"""Builds the checkout offline, then checks, times, tests, tunes and sanitizes its GPU kernels.

A run stops in time, leaves one archive in OUT, and the next run carries on from there. It exits
with 0 when all has passed, with 3 while work is left, and otherwise with 1.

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
import tarfile
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
# The ops with GPU kernels. Those that share kernels are tuned together.
FAMILIES = [
    ["linear_loss", "label_loss", "update_rows"], ["nearest", "linear_topk"], ["best_region"],
    ["propagate", "sasc", "topk_prior"], ["smacof_stress", "smacof", "dcca_penalty"],
]  # fmt: skip
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
FASTMLR = [sys.executable, "-m", "fastmlr"]
ROWS = [sys.executable, "bench/gpu_rows.py"]
BUILD = ROOT / "build" / "gpu-report"  # holds the build and the report between runs
NEEDED = (
    "torch", "triton", "scipy", "sklearn", "typer", "rich", "pynvml", "safetensors", "filelock",
    "pydantic", "matplotlib", "pip", "scikit_build_core", "pybind11", "pytest",
)  # fmt: skip
STATE, TUNED = "state.json", "tuned.json"
LEAST_SECONDS = 20  # a command that has less would only start
GRACE = 5  # seconds for an interrupted command to print what it has
LOG_BYTES = 2**18  # kept of each command's output
# An editable install's import hook would come before PYTHONPATH.
WITHOUT_EDITABLE_INSTALL = """import sys
sys.meta_path[:] = [hook for hook in sys.meta_path if "fastmlr" not in type(hook).__module__]
"""
_running: set[int] = set()  # process groups
_saving = threading.Lock()
_stopping = threading.Event()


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
    seconds: float  # the most that each step may take, over all runs
    steps: list[Step]
    at_once: bool = False


def plan(scratch: Path, gpu: bool) -> list[Stage]:
    """What matters most comes first. A stage's files in the report start with its name."""
    report = scratch / "report"
    device = "cuda" if gpu else "cpu"
    no_gpu = None if gpu else "no GPU"
    no_kernels = no_gpu or _missing_tool("nvcc")
    no_open_clip = None if importlib.util.find_spec("open_clip") else "open_clip is not installed"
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
        command = [*PYTEST, "-p", "passed_tests", *spread, *arguments, f"--device={device}"]
        passed = report / f"tests-{name.replace(' ', '-')}.passed"
        variables = {"OMP_NUM_THREADS": "1", "PASSED_TESTS": str(passed)}
        return Step(name, command, missing, variables=variables)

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

    def checks(stage: str, *dtypes: str) -> list[Step]:
        return [
            Step(f"{op} {dtype}", [
                *FASTMLR, "check", op, "--dtype", dtype, "--device", device,
                "--json", str(report / f"{stage}-{op}-{dtype}.json"),
            ])
            for op in (op for ops in FAMILIES for op in ops if gpu or op == "dcca_penalty")
            for dtype in dtypes
        ]  # fmt: skip

    def rows(stage: str, groups: list[list[str]]) -> list[Step]:
        """A process for each group of ops, so that a crash costs only the rest of its group."""
        return [
            Step(", ".join(ops) or stage, [*ROWS, stage, str(report), *ops])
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
        tests("step", 0, "tests/gpu/test_step.py", missing=no_gpu),
        tests("DCSPE", 0, "tests/dcspe/test_gpu.py", missing=no_gpu),
        tests("SCPNet", 0, "tests/scpnet/test_gpu.py", missing=no_gpu or no_open_clip),
    ]
    # Triton's compiler places its own barriers around shared memory.
    sanitizers = [
        sanitizer("memcheck", "test_each_triton_branch or test_each_cuda_branch", no_gpu),
        sanitizer("racecheck", "test_each_cuda_branch", no_kernels),
        sanitizer("synccheck", "test_each_cuda_branch", no_kernels),
    ]
    each_op = [[op] for ops in FAMILIES for op in ops]
    return [
        Stage("build", 1000, [Step("install", install), Step("info", [*FASTMLR, "info"])]),
        Stage("check", 400, checks("check", "float32"), at_once=True),
        Stage("step", 300, rows("step", [[]])),
        Stage("halves", 400, checks("halves", "bfloat16", "float16"), at_once=True),
        Stage("tune", 900, rows("tune", FAMILIES), at_once=True),
        Stage("bench", 600, rows("bench", each_op), at_once=True),
        Stage("tests", 1000, suites, at_once=True),
        Stage("sanitizer", 400, sanitizers, at_once=True),
        *(Stage(x, 600, rows(x, each_op), at_once=True) for x in ("large", "compiled")),
        *(Stage(x, 300, rows(x, [[]])) for x in ("dcspe", "scpnet")),
    ]


def _missing_tool(name: str) -> str | None:
    return None if shutil.which(name) else f"{name} is not on PATH"


def run_step(step: Step, seconds: float, scratch: Path) -> tuple[str, str, str]:
    """Its status, a note and its output."""
    if step.missing:
        return "not run", step.missing, ""
    paths = [scratch / "site", ROOT / "tools", *filter(None, [os.environ.get("PYTHONPATH")])]
    variables = {
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "PYTHONSAFEPATH": "1",  # or the working folder's unbuilt package would be imported
        "PYTHONUNBUFFERED": "1",
        "FASTMLR_TRUST_KERNELS": "1",  # a wrong kernel must show, and not give way to the reference
        "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "0",
    }
    with tempfile.TemporaryFile(dir=scratch) as log:
        process = subprocess.Popen(
            step.command, cwd=ROOT, env=os.environ | variables | step.variables,
            stdin=subprocess.DEVNULL, stdout=log, stderr=log, process_group=0,
        )  # fmt: skip
        code = _wait(process, seconds)
        log.seek(max(0, log.seek(0, os.SEEK_END) - LOG_BYTES))
        output = log.read().decode(errors="replace")
    if step.refusal and step.refusal in output:
        return "not run", step.refusal, output
    if code is None or _stopping.is_set():
        return "unfinished", "", output
    return ("failed", f"exit status {code}", output) if code else ("passed", "", output)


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


def _stop(*_: object) -> None:
    """The commands have process groups of their own, which Ctrl-C does not reach."""
    _stopping.set()
    for group in list(_running):
        _kill(group)


class Report:
    """A folder of results, with what became of each step. An archive of it is kept up to date."""

    def __init__(self, scratch: Path, out: Path, title: str, resume: Path | None = None) -> None:
        """Carries on from the latest report of these sources and this card, if there is one."""
        self.scratch, self.folder, self.title = scratch, scratch / "report", title
        self.sources = fingerprint(title)
        self.archive = out / f"gpu-report-{self.sources}.tar.gz"
        for folder in (self.folder, out):
            folder.mkdir(parents=True, exist_ok=True)
        for archive in filter(None, [resume, self.archive.exists() and self.archive]):
            with tempfile.TemporaryDirectory() as copy, tarfile.open(archive) as packed:
                packed.extractall(copy, filter="data")
                theirs = json.loads(Path(copy, STATE).read_text("utf-8"))
                if self._rank(theirs) > self._rank(self._saved_state()):
                    self._remove_files("*")
                    shutil.copytree(copy, self.folder, dirs_exist_ok=True)
                elif Path(copy, TUNED).exists() and not (self.folder / TUNED).exists():
                    shutil.copy(Path(copy, TUNED), self.folder)
        if self._saved_state().get("sources") != self.sources:
            self._remove_files("*")
        self.outcomes: dict[str, dict[str, Any]] = self._saved_state().get("outcomes", {})

    def _saved_state(self) -> dict[str, Any]:
        path = self.folder / STATE
        return dict(json.loads(path.read_text("utf-8"))) if path.exists() else {}

    def _rank(self, state: dict[str, Any]) -> tuple[bool, float]:
        return state.get("sources") == self.sources, state.get("saved at", 0)

    def _remove_files(self, pattern: str) -> None:
        """The tuning stays whatever else goes: it is dear, and holds for the card."""
        for path in self.folder.glob(pattern):
            if path.name != TUNED:
                path.unlink()

    def forget(self, stage: Stage) -> None:
        self.outcomes.pop(stage.name, None)
        self._remove_files(f"{stage.name}[.-]*")

    def outcome(self, stage: Stage, step: Step) -> dict[str, Any]:
        """Its status is passed, failed, timed out, not run or unfinished."""
        new = {"status": "unfinished", "seconds": 0, "note": ""}
        return dict(self.outcomes.get(stage.name, {}).get(step.name, new))

    def statuses(self, stages: list[Stage]) -> set[str]:
        return {self.outcome(stage, step)["status"] for stage in stages for step in stage.steps}

    def summary(self, stages: list[Stage]) -> str:
        lines = [
            f"# {self.title}",
            "",
            "| Stage | Step | Result | Seconds | Note |",
            "|---" * 5 + "|",
        ]
        for stage in stages:
            for step in stage.steps:
                status, seconds, note = self.outcome(stage, step).values()
                lines.append(f"| {stage.name} | {step.name} | {status} | {seconds:.0f} | {note} |")
        return "\n".join([*lines, ""])

    def save(self, stages: list[Stage]) -> None:
        """Each file is written aside first, so that a kill leaves the last one whole."""
        state = {"sources": self.sources, "saved at": time.time(), "outcomes": self.outcomes}
        (self.folder / "summary.md").write_text(self.summary(stages), "utf-8")
        (aside := self.scratch / STATE).write_text(json.dumps(state, indent=2), "utf-8")
        aside.replace(self.folder / STATE)
        with tarfile.open(aside := self.archive.with_suffix(".part"), "w:gz") as packed:
            for path in sorted(self.folder.glob("[!.]*")):
                packed.add(path, path.name)
        aside.replace(self.archive)


def fingerprint(title: str) -> str:
    """Of the card, torch, and all that a build depends on. A copy of the checkout has the same."""
    digest = hashlib.sha256(title.encode())
    sources = [ROOT / "pyproject.toml", ROOT / "CMakeLists.txt"]
    sources += [
        path for name in ("fastmlr", "kernels", "csrc") for path in (ROOT / name).rglob("*")
    ]
    for path in sorted(sources):
        if path.is_file() and path.suffix not in (".pyc", ".so"):
            digest.update(str(path.relative_to(ROOT)).encode() + path.read_bytes())
    return digest.hexdigest()[:10]


def run_stage(stage: Stage, stages: list[Stage], report: Report, deadline: float) -> None:
    """Runs the unfinished steps while there is time, and saves the report as each ends."""

    def run(step: Step) -> None:
        began, before = time.monotonic(), report.outcome(stage, step)
        left = deadline - GRACE - began
        if before["status"] != "unfinished" or left < LEAST_SECONDS or _stopping.is_set():
            return
        allowed = min(left, stage.seconds - before["seconds"])
        status, note, output = run_step(step, allowed, report.scratch)
        seconds = before["seconds"] + time.monotonic() - began
        status = "timed out" if status == "unfinished" and seconds >= stage.seconds else status
        with _saving:
            print(f"{stage.name}, {step.name}: {status} {note}".rstrip(), flush=True)
            with (report.folder / f"{stage.name}.log").open("a", encoding="utf-8") as file:
                file.write(f"==== {step.name}: {status} {note}\n")
                file.write(f"$ {subprocess.list2cmdline(step.command)}\n{output}\n")
            outcome = {"status": status, "seconds": seconds, "note": note}
            report.outcomes.setdefault(stage.name, {})[step.name] = outcome
            report.save(stages)

    with ThreadPoolExecutor(max(4, os.cpu_count() or 1) if stage.at_once else 1) as pool:
        list(pool.map(run, stage.steps))


def run_stages(stages: list[Stage], chosen: list[str], report: Report, deadline: float) -> int:
    """The exit status. The first stage is the build, which runs wherever there is none yet."""
    build, site, stamp = stages[0], report.scratch / "site", report.scratch / "built"
    wanted = [build, *(stage for stage in stages[1:] if stage.name in chosen)]
    identity = f"{report.sources} {sys.executable}"
    is_built = stamp.exists() and stamp.read_text() == identity
    if not (is_built and report.statuses([build]) == {"passed"}):
        report.forget(build)
        stamp.unlink(missing_ok=True)
        shutil.rmtree(site, ignore_errors=True)
        site.mkdir()
        (site / "sitecustomize.py").write_text(WITHOUT_EDITABLE_INSTALL)
        run_stage(build, stages, report, deadline)
    if report.statuses([build]) == {"passed"}:
        stamp.write_text(identity)
        for stage in wanted[1:]:
            run_stage(stage, stages, report, deadline)
    else:
        wanted = [build]
    report.save(stages)
    statuses = report.statuses(wanted)
    return 3 if "unfinished" in statuses else 1 if statuses & {"failed", "timed out"} else 0


def main() -> None:
    began, names = time.monotonic(), [stage.name for stage in plan(BUILD, False)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the folder for the archive")
    parser.add_argument("stages", nargs="*", help=f"by default all: {' '.join(names)}")
    parser.add_argument("--seconds", type=float, default=540, help="that this run may take (540)")
    parser.add_argument("--resume", type=Path, help="an earlier run's archive, on a new machine")
    parser.add_argument("--again", action="store_true", help="forget these stages' results first")
    arguments = parser.parse_args()
    if unknown := set(arguments.stages) - set(names):
        parser.error(f"no stage is called {', '.join(sorted(unknown))}; they are {' '.join(names)}")
    if lacking := [name for name in NEEDED if not importlib.util.find_spec(name)]:
        parser.error(
            f"{sys.executable} cannot import {', '.join(lacking)}; PYTHONPATH may add them"
        )
    import torch

    gpu = torch.cuda.is_available()
    title = torch.cuda.get_device_name() if gpu else "No GPU was found: a rehearsal on small shapes"
    title += f" (torch {torch.__version__})"
    print(title, flush=True)
    stages, chosen = plan(BUILD, gpu), arguments.stages or names
    try:
        report = Report(BUILD, arguments.out.resolve(), title, arguments.resume)
    except (OSError, ValueError, EOFError, tarfile.TarError) as error:
        parser.error(f"cannot start or resume the report: {error}")
    for stage in stages:
        if arguments.again and stage.name in chosen:
            report.forget(stage)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _stop)
    status = run_stages(stages, chosen, report, began + arguments.seconds)
    endings = {0: "Nothing failed.", 1: "Something failed.", 3: "Work is left: run this again."}
    print(f"{report.summary(stages)}\n{endings[status]} The report is in {report.archive}.")
    sys.exit(status)


if __name__ == "__main__":
    main()
