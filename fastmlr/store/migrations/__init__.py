"""What earlier releases stored, brought to the present format.

`KIND_N.upgrade` turns format N of a saved model into format N + 1, in place. `KIND_pickle.upgrade`
does for a pickle from before they held a format version: it gives the layout that `upgrade_pickle`
describes. None of them uses a model's classes, which are therefore free to change.
"""

import importlib
from typing import Any

Stored = tuple[dict[str, Any], dict[str, Any]]  # a model's description, and its tensors


def upgrade(kind: str, description: dict[str, Any], tensors: dict[str, Any], newest: int) -> None:
    if description["format_version"] < 1:
        raise ValueError(f"there is no format version {description['format_version']}")
    for version in range(description["format_version"], newest):
        importlib.import_module(f"{__name__}.{kind}_{version}").upgrade(description, tensors)


def upgrade_pickle(
    kind: str, state: dict[str, Any], newest: int
) -> tuple[dict[str, Any], Stored | None]:
    """A pickle holds plain attributes, a "format_version", and under "stored" what `save` writes,
    or None if the model is untrained. Returns the attributes and the last.
    """
    if "format_version" not in state:
        state = importlib.import_module(f"{__name__}.{kind}_pickle").upgrade(state)
    attributes = dict(state)
    version, stored = attributes.pop("format_version"), attributes.pop("stored")
    if version > newest:
        raise ValueError(
            f"this pickle has format version {version}, and this fastmlr reads up to {newest}; "
            "upgrade fastmlr"
        )
    if stored is not None:
        stored = stored[0] | {"format_version": version}, dict(stored[1])
        upgrade(kind, *stored, newest)
    return attributes, stored
