"""`load_images`, and a reader for each of its formats.

The names below are what the rest of fastmlr may use besides the public ones.
"""

from fastmlr.data._images.files import Picture, check_readable, images_under, open_upright
from fastmlr.data._images.listing import check_class_names, name_key

__all__ = [
    "Picture",
    "check_class_names",
    "check_readable",
    "images_under",
    "name_key",
    "open_upright",
]
