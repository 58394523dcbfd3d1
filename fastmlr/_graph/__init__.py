"""The sparse label graph that the priors make and `propagate` and `sasc` use."""

from fastmlr._graph.label_graph import LabelGraph, check_graph
from fastmlr._graph.slots import Structure  # pickles of 0.1.0 name it here

__all__ = ["LabelGraph", "Structure", "check_graph"]
