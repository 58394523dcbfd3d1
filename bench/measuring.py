"""What the benchmarks share: the results folder, the public data, and peak memory."""

import ctypes
import json
import os
import re
from pathlib import Path

import torch

from fastmlr.testing import _hardware as hardware

RESULTS = Path(__file__).parent / "results"
DATA = Path(os.environ.get("FASTMLR_DATA", Path(__file__).parents[2] / "shared" / "data"))
CPU = torch.device("cpu")


def save(table, rows):
    """Rows hold numbers and plain names. Only report.py formats them."""
    path = RESULTS / f"{table}.json"
    path.parent.mkdir(exist_ok=True)
    lines = ",\n".join(json.dumps(row, ensure_ascii=False) for row in rows)  # one for each row
    machine = json.dumps(hardware.describe(CPU), ensure_ascii=False)
    path.write_text(f'{{"hardware": {machine},\n"rows": [\n{lines}\n]}}\n', "utf-8")


def load(table):
    return json.loads((RESULTS / f"{table}.json").read_text("utf-8"))


def on_this_processor(table):
    """The name of a table that is kept once for each kind of processor."""
    machine = hardware.describe(CPU)
    words = re.findall(r"[a-z0-9]+", re.sub(r"\(\w+\)|@ \S+", "", machine["processor"].lower()))
    return f"{table}/{'-'.join(words)}-{machine['instruction set']}"


def extra_megabytes(work):
    """How far the resident size rises while `work` runs, results included. Needs Linux."""

    def megabytes(field):
        status = Path("/proc/self/status").read_text()
        return int(re.search(rf"{field}:\s+(\d+)", status)[1]) * 1024 / 1e6

    ctypes.CDLL(None).malloc_trim(0)  # or freed memory would be reused unseen
    Path("/proc/self/clear_refs").write_text("5")  # restarts the high-water mark
    before = megabytes("VmRSS")
    work()
    return megabytes("VmHWM") - before


def ratio(value):
    return None if value is None else f"{value:.1f}×"


def milliseconds(seconds):
    return f"{1000 * seconds:.3g}" if seconds < 1 else f"{1000 * seconds:.0f}"
