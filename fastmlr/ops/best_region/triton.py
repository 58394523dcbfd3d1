"""The vendor's products around fused kernels, for some regions at a time."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from fastmlr.kernels import best_region as kernels
from fastmlr.ops._runtime import gpu_selection, outputs, vendor
from fastmlr.ops._runtime.triton import blocks, floats, launch

CHUNK_ENTRIES = 2**23  # of the table of scores, which then fits an H100's L2 cache


def best_region(
    regions: Tensor, labels: Tensor, temperature: float | None, with_table: bool, in_pairs: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """It is never asked for a table, or for the CPU's pairs."""
    regions, labels, n = regions.detach(), labels.detach(), labels.shape[0]
    if regions.dtype != labels.dtype or labels.dtype == torch.float32:
        labels = _centred(labels, temperature)  # half types go to the tensor cores as they are
    scores, indices = outputs.selection(regions, n)

    def take_chunk(photo: int, region: int, chunk: Tensor) -> None:
        table, levels = vendor.product(chunk.to(labels.dtype).flatten(0, 1), labels.T), None
        if temperature is not None:
            rows = table.shape[0]
            height = gpu_selection.rows_of_a_program(rows, table.device)
            levels = table.new_empty(rows, dtype=torch.float64)
            launch(
                kernels.region_levels, (blocks(rows, height),), table, levels,
                rows, n, temperature, height, warps=4,
            )  # fmt: skip
        launch(
            kernels.best_regions, (chunk.shape[0] * blocks(n, kernels.LABELS),), table, levels,
            scores, indices, chunk.shape[1], n, photo, region, warps=4,
        )  # fmt: skip

    for chunk in _chunks(regions, n, CHUNK_ENTRIES):
        take_chunk(*chunk)  # in a function, so that its table is freed before the next is made
    return scores, indices, outputs.floats(regions, (), wanted=False)


def best_region_backward(
    upstream: Tensor,
    indices: Tensor,
    table: Tensor,
    regions: Tensor,
    labels: Tensor,
    temperature: float | None,
    with_regions: bool,
    with_labels: bool,
    in_pairs: bool,
) -> tuple[Tensor, Tensor]:
    """All in float32, as a region's slopes cancel."""
    for_regions = outputs.floats(regions, regions.shape, with_regions)
    for_labels = outputs.floats(labels, labels.shape, with_labels)
    labels, n = _centred(labels.detach(), temperature), labels.shape[0]
    upstream, indices = floats(upstream), indices.contiguous()

    def take_chunk(photo: int, region: int, chunk: Tensor) -> None:
        x, (photos, r, d) = chunk.float().flatten(0, 1), chunk.shape
        rows, height = photos * r, gpu_selection.rows_of_a_program(photos * r, x.device)
        scores = None if temperature is None else vendor.product(x, labels.T)
        slopes = outputs.floats(x, (rows, n))
        launch(
            kernels.region_slopes, (blocks(rows, height),), slopes, scores, upstream, indices,
            rows, r, n, photo, region, temperature or 1.0, height, warps=4,
        )  # fmt: skip
        if with_regions:
            first = photo * regions.shape[1] + region
            vendor.product(slopes, labels, for_regions.view(-1, d)[first : first + rows])
        if with_labels:
            for_labels.addmm_(slopes.T, x, beta=1 if photo or region else 0)

    for chunk in _chunks(regions.detach(), n, CHUNK_ENTRIES // 2):
        take_chunk(*chunk)
    return for_regions, for_labels


def _centred(labels: Tensor, temperature: float | None) -> Tensor:
    """In float32. Under competition, what all labels share cancels, so it is taken out."""
    labels = labels.float()
    return labels if temperature is None else labels - labels[:1]


def _chunks(regions: Tensor, n: int, entries: int) -> Iterator[tuple[int, int, Tensor]]:
    """Whole photos, or regions of one, each with the number of its first photo and region."""
    batch, r, d = regions.shape
    rows = max(16, entries // max(n, d))
    photos = blocks(batch, blocks(batch, max(1, rows // r)))  # in chunks of like sizes
    if photos == batch and r <= rows:
        yield 0, 0, regions
        return
    for photo, region in itertools.product(range(0, batch, photos), range(0, r, rows)):
        yield photo, region, regions[photo : photo + photos, region : region + rows]
