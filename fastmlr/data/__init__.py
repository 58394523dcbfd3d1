"""Readers for tabular data and for labelled images."""

from fastmlr.data._images.image_set import ImageSet
from fastmlr.data._images.load import load_images
from fastmlr.data._tabular.load import load_tabular
from fastmlr.data._tabular.table import Table

__all__ = ["ImageSet", "Table", "load_images", "load_tabular"]
