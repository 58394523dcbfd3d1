"""Readers for texts with lists of labels."""

from fastmlr.data._documents.fields import LABEL_FIELDS, TEXT_FIELD
from fastmlr.data._documents.load import holds_text, load_text

__all__ = ["LABEL_FIELDS", "TEXT_FIELD", "holds_text", "load_text"]
