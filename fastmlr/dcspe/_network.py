from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from fastmlr._core import checks
from fastmlr.dcspe._sparse import Rows, SparseRows


class DCSPENetwork(nn.Module):
    """The feature map Fp, the label map Fe and, except as in the paper, a linear head.

    By default both maps give unit vectors and Fe is linear. With `paper=True` they are left
    unscaled, Fe ends in a leaky ReLU, and there is no head. Inputs may be sparse tensors. Weights
    and dropout are drawn from `generator`, whose device is the module's.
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
        widths = [n_features] + [hidden_size] * (hidden_layers - 1)
        self.hidden = nn.ModuleList(_Layer(width, hidden_size, generator) for width in widths)
        self.latent = _Layer(hidden_size, n_components, generator)
        # Without a bias only Fe's direction counts, so its rows start short and are soon outgrown.
        bound = None if paper else 0.1 * (3 / n_components) ** 0.5
        self.labels = _Layer(n_labels, n_components, generator, bias=paper, bound=bound)
        self.head = None if paper else _Layer(hidden_size, n_labels, generator)

    def forward(self, x: Rows) -> tuple[Tensor, Tensor | None]:
        """Fp(x) [rows, n_components], and the head's logits [rows, n_labels]."""
        hidden = self._hidden(x)
        return self._project(hidden), None if self.head is None else self.head(hidden)

    def embed_features(self, x: Rows) -> Tensor:
        """Fp(x) alone."""
        return self._project(self._hidden(x))

    def embed_labels(self, y: Rows) -> Tensor:
        """Fe(y) [rows, n_components], for 0/1 floats."""
        e = self.labels(y)
        return functional.leaky_relu(e) if self.paper else _unit(e)

    def _hidden(self, x: Rows) -> Tensor:
        if isinstance(x, SparseRows):
            x = replace(x, values=self._drop(x.values, self.input_dropout))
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
        p: Tensor = self.latent(hidden)
        return p if self.paper else _unit(p)

    def _drop(self, x: Tensor, rate: float) -> Tensor:
        """Dropout from one random byte an element: drawing floats would cost a tenth of a step."""
        cut = min(round(256 * rate), 255)
        if not (self.training and cut):
            return x
        words = x.new_empty(x.numel() // 8 + 1, dtype=torch.int64)
        noise = words.random_(-(2**63), None, generator=self.generator).view(torch.uint8)
        kept = (noise[: x.numel()].view(x.shape) >= cut).view(torch.uint8).to(x.dtype)
        return x * kept.mul_(256 / (256 - cut))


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
            return x @ self.weight + self.bias
        return torch.addmm(self.bias, x, self.weight)


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(dim=1, keepdim=True) + 1e-12).rsqrt()
