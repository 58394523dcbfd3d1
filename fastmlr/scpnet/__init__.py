"""SCPNet: a multi-label image tagger, trained from incomplete labels."""

from importlib.util import find_spec

if _absent := [
    name
    for name in ("accelerate", "open_clip", "timm", "torchvision", "transformers")
    if find_spec(name) is None
]:
    raise ImportError(f"SCPNet needs {', '.join(_absent)}: pip install 'fastmlr[vision]'")

from fastmlr.scpnet._model import SCPNet
from fastmlr.scpnet._prompts import PromptEncoder

__all__ = ["PromptEncoder", "SCPNet"]
