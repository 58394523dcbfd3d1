"""Triton is either interpreted or compiled for a whole process, so these tests come in two sets.

With `--backends=triton`, the kernels run: on `--device=cuda`, or else in the interpreter. Without
it, they are compiled ahead of time, and the first set runs in a subprocess.
"""

import pytest

from fastmlr.ops._runtime import routing

_WITHOUT_RUNNING = ("test_compilation.py", "test_interpreter.py")


def pytest_ignore_collect(collection_path, config):
    name = collection_path.name
    if not name.startswith("test_"):
        return None
    running = "triton" in config.getoption("backends")
    wanted = routing.INSTALLED["triton"] and running != (name in _WITHOUT_RUNNING)
    if name == "test_planted_faults.py":
        wanted = wanted and routing.interpreting()
    return None if wanted else True


def pytest_collection_finish(session):
    if routing.interpreting():
        from triton_kernels import sanitizer

        patches = pytest.MonkeyPatch()
        session.config.add_cleanup(patches.undo)
        sanitizer.install(patches)
