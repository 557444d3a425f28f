"""Separable terms on a complete grid, in a basis where the outputs are independent.

For C = Σ_t K_t ⊗ B_t + I ⊗ Σ, a matrix T that makes every T B_t T* and T Σ T* diagonal leaves
d scalar systems C_j = Σ_t μ_tj K_t + ν_j I. One term always has such a T.
"""

import math
from abc import abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from .factorization import Extent, Factorization, grouped, is_joint
from .matrices import (
    NotPositiveDefinite,
    cholesky,
    diagonal,
    factor_inverse,
    factor_logdet,
    factor_solve,
    half_solve,
    hermitian_product,
    identity,
    mm,
    on_outputs,
    on_points,
    sandwich,
    squared_modulus,
)
from .system import System
from .terms import SeparableTerm, TensorTerm, Terms, multiplied_out, total


class OutputBasis(NamedTuple):
    matrix: Tensor  # T, (d, d)
    signal: Tensor  # μ, (terms, d)
    noise: Tensor  # ν, (d,)
    logdet: Tensor  # -log det(T T*)

    def restore(self, values: Tensor) -> Tensor:
        """T* diag(values) T, for values (..., d)."""
        return (self.matrix.mH * values[..., None, :]) @ self.matrix


def decoupling_basis(system: System) -> OutputBasis | None:
    """The basis in which the outputs are independent, or None if there is none.

    It whitens the covariance at a point, signal and noise together, so that either may be
    singular and the rounding error is that of forming C itself.
    """
    terms, noise = system.terms, system.noise[0]
    levels = [diagonal(t.kernel).real.mean().abs().item() or 1.0 for t in system.separable_terms]
    levels = levels or [1.0] * len(terms)  # Markov terms
    couplings = [level * t.coupling for level, t in zip(levels, terms, strict=True)]  # type: ignore[attr-defined]
    factor = cholesky(total([noise, *couplings]))
    whiten = half_solve(factor, identity(len(noise), factor))
    if len(terms) == 1:
        shares, vectors = torch.linalg.eigh(sandwich(whiten, noise))
        signal = (1 - shares)[None] / levels[0]
        return OutputBasis(vectors.mH @ whiten, signal, shares, factor_logdet(factor))
    # Commuting matrices share the eigenvectors of a generic combination of them.
    generic = total((t + 2) ** 0.5 * coupling for t, coupling in enumerate(couplings))
    matrix = torch.linalg.eigh(sandwich(whiten, generic)).eigenvectors.mH @ whiten
    parts = torch.stack([*couplings, noise])
    matrix = matrix + _turn(sandwich(matrix, parts)).mH @ matrix
    rotated = sandwich(matrix, parts)
    shares = diagonal(rotated).real
    eps = torch.finfo(shares.dtype).eps
    rounding = 4 * eps * sandwich(matrix.abs(), parts.abs().sum(0))  # of the couplings' entries
    limit = rounding.clamp(64 * eps, 64 * eps**0.75)
    if ((rotated - torch.diag_embed(shares)).abs() > limit).any():
        return None
    signal = shares[:-1] / shares.new_tensor(levels)[:, None]
    return OutputBasis(matrix, signal, shares[-1], factor_logdet(factor))


def _turn(rotated: Tensor) -> Tensor:
    """The tiny skew E for which I + E makes all these nearly diagonal matrices most so.

    It parts two eigenvectors whose eigenvalues happen to lie close in the generic combination.
    """
    values = diagonal(rotated).real
    gaps = values[:, None] - values[..., None]
    turn = (rotated * gaps).sum(0) / gaps.square().sum(0).clamp_min(1e-4)
    return turn.where(turn.abs() < torch.finfo(values.dtype).eps ** 0.5, 0)


class Decoupled(Factorization):
    """The change of basis. A subclass factors the scalar systems, whose inverses are P_j."""

    def __init__(self, system: System) -> None:
        basis = decoupling_basis(system)
        assert basis is not None, "planned only for couplings that commute"
        self.system, self.basis = system, basis
        self.kernels = [term.kernel for term in system.separable_terms]
        self.logdet = self._factor() + system.shape[0] * basis.logdet

    @abstractmethod
    def _factor(self) -> Tensor:
        """Factors the systems and returns Σ_j log det C_j."""

    @abstractmethod
    def _solve(self, rhs: Tensor) -> Tensor:
        """P_j rhs[:, j] for every j."""

    @abstractmethod
    def _contractions(self) -> tuple[list[Tensor], Tensor, Tensor]:
        """Σ_j μ_tj P_j for each t; tr(K_t P_j) as (terms, d); tr(P_j) as (d,)."""

    @abstractmethod
    def _inverse_diagonals(self) -> Tensor:
        """The diagonal of each P_j, (n, d)."""

    @abstractmethod
    def _quadratics(self, cross: Tensor, extent: Extent) -> Tensor:
        """cross P_j cross* as (..., m, m, d) for a joint extent, else its diagonal as (m, d)."""

    def solve(self, rhs: Tensor) -> Tensor:
        return on_outputs(self.basis.matrix.mH, self._solve(on_outputs(self.basis.matrix, rhs)))

    def logdet_gradient(self) -> list[Tensor]:
        kernels, signal_traces, traces = self._contractions()
        pairs = zip(kernels, self.basis.restore(signal_traces), strict=True)
        return [*(part for pair in pairs for part in pair), self.basis.restore(traces)[None]]

    def inverse_blocks(self) -> Tensor:
        return self.basis.restore(self._inverse_diagonals())

    def inverse_diagonal(self) -> Tensor:
        return self._inverse_diagonals() @ squared_modulus(self.basis.matrix)

    def explain(self, cross: Terms, extent: Extent) -> Tensor:
        term = sole_separable(cross)
        if term is None:
            return super().explain(cross, extent)
        mixing = mm(term.coupling, self.basis.matrix.mH)
        quadratics = self._quadratics(term.kernel, extent)
        if extent == "variance":
            return quadratics @ squared_modulus(mixing).T
        blocks = mm(mixing * quadratics[..., None, :], mixing.mH)
        return blocks.transpose(-3, -2) if is_joint(extent) else blocks

    def is_traceable(self, cross: Terms) -> bool:
        return len(cross) == 1 and isinstance(cross[0], SeparableTerm)

    def explain_cost(self, cross: Terms) -> int:
        fast = len(cross) == 1 and isinstance(cross[0], SeparableTerm | TensorTerm)
        return 2 * sum(self.system.shape) if fast else super().explain_cost(cross)


def sole_separable(terms: Terms) -> SeparableTerm | None:
    term = multiplied_out(terms[0]) if len(terms) == 1 else None
    return term if isinstance(term, SeparableTerm) else None


def column_products(whitened: Tensor, extent: Extent) -> Tensor:
    """W* W for a joint extent, else its diagonal."""
    if not is_joint(extent):
        return squared_modulus(whitened).sum(-2)
    rows = grouped(whitened.mH, extent, -2)
    return rows @ rows.mH


class OutputCholesky(Decoupled):
    """One Cholesky factorization for each output: d n³ operations for a step."""

    def _factor(self) -> Tensor:
        self.factors: list[Tensor] = []
        systems = torch.cat([self.basis.signal, self.basis.noise[None]]).T
        alike = torch.isclose(systems, systems.roll(1, 0), 16 * torch.finfo(systems.dtype).eps, 0)
        for (*signal, noise), repeat in zip(systems, alike.all(1).tolist(), strict=True):
            if repeat and self.factors:  # as under an identity coupling
                self.factors.append(self.factors[-1])
                continue
            matrix = total(share * k for share, k in zip(signal, self.kernels, strict=True))
            diagonal(matrix).add_(noise)
            self.factors.append(cholesky(matrix))
        return total(map(factor_logdet, self.factors))

    def _solve(self, rhs: Tensor) -> Tensor:
        return torch.stack(list(map(factor_solve, self.factors, rhs.unbind(1))), 1)

    def _contractions(self) -> tuple[list[Tensor], Tensor, Tensor]:
        sums = [self.factors[0].new_zeros(kernel.shape) for kernel in self.kernels]
        flat = [kernel.to(sums[0].dtype).flatten() for kernel in self.kernels]
        traces, inverse = [], torch.empty_like(sums[0])
        for factor, signal in zip(self.factors, self.basis.signal.T.tolist(), strict=True):
            factor_inverse(factor, inverse)
            for weighted, share in zip(sums, signal, strict=True):
                weighted.add_(inverse, alpha=share)
            traces += [*(torch.vdot(kernel, inverse.flatten()) for kernel in flat), inverse.trace()]
        table = torch.stack(traces).real.view(len(self.factors), -1).T
        return sums, table[:-1], table[-1]

    def _inverse_diagonals(self) -> Tensor:
        return torch.stack([diagonal(factor_inverse(f)).real.clone() for f in self.factors], 1)

    def _quadratics(self, cross: Tensor, extent: Extent) -> Tensor:
        products = [column_products(half_solve(f, cross.mH), extent) for f in self.factors]
        return torch.stack(products, -1)


class KernelEigen(Decoupled):
    """K = U diag(λ) U* for a single term, so that P_j = U diag(s_j) U*, s_ij = 1/(λ_i μ_j + ν_j).

    The cost hardly depends on d. No gradient passes through U, so eigenvalues may repeat.
    """

    def _factor(self) -> Tensor:
        return self._decompose(self.basis.signal[0], self.basis.noise)

    def _decompose(self, signal: Tensor, noise: Tensor) -> Tensor:
        if not math.isfinite(self.kernels[0].sum().abs().item()):
            raise NotPositiveDefinite("the kernel is not finite")
        self.values, self.vectors = torch.linalg.eigh(self.kernels[0])
        spectrum = torch.addr(noise, self.values, signal)
        if not (spectrum > 2 * torch.finfo(spectrum.dtype).eps * spectrum.amax(0).abs()).all():
            raise NotPositiveDefinite("the covariance is not positive definite")
        self.precisions = spectrum.reciprocal()
        return spectrum.log().sum()

    def _solve(self, rhs: Tensor) -> Tensor:
        return on_points(self.vectors, on_points(self.vectors.mH, rhs) * self.precisions[..., None])

    def gram(self, vectors: Tensor) -> Tensor:
        rotated = on_points(self.vectors.mH, on_outputs(self.basis.matrix, vectors))
        half = (rotated * self.precisions.sqrt()[..., None]).flatten(0, 1)
        return half.mH @ half

    def _contractions(self) -> tuple[list[Tensor], Tensor, Tensor]:
        weighted = self.vectors * (self.precisions @ self.basis.signal[0])
        kernel = hermitian_product(weighted, self.vectors.mH)
        return [kernel], self.values[None] @ self.precisions, self.precisions.sum(0)

    def _inverse_diagonals(self) -> Tensor:
        return squared_modulus(self.vectors) @ self.precisions

    def _quadratics(self, cross: Tensor, extent: Extent) -> Tensor:
        rotated = mm(cross, self.vectors)
        if not is_joint(extent):
            return squared_modulus(rotated) @ self.precisions
        rotated = grouped(rotated, extent)
        return torch.stack([(rotated * s) @ rotated.mH for s in self.precisions.T], -1)
