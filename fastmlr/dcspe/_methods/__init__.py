"""The methods that `preset` names."""

from fastmlr.dcspe._methods.base import Method
from fastmlr.dcspe._methods.default import Default
from fastmlr.dcspe._methods.paper import Paper

__all__ = ["METHODS", "Method"]

METHODS: dict[str, Method] = {"default": Default(), "paper": Paper()}
