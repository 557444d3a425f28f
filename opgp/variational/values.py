"""The learned law q of the whitened values at M inducing points, whose prior is standard normal."""

from typing import Any, NamedTuple

import gpytorch
import torch
from gpytorch.variational import _VariationalDistribution
from torch import Tensor, nn

from .._utils.arrays import pack, unpack, with_precision
from .._utils.guards import guarded
from .._utils.memory import require_memory
from ..linalg.matrices import diagonal, identity, mm, on_outputs, squared_modulus
from ..linalg.terms import Noise


class Values(NamedTuple):
    """A Gaussian law of (M, d) values, circular if complex.

    With a `basis`, (d, d), the covariance is Σ_j R_j R_j* ⊗ b_j b_j* for its columns b_j and lower
    triangular `roots` R_j, (d, M, M). Without one it is R R* for a single root, (1, Md, Md).
    """

    mean: Tensor
    roots: Tensor
    basis: Tensor | None

    def divergence(self) -> Tensor:
        """The Kullback-Leibler divergence from the standard normal law."""
        traces = squared_modulus(self.roots).sum((1, 2))
        logdet = squared_modulus(diagonal(self.roots)).log().sum()
        if self.basis is not None:
            traces = traces * squared_modulus(self.basis).sum(0)
            logdet = logdet + 2 * len(self.mean) * torch.linalg.slogdet(self.basis)[1]
        twice = traces.sum() + squared_modulus(self.mean).sum() - self.mean.numel() - logdet
        return twice if self.mean.is_complex() else twice / 2

    def draw(self, noise: Noise) -> Tensor:
        """(M, d, count), of mean zero."""
        draws = mm(self.roots, noise(*self.roots.shape[:2]))
        if self.basis is None:
            return draws[0].unflatten(0, self.mean.shape)
        return on_outputs(self.basis, draws.transpose(0, 1))


class LearnedValues(_VariationalDistribution):
    """The parameters of `Values`, which start at the prior. GPyTorch's own laws are real only."""

    def __init__(self, count: int, d: int, like: Tensor, *, full: bool) -> None:
        super().__init__(count * d)
        blocks, size = (1, count * d) if full else (d, count)
        require_memory(
            8 * blocks * size**2 * like.element_size(),
            like.device,
            f"Training the covariance of {count * d:,} inducing values",
            "Use fewer inducing_points.",
        )
        self.raw_mean = nn.Parameter(pack(like.new_zeros(count, d)))
        self.raw_roots = nn.Parameter(pack(identity(size, like).repeat(blocks, 1, 1)))
        self.raw_basis = None if full else nn.Parameter(pack(identity(d, like)))

    def forward(self, dtype: torch.dtype | None = None) -> Values:
        def read(raw: Tensor) -> Tensor:
            return with_precision(unpack(raw), dtype or raw.dtype)

        basis = None if self.raw_basis is None else read(self.raw_basis)
        return Values(read(self.raw_mean), read(self.raw_roots).tril(), basis)

    def initialize_variational_distribution(self, prior_dist: Any) -> None:
        """Whitened values need nothing from the prior."""


@guarded
class Strategy(gpytorch.Module):
    """The inducing points and their values, where GPyTorch's objectives look for them."""

    def __init__(self, points: Tensor, values: LearnedValues, *, learned: bool) -> None:
        super().__init__()
        self.values = values
        if learned:
            self.inducing_points = nn.Parameter(points)
        else:
            self.register_buffer("inducing_points", points)

    def kl_divergence(self) -> Tensor:
        return self.values().divergence()

    def get_fantasy_model(self, **_: Any) -> None:
        raise NotImplementedError("A VariationalModel takes in new data by training on them.")
