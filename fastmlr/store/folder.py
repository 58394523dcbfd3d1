"""Saved models and checkpoints: NAME.json beside a safetensors file, never a pickle.

The JSON names its tensor file, and the reports that describe it, with their checksums. A save is
written aside and takes effect when its JSON moves in, so a crash leaves the old one or the new.
"""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import tempfile
import uuid
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError

from fastmlr.store import locks

if TYPE_CHECKING:  # torch is imported only to save or load, so that the command starts quickly
    from torch import Tensor

PathLike = str | os.PathLike[str]

_TAG = "[0-9a-f]" * 8  # as a glob
_LOAD_ATTEMPTS = 20  # each but the last is lost only to a whole save by another process


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path to write, and then moves it over `path` in one step.

    A file that was there keeps its permissions, and a link still leads to the file.
    """
    path = path.resolve()
    temporary = path.with_name(f".{_new_tag()}-{path.name}")
    try:
        temporary.touch()
        mode = (path if path.exists() else temporary).stat().st_mode
        temporary.chmod(0o600)
        yield temporary
        _sync(temporary, os.O_RDWR)
        temporary.chmod(mode)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_json(path: Path, content: object) -> None:
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(content, indent=2, allow_nan=False) + "\n", "utf-8")


def prove_writable(folder: Path) -> None:
    """Makes the folder and writes into it, since permissions say nothing of mounts and quotas."""
    with _writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as probe:
            probe.write(bytes(4096))
            probe.flush()
            os.fsync(probe.fileno())


def save(
    folder: PathLike,
    kind: str,
    version: int,
    description: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
    name: str = "model",
    overwrite: bool = True,
) -> None:
    from safetensors.torch import save_file

    with staging(Path(folder), name) as stage:
        if not overwrite and saved_here(Path(folder), name):
            raise FileExistsError(f"it already holds a {name}, and overwrite is False")
        with replacing(stage / "weights") as temporary:
            # Copies, because safetensors refuses tensors that share memory.
            copies = {key: x.detach().cpu().contiguous().clone() for key, x in tensors.items()}
            save_file(copies, temporary)
        checksum = _checksum(stage / "weights")
        weights = (stage / "weights").rename(stage / _weights_name(name, checksum))
        header = {"kind": kind, "format_version": version, "tensors": weights.name}
        write_json(stage / f"{name}.json", header | {"sha256": checksum} | dict(description))


@contextmanager
def staging(folder: Path, name: str = "model", reports: Collection[str] = ()) -> Iterator[Path]:
    """Yields an empty folder for a save and any of its `reports`, and then moves them all in."""
    with _writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with locks.turn_to_save(folder):
            old_weights = saved_here(folder, name).get("tensors")
            for abandoned in folder.glob(f".saving-{_TAG}"):  # whoever left these is dead
                shutil.rmtree(abandoned, ignore_errors=True)
            stage = folder / f".saving-{_new_tag()}"
            stage.mkdir(mode=0o700)
            try:
                yield stage
                _move_in(stage, folder, name, reports)
                with suppress(OSError):  # some file systems cannot sync a folder
                    _sync(folder, os.O_RDONLY)  # the new names reach the disk before old weights go
            finally:
                shutil.rmtree(stage, ignore_errors=True)
                _remove_unused_weights(folder, name, old_weights)


def saved_here(folder: Path, name: str = "model") -> dict[str, Any]:
    """The JSON that a save would replace, or {}. Another program's file of that name is refused."""
    try:
        return describe(folder, name)
    except FileNotFoundError:
        return {}
    except ValueError as error:
        raise FileExistsError(f"{error}; move it, or save in another folder") from None


def foreign_files(folder: Path, reports: Collection[str]) -> list[str]:
    """Those of `reports` that are there, but that the folder's model was not saved with."""
    listed = _listed_reports(folder, "model", reports)
    return [report for report in reports if (folder / report).exists() and report not in listed]


def is_part_of_a_save(path: Path) -> bool:
    """Whether a file is the JSON, the weights or a report of a model or a checkpoint."""
    for name in ("model", "checkpoint"):
        if description := _readable(path.parent, name):
            reports = _listed_reports(path.parent, name, ())
            parts = (path.parent / x for x in (f"{name}.json", description["tensors"], *reports))
            if any(part.exists() and part.samefile(path) for part in parts):
                return True
    return False


def discard(folder: Path, name: str) -> None:
    """Removes a save. The caller holds the folder's turn."""
    if weights := _readable(folder, name).get("tensors"):
        (folder / f"{name}.json").unlink()
    _remove_unused_weights(folder, name, weights)


def describe(folder: PathLike, name: str = "model") -> dict[str, Any]:
    """A save's JSON. Its "kind" says which class loads it."""
    path = Path(folder) / f"{name}.json"
    if not path.is_file():
        raise FileNotFoundError(f"{folder} holds no saved {name}: {path.name} is missing")
    try:
        description = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    types = {"kind": str, "format_version": int, "tensors": str}
    if not isinstance(description, dict) or not all(
        isinstance(description.get(key), expected) for key, expected in types.items()
    ):
        raise ValueError(f"{path} is not a fastmlr {name}: it needs {', '.join(types)}")
    return description


def history_of(folder: Path, name: str) -> Any:
    """The epochs that a save records, which tell one run from another."""
    return _readable(folder, name).get("history")


def load(
    folder: PathLike, kind: str, newest_version: int, name: str = "model"
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Takes no lock, so that it works in a read-only folder and never waits."""
    for _ in range(_LOAD_ATTEMPTS - 1):
        try:
            return _load(Path(folder), kind, newest_version, name)
        except (FileNotFoundError, RuntimeError):  # torch's, when it maps a file that has just gone
            continue
    return _load(Path(folder), kind, newest_version, name)


def _load(
    folder: Path, kind: str, newest_version: int, name: str
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    from safetensors.torch import load_file

    description = describe(folder, name)
    if description["kind"] != kind:
        raise ValueError(f"{folder} must hold a {kind} {name}, got a {description['kind']:.60} one")
    if description["format_version"] > newest_version:
        raise ValueError(
            f"{folder} has format version {description['format_version']}, and this fastmlr reads "
            f"up to {newest_version}; upgrade fastmlr"
        )
    weights = folder / Path(description["tensors"]).name
    if "sha256" in description and _checksum(weights) != description["sha256"]:
        raise ValueError(f"{weights} is damaged: its checksum is not the one in {name}.json")
    try:
        return description, load_file(weights)
    except SafetensorError as error:
        raise ValueError(f"{weights} is damaged: {error}") from error


def _move_in(stage: Path, folder: Path, name: str, reports: Collection[str]) -> None:
    """The old reports leave before the JSON changes and the new ones come after, so that a model
    never stands beside another's.
    """
    index, new, old = f"{name}.json", describe(stage, name), _readable(folder, name)
    written = {x: _checksum(stage / x) for x in reports if (stage / x).exists()}
    listed = _listed_reports(folder, name, reports)
    outdated = [x for x in listed if (folder / x).is_file() and listed[x] == _checksum(folder / x)]
    if not reports and old.get("sha256") == new["sha256"]:  # the same model, saved again
        recorded, outdated = listed, []
    else:
        recorded = written
    if recorded:
        write_json(stage / index, new | {"reports": recorded})
    for report in written:
        if report not in outdated and (in_the_way := folder / report).exists():
            kept = in_the_way.rename(in_the_way.with_stem(f"{in_the_way.stem}-{_new_tag()}"))
            warnings.warn(f"{in_the_way} was not a saved model's, and is now {kept}", stacklevel=2)
    if old:  # a private model stays private, and so do the reports on it
        for staged in stage.iterdir():
            same = Path(old["tensors"]).name if staged.name == new["tensors"] else staged.name
            shutil.copymode(folder / (same if (folder / same).is_file() else index), staged)
    (retired := stage / "old").mkdir()
    try:
        (stage / new["tensors"]).replace(folder / new["tensors"])
        for report in outdated:
            (folder / report).replace(retired / report)
        (stage / index).replace(folder / index)
    finally:
        failed = (stage / index).exists()
        for path in list(retired.iterdir()) if failed else [stage / x for x in written]:
            path.replace(folder / path.name)


def _listed_reports(folder: Path, name: str, reports: Collection[str]) -> dict[str, Any]:
    """The checksum of each report that the present save was made with."""
    description = _readable(folder, name)
    if description and "sha256" not in description:  # format 1 did not list its reports
        return {x: _checksum(folder / x) for x in reports if (folder / x).is_file()}
    listed = description.get("reports")
    return {Path(x).name: listed[x] for x in listed} if isinstance(listed, dict) else {}


def _remove_unused_weights(folder: Path, name: str, old: str | None) -> None:
    """`old`, and what a killed save left. Only ours are named after their own checksum."""
    current = _readable(folder, name).get("tensors")
    for path in folder.glob(f"{name}-{_TAG}.safetensors"):
        if path.name != current and (
            path.name == old or path.name == _weights_name(name, _checksum(path))
        ):
            path.unlink(missing_ok=True)


def _readable(folder: Path, name: str) -> dict[str, Any]:
    try:
        return describe(folder, name)
    except (FileNotFoundError, ValueError):
        return {}


@contextmanager
def _writing_to(folder: Path) -> Iterator[None]:
    """Names the folder, and not a temporary file, in a failure."""
    try:
        yield
    except SafetensorError as error:
        raise OSError(f"cannot write to {folder}: {error}") from error
    except OSError as error:
        cause = error.__cause__ or error  # stagings nest
        reason = getattr(cause, "strerror", None) or cause
        raise type(error)(f"cannot write to {folder}: {reason}") from cause


def _sync(path: Path, access: int) -> None:
    descriptor = os.open(path, access)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _weights_name(name: str, checksum: str) -> str:
    return f"{name}-{checksum[:8]}.safetensors"


def _new_tag() -> str:
    return uuid.uuid4().hex[:8]
