from torch import Tensor
from torch.optim.optimizer import ParamsT

from fastmlr._core import checks
from fastmlr.ops._runtime.routing import Backend
from fastmlr.ops.update_rows.update import Rule
from fastmlr.optim._base import Group, RowOptimiser


class RowAdam(RowOptimiser):
    """AdamW that touches only the rows of a row-sparse gradient. On a dense one it is AdamW.

    Sampled labels and `torch.nn.Embedding(sparse=True)` give such gradients. The state is float32
    for half-precision weights too, which are rounded at random so that small steps add up.

    Args:
        params: Parameters, or groups of them with settings of their own.
        lr: The learning rate. For a schedule under a CUDA graph, a tensor on the GPU.
        betas: What a step keeps of the gradient's running mean, and of its running mean square.
            If the first is 0 no mean is stored, which halves the state.
        eps: Added to the root of the mean square.
        weight_decay: A row that is updated shrinks by `lr * weight_decay` of itself.
        catch_up: Whether a row first makes up for the steps that did not name it: its weights decay
            and its state fades as they would have under gradients of 0, at the present rate.
        backend: "auto", "cpu", "triton" or "reference".

    Example:
        >>> import torch, fastmlr
        >>> table = torch.nn.Embedding.from_pretrained(torch.zeros(4, 2), freeze=False, sparse=True)
        >>> optimiser = fastmlr.optim.RowAdam(table.parameters(), lr=0.1)
        >>> table(torch.tensor([2])).sum().backward()
        >>> optimiser.step()
        >>> table.weight.detach()[:, 0]
        tensor([ 0.0000,  0.0000, -0.1000,  0.0000])
    """

    _SQUARES = "exp_avg_sq"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        catch_up: bool = False,
        backend: Backend = "auto",
    ) -> None:
        settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, settings | {"catch_up": catch_up, "backend": backend})

    def _rule(self, group: Group) -> Rule:
        beta1, beta2 = group["betas"]
        return Rule("adam", group["lr"], beta1, beta2, group["eps"], group["weight_decay"])

    def _squares_shape(self, parameter: Tensor) -> tuple[int, ...]:
        return parameter.shape

    def _check_settings(self, group: Group) -> None:
        super()._check_settings(group)
        betas = group["betas"]
        if not isinstance(betas, (tuple, list)) or len(betas) != 2:
            raise ValueError(f"betas must be two numbers, got {betas!r}")
        for beta in betas:
            checks.number("each of betas", beta, low=0, below=1)


class RowAdagrad(RowOptimiser):
    """Adagrad with one number of state for each row: the sum of its gradients' mean squares.

    It touches only the rows of a row-sparse gradient, and takes dense ones too. Rows lie along a
    parameter's first axis, so on a vector it is plain Adagrad. Half-precision weights are rounded
    up or down at random, so that small steps add up.

    Args:
        params: Parameters, or groups of them with settings of their own.
        lr: The learning rate. For a schedule under a CUDA graph, a tensor on the GPU.
        eps: Added to the root of a row's sum.
        weight_decay: A row that is updated shrinks by `lr * weight_decay` of itself.
        catch_up: Whether a row first takes the decay of the steps that did not name it, at the
            present rate.
        backend: "auto", "cpu", "triton" or "reference".

    Example:
        >>> import torch, fastmlr
        >>> table = torch.nn.Embedding(4, 128, sparse=True)
        >>> optimiser = fastmlr.optim.RowAdagrad(table.parameters())
        >>> (3 * table(torch.tensor([2]))).sum().backward()
        >>> optimiser.step()
        >>> optimiser.state[table.weight]["sum"]
        tensor([0., 0., 9., 0.])
    """

    _SQUARES = "sum"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        *,
        eps: float = 1e-10,
        weight_decay: float = 0,
        catch_up: bool = False,
        backend: Backend = "auto",
    ) -> None:
        settings = {"lr": lr, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, settings | {"catch_up": catch_up, "backend": backend})

    def _rule(self, group: Group) -> Rule:
        return Rule("adagrad", group["lr"], 0, 0, group["eps"], group["weight_decay"])

    def _squares_shape(self, parameter: Tensor) -> tuple[int, ...]:
        return parameter.shape[:1] or (1,)
