"""Which of a frame's columns are the inputs, which the labels, and which the ids."""

import math
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from fastmlr.data.cells import DATE, LABEL_WORDS, as_text, cell_number, label_value
from fastmlr.data.features import feature_sources
from fastmlr.data.frame import Column, Frame
from fastmlr.data.image_paths import is_image_name
from fastmlr.data.messages import quoted, some
from fastmlr.data.names import choose, is_count, is_number
from fastmlr.data.reading import FirstOf, Reading
from fastmlr.labels import find_names, name_key

PATH_TITLES = ("path", "filepath", "imagepath", "filename", "file", "imagename", "image", "photo")
IMAGE_ID_TITLES = ("imageid", "imgid", "img", "id")  # only where no column has the files' names
LABEL_TITLES = ("labels", "label", "tags", "classes")
ID_TITLES = ("id", "uid", "uuid", "guid", "rowid")
ANSWERS = {"accept": 1.0, "reject": 0.0, "ignore": math.nan}  # Prodigy's verdicts
_ID_LIKE = re.compile(r".*(?:[\W_](?i:id)|[a-z](?:Id|ID))|(?i:id[\W_].*|index|idx|row|key)")
_LABEL_WORD = re.compile(
    r"(label|tag|class|categor(y|ie)|target|genre|attribute|topic|intent|cats)(e?s)?(names?)?"
)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")  # of `Finding Labels` or `LabelName`
_VERDICT_TITLES = ("confidence", "present", "presence", "value", "answer")
_GIVE_LABELS = "give labels (--labels)"
_NO_HEADER = ". If the file has no header, give the columns' numbers, from 0"
_FEW_FEATURES, _MANY_FEATURES = 3, 10  # beside free text: too few to be meant, and surely meant


@dataclass
class Roles:
    """With both `lists` and `ticks`, the one column of ticks is a verdict on each row's list."""

    kind: str
    inputs: list[Column]
    lists: list[Column] = field(default_factory=list)  # whose cells list labels
    ticks: list[Column] = field(default_factory=list)  # of 1 and 0, for a label each
    ids: list[Column] = field(default_factory=list)  # the first names the rows


def find_roles(frame: Frame, reading: Reading) -> Roles:
    """Also narrows `reading.kinds` to the one that is found."""
    kind = frame.kind or _kind(frame, reading)
    reading.kinds = (kind,)
    if frame.kind and not frame.coded:
        if reading.path_column or (kind == "images" and reading.labels is not None):
            reading.note("it has no header, so path_column and labels are unused")
        return Roles(kind, frame.columns[:1], frame.label_columns if reading.labelled else [])
    roles = Roles(kind, [])
    if kind == "images":
        roles.inputs = [_image_column(frame, reading)]
    elif kind == "text":
        roles.inputs = _text_columns(frame, reading)
    elif reading.like:
        sources = feature_sources(frame.path, frame.titles, reading.like.feature_names)
        roles.inputs = [frame.columns[x] for x in dict.fromkeys(x for x, _ in sources)]
    others = without(frame.columns, roles.inputs)
    if reading.labelled:
        roles.lists, roles.ticks = _label_columns(frame, others, roles, reading)
    others = without(others, roles.lists + roles.ticks + frame.label_columns)
    categories = [] if reading.like else _chosen(frame, reading.categories, "categories")
    roles.ids = _id_columns(frame, without(others, categories), reading)
    if kind == "table" and not reading.like:
        is_overridden = reading.labelled and not set(frame.label_columns) & set(roles.ticks)
        labels = roles.lists + roles.ticks + ([] if is_overridden else frame.label_columns)
        roles.inputs = without(frame.columns, labels + roles.ids)
    return roles


def without(columns: list[Column], taken: list[Column]) -> list[Column]:
    excluded = set(taken)
    return [column for column in columns if column not in excluded]


def titled(columns: list[Column], *titles: str | None) -> list[Column]:
    """The columns that have these titles, in the titles' order."""
    places = find_names([x for x in titles if x], [column.title for column in columns])
    return [columns[place] for place in dict.fromkeys(places) if place is not None]


def _chosen(frame: Frame, choice: object, argument: str = "labels") -> list[Column]:
    if isinstance(choice, FirstOf):
        present = titled(frame.columns, *choice)
        if present:
            return present if all(x.share_of_ticks == 1 for x in present) else present[:1]
        choice = choice[0]
    if not isinstance(choice, str | int | os.PathLike | Sequence):
        return []
    return [frame.columns[x] for x in choose(frame.path, frame.titles, choice, argument)]


def _kind(frame: Frame, reading: Reading) -> str:
    kinds, named = reading.kinds, titled(frame.columns, "text")
    if "images" in kinds and not (
        kinds[1:] and (named or not any(map(_names_images, frame.columns)))
    ):
        return "images"
    if len(kinds := tuple(x for x in kinds if x != "images")) == 1:
        return kinds[0]
    labels = frame.label_columns or titled(frame.columns, *LABEL_TITLES)[:1]
    labels = labels if reading.labels is None else _chosen(frame, reading.labels)
    others = without(frame.columns, labels + named)
    others = without(others, _id_columns(frame, others, reading))
    prose = list(filter(_is_prose, others))
    features = [x for x in without(others, prose) if _could_be_feature(x)]
    if not (texts := named or prose or ([] if features else others[:1] * (len(others) == 1))):
        return "table"
    are_ticks = bool(labels) and all(column.share_of_ticks > 0.5 for column in labels)
    if not features or (reading.labelled and not are_ticks and (named or not labels)):
        return "text"
    if named or (labels and not are_ticks):
        return "text" if len(features) < _MANY_FEATURES else "table"
    if len(features) <= _FEW_FEATURES:
        raise ValueError(
            f"{frame.path}: cannot tell if the text in {texts[0].title!r} or the features "
            f"{some([x.title for x in features])} are the input; give text (--text) as "
            f"{texts[0].title!r}, or as '' for the features"
        )
    return "table"


def _is_prose(column: Column) -> bool:
    """Sentences, or their like in a script that has no spaces."""
    if not (cells := column.sample) or column.is_nested or all(map(DATE.fullmatch, cells)):
        return False
    words = sum(
        len(x.split()) + len(re.findall("[\u0e00-\u0eff\u3040-\u9fff]", x)) / 2 for x in cells
    )
    return words / len(cells) >= (3 if 2 * len(set(cells)) > len(cells) else 4)


def _could_be_feature(column: Column) -> bool:
    cells = column.sample
    if not cells or column.is_nested or DATE.fullmatch(cells[0]):
        return False
    return _is_numeric(column) or 2 * len(set(cells)) <= len(cells)


def _is_numeric(column: Column) -> bool:
    return all(cell_number(x) != math.inf or x.lower() in LABEL_WORDS for x in column.sample[:10])


def _names_images(column: Column) -> bool:
    return any(map(is_image_name, column.sample))


def _text_columns(frame: Frame, reading: Reading) -> list[Column]:
    """One or, where the titles are given with commas between, several that are joined."""
    for title in reading.text_titles:
        parts = [part.strip() for part in title.split(",")]
        if len(found := titled(frame.columns, *parts)) == len(parts) or (
            found := titled(frame.columns, title)
        ):
            return found
    if not reading.text and (frame.columns[1:] or frame.unit != "line"):
        labels = _chosen(frame, reading.labels) + titled(frame.columns, *LABEL_TITLES)
        others = without(frame.columns, labels + frame.label_columns)
        worded = [
            x
            for x in without(others, _id_columns(frame, others, reading))
            if not _could_be_feature(x)
        ]
        found = list(filter(_is_prose, others)) or (
            worded if reading.labelled or not others[1:] else []
        )
        if len(found) == 1 and len(found[0].title.split()) < 3:  # a longer title is itself a text
            return found
    raise ValueError(
        f"{frame.path} has no column or field for the text named {some(reading.text_titles)}; give "
        f"text (--text) as one of {some(frame.titles)}, or as several with commas between"
        + _NO_HEADER
        * (frame.unit == "line")
    )


def _image_column(frame: Frame, reading: Reading) -> Column:
    columns = frame.columns
    if reading.path_column is not None:
        found = titled(columns, reading.path_column)
    else:
        with_files = list(filter(_names_images, [*columns, *filter(None, [frame.row_names])]))
        found = titled(columns, reading.trained("path_field"), *PATH_TITLES)
        found = [
            x for x in found if not with_files or x.share_of_ticks < 1
        ]  # `photo` may be a class
        found = found[:1] or with_files or titled(columns, *IMAGE_ID_TITLES)[:1]
        if not found and len(columns) == 2 and titled(columns, *LABEL_TITLES):
            found = [column for column in columns if column.key not in LABEL_TITLES]
    if len(found) != 1:
        wrong = "" if reading.path_column is None else f", got {reading.path_column!r}"
        raise ValueError(
            f"{frame.path}: cannot tell which column names the images; give path_column "
            f"(--path-column) as one of {some([x.title for x in found or columns])}{wrong}"
        )
    return found[0]


def _id_columns(frame: Frame, columns: list[Column], reading: Reading) -> list[Column]:
    if reading.id_column and not titled(frame.columns, reading.id_column):
        raise ValueError(
            f"id_column names {reading.id_column!r}, but {frame.path} has no such column; it has "
            f"{some(frame.titles)}"
        )
    given = titled(columns, reading.id_column or reading.trained("id_field"))
    if reading.id_column == "" or reading.only_images:
        return given
    labels = titled(columns, reading.trained("label_field"), *LABEL_TITLES)
    found = [column for column in without(columns, given + labels) if _is_id(column)]
    return given + sorted(found, key=lambda column: column.key not in ID_TITLES)


def may_name_rows(column: Column, reading: Reading) -> bool:
    """By its title alone."""
    given = reading.id_column or reading.trained("id_field") or "id"
    return column.key in (name_key(given), *ID_TITLES) or bool(_ID_LIKE.fullmatch(column.title))


def _is_id(column: Column) -> bool:
    """By its title, or as whole numbers that count up or, beyond chance, never repeat."""
    is_titled, is_like = column.key in ID_TITLES, _ID_LIKE.fullmatch(column.title)
    start = list(map(as_text, column.part(slice(5))))
    if not (is_titled or is_like or (len(set(start)) == 5 and all(map(is_number, start)))):
        return False
    if (numbers := column.numbers()) is not None and (np.nan_to_num(numbers) % 1).any():
        return False
    count, distinct = (
        len(column.values),
        len(np.unique(column.distinct[1] if numbers is None else numbers)),
    )
    if is_titled or (is_like and "id" in column.key.removesuffix("idx")):
        return is_titled or distinct > min(20, count / 2)
    if distinct < count or numbers is None:
        return bool(is_like) and distinct == count
    steps = {*np.diff(numbers).tolist()}
    return bool(is_like or steps in ({1}, {-1}) or count**2 > 20 * np.ptp(numbers))


def _label_columns(
    frame: Frame, others: list[Column], roles: Roles, reading: Reading
) -> tuple[list[Column], list[Column]]:
    if reading.labels is not None and not (reading.like and roles.kind == "table"):
        chosen = without(_chosen(frame, reading.labels), roles.inputs)
        lists, ticks = _sorted_out(frame, chosen, reading)
        if roles.kind == "table" and not frame.coded:
            _check_header(frame, ticks, reading)
    else:
        lists, ticks = _unaided(frame, others, roles, reading)
    if len(lists) == 1 and not ticks and roles.kind != "table":
        ticks = _verdict(frame, roles.inputs[0], lists[0], without(others, lists), reading)
    return lists, ticks


def _sorted_out(
    frame: Frame, chosen: list[Column], reading: Reading
) -> tuple[list[Column], list[Column]]:
    """The chosen columns as lists of labels, and as ticks. A stray cell does not change which."""
    if frame.coded:
        return [], chosen
    if reading.kinds == ("table",):
        are_lists = all(
            x.is_nested or x.label_names or (x.share_of_ticks <= 0.5 and not _is_numeric(x))
            for x in chosen
        )
        if len(chosen) == 1 and chosen[0].key in LABEL_TITLES and chosen[0].share_of_ticks < 1:
            are_lists = are_lists or chosen[0].share_of_ticks <= 0.9
        return (chosen, []) if are_lists else ([], chosen)
    least = 1 if len(chosen) == 1 and not reading.only_images else 0.501
    lists = [
        x for x in chosen if x.key in LABEL_TITLES or (x.share_of_ticks < least and not _answers(x))
    ]
    if all(x.share_of_ticks == 1 for x in chosen) and (
        chosen[1:] or titled(chosen, *reading.label_names)
    ):
        lists = lists if titled(chosen, *_VERDICT_TITLES) else []  # `label` may be a label's name
    elif lists and chosen[2:]:  # the last of several may hold few names, which look like ticks
        seen = {cell for column in lists for cell in column.distinct[0]} | {""}
        lists = [x for x in chosen if x in lists or seen.issuperset(x.distinct[0])]
    ticks = without(chosen, lists)
    if not chosen or (lists and ticks and chosen[2:]):
        raise ValueError(
            f"{frame.path}: labels must choose columns of names, columns of 1 and 0, or one of "
            f"each; got names in {some([x.title for x in lists]) or 'none'} and 1 and 0 "
            f"in {some([x.title for x in ticks]) or 'none'}"
        )
    return lists, ticks


def _unaided(
    frame: Frame, others: list[Column], roles: Roles, reading: Reading
) -> tuple[list[Column], list[Column]]:
    """As the file says or as training had it, or else by the titles and what the cells hold."""
    keys, as_trained = set(map(name_key, reading.label_names)), []
    known = [column for column in others if column.key in keys]
    if not is_count(choice := reading.labels or reading.trained("label_field")) or reading.labels:
        with suppress(ValueError):  # this file has its labels elsewhere, or none
            as_trained = without(_chosen(frame, choice), roles.inputs)
    declared = without(frame.label_columns, roles.inputs)
    for chosen in () if frame.coded else (as_trained, declared):
        if any(column.share_of_ticks <= 0.5 or column.key in LABEL_TITLES for column in chosen):
            return _sorted_out(frame, chosen, reading)
    usual = without(titled(others, *LABEL_TITLES), known)[:1]
    if usual and not (frame.coded or (known and roles.kind == "table")):
        return _sorted_out(frame, usual, reading)
    ticks = [] if roles.kind == "table" else [x for x in others if x.share_of_ticks > 0.5]
    if known and reading.new_labels == "keep":  # a new label's column comes the way the others did
        new = declared or as_trained or ([] if choice else ticks)
        return [], known + [x for x in without(new, known) if frame.coded or x.share_of_ticks == 1]
    if known or (declared and reading.new_labels == "keep"):
        return [], known or declared
    lists = []
    if roles.kind != "table":
        candidates = without(others, ticks)
        lists = [
            x
            for x in candidates
            if any(_LABEL_WORD.fullmatch(y.lower()) for y in _WORD.findall(x.title))
        ]
        lists = lists or [x for x in candidates if any("choices" in y[:11] for y in x.sample)]
    if len(lists) == 1:
        return lists, []
    worded = without(others, ticks + _id_columns(frame, others, reading))
    if not lists and (ticks if reading.only_images else ticks[1:] and not worded):
        repeats = len(roles.inputs[0].distinct[0]) < len(frame.lines)
        if worded and len(ticks) == 1 and (repeats or ticks[0].key in _VERDICT_TITLES):
            raise ValueError(
                f"{frame.path}: cannot tell if {ticks[0].title!r} is a class; {_GIVE_LABELS} as "
                f"that if it is, or as 'NAMES,{ticks[0].title}' if it says whether a row's label "
                f"applies, where NAMES is one of {some([column.title for column in worded])}"
            )
        return [], ticks
    if not reading.needs_labels:
        return [], []
    raise ValueError(
        f"{frame.path} does not say which columns are labels; {_GIVE_LABELS} as one or more of "
        f"{some([column.title for column in lists or others]) or 'a column that you add'}. For "
        "columns of 1 and 0, give names with commas between, a glob such as tag_*, a count or an "
        "XML file" + _NO_HEADER * (roles.kind == "text" and frame.unit == "line")
    )


def _answers(column: Column) -> bool:
    return bool(column.sample) and all(cell.lower() in ANSWERS for cell in column.sample)


def _verdict(
    frame: Frame, inputs: Column, names: Column, rest: list[Column], reading: Reading
) -> list[Column]:
    """In a table with a row for each input and label, the column that says if the label applies."""
    if answers := [column for column in titled(rest, *_VERDICT_TITLES) if _answers(column)]:
        return answers[:1]
    for column in sorted(rest, key=lambda column: column.key not in _VERDICT_TITLES):
        is_titled = column.key in _VERDICT_TITLES and column.sample
        if (
            is_titled
            and reading.only_images
            and (column.key == "confidence" or column.share_of_ticks == 1)
        ):
            return [column]
        if (is_titled or reading.labels is None) and column.share_of_ticks == 1:
            given = np.array([not math.isnan(label_value(x)) for x in column.distinct[0]])
            files, marks = (x.distinct[1][given[column.distinct[1]]] for x in (inputs, column))
            # Some input has both a yes and a no or, for texts, which repeat by chance, many do.
            both = len({*zip(files.tolist(), marks.tolist(), strict=True)}) - len({*files.tolist()})
            if both > (0 if reading.only_images else len(inputs.distinct[0]) / 4):
                if is_titled:
                    return [column]
                raise ValueError(
                    f"{frame.path}: cannot tell if {column.title!r} says whether each row's label "
                    f"applies; {_GIVE_LABELS} as '{names.title},{column.title}' if it does, or "
                    f"else as {names.title!r}"
                )
    return []


def _check_header(frame: Frame, ticks: list[Column], reading: Reading) -> None:
    """Labels titled 1 or yes belong to a first row of data, unless the user spelled them out."""
    titles, choice = [column.title for column in ticks], reading.labels
    given = choice.split(",") if isinstance(choice, str) and not is_count(choice) else choice
    if (
        titles not in ([], ["y"], ["Y"])
        and not (isinstance(given, list) and {*map(name_key, titles)} <= {*map(name_key, given)})
        and all(label_value(title) in (-1, 0, 1) or title == "?" for title in titles)
        and all(is_value(column.title, column.sample) for column in ticks)
        and not all(map(str.isdecimal, frame.titles))
    ):
        spelled = ",".join(titles) + ("," if titles in (["0"], ["1"], ["-1"]) else "")  # no count
        raise ValueError(
            f"{frame.path}: a file with text in it must start with a header, but here the labels' "
            f"titles look like their values: {some(titles)}. Add a header or, if this is one, give "
            f"labels (--labels) by name, as {quoted(spelled)}"
        )


def is_value(cell: str, below: Sequence[str]) -> bool:
    """Whether a cell is data rather than a title, as a number or a missing value is.

    `No` or `y` is only above its like: another word for yes or no, or another such letter.
    """
    if (word := cell.lower()) not in LABEL_WORDS:
        return cell_number(word) != math.inf
    return any(x.lower() in LABEL_WORDS and (len(x) > 1) == (len(word) > 1) for x in below)
