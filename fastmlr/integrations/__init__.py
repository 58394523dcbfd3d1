"""fastmlr's layers in other libraries' models. It imports none of those libraries."""

from fastmlr.integrations._collator import LabelCollator
from fastmlr.integrations._transformers import use_linear_loss

__all__ = ["LabelCollator", "use_linear_loss"]
