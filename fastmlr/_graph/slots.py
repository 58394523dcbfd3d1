"""A graph as k slots a row, whose indices the user can see and even overwrite."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fastmlr._core import compat
from fastmlr._graph.ragged import Edges, Ragged

_FEWEST_SLOTS_TO_FOLD = 2**16


class Folding(NamedTuple):
    """Padded slots as edges: the run of equal indices that ends a row becomes one edge."""

    ragged: Ragged
    places: Tensor  # [edges], among the flattened slots
    last: Tensor  # [n]: each row's last edge
    padding: Tensor  # bool [n, k]: the slots whose weights that edge takes over

    def weights(self, values: Tensor) -> Tensor:
        precision = torch.promote_types(values.dtype, torch.float32)
        extra = torch.where(self.padding, values, 0).sum(dim=1, dtype=precision)
        return values.flatten()[self.places].to(precision).index_add(0, self.last, extra)


class Structure:
    """A graph's indices and what follows from them, shared by graphs that differ only in values."""

    def __init__(self, indices: Tensor) -> None:
        self.indices = indices
        (self.n, self.k), self.edge_count = indices.shape, indices.numel()
        self._cache: tuple[object, Edges] | None = None
        self._folding: tuple[int, Folding] | None = None

    @staticmethod
    def inspected(indices: Tensor) -> "Structure":
        """Finds out whether most slots are padding. This waits for the device."""
        structure = Structure(indices)
        if structure._sees_writes() and _is_mostly_padding(indices):
            with torch.inference_mode(False):
                structure._folding = compat.write_count(indices), _fold(indices)
        return structure

    def folding(self) -> Folding | None:
        if self._folding is None or not self._sees_writes():
            return None
        writes, folding = self._folding
        return folding if writes == compat.write_count(self.indices) else None

    def transpose(self, build: Callable[[Tensor], Edges]) -> Edges:
        indices = self.indices
        if not self._sees_writes():
            return build(indices)
        # A transpose that another stream was to build may not be there yet.
        stream = torch.cuda.current_stream(indices.device).cuda_stream if indices.is_cuda else None
        cache, key = self._cache, (compat.write_count(indices), stream)
        if cache is None or cache[0] != key:
            cache = self._cache = key, build(indices)
        return cache[1]

    def _sees_writes(self) -> bool:
        """Whether a change of the indices in place would be noticed before their next use."""
        return not (
            torch.compiler.is_compiling()
            or self.indices.is_inference()
            or (self.indices.is_cuda and torch.cuda.is_current_stream_capturing())
        )


def _is_mostly_padding(indices: Tensor) -> bool:
    """A quick guess: in most rows, the slot a quarter of the way along equals the last."""
    n, k = indices.shape
    if k < 8 or n * k < _FEWEST_SLOTS_TO_FOLD or indices.is_meta:
        return False
    return 2 * int((indices[:, k // 4] == indices[:, -1]).sum()) > n


def _fold(indices: Tensor) -> Folding:
    n, k = indices.shape
    found, run = (indices != indices[:, -1:]).flip(1).max(dim=1)  # the first from the end
    lengths = torch.where(found, k + 1 - run, 1)
    padding = torch.arange(k, device=indices.device) >= lengths[:, None]
    places = (~padding).flatten().nonzero()[:, 0]
    ragged = Ragged.of(n, places // k, indices.flatten()[places])
    return Folding(ragged, places, lengths.cumsum(0) - 1, padding)
