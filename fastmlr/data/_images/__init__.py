"""`load_images`, and a reader for each of its formats.

The names below are all that the rest of fastmlr may use.
"""

from fastmlr.data._images.classes import read_classes
from fastmlr.data._images.files import Picture, check_readable, images_under, open_upright, sort_out
from fastmlr.data._images.image_set import ImageSet
from fastmlr.data._images.listing import check_class_names, name_key
from fastmlr.data._images.load import load_images

__all__ = [
    "ImageSet",
    "Picture",
    "check_class_names",
    "check_readable",
    "images_under",
    "load_images",
    "name_key",
    "open_upright",
    "read_classes",
    "sort_out",
]
