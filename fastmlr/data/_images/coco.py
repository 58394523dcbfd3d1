"""COCO's `instances_*.json`."""

from pathlib import Path
from typing import Any

from fastmlr.data._images.listing import POSITIVE, Listing, blank_states


def read(path: Path, content: dict[str, Any]) -> Listing:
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
    # annotations/instances_val2014.json goes with val2014/ or images/val2014/.
    split, above = path.stem.rpartition("_")[2], path.absolute().parent.parent
    folders = [path.parent / split, above / split, above / "images" / split, above / "images"]
    return Listing(files, list(names), states, declares_classes=True, folders=folders)
