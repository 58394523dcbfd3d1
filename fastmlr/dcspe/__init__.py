"""DCSPE: the estimator, and its parts for a training loop of your own."""

from fastmlr.dcspe._estimator import DCSPE
from fastmlr.dcspe._geometry import LabelGeometry
from fastmlr.dcspe._loss import DCSPELoss
from fastmlr.dcspe._network import DCSPENetwork

__all__ = ["DCSPE", "DCSPELoss", "DCSPENetwork", "LabelGeometry"]
