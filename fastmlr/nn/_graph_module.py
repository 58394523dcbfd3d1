"""How a module holds a graph."""

import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from fastmlr._core import compat
from fastmlr._graph import LabelGraph, Structure, check_graph
from fastmlr._graph.ragged import Ragged

_NAMES = ("indices", "values")
_SLOTS_ALWAYS_SAVED = 2**16
_in_use = weakref.WeakValueDictionary[int, LabelGraph]()  # by id: the graphs that modules hold
_modules = weakref.WeakSet["GraphModule"]()


class GraphModule(nn.Module):
    """Holds a graph as two buffers, and beside them the frozen graph that they amount to.

    The buffers are the truth. Whoever writes into them or replaces them changes the graph.
    """

    def __init__(self, graph: LabelGraph) -> None:
        super().__init__()
        self.graph = graph

    @property
    def indices(self) -> Tensor:
        """The buffer of indices: [n, k], or one axis where that would be mostly padding."""
        return cast(Tensor, self.__getattr__("indices"))

    @property
    def values(self) -> Tensor:
        """The buffer of values: [n, k], or one for each edge."""
        return cast(Tensor, self.__getattr__("values"))

    @property
    def graph(self) -> LabelGraph:
        """The frozen graph. Modules with equal graphs share one. Assign to replace it."""
        if not torch.compiler.is_compiling():
            return self._read_buffers()
        if torch.compiler.is_dynamo_compiling():
            _update_graphs()
        unreplaced = self.indices is self._read[0] and self.values is self._read[1]
        return self._graph if unreplaced or torch.compiler.is_exporting() else self._read_buffers()

    @graph.setter
    def graph(self, graph: LabelGraph) -> None:
        check_graph(graph)
        self._graph = _shared(graph)
        self._on_device: dict[torch.device, LabelGraph] = {}
        self._own_copies(*_state(self._graph))
        self._read = self.indices, self.values
        self._stamp = _stamp(*self._read)
        _modules.add(self)

    def _read_buffers(self) -> LabelGraph:
        indices, values = parts = self.indices, self.values
        if indices is self._read[0] and values is self._read[1]:
            if self._stamp == _stamp(*parts) or (
                values.is_cuda and torch.cuda.is_current_stream_capturing()  # so it cannot wait
            ):
                return self._graph
        elif indices.ndim == 2 and not self._has_plain_buffers():
            return LabelGraph._trusted(Structure(indices), values)  # stand-ins from torch.func
        if not all(map(_same, parts, _state(self._graph))):  # DDP rewrites them at each step
            self._graph = _shared(LabelGraph._from_parts(_whole_numbers(indices), values))
            self._on_device[values.device] = self._graph  # outlives a replica of DataParallel
        self._read, self._stamp = parts, _stamp(*parts)
        return self._graph

    def _has_plain_buffers(self) -> bool:
        traced = torch.compiler.is_dynamo_compiling() or self.values.requires_grad
        return not traced and compat.is_plain(self.indices) and compat.is_plain(self.values)

    def _update_graph(self) -> None:
        if self._has_plain_buffers():
            with suppress(ValueError):  # if it is half loaded, it raises only when it is used
                self._read_buffers()

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        """As for any module. `torch.export` calls this before it hides the buffers.

        Args:
            *args: As for `torch.nn.Module.named_modules`.
            **kwargs: The same.
        """
        self._update_graph()
        return super().named_modules(*args, **kwargs)

    def _register(self, *parts: Tensor, persistent: bool = True) -> None:
        for name, part in zip(_NAMES, parts, strict=True):
            self.register_buffer(name, part, persistent)

    def _own_copies(self, *parts: Tensor) -> None:
        with torch.inference_mode(False):  # or writes into them would not be counted
            self._register(*(part.detach().clone().as_subclass(_GraphBuffer) for part in parts))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _NAMES and isinstance(value, Tensor):
            if value.requires_grad or isinstance(value, nn.Parameter):
                raise ValueError(
                    "a module's graph is constant; to learn its values, call propagate"
                )
            if value.ndim == 2 and self.indices.ndim == 1:
                self._own_copies(self.graph.indices, self.graph.values)
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Behind `to`, `half`, `type`, `to_empty` and their like. Indices are never cast."""
        indices, values = own = self.indices, self.values
        self._register(*[values.new_empty(0)] * 2)  # which show where `fn` leads
        try:
            super()._apply(fn, recurse)
            moved = self.values
        finally:
            self._register(*own)
        if values.is_meta and not moved.is_meta:  # a graph of zeros, until a state dict follows
            indices = torch.zeros_like(indices, device=moved.device)
            values = moved.new_zeros(values.shape)
            if indices.ndim == 1:
                indices[1 : len(indices) - len(values)] = len(values)
        elif (moved.device, moved.dtype) == (values.device, values.dtype):
            return self
        self._own_copies(indices.to(moved.device), values.to(moved))
        self._on_device = {}
        self._read_buffers()  # now, so that the old graph's memory is freed
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for key in (prefix + name for name in _NAMES):
            if type(destination[key]) is Tensor and compat.is_plain(destination[key]):
                destination[key] = destination[key].as_subclass(_GraphBuffer)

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
        own = self.indices, self.values
        self._register(*own, persistent=False)  # or torch would insist on their present shapes
        try:
            super()._load_from_state_dict(  # first, as its hooks may rename keys
                state_dict, prefix, local_metadata, strict, missing_keys, unexpected, error_msgs
            )
        finally:
            self._register(*own)
        unexpected_keys += [key for key in unexpected if key not in keys]
        missing_keys += [key for key in keys if strict and key not in state_dict]
        if not any(key in state_dict for key in keys):
            return
        indices, values = map(state_dict.get, keys, own)
        graph = LabelGraph._from_parts(_whole_numbers(indices), values)
        n, expected = graph._structure.n, self._graph._structure.n
        if n != expected:
            error_msgs.append(
                f"size mismatch for {keys[0]}: {n} labels, but {expected} in the model"
            )
        elif local_metadata.get("assign_to_params_buffers"):
            self.graph = graph
        else:
            self.graph = graph.to(self.values)

    def __getstate__(self) -> dict[str, Any]:
        derived = "_graph", "_on_device", "_read", "_stamp"
        return {key: x for key, x in super().__getstate__().items() if key not in derived}

    def __setstate__(self, state: dict[str, Any]) -> None:
        buffers, hooks = state["_buffers"], state["_load_state_dict_post_hooks"]
        for key in [key for key, hook in hooks.items() if hook is _check_loaded_graph]:
            del hooks[key]
        if buffers.pop("_anchor", None) is None:
            indices, values = map(buffers.get, _NAMES)
        else:  # in 0.2 the graph was no buffer
            indices, values = _state(state["_graph"])
        super().__setstate__(
            {key: x for key, x in state.items() if key not in ("_structure", "_elsewhere")}
        )
        self.graph = LabelGraph._from_parts(_whole_numbers(indices), values)
        self._own_copies(indices.long(), values)  # in their own shapes, even on the meta device


class _GraphBuffer(Tensor):
    """A plain tensor but for `copy_`, by which checkpoints load and moving averages are kept."""

    __torch_function__ = nn.Parameter.__torch_function__  # so results are plain tensors

    def copy_(self, other: Tensor, non_blocking: bool = False) -> Tensor:
        if other.is_floating_point() and not self.is_floating_point():
            # The average of 7 and 7 may come as 6.9999995, which torch would cut down to 6.
            other = other.to(self.device)
            unchanged = torch.isclose(other, self.to(other.dtype), rtol=1e-6, atol=0)
            other = torch.where(unchanged, self, other.round().long())
        super().copy_(other, non_blocking)
        _update_graphs()  # compiled code would not look
        return self

    def detach(self) -> Tensor:
        return super().detach().as_subclass(_GraphBuffer)

    # Writes through torch's own `.data` are not counted.
    data = property(detach, vars(Tensor.__base__)["data"].__set__)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return super().detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        return super().detach().__repr__(**options)


@compat.constant_when_compiled
def _update_graphs() -> None:
    for module in list(_modules):
        module._update_graph()


def _stamp(*parts: Tensor) -> list[tuple[int, int]]:
    """Changes with each write into them."""
    return [(x.data_ptr(), 0 if x.is_inference() else compat.write_count(x)) for x in parts]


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
