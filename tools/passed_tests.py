"""A pytest plugin of the GPU report: a run leaves out the tests that an earlier one passed."""

import os
from pathlib import Path
from typing import Any

PASSED = Path(os.environ["PASSED_TESTS"])


def pytest_collection_modifyitems(items: list[Any]) -> None:
    passed = set(PASSED.read_text("utf-8").splitlines() if PASSED.exists() else [])
    # One must stay, as pytest fails where there is none.
    items[:] = [item for item in items if item.nodeid not in passed] or items[:1]


def pytest_runtest_logreport(report: Any) -> None:
    if report.when == "call" and report.passed and "PYTEST_XDIST_WORKER" not in os.environ:
        with PASSED.open("a", encoding="utf-8") as file:
            print(report.nodeid, file=file)
