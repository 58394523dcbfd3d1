"""`load_tabular`, and a reader for each of its formats."""

from fastmlr.data._tabular.load import load_tabular
from fastmlr.data._tabular.table import Table

__all__ = ["Table", "load_tabular"]
