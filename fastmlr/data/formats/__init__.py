"""A file for each format, which reads it into a `Frame`.

Each has `KINDS`, the kinds of data that it can hold; `recognises(source, reading)`; and
`read(source, reading)`. The first in `FORMATS` that suits the kind and knows the file reads it.
"""

import importlib
import re

from fastmlr.data.files import Source, opened
from fastmlr.data.frame import Frame
from fastmlr.data.image_paths import SUFFIXES
from fastmlr.data.reading import Reading

# Those that are known by their suffix come first, since the rest look into the file as text.
FORMATS = (
    "photos",
    "parquet",
    "excel",
    "arrays",
    "cvat",
    "yolo",
    "voc",
    "coco",
    "label_studio",
    "prodigy",
    "json_records",
    "arff",
    "libsvm",
    "text_lines",
    "image_list",
    "delimited",
)
_UNREAD = {".xls", ".ods", ".npy", ".pkl", ".h5", ".rar", ".7z", ".tar", ".tgz"}
_ONLY_FOR = {".arff": "table", ".mat": "table", ".xml": "images", "/": "images"}
# What CVAT, Hugging Face and Roboflow call the file of labels in a folder of images.
_USUAL_FILES = (
    "annotations.xml",
    "metadata.jsonl",
    "metadata.csv",
    "_classes.csv",
    "_annotations.coco.json",
)
_IMAGE_NAME = re.compile(rf"(?:{'|'.join(map(re.escape, SUFFIXES))})\b", re.IGNORECASE)


def read(reading: Reading) -> Frame:
    path = reading.path
    if path.is_dir() and reading.labelled and not (path / "Annotations").is_dir():
        reading.path = path = next((path / x for x in _USUAL_FILES if (path / x).is_file()), path)
    with opened(path) as source:
        if (
            source.suffix in _UNREAD
            or _ONLY_FOR.get(source.suffix, reading.kinds[0]) not in reading.kinds
        ):
            what = "folders" if source.suffix == "/" else f"{source.suffix} files"
            kinds = "" if source.suffix in _UNREAD else f" as {' or '.join(reading.kinds)}"
            raise ValueError(f"{path}: {what} are not read{kinds}; save it as CSV or JSONL")
        for name in FORMATS:
            module = importlib.import_module(f"{__name__}.{name}")
            if name == "json_records":
                _settle_images(source, reading)
            if {*module.KINDS} & {*reading.kinds} and module.recognises(source, reading):
                reading.kinds = tuple(kind for kind in reading.kinds if kind in module.KINDS)
                frame: Frame = module.read(source, reading)
                return frame
    raise AssertionError("the last format recognises every file")


def _settle_images(source: Source, reading: Reading) -> None:
    """Where any kind will do, lines that mostly name images are about those, if no text is."""
    if "images" in reading.kinds and reading.kinds[1:]:
        naming = sum(bool(_IMAGE_NAME.search(line)) for line in source.head)
        has_text = re.search(r"\btext\b|__label__", "".join(source.head[:1]), re.IGNORECASE)
        if 2 * naming >= len(source.head) > 0 and not has_text:
            reading.kinds = ("images",)
