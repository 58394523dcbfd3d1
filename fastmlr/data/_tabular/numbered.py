"""Names for columns that a file only numbers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

_MOST_LISTED = 100_000


def numbered(count: int, first: int = 0) -> Sequence[str]:
    """A list or, where one large index would make that cost a lot, a sequence like it."""
    names = Numbered(range(first, first + count))
    return list(names) if count <= _MOST_LISTED else names


def listed(names: Sequence[str]) -> Sequence[str]:
    """A copy as a list, unless it is too long to be one."""
    return names if isinstance(names, Numbered) else list(names)


def column_names(argument: str, names: Any, count: int) -> Sequence[str]:
    """A caller's `count` names as text, or numbers for None."""
    if names is None:
        return numbered(count)
    given = names if isinstance(names, Numbered) else list(map(str, names))
    if len(given) != count:
        raise ValueError(f"{argument} must hold {count} names, got {len(given)}")
    return given


@dataclass(frozen=True, eq=False)
class Numbered(Sequence[str]):
    """Numbers as text, made only when they are asked for. Equal to the list of them."""

    numbers: range

    def __len__(self) -> int:
        return len(self.numbers)

    def __iter__(self) -> Iterator[str]:
        return map(str, self.numbers)

    def __getitem__(self, place: Any) -> Any:
        found = self.numbers[place]
        return list(map(str, found)) if isinstance(place, slice) else str(found)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Numbered):
            return self.numbers == other.numbers
        return isinstance(other, list) and len(other) == len(self) and other == list(self)
