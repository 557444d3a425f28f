"""What every exact solver answers."""

from abc import ABC, abstractmethod
from typing import Literal

import torch
from torch import Tensor

from .matrices import cholesky, diagonal, factor_logdet, half_solve, identity, mm, on_rows
from .system import System
from .terms import FactoredTerm, Terms

Extent = Literal["variance", "point", "joint"] | int
"""How much of a covariance is wanted: (m, e), (m, e, e) or (m, e, m, e). A number g asks for the
joint covariance within each group of g consecutive points, (m / g, g, e, g, e)."""


def is_joint(extent: Extent) -> bool:
    return extent not in ("variance", "point")


def grouped(values: Tensor, extent: Extent, axis: int = 0) -> Tensor:
    """With the axis of the points split into their groups, if the extent has any."""
    return values.unflatten(axis, (-1, extent)) if isinstance(extent, int) else values


def outer(left: Tensor, right: Tensor, extent: Extent) -> Tensor:
    """The wanted part of left · right*, for sides of shape (m, e, k)."""
    if extent == "point":
        return mm(left, right.mH)
    term = FactoredTerm(grouped(left, extent), grouped(right, extent))
    return term.diagonal().real if extent == "variance" else term.dense()


class Factorization(ABC):
    """A factorization of a system C, made once and used often. Nothing here records a graph.

    The constructor raises `NotPositiveDefinite` if C is singular to working precision.
    """

    system: System
    logdet: Tensor

    @abstractmethod
    def solve(self, rhs: Tensor) -> Tensor:
        """C⁻¹ rhs, for real or complex vectors (n, q, k)."""

    @abstractmethod
    def logdet_gradient(self) -> list[Tensor]:
        """The gradient of log det C in `system.tensors`: C⁻¹, contracted with the structure."""

    def signal_gradient(self) -> list[Tensor]:
        """`logdet_gradient` without the noise's part. Override it where that part is costly."""
        return self.logdet_gradient()[:-1]

    @abstractmethod
    def inverse_blocks(self) -> Tensor:
        """The diagonal blocks of C⁻¹, (n, q, q)."""

    def inverse_diagonal(self) -> Tensor:
        """The diagonal of C⁻¹, (n, q)."""
        return diagonal(self.inverse_blocks()).real

    def gram(self, vectors: Tensor) -> Tensor:
        """V* C⁻¹ V, (k, k), for vectors V. Override it where half a solve will do."""
        return mm(vectors.flatten(0, 1).mH, self.solve(vectors).flatten(0, 1))

    def density_gradient(
        self, rhs: Tensor, solution: Tensor, weights: Tensor, logdet: float, noise: bool = True
    ) -> list[Tensor]:
        """That of Σ_k weights[k] · y_k* C⁻¹ y_k + logdet · log det C, given `solve(rhs)`.

        Unless `noise` is set, the last part may be left out.
        """
        of_outer = self.system.outer_gradient if noise else self.system.signal_gradient
        of_logdet = self.logdet_gradient if noise else self.signal_gradient
        gradient = of_outer(-solution * weights, solution)
        for i, part in enumerate(of_logdet() if logdet else ()):
            dtype = torch.promote_types(gradient[i].dtype, part.dtype)
            gradient[i] = gradient[i].to(dtype).add_(part, alpha=logdet)
        return gradient

    def explain(self, cross: Terms, extent: Extent) -> Tensor:
        """cross A* C⁻¹ A cross*: the covariance of new values that the observations explain."""
        m, e, _, _ = cross[0].shape
        columns = self.system.columns(cross)
        left, right = (
            side.flatten(0, 1).mH.unflatten(0, (m, e)) for side in (columns, self.solve(columns))
        )
        return outer(left, right, extent)

    def is_traceable(self, cross: Terms) -> bool:
        """Whether autograd through `explain` is right in `cross`, and cheaper than a solve."""
        return False

    def explain_cost(self, cross: Terms) -> int:
        """How many numbers `explain` holds for each new point, which sets the size of a chunk."""
        n, q = self.system.shape
        return n * q * cross[0].shape[1]


def _noise_factor(system: System) -> tuple[Tensor, Tensor]:
    """The Cholesky factors of the blocks of N, with the identity at gaps, and log det N."""
    (n, q), noise = system.shape, system.noise
    if system.observed is not None:
        both = system.observed[:, :, None] & system.observed[:, None, :]
        noise = torch.where(both, noise, identity(q, noise))
    factor = cholesky(noise)
    return factor, factor_logdet(factor) * (n / len(factor))


def whitener(system: System) -> tuple[Tensor, Tensor]:
    """Blocks W with W N W* = I on the observed values and zero at gaps, and log det N."""
    factor, logdet = _noise_factor(system)
    return system.mask(half_solve(factor, identity(factor.shape[-1], factor))), logdet


class NoiseAlone(Factorization):
    """The block diagonal N by itself, as if G were zero. The low-rank solvers start from it."""

    def __init__(self, system: System) -> None:
        self.system = system
        factor, self.logdet = _noise_factor(system)
        self.inverse = system.mask(torch.cholesky_inverse(factor))

    def solve(self, rhs: Tensor) -> Tensor:
        return on_rows(self.inverse, rhs)

    def logdet_gradient(self) -> list[Tensor]:
        return [self.system.pool(self.inverse_blocks())]

    def inverse_blocks(self) -> Tensor:
        return self.inverse.expand(self.system.shape[0], -1, -1)
