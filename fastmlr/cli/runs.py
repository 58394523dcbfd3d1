"""The folder of a `train` command: claimed before any work, and filled with one whole run."""

import functools
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, Protocol

from fastmlr import store
from fastmlr._trainers.curves import Panel, draw_curves
from fastmlr._trainers.results import History
from fastmlr.cli import saved
from fastmlr.store import locks
from fastmlr.terminal import say

_REPORTS = _METRICS, _CURVES = "metrics.json", "curves.png"


class Trained(Protocol):
    history_: History

    def save(self, path: Path) -> None: ...


def leads() -> bool:
    """Under torchrun, one process speaks and writes."""
    return int(os.environ.get("RANK", 0)) == 0


def claims_out(train: Callable[..., None]) -> Callable[..., None]:
    """Runs a command with its `out` to itself, as its `overwrite` and any `resume` allow."""

    @functools.wraps(train)
    def command(*arguments: Any, out: Path, **flags: Any) -> None:
        claim = _claimed(out, flags.get("overwrite", False), flags.get("resume"))
        with claim if leads() else nullcontext():
            train(*arguments, out=out, **flags)

    return command


def write(
    model: Trained, figures: dict[str, float], panels: list[Panel], out: Path, data_flag: str | None
) -> None:
    """The model, metrics.json and curves.png. `data_flag` would have given the user `figures`."""
    try:
        _write(model, figures, panels, out)
    except OSError as error:
        spare = None
        try:
            _write(model, figures, panels, spare := Path(tempfile.mkdtemp(prefix="fastmlr-")))
        except OSError:
            if spare:
                shutil.rmtree(spare, ignore_errors=True)
            raise error from None
        raise OSError(f"{error}; the run is saved in {spare} instead") from error
    finally:
        if figures:
            saved.print_metrics(figures)
    say(f"Saved in {out}." + (f" Pass {data_flag} to measure a model." if data_flag else ""))


def _write(model: Trained, figures: dict[str, float], panels: list[Panel], out: Path) -> None:
    with store.staging(out, reports=_REPORTS) as stage:
        model.save(stage)
        store.write_json(stage / _METRICS, figures)
        draw_curves(model.history_, panels, stage / _CURVES)
        if store.history_of(out, "checkpoint") != model.history_:  # another run's
            store.discard(out, "checkpoint")


@contextmanager
def _claimed(out: Path, overwrite: bool, resume: bool | None) -> Iterator[None]:
    made = [folder for folder in (out, *out.parents) if not os.path.exists(folder)]
    try:
        store.prove_writable(out)
        with locks.sole_run(out):
            _check_nothing_is_lost(out, overwrite, resume)
            yield
    except BaseException:
        with suppress(OSError):
            for folder in made:
                folder.rmdir()  # only if it is empty
        raise


def _check_nothing_is_lost(out: Path, overwrite: bool, resume: bool | None) -> None:
    """`resume` is None for a command that cannot."""
    model, checkpoint = out / "model.json", out / "checkpoint.json"
    continues = resume and checkpoint.exists()
    if model.exists() and not (continues or overwrite):
        raise FileExistsError(f"{out} already holds a model; pass --overwrite or another --out")
    if checkpoint.exists() and not (continues or overwrite):
        way_on = "another --out" if resume is None else "--resume"
        raise FileExistsError(f"{out} holds an unfinished run; pass {way_on} or --overwrite")
    if not continues and (foreign := store.foreign_files(out, _REPORTS)):
        raise FileExistsError(
            f"{out / foreign[0]} belongs to no saved model, and the run would replace it; move it, "
            "or pass another --out"
        )
    if (
        model.exists()
        and not overwrite
        and model.stat().st_mtime_ns >= checkpoint.stat().st_mtime_ns
        and store.history_of(out, "model") != store.history_of(out, "checkpoint")
    ):
        raise FileExistsError(
            f"{out} holds a model of another run, newer than the checkpoint; add --overwrite to "
            "replace it"
        )
