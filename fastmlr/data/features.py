"""From a frame's columns to a matrix of features: numbers as they are, and categories one-hot."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import numpy as np
from scipy import sparse

from fastmlr.data.cells import DATE, LABEL_WORDS, MISSING, as_number, cell_number
from fastmlr.data.columns import Column
from fastmlr.data.frame import Block, Coded, Frame, Where
from fastmlr.data.matrices import Matrix, dense, first_cell, stored, tidied
from fastmlr.data.messages import quoted, some
from fastmlr.data.names import Numbered, are_numbers, numbered
from fastmlr.data.reading import Reading
from fastmlr.labels import find_names, name_key, select_columns

MAX_LEVELS = 1000
_MOST_DENSE_CELLS = 2**22  # past this, features that are mostly one-hot are sparse
_TRUTH = {"true": 1.0, "false": 0.0}
_NUMBER_LIKE = re.compile(r"\W*+\d[\d.,'\s]*+(?:[eE][-+]?\d++)?\W*+")  # also $5, 12% and 1 234,5
_QUANTITY = re.compile(r"[-+]?\d++(?:[.,]\d++)?\s*+[^\d\s.,+-]{1,8}")  # 1.5 kg, but also 3rd
_COMMA_DECIMAL = re.compile(r"[-+]?\d*,\d+(?:[eE][-+]?\d+)?")
_THOUSANDS = r"[-+]?[1-9]\d{0,2}[%s]\d{3}"
_OR_CATEGORIES = ". If its values are categories, name it in categories (--categories)"

Source = tuple[int, str | None]  # a feature's column and, for one of its categories, the level


def read_features(frame: Frame, columns: list[Column], reading: Reading) -> Block:
    """float32 [rows, features], with NaN where a value is missing."""
    wanted = reading.like.feature_names if reading.like else None
    if frame.features:
        block = features_like(frame.features, wanted, reading) if wanted else frame.features
    else:
        block = _of_columns(frame, columns, wanted, reading)
    names = block.names or numbered(block.values.shape[1])
    with np.errstate(over="ignore"):
        x = block.values.astype(np.float32, copy=False)
    if (cell := first_cell(x, np.isinf(stored(x)))) is not None:
        raise ValueError(
            f"{frame.where(cell[0])}: feature {names[cell[1]]!r} must be finite in float32"
        )
    return Block(tidied(x), names)


def features_like(block: Block, wanted: Sequence[str], reading: Reading) -> Block:
    """Training's columns of a matrix: by name, by number, or else by position."""
    matrix, names, width = block.values, block.names, block.values.shape[1]
    if names == wanted or (names is None and width == len(wanted)):
        return Block(matrix, wanted)
    if sparse.issparse(matrix) and are_numbers(names or ()) and are_numbers(wanted):
        if names is None:
            sources = np.arange(len(wanted))
        elif isinstance(wanted, Numbered):
            sources = np.arange(wanted.numbers.start, wanted.numbers.stop) - int(names[0])
        else:
            sources = np.array(wanted, int) - int(names[0])
        sources[(sources < 0) | (sources >= width)] = -1  # an index that does not occur is 0
        unseen = np.setdiff1d(matrix.indices, sources)
    elif names is None:
        raise ValueError(
            f"{reading.path} must have the training data's {len(wanted)} features, got {width}"
        )
    else:
        sources = np.array([x for x, _ in feature_sources(reading.path, names, wanted, False)])
        unseen = np.setdiff1d(np.arange(width), sources)
    unseen_names = [names[column] if names else str(column) for column in unseen.tolist()]
    reading.left_out("features that the training data lacks", unseen_names)
    return Block(select_columns(matrix, sources), wanted)


def feature_sources(
    path: Path, titles: Sequence[str], wanted: Sequence[str], with_levels: bool = True
) -> list[Source]:
    """Each wanted feature's column, and its level if it is named column=level."""
    whole = find_names(wanted, titles)
    stems = list({x[:at]: 0 for x in wanted if "=" in x for at in range(len(x)) if x[at] == "="})
    places = dict(zip(stems, find_names(stems, titles), strict=True)) if with_levels else {}
    sources: list[Source] = []
    missing = []
    for name, place in zip(wanted, whole, strict=True):
        cuts = [at for at, mark in enumerate(name) if mark == "="] if place is None else []
        ways = [(place, None), *((places.get(name[:at]), name[at + 1 :]) for at in cuts[::-1])]
        found = [(column, level) for column, level in ways if column is not None]
        sources += found[:1]
        missing += [] if found else [name]
    if missing:
        raise ValueError(f"{path} is missing features of the training data: {some(missing)}")
    return sources


def gather(
    coded: Coded, columns: list[int], value_of: Callable[[str], float], where: Where, kind: str
) -> Matrix:
    """Those columns, of features or of labels, with each level replaced by its value."""
    expected = "0, 1 or missing" if kind == "label" else "a number, as in the training data"
    if worded := coded.unusable.intersection(columns):
        raise ValueError(f"{where(0)}: {kind} {coded.titles[min(worded)]!r} must be {expected}")
    matrix, changed = select_columns(coded.values, np.array(columns, int)), {}
    for place, column in enumerate(columns):
        by_level = list(map(value_of, coded.levels.get(column, ())))
        if by_level != list(range(len(by_level))):  # as they are for the usual {0,1}
            matrix = matrix.tocsc() if sparse.issparse(matrix) else matrix
            codes = _codes(matrix, place)
            changed[place] = np.array([*by_level, np.nan], np.float32)[codes]
            if (wrong := np.isinf(changed[place])).any():
                row = int(wrong.argmax())
                raise ValueError(
                    f"{where(row)}: {kind} {coded.titles[column]!r} must be {expected}, got "
                    f"{quoted(coded.levels[column][codes[row]])}"
                )
            if sparse.issparse(matrix):
                changed[place] = sparse.csc_array(changed[place][:, None])
    if changed and sparse.issparse(matrix):
        sources = np.arange(len(columns))
        sources[list(changed)] = len(columns) + np.arange(len(changed))
        return select_columns(sparse.hstack([matrix, *changed.values()], format="csr"), sources)
    for place, values in changed.items():
        matrix[:, place] = values
    return matrix


def _codes(matrix: Matrix, column: int) -> np.ndarray:
    """Each row's level, or -1 where it is missing. A cell that a sparse row omits is level 0."""
    return np.nan_to_num(dense(matrix[:, [column]]).ravel(), nan=-1).astype(np.int32)


def _of_columns(
    frame: Frame, columns: list[Column], wanted: Sequence[str] | None, reading: Reading
) -> Block:
    titles = frame.titles if frame.coded else [column.title for column in columns]
    sources = feature_sources(frame.path, titles, wanted) if wanted else []
    nominal = {titles[column] for column, level in sources if level is not None}
    if not wanted:
        nominal = {column.title for column in frame.chosen(reading.categories, "categories")}
    coded = frame.coded or _coded(frame, columns, nominal, bool(wanted), reading)
    if not wanted:
        sources = _own_sources(frame, coded, {x.title for x in columns}, nominal, reading)
        wanted = [titles[x] if level is None else f"{titles[x]}={level}" for x, level in sources]
        if (most := Counter(wanted).most_common(1)[0])[1] > 1:
            raise ValueError(f"{frame.path}: two columns give a feature named {most[0]!r}")
    levels: dict[int, dict[str, int]] = defaultdict(
        dict
    )  # each category's place among the features
    for place, (column, level) in enumerate(sources):
        if level is not None and column not in coded.levels:
            raise ValueError(f"{frame.path}: {titles[column]!r} must be nominal, as in training")
        if level is not None:
            levels[column][level] = place
    plain = [place for place, (_, level) in enumerate(sources) if level is None]
    x = gather(coded, [sources[x][0] for x in plain], as_number, frame.where, "feature")
    if not levels:
        return Block(x, wanted)
    one_hot = _one_hot(coded, levels, len(sources), reading)
    large = math.prod(one_hot.shape) > _MOST_DENSE_CELLS and len(sources) > 8 * len(frame.columns)
    if large or sparse.issparse(x):
        places = np.full(len(sources), -1)
        places[plain] = np.arange(len(plain))
        return Block(select_columns(sparse.csr_array(x), places) + one_hot, wanted)
    whole = one_hot.toarray()
    whole[:, plain] = x
    return Block(whole, wanted)


def _own_sources(
    frame: Frame, coded: Coded, titles: set[str], nominal: set[str], reading: Reading
) -> list[Source]:
    sources: list[Source] = []
    left_out = []
    for column, title in enumerate(coded.titles):
        levels = coded.levels.get(column)
        if title not in titles:
            continue
        names_rows = len(levels or ()) >= len(frame.lines) > 20 and title not in nominal
        if names_rows:
            names_rows = len(np.unique(_codes(coded.values, column))) == len(frame.lines)
        if column in coded.unusable or names_rows or len(levels or ()) > MAX_LEVELS:
            left_out.append(title)
        elif levels is None or (len(levels) <= 2 and math.inf not in map(as_number, levels)):
            sources.append((column, None))
        else:
            sources += [(column, level) for level in levels]
    what = f"columns of identifiers, free text, dates or over {MAX_LEVELS} values"
    reading.left_out(what, left_out)
    if not sources:
        raise ValueError(
            f"{frame.path} has no feature: every column is a label, an id, free text or a date. "
            "To train on a column of text, name it with text (--text); to keep a running number "
            "as a feature, give id_column (--id-column) as ''"
        )
    return sources


def _one_hot(
    coded: Coded, levels: dict[int, dict[str, int]], width: int, reading: Reading
) -> sparse.csr_array:
    """[rows, features], and 0 in the other features. A missing value is NaN at all its levels."""
    values = coded.values.tocsc() if sparse.issparse(coded.values) else coded.values
    entries = []
    for column, places in levels.items():
        usual = _usual_levels([*coded.levels[column], *places], places)
        target = [places.get(usual[level], -1) for level in coded.levels[column]]  # -1 if unseen
        codes = _codes(values, column)
        found = np.array([*target, -1], np.int32)[codes]
        rows, missing = (np.flatnonzero(x).astype(np.int32) for x in (found >= 0, codes < 0))
        entries.append((np.ones(len(rows), np.float32), rows, found[rows]))
        if len(missing) * len(places) > _MOST_DENSE_CELLS:
            reading.note(f"read the {len(missing):,} missing values of {coded.titles[column]!r} "
                         f"as none of its {len(places)} categories")  # fmt: skip
            continue
        blanks = np.full(len(missing) * len(places), np.nan, np.float32)
        everywhere = np.tile(np.array(list(places.values()), np.int32), len(missing))
        entries.append((blanks, missing.repeat(len(places)), everywhere))
    data, *coordinates = map(np.concatenate, zip(*entries, strict=True))
    return sparse.csr_array((data, tuple(coordinates)), (values.shape[0], width))


def _usual_levels(rare_first: list[str], fixed: Collection[str] = ()) -> dict[str, str]:
    """`Red` and `red` are one word, but letter case tells codes apart, such as `AA` and `Aa`."""
    spellings = defaultdict(list)
    for level in rare_first:
        spellings[name_key(level)].append(level)
    usual: dict[str, str] = {}
    for key, group in spellings.items():
        is_word = len(set(key)) > 2 or (len(key) > 1 and key in LABEL_WORDS)
        is_word &= all(x in (x.lower(), x.upper(), x.title(), x.capitalize()) for x in group)
        usual |= {level: group[-1] if is_word and level not in fixed else level for level in group}
    return usual


def _coded(
    frame: Frame, columns: list[Column], nominal: set[str], as_trained: bool, reading: Reading
) -> Coded:
    """Decides which columns are numbers, categories or neither. Test data keeps them all."""
    values = np.full((len(frame.lines), len(columns)), np.nan, np.float32)
    coded, worded = Coded([column.title for column in columns], values, {}, set()), {}
    for place, column in enumerate(columns):
        if column.title not in nominal and (numbers := column.numbers()) is not None:
            with np.errstate(over="ignore"):  # the infinity is refused later, with its line
                values[:, place] = numbers
        elif column.is_nested:
            coded.unusable.add(place)
        else:
            worded[place] = column
    with_commas = _has_decimal_commas(
        frame, columns, [x for x in worded.values() if x.title not in nominal]
    )
    for place, column in worded.items():
        (cells, codes), is_nominal = column.distinct, column.title in nominal
        missing = np.array([cell.lower() in MISSING for cell in cells])
        counts, required = np.bincount(codes) * ~missing, as_trained or is_nominal
        numbers = np.array([_TRUTH.get(x.lower(), cell_number(x, with_commas)) for x in cells])
        number_like = np.isfinite(numbers) | _matching(_NUMBER_LIKE, cells)
        if not required and 2 * counts[_matching(DATE, cells)].sum() > counts.sum():
            coded.unusable.add(place)
        elif not is_nominal and 2 * counts[number_like].sum() >= counts.sum():
            _refuse(frame, column, np.isinf(numbers), not as_trained)
            values[:, place] = numbers[codes]
        elif not required and np.count_nonzero(counts) > max(20, len(codes) / 2):
            coded.unusable.add(place)
        else:
            # Numbers with units are no categories. A space or a decimal tells them from 1st and 4G.
            if (
                not required
                and 2 * counts[units := _matching(_QUANTITY, cells)].sum() > counts.sum()
            ):
                _refuse(frame, column, units & ~_matching(re.compile(r"\w+"), cells), True)
            rare_first = [cells[x] for x in np.argsort(counts, kind="stable") if counts[x]]
            usual = _usual_levels(rare_first, set(cells) if as_trained else ())
            if rare := [cell for cell in cells if usual.get(cell, cell) != cell]:
                reading.note(
                    f"read {some(rare)} in {column.title!r} as other spellings of its more common "
                    "values; rename any that is a value of its own"
                )
            coded.levels[place] = sorted(set(usual.values())) or [""]
            places = {level: at for at, level in enumerate(coded.levels[place])}
            values[:, place] = np.array(
                [places[usual[x]] if x in usual else np.nan for x in cells]
            )[codes]
    return coded


def _matching(pattern: re.Pattern[str], cells: list[str]) -> np.ndarray:
    return np.array([pattern.fullmatch(cell) is not None for cell in cells])


def _has_decimal_commas(frame: Frame, columns: list[Column], worded: list[Column]) -> bool:
    """True if some number can only be read that way, as 0,5 can and 1,234 cannot."""
    numbers = (x for column in worded for x in column.distinct[0] if _COMMA_DECIMAL.fullmatch(x))
    if all(re.fullmatch(_THOUSANDS % ",", number) for number in numbers):
        return False
    for column in columns:
        _refuse(frame, column, _matching(re.compile(_THOUSANDS % "."), column.distinct[0]), False)
    return True


def _refuse(frame: Frame, column: Column, wrong: np.ndarray, may_be_categories: bool) -> None:
    """Names the first row whose cell is marked, among the column's distinct ones."""
    if wrong.any():
        cells, codes = column.distinct
        cell = cells[codes[row := int(wrong[codes].argmax())]]
        cause = (
            f"holds numbers, but here {quoted(cell)}; write plain numbers, with no unit or "
            "thousands separator, and leave a missing one blank"
        )
        if re.fullmatch(_THOUSANDS % ".,", cell):
            cause = (
                f"holds {cell}, which may be a decimal or thousands; remove thousands separators"
            )
        advice = _OR_CATEGORIES * (may_be_categories and not re.fullmatch(r"[-+\d.,\s]+", cell))
        raise ValueError(f"{frame.where(row)}: {column.title!r} {cause}{advice}")
