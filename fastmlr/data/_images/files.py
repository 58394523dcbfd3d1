"""Finding and opening image files."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

_PHOTOS = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif")
# A file of labels may name these too. Its row is kept, and reported if Pillow cannot open it.
SUFFIXES = (*_PHOTOS, ".heic", ".heif", ".jxl", ".jp2", ".ppm", ".pgm", ".dng", ".cr2", ".nef")
_NAMED_IN_AN_ERROR = 10

Picture = str | os.PathLike[str] | Image.Image


def is_image_name(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def images_under(folder: Path) -> list[Path]:
    """Sorted, at any depth, without hidden files and folders."""
    return sorted(
        path
        for path in folder.rglob("*")
        if path.name.lower().endswith(_PHOTOS)
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
        and path.is_file()
    )


def open_upright(picture: Picture) -> Image.Image:
    """As RGB and as a viewer shows it: turned by its EXIF tag, on white where transparent."""
    if not isinstance(picture, Image.Image):
        with Image.open(picture) as file:
            return open_upright(file)
    image = ImageOps.exif_transpose(picture)
    if image.mode.startswith("I;16"):  # convert() would clip these to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


def check_readable(paths: Sequence[Path]) -> None:
    """Names and counts the missing files, or else those that cannot be decoded."""
    if missing := [str(path) for path in paths if not path.is_file()]:
        raise FileNotFoundError(_report(missing, len(paths), "missing"))
    with ThreadPoolExecutor() as threads:
        if faults := list(filter(None, threads.map(_fault, paths))):
            raise ValueError(_report(faults, len(paths), "unreadable"))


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
