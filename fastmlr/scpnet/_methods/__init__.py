"""The methods that the setting `method` names."""

from fastmlr.scpnet._methods.base import Method
from fastmlr.scpnet._methods.dualcoop import DualCoOp
from fastmlr.scpnet._methods.linear import Linear
from fastmlr.scpnet._methods.scpnet import StructuredPrior

__all__ = ["METHODS", "Method"]

METHODS: dict[str, Method] = {
    "scpnet": StructuredPrior(),
    "linear": Linear(),
    "dualcoop": DualCoOp(),
}
