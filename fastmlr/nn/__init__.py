"""Thin modules over the ops."""

from fastmlr.nn._embedding_losses import DCCALoss, StressLoss
from fastmlr.nn._graph_conv import GraphConv

__all__ = ["DCCALoss", "GraphConv", "StressLoss"]
