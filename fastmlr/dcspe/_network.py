from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fastmlr._core import checks
from fastmlr.dcspe._batches import affine
from fastmlr.dcspe._sparse_rows import Rows, SparseRows


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(dim=1, keepdim=True) + 1e-12).rsqrt()


@dataclass(frozen=True)
class _Architecture:
    finish_features: Callable[[Tensor], Tensor]  # the last step of Fp
    finish_labels: Callable[[Tensor], Tensor]  # the last step of Fe
    label_bias: bool
    has_head: bool


_ARCHITECTURES = {  # by the argument `paper`
    False: _Architecture(_unit, _unit, label_bias=False, has_head=True),
    True: _Architecture(lambda p: p, functional.leaky_relu, label_bias=True, has_head=False),
}


class DCSPENetwork(nn.Module):
    """The feature map Fp and the label map Fe into one latent space, and a linear head.

    Fp is an MLP with leaky ReLUs, and the head reads its last hidden layer. By default both maps
    give unit vectors, and Fe is linear. Inputs may be dense or sparse tensors.

    Args:
        n_features: the columns of `x`.
        n_labels: the columns of `y`.
        n_components: the size M of the latent space.
        hidden_size: the width of each hidden layer of Fp.
        hidden_layers: how many hidden layers Fp has.
        dropout: the rate after each hidden layer, in steps of 1/256.
        input_dropout: the rate on the features.
        paper: the published network: neither map is scaled to unit length, Fe ends in a leaky
            ReLU, and there is no head.
        generator: draws the weights and the dropout. Its device becomes the module's.

    Example:
        >>> import torch
        >>> from fastmlr.dcspe import DCSPENetwork
        >>> network = DCSPENetwork(n_features=20, n_labels=5, n_components=3, hidden_size=16)
        >>> points, logits = network(torch.randn(8, 20))
        >>> points.shape, logits.shape
        (torch.Size([8, 3]), torch.Size([8, 5]))
        >>> network.embed_labels(torch.eye(5)).shape
        torch.Size([5, 3])
    """

    def __init__(
        self,
        n_features: int,
        n_labels: int,
        n_components: int = 128,
        *,
        hidden_size: int = 512,
        hidden_layers: int = 1,
        dropout: float = 0.0,
        input_dropout: float = 0.0,
        paper: bool = False,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__()
        sizes = {
            "n_features": n_features,
            "n_labels": n_labels,
            "n_components": n_components,
            "hidden_size": hidden_size,
            "hidden_layers": hidden_layers,
        }
        for name, size in sizes.items():
            checks.integer(name, size, 1)
        self.dropout = checks.number("dropout", dropout, low=0, below=1)
        self.input_dropout = checks.number("input_dropout", input_dropout, low=0, below=1)
        self.paper, self.generator = paper, generator
        widths = (hidden_size if depth else n_features for depth in range(hidden_layers))
        self.hidden = nn.ModuleList(_Layer(width, hidden_size, generator) for width in widths)
        self.latent = _Layer(hidden_size, n_components, generator)
        # Without a bias only Fe's direction counts, so its rows start short and are soon outgrown.
        bias = self._architecture.label_bias
        bound = None if bias else 0.1 * (3 / n_components) ** 0.5
        self.labels = _Layer(n_labels, n_components, generator, bias=bias, bound=bound)
        has_head = self._architecture.has_head
        self.head: Any = _Layer(hidden_size, n_labels, generator) if has_head else None

    def forward(self, x: Rows) -> tuple[Tensor, Tensor | None]:
        """Runs Fp and the head, which share their hidden layers.

        Args:
            x: float32 features, [rows, n_features].

        Returns:
            Fp(x), [rows, n_components], and the head's logits, [rows, n_labels]. The paper's
            network has None for logits.
        """
        hidden = self._hidden(x)
        return self._project(hidden), None if self.head is None else self.head(hidden)

    def embed_features(self, x: Rows) -> Tensor:
        """Runs Fp without the head.

        Args:
            x: float32 features, [rows, n_features].

        Returns:
            Fp(x), [rows, n_components].
        """
        return self._project(self._hidden(x))

    def embed_labels(self, y: Rows) -> Tensor:
        """Runs Fe.

        Args:
            y: label sets as float32 zeros and ones, [rows, n_labels].

        Returns:
            Fe(y), [rows, n_components].
        """
        return self._architecture.finish_labels(self.labels(y))

    @property
    def _architecture(self) -> _Architecture:
        return _ARCHITECTURES[bool(self.paper)]

    def _hidden(self, x: Rows) -> Tensor:
        if isinstance(x, SparseRows):
            x = x.with_values(self._drop(x.values, self.input_dropout))
        elif x.layout == torch.strided:
            x = self._drop(x, self.input_dropout)
        else:
            coo = x.to_sparse_coo().coalesce()
            values = self._drop(coo.values(), self.input_dropout)
            x = torch.sparse_coo_tensor(coo.indices(), values, coo.shape, check_invariants=False)
        for layer in self.hidden:
            x = hidden = self._drop(functional.leaky_relu(layer(x)), self.dropout)
        return hidden

    def _project(self, hidden: Tensor) -> Tensor:
        return self._architecture.finish_features(self.latent(hidden))

    def _drop(self, x: Tensor, rate: float) -> Tensor:
        """Dropout from one random byte an element: drawing floats would cost a tenth of a step."""
        cut = min(round(256 * rate), 255)
        if not (self.training and cut):
            return x
        words = x.new_empty(x.numel() // 8 + 1, dtype=torch.int64)
        noise = words.random_(-(2**63), None, generator=self.generator).view(torch.uint8)
        kept = noise[: x.numel()].view(x.shape).ge_(cut).to(x.dtype)
        return x * kept.mul_(256 / (256 - cut))


class HeadByLabel(nn.Module):
    """The head while it trains. Its weight is [labels, inputs], so a step can take a few labels."""

    def __init__(self, head: "_Layer", bias: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(head.weight.detach().T.contiguous())
        self.bias = nn.Parameter(bias.to(self.weight))

    def forward(self, hidden: Tensor) -> Tensor:
        return functional.linear(hidden, self.weight, self.bias)

    def as_saved(self) -> "_Layer":
        with torch.device("meta"):
            head = _Layer(1, 1, None)
        head.weight, head.bias = nn.Parameter(self.weight.detach().T.contiguous()), self.bias
        return head.train(self.training)


class _Layer(nn.Module):
    """Linear, with a weight [inputs, outputs] whose rows a sparse input can gather."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        generator: torch.Generator | None,
        bias: bool = True,
        bound: float | None = None,
    ) -> None:
        super().__init__()
        bound = bound or inputs**-0.5
        device = generator.device if generator else None
        weight = torch.empty(inputs, outputs, dtype=torch.float32, device=device)
        self.weight = nn.Parameter(weight.uniform_(-bound, bound, generator=generator))
        self.bias = nn.Parameter(weight.new_zeros(outputs)) if bias else None

    def forward(self, x: Rows) -> Tensor:
        if self.bias is None:
            return x @ self.weight
        if isinstance(x, SparseRows):
            return (x @ self.weight).add_(self.bias)
        return (
            torch.addmm(self.bias, x, self.weight)
            if self.training
            else affine(x, self.weight, self.bias)
        )
