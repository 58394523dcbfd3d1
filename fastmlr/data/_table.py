"""Where pickles from fastmlr 0.1 look for `Table`."""

from fastmlr.data._tabular.table import Table

__all__ = ["Table"]
