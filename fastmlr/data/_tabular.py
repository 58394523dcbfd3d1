from pathlib import Path

from fastmlr._storage import PathLike
from fastmlr.data import _arff
from fastmlr.data._label_choice import Labels
from fastmlr.data._table import Names, Table


def load_tabular(
    path: PathLike, *, labels: Labels | None = None, like: Names | None = None
) -> Table:
    """Reads features and labels from an ARFF file."""
    return _arff.read(Path(path), labels, like)
