"""COCO's `instances_*.json`."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from fastmlr.data._images.listing import POSITIVE, Listing, blank_states, name_key
from fastmlr.data._text.files import plain_name
from fastmlr.data._text.messages import warn_left_out


def read(path: Path, content: dict[str, Any], classes: list[str] | None) -> Listing:
    try:
        categories = sorted(content["categories"], key=lambda category: int(category["id"]))
        names = [str(x["name"] if x["name"] is not None else "") for x in categories]
        files = [str(image["file_name"]) for image in content["images"]]
        rows = {str(image["id"]): row for row, image in enumerate(content["images"])}
        columns = {str(category["id"]): column for column, category in enumerate(categories)}
        pairs = [(str(x["image_id"]), str(x["category_id"])) for x in content["annotations"]]
    except KeyError as error:
        raise ValueError(f"{path} lacks COCO's field {error}") from error
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path} is not in COCO's format: {error}") from error
    if not all(map(str.strip, names)):
        raise ValueError(f"{path} has a category with no name")
    if len(rows) < len(files) or len(columns) < len(names):
        raise ValueError(f"{path} gives two images or two categories the same id")
    states = blank_states(len(files), len(names))
    for image, category in pairs:
        if image not in rows or category not in columns:
            absent = f"category {category}" if image in rows else f"image {image}"
            raise ValueError(f"{path} has an annotation for {absent}, which it does not list")
        states[rows[image], columns[category]] = POSITIVE
    kept = _without_parents(path, categories, states, classes)
    # annotations/instances_val2014.json goes with val2014/ or images/val2014/.
    split, above = plain_name(path).stem.rpartition("_")[2], path.absolute().parent.parent
    folders = [path.parent / split, above / split, above / "images" / split, above / "images"]
    return Listing(files, [names[x] for x in kept], states[:, kept], True, folders)


def _without_parents(
    path: Path, categories: list[dict[str, Any]], states: np.ndarray, classes: list[str] | None
) -> list[int]:
    """The categories that are classes. Roboflow adds their parent, which has no annotation."""
    names = [name_key(str(category["name"])) for category in categories]
    above = [name_key(str(category.get("supercategory"))) for category in categories]
    used, left = np.count_nonzero(states, axis=0), Counter(names)
    twin = {name: count > 1 for name, count in left.items()}
    parents = set(above) - {"none", *map(name_key, classes or ())}
    kept, dropped = [], []
    for column, name in enumerate(names):
        if not used[column] and left[name] > 1:
            left[name] -= 1
        elif not used[column] and above[column] == "none" and name in parents and not twin[name]:
            dropped.append(str(categories[column]["name"]))
        else:
            kept.append(column)
    warn_left_out(path, "parents of categories", dropped)
    return kept
