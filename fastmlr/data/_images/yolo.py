"""YOLO's folders: `images`, and `labels` with a file for each that has a class and a box a line."""

from pathlib import Path

from fastmlr.data._images.classes import read_classes
from fastmlr.data._images.files import images_under
from fastmlr.data._images.listing import POSITIVE, Listing, blank_states
from fastmlr.data._text.files import opened, read_lines
from fastmlr.data._text.messages import quoted, warn_left_out


def is_folder(folder: Path) -> bool:
    return all(part.is_dir() for part in _parts(folder))


def read(folder: Path) -> Listing:
    """An image with no file of labels has no object, as YOLO has it."""
    images, labels = _parts(folder)
    files = [image.relative_to(images) for image in images_under(images)]
    unpaired = {x for x in labels.rglob("*.txt") if x.name != "classes.txt" and x.name[0] != "."}
    rows = []
    for file in files:
        unpaired.discard(boxes := labels / file.with_suffix(".txt"))
        rows.append((file.as_posix(), _class_numbers(boxes) if boxes.is_file() else []))
    warn_left_out(labels, "files with no image", sorted(x.name for x in unpaired))
    names = _names(images, labels)
    count = max((x + 1 for _, numbers in rows for x in numbers), default=0)
    if names and count > len(names):
        raise ValueError(f"{labels} has the class {count - 1}, but only {len(names)} are named")
    states = blank_states(len(rows), len(names) or count)
    for row, (_, numbers) in enumerate(rows):
        states[row, numbers] = POSITIVE
    classes = [*names] if names else [*range(count)]
    return Listing([file for file, _ in rows], [*classes], states, bool(names), [images])


def _parts(folder: Path) -> tuple[Path, Path]:
    """Of `train`, which holds both, or of `images/train`, which has `labels/train`."""
    if (whole := folder.absolute()).parent.name == "images":
        return folder, whole.parents[1] / "labels" / whole.name
    return folder / "images", folder / "labels"


def _class_numbers(path: Path) -> list[int]:
    numbers = []
    for line, text in read_lines(path):
        if not (number := text.split()[0]).isdecimal() or len(number) > 5:
            raise ValueError(
                f"{path}, line {line}: a line must start with a class number, got {quoted(text)}"
            )
        numbers.append(int(number))
    return numbers


def _names(images: Path, labels: Path) -> list[str]:
    import yaml

    for folder in (labels, *images.absolute().parents[:2]):
        if (folder / "classes.txt").is_file():
            return read_classes(folder / "classes.txt")
        if (path := folder / "data.yaml").is_file():
            try:
                with opened(path) as file:  # as text alone, so that a class `no` stays a word
                    names = yaml.load(file, yaml.BaseLoader)["names"]
                if isinstance(names, dict):
                    names = [names[str(number)] for number in range(len(names))]
                if not isinstance(names, list):
                    raise TypeError(f"got {names!r:.60}")
                return read_classes(names)
            except (yaml.YAMLError, KeyError, TypeError, RecursionError) as error:
                cause = " ".join(str(error).split())
                raise ValueError(f"{path} must list the classes as 'names': {cause}") from error
    return []
