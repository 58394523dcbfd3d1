"""Readers for tabular data and for labelled images."""

from fastmlr.data._images import ImageSet, load_images
from fastmlr.data._tabular import Table, load_tabular

__all__ = ["ImageSet", "Table", "load_images", "load_tabular"]
