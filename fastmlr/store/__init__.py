"""Models on disk: the folder that holds one, and the migrations from earlier formats."""

from fastmlr.store.folder import (
    PathLike,
    describe,
    discard,
    foreign_files,
    history_of,
    is_part_of_a_save,
    load,
    prove_writable,
    replacing,
    save,
    saved_here,
    staging,
    write_json,
)

__all__ = [
    "PathLike",
    "describe",
    "discard",
    "foreign_files",
    "history_of",
    "is_part_of_a_save",
    "load",
    "prove_writable",
    "replacing",
    "save",
    "saved_here",
    "staging",
    "write_json",
]
