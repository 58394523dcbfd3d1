"""`{file: [labels]}` JSON, as VG-200 has. A label is a class name or a class number."""

from pathlib import Path
from typing import Any

from fastmlr.data._images.listing import Label, Listing, split_labels


def read(path: Path, content: Any) -> Listing:
    if not isinstance(content, dict):
        raise ValueError(
            f"{path} must hold COCO's format or {{file: [labels]}}, got a {type(content).__name__}"
        )
    rows = []
    for file, value in content.items():
        labels: list[Label] = []
        for label in value if isinstance(value, list) else [] if value is None else [value]:
            if isinstance(label, str):
                labels += split_labels(label)
            elif type(label) in (int, float) and label % 1 == 0:
                labels.append(int(label))
            else:
                raise ValueError(
                    f"{path}: {file!r} must have a list of class names or numbers, "
                    f"got {str(label)[:80]}"
                )
        rows.append((file, labels))
    return Listing.of_positives(path, rows)
