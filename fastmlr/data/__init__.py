"""Readers for tabular data, texts and labelled images."""

from fastmlr.data._documents import load_text
from fastmlr.data._images import ImageSet, load_images
from fastmlr.data._tabular import Table, load_tabular

__all__ = ["ImageSet", "Table", "load_images", "load_tabular", "load_text"]
