"""Where pickles from fastmlr 0.1 look for `Table`."""

from fastmlr.data._tabular import Table

__all__ = ["Table"]
