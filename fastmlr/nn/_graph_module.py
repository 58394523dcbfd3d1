"""How a module holds a graph."""

import weakref
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from fastmlr._graph import LabelGraph, check_graph
from fastmlr._graph.ragged import Ragged

_NAMES = ("indices", "values")  # in a state dict
_SLOTS_ALWAYS_SAVED = 2**16
_in_use = weakref.WeakValueDictionary[int, LabelGraph]()  # by id: the graphs that modules hold


class GraphModule(nn.Module):
    """Holds a frozen graph, which moves with the module and is part of its state dict.

    The graph is not a buffer. Training code averages, casts and overwrites buffers, which would
    ruin its indices, and what `frozen` has prepared would go stale.
    """

    _anchor: Tensor  # an empty buffer, which shows where the module has been moved

    def __init__(self, graph: LabelGraph) -> None:
        super().__init__()
        self.graph = graph

    @property
    def graph(self) -> LabelGraph:
        """The frozen graph. Modules with equal graphs share one. Assign to replace it."""
        device = self._anchor.device
        if device == self._graph._values.device:
            return self._graph
        if device not in self._elsewhere:  # DataParallel and FSDP move buffers behind our back
            self._elsewhere[device] = _shared(self._graph._unfrozen().to(device))
        return self._elsewhere[device]

    @graph.setter
    def graph(self, graph: LabelGraph) -> None:
        check_graph(graph)
        self._graph = _shared(graph)
        self._elsewhere: dict[torch.device, LabelGraph] = {}
        self.register_buffer("_anchor", self._graph._values.new_empty(0), persistent=False)

    @property
    def indices(self) -> Tensor:
        """A copy of the graph's indices [n, k]. Assign to replace them."""
        return self.graph.indices

    @indices.setter
    def indices(self, indices: Tensor) -> None:
        self._assign(0, indices)

    @property
    def values(self) -> Tensor:
        """A copy of the graph's values [n, k]. Assign to replace them."""
        return self.graph.values

    @values.setter
    def values(self, values: Tensor) -> None:
        if isinstance(values, Tensor) and values.requires_grad:
            raise ValueError("a module's graph is constant; to learn its values, call propagate")
        self._assign(1, values)

    def _assign(self, part: int, tensor: Tensor) -> None:
        """`torch.func.functional_call` also assigns state dict entries, and then undoes that."""
        graph = self.graph
        listed = isinstance(tensor, Tensor) and tensor.ndim == 1
        parts = list(_state(graph) if listed else (graph.indices, graph.values))
        own, parts[part] = parts[part], tensor
        if isinstance(tensor, Tensor) and _same(own, tensor):
            return
        if listed:
            raise ValueError(
                "a list of edges is replaced whole: use load_state_dict, or set .graph"
            )
        self.graph = LabelGraph(*parts)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Behind `to`, `cuda`, `half`, `type`, `to_empty` and their like."""
        super()._apply(fn, recurse)
        graph, anchor = self._graph, self._anchor
        if graph._values.is_meta and not anchor.is_meta:  # a state dict is to follow
            self.graph = LabelGraph._blank(graph._structure.n, anchor)
        elif (anchor.device, anchor.dtype) != (graph._values.device, graph._values.dtype):
            self.graph = graph._unfrozen().to(anchor)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for name, part in zip(_NAMES, _state(self.graph), strict=True):
            destination[prefix + name] = part.clone()  # EMA wrappers write into a state dict
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        keys = [prefix + name for name in _NAMES]
        unexpected: list[str] = []
        super()._load_from_state_dict(  # first, as its hooks may rename keys
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected, error_msgs
        )
        unexpected_keys += [key for key in unexpected if key not in keys]
        missing_keys += [key for key in keys if strict and key not in state_dict]
        if not any(key in state_dict for key in keys):
            return
        indices, values = map(state_dict.get, keys, _state(self.graph))
        graph = LabelGraph._from_parts(_whole_numbers(indices), values)
        n, expected = graph._structure.n, self._graph._structure.n
        if n != expected:
            error_msgs.append(
                f"size mismatch for {keys[0]}: {n} labels, but {expected} in the model"
            )
        elif local_metadata.get("assign_to_params_buffers"):
            self.graph = graph
        else:
            self.graph = graph.to(self._anchor)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.pop("_structure", None) is None:
            graph = state["_graph"]
        else:  # in 0.1.0 the graph was two buffers, and a hook checked them
            hooks = state["_load_state_dict_post_hooks"]
            for key in [key for key, hook in hooks.items() if hook is _check_loaded_graph]:
                del hooks[key]
            indices, values = map(state["_buffers"].pop, _NAMES)
            graph = LabelGraph(_whole_numbers(indices), values)
        super().__setstate__(state)
        self.graph = graph


def _check_loaded_graph(*_: object) -> None:
    """Pickles of 0.1.0 name this hook, which is dropped as they load."""


def _state(graph: LabelGraph) -> tuple[Tensor, Tensor]:
    """The state dict's indices and values: [n, k], unless most of that would be padding."""
    structure = graph._structure
    room = max(4 * (structure.edge_count + structure.n), _SLOTS_ALWAYS_SAVED)
    if isinstance(structure, Ragged) and structure.n * structure.k <= room:
        return structure.to_slots(graph._values.detach())
    return graph._parts()


def _shared(graph: LabelGraph) -> LabelGraph:
    """`graph` if it is frozen. Otherwise an equal one that a module holds, or a frozen copy."""
    if graph._values.is_meta:
        return graph.frozen()

    for reference in _in_use.valuerefs() if graph._prepared is None else ():
        held = reference()
        if held is None or (held._structure.n, held._structure.k) != (
            graph._structure.n,
            graph._structure.k,
        ):
            continue
        if all(map(_same, _state(held), _state(graph))):
            return held
    graph = graph.frozen()
    _in_use[id(graph)] = graph
    return graph


def _same(first: Tensor, second: Tensor) -> bool:
    alike = first.dtype == second.dtype and first.device == second.device and not first.is_meta
    return alike and torch.equal(first, second)


def _whole_numbers(indices: Any) -> Any:
    """Code that casts or averages a whole state dict turns the indices into floats."""
    if not (isinstance(indices, Tensor) and indices.is_floating_point()):
        return indices
    rounded = indices.round()
    exact_below = 2 / torch.finfo(indices.dtype).eps
    if not (((indices - rounded).abs() < 0.01) & (rounded < exact_below)).all():
        raise ValueError(f"indices must be whole numbers, but {indices.dtype} has not kept them")
    return rounded.long()
