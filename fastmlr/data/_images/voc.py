"""Pascal VOC: folders of XML annotations, and the splits in `ImageSets/Main`."""

from pathlib import Path

import numpy as np

from fastmlr.data._images.listing import NEGATIVE, POSITIVE, UNKNOWN, Listing, name_key
from fastmlr.data._text.files import read_lines, read_xml

_FLAGS = {"1": POSITIVE, "-1": NEGATIVE, "0": UNKNOWN}  # 0 marks a difficult object


def is_split(path: Path) -> bool:
    return [part.lower() for part in path.absolute().parts[-3:-1]] == ["imagesets", "main"]


def annotations_in(folder: Path) -> list[Path]:
    """Of a folder of XML files, or the one above `Annotations`."""
    folder = folder / "Annotations" if (folder / "Annotations").is_dir() else folder
    return sorted(x for x in folder.glob("*.[xX][mM][lL]") if not x.name.startswith("."))


def read_folder(folder: Path) -> Listing:
    if not (files := annotations_in(folder)):
        raise ValueError(
            f"{folder} holds no VOC annotations (*.xml), nor YOLO's folders images and labels; "
            "name a file of labels"
        )
    return _read_annotations(files, files[0].absolute().parents[1])


def read_split(path: Path) -> Listing:
    """`ImageSets/Main/train.txt`, labelled by each CLASS_train.txt beside it or else by the XML."""
    root = path.absolute().parents[2]
    lines = [line for _, line in read_lines(path)]
    if any(len(line.split()) > 1 for line in lines):
        raise ValueError(f"{path} holds one class's labels; name the split's list, like train.txt")
    rows = {name: row for row, name in enumerate(dict.fromkeys(lines))}
    class_files = sorted(x for x in path.parent.glob(f"*_{path.name}") if x.name[0] != ".")
    if not class_files:
        return _read_annotations([root / "Annotations" / f"{name}.xml" for name in rows], root)
    states = np.full((len(rows), len(class_files)), UNKNOWN, np.int8)
    for column, file in enumerate(class_files):
        for number, line in read_lines(file):
            if len(words := line.split()) != 2 or words[1] not in _FLAGS:
                raise ValueError(f"{file}, line {number}: expected an image and 1, -1 or 0")
            if words[0] in rows:
                states[rows[words[0]], column] = _FLAGS[words[1]]
    names = [file.name.removesuffix(f"_{path.name}") for file in class_files]
    return Listing([f"{name}.jpg" for name in rows], [*names], states, True, [root / "JPEGImages"])


def _read_annotations(files: list[Path], root: Path) -> Listing:
    images, objects, spellings = [], [], dict[str, str]()
    for row, file in enumerate(files):
        annotation = read_xml(file)
        if annotation.tag != "annotation":
            raise ValueError(f"{file} must hold VOC's <annotation>, got <{annotation.tag}>")
        image = annotation.findtext("filename", "").strip() or file.stem
        images.append(image if Path(image).suffix else f"{image}.jpg")
        for item in annotation.findall("object"):  # not its parts: a head, a hand
            if not (name := item.findtext("name", "").strip()):
                raise ValueError(f"{file} has an object with no name")
            difficult = item.findtext("difficult", "").strip().lower() in ("1", "true")
            objects.append((row, spellings.setdefault(name_key(name), name), difficult))
    names = sorted(spellings.values(), key=name_key)
    column = {name: place for place, name in enumerate(names)}
    states = np.zeros((len(files), len(names)), np.int8)
    for row, name, difficult in objects:
        if states[row, column[name]] != POSITIVE:
            states[row, column[name]] = UNKNOWN if difficult else POSITIVE
    folders = [root / "JPEGImages", root / "images", *(file.parent for file in files[:1])]
    return Listing(images, [*names], states, folders=folders)
