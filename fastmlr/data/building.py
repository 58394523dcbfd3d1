"""From a frame to a data set, by the roles of its columns."""

import math
import re
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from fastmlr.data.cells import TOTAL, as_text, cell_number
from fastmlr.data.dataset import make_dataset
from fastmlr.data.features import read_features
from fastmlr.data.frame import Column, Frame
from fastmlr.data.image_paths import image_folder, with_suffixes
from fastmlr.data.label_columns import read_labels, under_wanted_names
from fastmlr.data.messages import quoted, some
from fastmlr.data.reading import Reading
from fastmlr.data.roles import Roles, find_roles, titled, without
from fastmlr.data.schema import Schema
from fastmlr.labels import Known, LabelMatrix

_MOST_IMAGE_LABELS = 2**31  # they are held densely


def build(frame: Frame, reading: Reading) -> Any:
    if not len(frame.lines):
        lacking = "names no image" if reading.only_images else "has no rows"
        raise ValueError(f"{frame.path} {lacking}" + " below its header" * (not frame.kind))
    if not (frame.kind or frame.unit == "record") and (reading.labelled or reading.only_images):
        frame = _without_total(frame, reading)
    try:
        roles = find_roles(frame, reading)
    except ValueError as error:
        raise frame.overflow or error from None
    if (
        reading.only_images
        and reading.labelled
        and (kept := _image_rows(frame, roles, reading)) is not None
    ):
        roles = find_roles(frame := frame.take(kept), reading)
    if frame.overflow and reading.labelled and frame.columns[-1] not in roles.lists:
        raise frame.overflow
    feature_names: Any = ()
    if roles.kind == "table":
        features = read_features(frame, roles.inputs, reading)
        inputs, feature_names = features.values, features.names
    else:
        inputs = _texts(frame, roles) if roles.kind == "text" else _paths(frame, roles, reading)
    ids = _id_column(frame, roles, reading)
    _tell_of_unused(frame, roles, ids, reading)
    id_cells, groups = ids and ids.cells, np.arange(len(frame.lines))
    if reading.labelled and (reading.only_images or (roles.lists and roles.ticks)):
        first_rows: dict[Any, int] = {}
        firsts = [first_rows.setdefault(x, row) for row, x in enumerate(inputs)]
        inputs, groups = list(first_rows), np.unique(firsts, return_inverse=True)[1]
        id_cells = id_cells and [id_cells[row] for row in first_rows.values()]

    labels: Any = None
    names, not_given, facts = reading.label_names, np.zeros(1, bool), {}
    if reading.labelled and (roles.lists or roles.ticks or frame.labels):
        found = read_labels(frame, roles, reading, groups)
        labels, not_given = under_wanted_names(found, inputs, reading), found.not_given
        names, facts = labels.names, {"_label_lists": found.lists} if found.lists else {}
    elif reading.labelled and names:
        nothing = sparse.csr_array((int(groups.max()) + 1, len(names)), dtype=np.float32)
        labels = LabelMatrix(nothing, Known(nothing != 0, False), names)
    is_known = labels and not not_given.all() and (reading.keeps_rows or labels.known.count())
    if reading.needs_labels and not is_known:
        marks = "; mark each as __label__NAME" if frame.kind == "text" else " that are known"
        raise ValueError(f"{frame.path} has no labels{marks}")
    if reading.only_images and len(inputs) * len(names) > _MOST_IMAGE_LABELS:
        raise ValueError(
            f"images × classes must be at most {_MOST_IMAGE_LABELS:,}, got {len(inputs):,} × "
            f"{len(names):,}"
        )
    keeps_rows = reading.keeps_rows or reading.only_images
    if not_given.any() and (reading.only_images or not keeps_rows):
        reading.note(
            f"left out {'the labels of ' * keeps_rows}{not_given.sum():,} of {len(not_given):,} "
            f"rows, whose labels are not given; the first is {frame.unit} "
            f"{frame.lines[int(not_given[groups].argmax())]}"
        )
    if not_given.any() and keeps_rows:
        labels = partial(LabelMatrix.hiding, labels, not_given)
    schema = _schema(frame, roles, ids, reading).model_copy(
        update={"label_names": names or [], "feature_names": feature_names or []}
    )
    values = getattr(frame.labels or frame.coded, "values", inputs if frame.kind else None)
    dataset = make_dataset(
        inputs, labels, schema, id_cells, notes=reading.notes, _source=str(frame.path),
        _roles=_in_words(frame, roles, ids), **facts,
        _sparse_labels=bool(roles.lists) or sparse.issparse(values),
    )  # fmt: skip
    return dataset.subset(~not_given) if not_given.any() and not keeps_rows else dataset


def _without_total(frame: Frame, reading: Reading) -> Frame:
    """A spreadsheet may end with a row such as `Total,3,5`."""
    columns = [*filter(None, [frame.row_names]), *frame.columns]
    last = (
        (column, as_text(column.part(slice(len(frame.lines) - 1, None))[0])) for column in columns
    )
    filled = ((column, cell) for column, cell in last if cell)
    column, word = next(filled, (columns[0], ""))
    if len(frame.lines) < 2 or not TOTAL.fullmatch(word) or column.cells.count(word) > 1:
        return frame
    if any(cell_number(cell) == math.inf for _, cell in filled):
        return frame
    reading.left_out(f"a row of totals in {frame.unit} {frame.lines[-1]}", [word])
    return frame.take(np.arange(len(frame.lines) - 1))


def _image_rows(frame: Frame, roles: Roles, reading: Reading) -> np.ndarray | None:
    """The rows to keep, if among files such as a.jpg a few names are those of no file."""
    files = _files(frame, roles)
    bare = [row for row, file in enumerate(files) if not re.search(r"\.\w+\Z", file)]
    if not 0 < 2 * len(bare) < len(files):
        return None
    folder = _folder(frame, files, reading)
    found = with_suffixes(folder, [files[row] for row in bare])
    stray = [row for row, file in zip(bare, found, strict=True) if not (folder / file).is_file()]
    reading.left_out("rows that name no image", [files[row] for row in stray])
    return np.delete(np.arange(len(files)), stray) if stray else None


def _files(frame: Frame, roles: Roles) -> list[str]:
    files = [as_text(cell).replace("\\", "/") for cell in roles.inputs[0].cells]
    for row, file in enumerate(files):
        if not any(map(str.isalnum, file)):
            raise ValueError(f"{frame.where(row)}: the image's name is missing")
    return files


def _folder(frame: Frame, files: list[str], reading: Reading) -> Path:
    return (
        image_folder(frame.path, files, frame.folders)
        if reading.images is None
        else Path(reading.images)
    )


def _paths(frame: Frame, roles: Roles, reading: Reading) -> list[Path]:
    if isinstance(roles.inputs[0].cells[0], Path):  # photos that were found, and not named
        return roles.inputs[0].cells
    folder = _folder(frame, files := _files(frame, roles), reading)
    return [folder / file for file in with_suffixes(folder, files)]


def _texts(frame: Frame, roles: Roles) -> list[str]:
    for column in roles.inputs:
        rows = (row for row, x in enumerate(column.cells) if not (x is None or isinstance(x, str)))
        if (row := next(rows, column.first_absent)) is not None:
            got = "no such field" if column.cells[row] is None else quoted(repr(column.cells[row]))
            raise ValueError(f"{frame.where(row)}: {column.title!r} must be a string, got {got}")
    return [
        "\n".join(filter(None, row)) for row in zip(*(x.cells for x in roles.inputs), strict=True)
    ]


def _id_column(frame: Frame, roles: Roles, reading: Reading) -> Column | None:
    """A first column with no title serves if it holds names, and is not pandas' count of rows."""
    untitled = frame.row_names
    if untitled is None or untitled in roles.inputs or all(map(str.isdecimal, untitled.sample)):
        return next(iter(roles.ids), None)
    if roles.ids or reading.only_images:
        reading.left_out("the first column, which has no title", untitled.sample)
        return next(iter(roles.ids), None)
    return untitled


def _tell_of_unused(frame: Frame, roles: Roles, ids: Column | None, reading: Reading) -> None:
    is_table = roles.kind == "table"
    if is_table and not reading.like:
        advice = ". To keep them, give id_column (--id-column) as ''"
        guessed = without(roles.ids, titled(roles.ids, reading.id_column))
        reading.left_out(
            "of the features, as ids or running numbers", [x.title for x in guessed], advice
        )
    used = [*roles.inputs, *roles.lists, *roles.ticks, *roles.ids[: None if is_table else 1]]
    if not reading.labelled:
        used += [*frame.label_columns, *titled(frame.columns, *reading.label_names)]
        used += _label_field_columns(frame, reading)
    if is_table or reading.labelled or not reading.like:
        what = "columns that the training data lacks" if is_table and reading.like else "columns"
        advice = (
            "" if is_table or not reading.labelled else ". To choose others, give labels (--labels)"
        )
        reading.left_out(what, [column.title for column in without(frame.columns, used)], advice)


def _label_field_columns(frame: Frame, reading: Reading) -> list[Column]:
    return titled(frame.columns, reading.trained("label_field"), "labels", "label", "tags")


def _schema(frame: Frame, roles: Roles, ids: Column | None, reading: Reading) -> Schema:
    inputs = ",".join(column.title for column in roles.inputs) if roles.kind != "table" else None
    label_field = ",".join(column.title for column in roles.lists + roles.ticks)
    if not roles.lists:  # the labels' own names find their columns, but a glob finds new ones too
        choice = reading.labels if isinstance(reading.labels, str | int) else None
        label_field = str(
            choice or (reading.labels[0] if isinstance(reading.labels, tuple) else "")
        )
    named = roles.kind == "table" and not (frame.features and not frame.features.names)
    return Schema(
        kind=roles.kind,  # type: ignore[arg-type]
        named_features=reading.like.named_features if reading.like else named and _has_words(frame),
        classes=reading.like and reading.like.classes,
        text_field=inputs if roles.kind == "text" else None,
        path_field=inputs if roles.kind == "images" else None,
        label_field=label_field or None,
        id_field=(ids and ids.title) or None,
        separator=reading.separator,
        convention=reading.convention,
    )


def _has_words(frame: Frame) -> bool:
    names = frame.features.names if frame.features else frame.titles
    return not all(name.isdecimal() for name in (names or ())[:100])


def _in_words(frame: Frame, roles: Roles, ids: Column | None) -> str:
    if frame.kind and not frame.coded:
        return ""
    parts = {
        {"table": "features"}.get(roles.kind, roles.kind): roles.inputs,
        "labels": roles.lists or roles.ticks,
        "verdicts": roles.ticks if roles.lists else [],
        "ids": [ids] if ids else [],
    }
    return "; ".join(
        f"{x} from {some([y.title for y in found])}" for x, found in parts.items() if found
    )
