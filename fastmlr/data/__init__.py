"""Readers for tabular data and for labelled images."""

from fastmlr.data._image_set import ImageSet
from fastmlr.data._images import load_images
from fastmlr.data._table import Table
from fastmlr.data._tabular import load_tabular

__all__ = ["ImageSet", "Table", "load_images", "load_tabular"]
