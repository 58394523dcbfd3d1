"""Thin modules over the ops."""

from fastmlr.nn._association import SemanticAssociation
from fastmlr.nn._embedding_losses import DCCALoss, StressLoss
from fastmlr.nn._graph_conv import GraphConv
from fastmlr.nn._label_losses import (
    AsymmetricLoss,
    HillLoss,
    LSANLoss,
    PartialBCELoss,
    SPLCLoss,
    SquaredHingeLoss,
)
from fastmlr.nn._linear_loss import LinearLoss
from fastmlr.nn._missing_label_losses import GRLoss, LargeLoss, ROLELoss
from fastmlr.nn._teacher_losses import ConsistencyLoss, DistillationLoss

__all__ = [
    "AsymmetricLoss",
    "ConsistencyLoss",
    "DCCALoss",
    "DistillationLoss",
    "GRLoss",
    "GraphConv",
    "HillLoss",
    "LSANLoss",
    "LargeLoss",
    "LinearLoss",
    "PartialBCELoss",
    "ROLELoss",
    "SPLCLoss",
    "SemanticAssociation",
    "SquaredHingeLoss",
    "StressLoss",
]
