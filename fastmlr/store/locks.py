"""Keeping two writers of one folder apart. The system frees a lock whose holder is killed."""

import errno
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

if os.name == "posix":
    import fcntl


@contextmanager
def turn(folder: Path) -> Iterator[int | None]:
    """Waits for other threads and processes. Yields the folder's descriptor, or None where the
    file system has no locks.
    """
    with ExitStack() as stack:
        descriptor = None
        if os.name == "posix":
            try:
                descriptor = os.open(folder, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            except OSError:
                descriptor = None
        yield descriptor


@contextmanager
def sole_run(folder: Path) -> Iterator[None]:
    """Refuses at once if another process is inside this block for the same folder."""
    path = folder / ".training"
    with ExitStack() as stack:
        with turn(folder):  # so that nobody opens the file just as its holder removes it
            file = stack.enter_context(path.open("a"))
            try:
                if os.name == "posix":  # unlike flock, this does not live on in forked workers
                    fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    raise FileExistsError(
                        f"another run is training into {folder}; wait, or pass another --out"
                    ) from None
        try:
            yield
        finally:
            with turn(folder):
                file.close()
                path.unlink(missing_ok=True)
