"""Before `auto` runs an op's GPU kernels, they are compared with float64 on that card.

The comparison runs in a process of its own. So it cannot disturb the caller's random state, graph
capture or compilation, none of the caller's modes reach it, and a kernel that crashes or hangs
takes only that process with it. Its verdict is kept on disk, under a digest of all it depends on.
"""

import hashlib
import importlib
import importlib.util
import json
import logging
import os
import subprocess
import sys
import threading
import warnings
from contextlib import suppress
from pathlib import Path

import torch

from fastmlr._core import compat

_PACKAGE = Path(__file__).parents[2]
_COMMAND = "import sys; from fastmlr.ops._runtime.first_use import main; main(*sys.argv[1:])"
_MOST_SECONDS = 480  # under the ten minutes that other processes of a job wait for this one
_verdicts: dict[tuple[str, torch.device, torch.dtype], bool] = {}
_lock = threading.Lock()


@compat.constant_when_compiled
def passes(op: str, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the kernels may be used. Where not, the first call in a process says why."""
    question = op, device, dtype
    if question not in _verdicts:
        with _lock:
            if question not in _verdicts:
                is_waived = os.environ.get("FASTMLR_TRUST_KERNELS") == "1"
                fault = "" if is_waived else _fault(op, device, str(dtype).removeprefix("torch."))
                _verdicts[question] = not fault
                if fault:
                    warnings.warn(
                        f"Using the slow reference for {op} in {dtype} on {device}, as its kernels "
                        f"{fault}. `fastmlr check {op} --device {device}` shows more.",
                        stacklevel=2,
                    )
    return _verdicts[question]


def _fault(op: str, device: torch.device, dtype: str) -> str:
    """Empty if there is none. A comparison that did not end is not kept: memory may come free."""
    digest = _digest(op, device, dtype)
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    path = Path(cache, "fastmlr", "checked", f"{op}-{digest}.json")
    with suppress(OSError, ValueError, KeyError, TypeError):  # absent, or written only in part
        return str(json.loads(path.read_text("utf-8"))["fault"])

    logging.getLogger("fastmlr").info("Checking the %s kernels of %s on %s", dtype, op, device)
    variables = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "FASTMLR_TRUST_KERNELS": "1",  # or it would start another
        "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "0",  # TF32 is not meant to be within the limit
    }
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-c", _COMMAND, op, str(device), dtype], env=variables,
            stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=_MOST_SECONDS,
        )  # fmt: skip
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"could not be checked ({error})"
    # Another digest in the answer means that the other process had another card or build.
    _, answered, answer = done.stdout.partition(digest)
    if done.returncode or not answered:
        lines = done.stderr.strip().splitlines() or [f"no answer; exit status {done.returncode}"]
        return f"could not be checked ({next((x for x in lines[::-1] if 'Error' in x), lines[-1])})"
    fault = answer.splitlines()[0].strip()
    with suppress(OSError):  # the next process then checks again
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"fault": fault}), "utf-8")
    return fault


def _digest(op: str, device: torch.device, dtype: str) -> str:
    """Of the card, its driver, the libraries, Triton's settings, and our code and tuning."""
    facts = [op, dtype, torch.__version__, torch.version.git_version, torch.version.cuda]
    facts += [str(x) for x in sorted(os.environ.items()) if x[0].startswith("TRITON_")]
    if (triton := importlib.util.find_spec("triton")) and triton.origin:
        facts += [Path(triton.origin).read_text("utf-8"), str(os.path.getmtime(triton.origin))]
    if device.type == "cuda":
        import pynvml as nvml

        card = torch.cuda.get_device_properties(device)
        facts += [card.name, str(card.uuid), str(card.multi_processor_count)]
        with suppress(nvml.NVMLError):  # some containers hide it
            nvml.nvmlInit()
            facts.append(nvml.nvmlSystemGetDriverVersion())
    digest = hashlib.sha256(repr(facts).encode())
    for path in _sources():
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()[:32]


def _sources() -> list[Path]:
    folders = [_PACKAGE / name for name in ("ops", "_graph", "_core")]
    folders += map(Path, importlib.import_module("fastmlr.kernels").__path__)
    paths = {path for x in folders for path in x.rglob("*") if path.suffix in (".py", ".json")}
    built = importlib.util.find_spec("fastmlr._cuda")
    return sorted(paths) + ([Path(built.origin)] if built and built.origin else [])


def mismatch(op: str, device: torch.device, dtype: torch.dtype, backend: str | None = None) -> str:
    """The first fault on each route, each launch branch and a case that fills the card."""
    from fastmlr.ops._runtime.routing import forcing

    kind = importlib.import_module(f"fastmlr.ops.{op}.cases").PROBLEM
    backend = backend or kind.gpu_backend
    trials = [(kind.small, route) for route in (None, *kind.routes.get(backend, ()))]
    trials += [(branch.case, branch.route) for branch in kind.branches]
    trials += [(kind.busy or kind.usual, None)] if device.type == "cuda" else []
    for case, route in trials:
        with forcing(route):
            problem = kind(case, device, dtype)
            for name, error in problem.errors(problem.ours(backend)).items():
                if not error <= problem.tolerance():
                    return f"are wrong here: on the case {case}, {name} is {error:.1e} off float64"
    return ""


def main(op: str, device_name: str, dtype: str) -> None:
    """What the other process runs."""
    device = torch.device(device_name)
    with torch.cuda.device(device.index if device.type == "cuda" else -1):
        print(_digest(op, device, dtype), mismatch(op, device, getattr(torch, dtype)))
