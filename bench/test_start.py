"""How long a command takes from start to exit, beside importing torch."""

import statistics
import subprocess
import sys
import time

import fastmlr

ROUNDS = 5


def test_start(record, tmp_path):
    texts, labels = ["Oil prices rise", "A poor wheat crop"] * 10, [{"oil"}, {"grain"}] * 10
    fastmlr.DCSPE(random_state=0).fit(texts, labels).save(tmp_path / "model")
    (tmp_path / "new.txt").write_text("Wheat and oil\n")
    commands = {
        "import torch": ["-c", "import torch"],
        "fastmlr --help": ["-m", "fastmlr", "--help"],
        "fastmlr predict": ["-m", "fastmlr", "predict", "model", "new.txt"],
    }
    times = {name: [] for name in commands}
    for _ in range(1 + ROUNDS):  # the first fills the caches
        for name, arguments in commands.items():
            start = time.perf_counter()
            subprocess.run(
                [sys.executable, *arguments], cwd=tmp_path, check=True, capture_output=True
            )
            times[name].append(time.perf_counter() - start)
    record("start", [{"command": x, "seconds": statistics.median(times[x][1:])} for x in times])
