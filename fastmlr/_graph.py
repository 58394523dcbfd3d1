"""The sparse label graph that `topk_prior` makes and `propagate` and `sasc` use."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastmlr._core import checks

_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


class Structure:
    """A graph's indices and their cached transpose, shared by graphs that differ only in values."""

    def __init__(self, indices: Tensor) -> None:
        self.indices = indices
        self._cache: tuple[object, tuple[Tensor, Tensor]] | None = None

    def __getstate__(self) -> dict[str, object]:
        return {"indices": self.indices, "_cache": None}  # a copy restarts the version count

    def transpose(self, build: Callable[[Tensor], tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        indices = self.indices
        if (
            torch.compiler.is_compiling()
            or indices.is_inference()
            or (indices.is_cuda and torch.cuda.is_current_stream_capturing())
        ):
            return build(indices)
        # The version count shows a write in place, such as load_state_dict makes to a buffer.
        # A transpose that another stream was to build may not be there yet.
        stream = torch.cuda.current_stream(indices.device).cuda_stream if indices.is_cuda else None
        cache, key = self._cache, (indices._version, stream)
        if cache is None or cache[0] != key:
            cache = self._cache = key, build(indices)
        return cache[1]


class LabelGraph:
    """An n × n matrix with k slots per row: `A[i, indices[i, s]] += values[i, s]`.

    The constructor copies and checks `indices`. It keeps `values` itself, so gradients reach them.
    """

    __module__ = "fastmlr"

    def __init__(self, indices: Tensor, values: Tensor) -> None:
        if not isinstance(indices, Tensor) or indices.dtype not in _INTEGERS:
            got = indices.dtype if isinstance(indices, Tensor) else type(indices).__name__
            raise TypeError(f"indices must be an integer torch.Tensor, got {got}")
        if indices.ndim != 2 or indices.numel() == 0:
            raise ValueError(
                f"indices must have a non-empty shape [n, k], got {list(indices.shape)}"
            )
        _check_values(values, indices)
        lowest, highest = map(int, torch.aminmax(indices))
        if lowest < 0 or highest >= len(indices):
            raise ValueError(
                f"indices must lie in [0, {len(indices)}), got {lowest if lowest < 0 else highest}"
            )
        self._structure = Structure(
            indices.to(torch.int64, copy=True, memory_format=torch.contiguous_format)
        )
        self._values = values

    @staticmethod
    def _trusted(structure: Structure, values: Tensor) -> "LabelGraph":
        """A graph from parts known to be valid: no copy and no wait for the device."""
        graph = object.__new__(LabelGraph)
        graph._structure, graph._values = structure, values
        return graph

    @staticmethod
    def from_matrix(adjacency: Any) -> "LabelGraph":
        """The non-zero entries of a square torch, NumPy or SciPy matrix, dense or sparse.

        k is the length of the longest row. Shorter rows are padded with self-loops of weight 0.
        """
        entries = _sparse_entries(adjacency)
        (rows, columns), weights, n = entries.indices(), entries.values(), len(entries)
        lengths = torch.bincount(rows, minlength=n)
        slots = torch.arange(len(rows), device=rows.device) - (lengths.cumsum(0) - lengths)[rows]
        k = max(int(lengths.max()), 1)
        indices = torch.arange(n, device=rows.device)[:, None].repeat(1, k)
        indices[rows, slots] = columns
        return LabelGraph(indices, weights.new_zeros(n, k).index_put((rows, slots), weights))

    @property
    def indices(self) -> Tensor:
        """int64 [n, k]."""
        return self._structure.indices

    @property
    def values(self) -> Tensor:
        """[n, k]."""
        return self._values

    def with_values(self, values: Tensor) -> "LabelGraph":
        """The same edges with other weights."""
        _check_values(values, self.indices)
        return LabelGraph._trusted(self._structure, values)

    def softmax(self, tau: float) -> "LabelGraph":
        """Each row's softmax of `values / tau` over its non-zero slots; the others stay 0."""
        tau = checks.positive("tau", tau)
        values = self.values.to(torch.promote_types(self.values.dtype, torch.float32))
        absent = values == 0
        lowest = torch.finfo(values.dtype).min  # not -inf: an empty row must not give NaN
        weights = (values / tau).masked_fill(absent, lowest).softmax(dim=1)
        return LabelGraph._trusted(self._structure, weights.masked_fill(absent, 0))

    def to(self, *args: Any, **kwargs: Any) -> "LabelGraph":
        """As `Tensor.to`. A dtype applies to the values alone."""
        values = self.values.to(*args, **kwargs)
        moved = values.device != self.indices.device
        structure = Structure(self.indices.to(values.device)) if moved else self._structure
        return LabelGraph._trusted(structure, self.values).with_values(values)

    def to_dense(self) -> Tensor:
        """[n, n]."""
        n = len(self.indices)
        return self.values.new_zeros(n, n).scatter_add(1, self.indices, self.values)

    def __repr__(self) -> str:
        n, k = self.indices.shape
        return f"LabelGraph(n={n}, k={k}, dtype={self.values.dtype}, device={self.values.device})"


def check_graph(graph: object) -> None:
    if not isinstance(graph, LabelGraph):
        raise TypeError(
            f"graph must be a LabelGraph, got {type(graph).__name__}; "
            "LabelGraph.from_matrix converts an adjacency matrix"
        )


def _check_values(values: Tensor, indices: Tensor) -> None:
    checks.tensor("values", values, (2,), "[n, k]")
    checks.shape("values", values, indices.shape, "like indices")
    checks.same_device("values", values, "indices", indices)


def _sparse_entries(adjacency: Any) -> Tensor:
    """A coalesced floating-point COO tensor."""
    if hasattr(adjacency, "tocoo"):  # SciPy
        coo = adjacency.tocoo()
        positions = torch.stack([torch.tensor(axis) for axis in coo.coords])
        adjacency = torch.sparse_coo_tensor(positions, coo.data, coo.shape, check_invariants=True)
    elif not isinstance(adjacency, Tensor):
        if not hasattr(adjacency, "__array__"):
            raise TypeError(
                f"adjacency must be a torch, NumPy or SciPy matrix, got {type(adjacency).__name__}"
            )
        adjacency = torch.from_numpy(adjacency.__array__().copy())
    if adjacency.ndim != 2 or not 0 < adjacency.shape[0] == adjacency.shape[1]:
        raise ValueError(
            f"adjacency must have a non-empty shape [n, n], got {list(adjacency.shape)}"
        )
    if adjacency.is_complex():
        raise TypeError(f"adjacency must be real, got {adjacency.dtype}")
    entries: Tensor = adjacency if adjacency.is_floating_point() else adjacency.float()
    return entries.to_sparse_coo().coalesce()
