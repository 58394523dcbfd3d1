"""Saved models and checkpoints: NAME.json beside a safetensors file, never a pickle.

The JSON names its tensor file and is replaced last, so a crash leaves the old save or the new one.
"""

import json
import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

PathLike = str | os.PathLike[str]


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path to write, and then moves it over `path` in one step."""
    temporary = path.with_name(f".{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        temporary.touch()
        usual_mode = temporary.stat().st_mode
        yield temporary
        temporary.chmod(usual_mode)  # safetensors leaves a file that only its owner can read
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_json(path: Path, content: object) -> None:
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(content, indent=2, allow_nan=False) + "\n", "utf-8")


def save(
    folder: PathLike,
    kind: str,
    version: int,
    description: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
    name: str = "model",
) -> None:
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    weights = folder / f"{name}-{uuid.uuid4().hex[:8]}.safetensors"
    with replacing(weights) as temporary:
        # Copies, because safetensors refuses tensors that share memory.
        save_file(
            {key: x.detach().cpu().contiguous().clone() for key, x in tensors.items()}, temporary
        )
    header = {"kind": kind, "format_version": version, "tensors": weights.name}
    try:
        write_json(folder / f"{name}.json", header | dict(description))
    except Exception:
        weights.unlink()
        raise
    for outdated in set(folder.glob(f"{name}-{'[0-9a-f]' * 8}.safetensors")) - {weights}:
        outdated.unlink()


def describe(folder: PathLike, name: str = "model") -> dict[str, Any]:
    """A save's JSON. Its "kind" says which class loads it."""
    path = Path(folder) / f"{name}.json"
    if not path.is_file():
        raise FileNotFoundError(f"{folder} holds no saved {name}: {path.name} is missing")
    try:
        description = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    types = {"kind": str, "format_version": int, "tensors": str}
    if not isinstance(description, dict) or not all(
        isinstance(description.get(key), expected) for key, expected in types.items()
    ):
        raise ValueError(f"{path} is not a fastmlr {name}: it needs {', '.join(types)}")
    return description


def load(
    folder: PathLike, kind: str, newest_version: int, name: str = "model"
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    description = describe(folder, name)
    if description["kind"] != kind:
        raise ValueError(f"{folder} must hold a {kind} {name}, got a {description['kind']} one")
    if description["format_version"] > newest_version:
        raise ValueError(
            f"{folder} has format version {description['format_version']}, and this fastmlr reads "
            f"up to {newest_version}; upgrade fastmlr"
        )
    weights = Path(folder) / Path(description["tensors"]).name
    try:
        return description, load_file(weights)
    except SafetensorError as error:
        raise ValueError(f"{weights} is damaged: {error}") from error
