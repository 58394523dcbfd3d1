"""SCPNet: a multi-label image tagger, trained from incomplete labels."""

from importlib.util import find_spec

# Each family of backbones imports its own libraries, and only when it is used.
if _absent := [name for name in ("accelerate", "torchvision") if find_spec(name) is None]:
    raise ImportError(f"SCPNet needs {', '.join(_absent)}: pip install 'fastmlr[vision]'")

from fastmlr.scpnet._model import SCPNet
from fastmlr.scpnet._prompts import PromptEncoder

__all__ = ["PromptEncoder", "SCPNet"]
