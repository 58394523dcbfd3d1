"""Keeping two writers of one folder apart. The system frees a lock whose holder is killed."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

import filelock


def turn_to_save(folder: Path) -> AbstractContextManager[None]:
    """Waits for other threads and processes."""
    return _held(folder / ".saving", timeout=-1)


@contextmanager
def sole_run(folder: Path) -> Iterator[None]:
    """Refuses at once if another run is inside this block for the same folder."""
    with ExitStack() as stack:
        try:
            stack.enter_context(_held(folder / ".training", timeout=0))
        except filelock.Timeout:
            raise FileExistsError(
                f"another run is training into {folder}; wait, or pass another --out"
            ) from None
        yield


@contextmanager
def _held(path: Path, timeout: float) -> Iterator[None]:
    with filelock.FileLock(path).acquire(timeout, poll_interval=0.005):
        try:
            yield
        finally:
            with suppress(OSError):  # whoever locks the removed file notices, and tries again
                path.unlink()
