"""List files: on each line an image and then its class numbers, as in `a.jpg,0 5`."""

import re
from pathlib import Path

from fastmlr.data._images.files import SUFFIXES
from fastmlr.data._images.listing import Label, Listing, split_clearly
from fastmlr.data._text.files import read_lines
from fastmlr.data._text.messages import warn_left_out

_NAME = rf".+?(?:{'|'.join(map(re.escape, SUFFIXES))})"
_LINE = re.compile(rf'"?({_NAME})"?(?:\s*[,;|:]|\s|$)(.*)', re.IGNORECASE)
_LABELS_FIRST = re.compile(r"[\d ]*[,;\t]")
_OTHER_NAME = re.compile(r"([^,\s]+),([\d\s]*)")  # a file with another suffix, or none


def read(path: Path, classes: list[str] | None) -> Listing:
    rows: list[tuple[str, list[Label]]] = []
    titles = []
    for number, text in read_lines(path):
        line = text.strip(",;|\t")
        if not line or line.startswith("#"):
            continue
        if match := _LINE.fullmatch(line) or _OTHER_NAME.fullmatch(line):
            if _LABELS_FIRST.match(line) and not match[2]:
                raise ValueError(
                    f"{path}, line {number}: the image must come before its labels, "
                    f"got {line[:80]!r}"
                )
            labels = split_clearly(match[2].replace('"', ""), classes, f"{path}, line {number}")
            rows.append((match[1], labels))
        elif rows:
            raise ValueError(f"{path}, line {number}: expected IMAGE,0 5, got {line[:80]!r}")
        else:
            titles.append(line)
    warn_left_out(path, "lines above the first image", titles if rows else [])
    return Listing.of_positives(path, rows)
