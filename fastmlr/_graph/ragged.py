"""A graph as a list of edges, in which a row costs what it holds."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

# A frozen graph also holds its dense matrix if it is this small, or has this share of all edges.
_ALWAYS_DENSE_LABELS, _DENSE_SHARE = 128, 0.1
_SHORTEST_PIECE = 64  # edges
_LINE = 16  # floats in a cache line


class Edges(NamedTuple):
    """A matrix or its transpose, row by row, as the kernels take it. Only `sources` is required."""

    # Row i reads the labels sources[offsets[i]:offsets[i + 1]], which are int32. Without offsets,
    # `sources` is a graph's int64 [n, k] indices.
    offsets: Tensor | None
    sources: Tensor
    places: Tensor | None = None  # of each edge's weight in the graph's values; None: in order
    schedule: Tensor | None = None  # this and `pieces` share out the work on a GPU: see `balance`
    pieces: Tensor | None = None
    # These are a frozen graph's, in float32. The matrices' rows are padded with zeros.
    weights: Tensor | None = None
    dense: Tensor | None = None
    dense_transposed: Tensor | None = None


class Ragged(NamedTuple):
    """A graph's edges in both directions. No user sees these tensors, so they never change."""

    n: int
    edge_count: int
    rows: Tensor  # int32 [edges], ascending
    edges: Edges
    transposed: Edges
    k: int  # the slots that the longest row needs

    @staticmethod
    def of(n: int, rows: Tensor, sources: Tensor) -> "Ragged":
        """From valid edges in the order of their rows. This waits for the device."""
        with torch.inference_mode(False):  # or autograd could never save these tensors
            rows, sources = rows.to(torch.int32, copy=True), sources.to(torch.int32, copy=True)
            columns, places = sources.sort(stable=True)
            edges = _by_rows(n, rows, sources, None)
            transposed = _by_rows(n, columns, rows[places], places)
        k = int(torch.bincount(rows, minlength=1).max())
        return Ragged(n, len(rows), rows, edges, transposed, max(k, 1))

    def to(self, device: torch.device) -> "Ragged":
        def moved(edges: Edges) -> Edges:
            return Edges._make(x if x is None else x.to(device) for x in edges)

        parts = self.rows.to(device), moved(self.edges), moved(self.transposed)
        return Ragged(self.n, self.edge_count, *parts, self.k)

    def prepared(self, values: Tensor) -> "Ragged":
        """With these constant values laid out for every route."""
        weights, n = values.float(), self.n
        edges = self.edges._replace(weights=weights)
        transposed = self.transposed._replace(places=None, weights=weights[self.transposed.places])
        if n <= _ALWAYS_DENSE_LABELS or self.edge_count >= _DENSE_SHARE * n * n:
            # With an odd number of lines a row, walking down a column uses every cache set.
            matrix, padding = self.to_dense(weights), (0, (-(-n // _LINE) | 1) * _LINE - n)
            a, b = (torch.nn.functional.pad(x, padding).contiguous() for x in (matrix, matrix.T))
            edges = edges._replace(dense=a, dense_transposed=b)
            transposed = transposed._replace(dense=b, dense_transposed=a)
        return self._replace(edges=edges, transposed=transposed)

    def to_slots(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Indices and values [n, k], with short rows padded by self-loops of weight 0."""
        assert self.edges.offsets is not None
        rows, k = self.rows.long(), self.k
        slots = torch.arange(self.edge_count, device=rows.device) - self.edges.offsets[rows]
        indices = torch.arange(self.n, device=rows.device)[:, None].repeat(1, k)
        indices[rows, slots] = self.edges.sources.long()
        return indices, values.new_zeros(self.n, k).index_put((rows, slots), values)

    def to_dense(self, values: Tensor) -> Tensor:
        places = self.rows.long() * self.n + self.edges.sources
        return sum_into(self.n * self.n, places, values).view(self.n, self.n)

    def softmax(self, scores: Tensor, absent: Tensor) -> Tensor:
        """Each row's softmax of `scores`, and 0 at the edges that are `absent`."""
        rows = self.rows.long()
        scores = scores.masked_fill(absent, torch.finfo(scores.dtype).min)
        highest = scores.new_zeros(self.n).scatter_reduce(
            0, rows, scores.detach(), "amax", include_self=False
        )
        powers = (scores - highest[rows]).exp()
        exact = powers if powers.is_mps else powers.double()  # a hub adds many small terms
        totals = sum_into(self.n, rows, exact).to(powers.dtype)
        return (powers / totals[rows]).masked_fill(absent, 0)


def sum_into(count: int, places: Tensor, terms: Tensor) -> Tensor:
    """[count, ...]: each of `terms` [len(places), ...] added at its place, in a fixed order."""
    totals = terms.new_zeros(count, *terms.shape[1:])
    if terms.is_cuda:  # where scatter_add races, and index_put sorts
        return totals.index_put((places,), terms, accumulate=True)
    spread = places.view(places.shape + (1,) * (terms.ndim - 1)).expand_as(terms)
    return totals.scatter_add(0, spread, terms)


def piece_shift(n: int, edge_count: int) -> int:
    """A piece is 2^shift edges: longer than most rows, and about as many as a hub has pieces."""
    return max(_SHORTEST_PIECE, 2 * edge_count // n, math.isqrt(n)).bit_length() - 1


def most_pieces(edge_count: int) -> int:
    """A bound that is simple enough for torch.compile to follow as sizes vary."""
    return edge_count // _SHORTEST_PIECE


def balance(offsets: Tensor, edge_count: int) -> tuple[Tensor, Tensor]:
    """What keeps rows of unequal lengths from idling a GPU. This does not wait for the device.

    The schedule lists the rows from longest to shortest. The list of edges is also cut into equal
    pieces, and a hub, which is longer than two, has the pieces within it summed apart. The second
    result holds the number of each piece, or −1 for one that is not within a hub. Both are int32.
    """
    lengths = offsets.diff()
    size = 1 << piece_shift(len(lengths), edge_count)
    numbers = torch.arange(most_pieces(edge_count), device=offsets.device)
    rows = torch.searchsorted(offsets[1:-1], numbers * size, right=True)
    within = ((numbers + 1) * size <= offsets[1:][rows]) & (lengths[rows] > 2 * size)
    schedule = lengths.int().argsort(descending=True, stable=True)
    return schedule.int(), numbers.where(within, -1).int()


def _by_rows(n: int, rows: Tensor, sources: Tensor, places: Tensor | None) -> Edges:
    offsets = torch.nn.functional.pad(torch.bincount(rows, minlength=n).cumsum(0), (1, 0))
    schedule, pieces = balance(offsets, len(rows))
    return Edges(offsets, sources, places, schedule, pieces[pieces >= 0])
