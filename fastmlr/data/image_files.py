"""Opening image files."""

import os
import struct
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

_NAMED_IN_AN_ERROR = 10
_TURNS = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

Picture = str | os.PathLike[str] | Image.Image


def open_upright(picture: Picture) -> Image.Image:
    """As RGB and as a viewer shows it: turned by its EXIF tag, on white where transparent."""
    if not isinstance(picture, Image.Image):
        with Image.open(picture) as file:
            return open_upright(file)
    image = _turned(picture)
    if image.mode.startswith("I;16"):  # convert() would clip these to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


def _turned(image: Image.Image) -> Image.Image:
    """Pillow's `exif_transpose` writes all the tags anew, and fails on one of an odd type."""
    image.load()  # a TIFF turns itself as it loads
    try:
        turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, struct.error):  # a viewer shows it as it is stored
        turn = None
    upright = image.copy() if turn is None else image.transpose(turn)
    upright.info = {key: x for key, x in image.info.items() if key == "transparency"}
    return upright


def check_readable(paths: Sequence[Path]) -> None:
    """Names and counts the missing files, or else those that cannot be decoded."""
    if complaint := sort_out(paths)[1]:
        raise ValueError(complaint)


def sort_out(paths: Sequence[Path]) -> tuple[list[Path], str | None]:
    """The files that can be decoded, and a line that names the others. None may be missing."""
    if missing := [str(path) for path in paths if not path.is_file()]:
        raise FileNotFoundError(_report(missing, len(paths), "missing"))
    with ThreadPoolExecutor() as threads:
        faults = list(threads.map(_fault, paths))
    readable = [path for path, fault in zip(paths, faults, strict=True) if not fault]
    named = list(filter(None, faults))
    return readable, _report(named, len(paths), "unreadable") if named else None


def _fault(path: Path) -> str | None:
    try:
        with Image.open(path) as image:
            image.draft(None, (1, 1))  # a JPEG is still read to its end, at an eighth of the size
            image.load()
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        return f"{path} ({error})"
    return None


def _report(faults: list[str], total: int, state: str) -> str:
    more = len(faults) - _NAMED_IN_AN_ERROR
    names = ", ".join(faults[:_NAMED_IN_AN_ERROR]) + (f" and {more} more" if more > 0 else "")
    return f"{len(faults)} of {total} images {'is' if len(faults) == 1 else 'are'} {state}: {names}"
