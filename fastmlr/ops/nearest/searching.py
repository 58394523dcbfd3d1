"""What `nearest` and `linear_topk` share: their checks, and the kernel behind both."""

from typing import Any

import torch
from torch import Tensor

from fastmlr._core import checks
from fastmlr.ops._runtime import outputs, routing
from fastmlr.ops._runtime.registration import Operator
from fastmlr.ops.nearest.codebook import Codebook, check_rows

METRIC_NUMBERS = {"euclidean": 0, "cosine": 1, "dot": 2}  # as both back ends' kernels take them


def check_search(
    names: tuple[str, str],
    queries: Tensor,
    codebook: Tensor | Codebook,
    k: int,
    bias: Tensor | None,
    exclude: Tensor | None,
    backend: str,
) -> tuple[int, str]:
    """Returns k and the back end. `names` are the op's own for `queries` and `codebook`."""
    queries_name, rows_name = names
    checks.tensor(queries_name, queries, (2,), "[count, d]")
    if isinstance(codebook, Codebook):
        rows = codebook._rows
    else:
        check_rows(rows_name, rows := codebook)
    (count, d), (n, width) = queries.shape, rows.shape
    # A small search takes a few microseconds, so checks that are sure to pass are not called.
    on_cpu = queries.is_cpu
    if width != d:
        checks.shape(rows_name, rows, (n, d), f"to match {queries_name}")
    if not (on_cpu and rows.is_cpu):
        checks.same_device(rows_name, rows, queries_name, queries)
    k = checks.integer("k", k, 1, n)
    name, widest = (rows_name, rows) if rows.dtype == torch.float64 else (queries_name, queries)
    if bias is not None:
        checks.tensor("bias", bias, (1,), "[n]")
        if not (on_cpu and bias.is_cpu and bias.shape[0] == n):
            checks.shape("bias", bias, (n,), "to match weight")
            checks.same_device("bias", bias, queries_name, queries)
        if bias.dtype == torch.float64:
            name, widest = "bias", bias
    if exclude is not None:
        _check_exclude(exclude, count)
        checks.same_device("exclude", exclude, queries_name, queries)
    op = "nearest" if queries_name == "queries" else "linear_topk"
    return k, routing.choose(backend, "triton", name, widest, op)


def _check_exclude(exclude: Tensor, count: int) -> None:
    if not isinstance(exclude, Tensor):
        raise TypeError(f"exclude must be a torch.Tensor, got {type(exclude).__name__}")
    if exclude.dtype != torch.int64:
        raise TypeError(f"exclude must be int64 row numbers, padded with -1, got {exclude.dtype}")
    if exclude.layout != torch.strided:
        raise TypeError(f"exclude must be a dense tensor, got {exclude.layout}")
    if exclude.ndim != 2 or exclude.shape[0] != count:
        raise ValueError(
            f"exclude must have shape [{count}, p], a row for each query, got {list(exclude.shape)}"
        )


def search(
    backend: str,
    queries: Tensor,
    codebook: Tensor | Codebook,
    k: int,
    metric: str,
    bias: Tensor | None,
    exclude: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The kernels' values and indices, for checked arguments. `metric` may also be "dot"."""
    if isinstance(codebook, Codebook):
        rows, packed = codebook._rows, codebook._packed if codebook._backend == backend else []
    else:
        rows, packed = codebook.detach() if codebook.requires_grad else codebook, []
    found: tuple[Tensor, Tensor] = _search(
        backend,
        queries.detach() if queries.requires_grad else queries,
        rows,
        packed,
        bias.detach() if bias is not None and bias.requires_grad else bias,
        None if exclude is None or exclude.shape[1] == 0 else exclude,
        k,
        metric,
    )
    return found


@Operator
def _search(
    backend: str, queries: Tensor, rows: Tensor, packed: list[Tensor], bias: Tensor | None,
    exclude: Tensor | None, k: int, metric: str,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    launchers = routing.launchers("fastmlr.ops.nearest", backend)
    return launchers.search(queries, rows, packed, bias, exclude, k, metric)


@_search.register_fake
def _(
    backend: str, queries: Tensor, rows: Tensor, packed: list[Tensor], bias: Tensor | None,
    exclude: Tensor | None, k: int, metric: str,
) -> Any:  # fmt: skip
    return outputs.selection(queries, k)
