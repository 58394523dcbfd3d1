"""Two gloo processes give the result of one. They are started once, for all the checks."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

WORKER = str(Path(__file__).with_name("one_of_two.py"))
LOOPBACK = "lo" if sys.platform == "linux" else "lo0"


def test_two_processes_give_the_result_of_one(tmp_path):
    launcher = "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"
    address = "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    command = sys.executable, *launcher, *address, WORKER, tmp_path
    subprocess.run(command, check=True, env=os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK})
    reports = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    if failures := [text for report in reports for text in report.values() if text]:
        pytest.fail("\n".join(failures), pytrace=False)
    assert list(reports[0]) == list(reports[1]) == runpy.run_path(WORKER)["CHECKS"] != []
