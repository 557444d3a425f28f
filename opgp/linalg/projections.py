"""Exact reductions of the data to the part that carries signal; the rest is noise alone.

A reduction z = M y has its own, smaller system. With N_z the noise of z,
C⁻¹ = N⁻¹ - M* N_z⁻¹ M + M* C_z⁻¹ M and log det C = log det N - log det N_z + log det C_z.
Rows that differ only in the level of their noise are scaled, which is a reduction that drops none.
"""

from dataclasses import replace

import torch
from torch import Tensor

from .._utils.arrays import correlation, deviations
from .factorization import Extent, Factorization, NoiseAlone
from .matrices import (
    cholesky,
    diagonal,
    factor_logdet,
    half_solve,
    identity,
    mm,
    on_outputs,
    on_rows,
    sandwich,
    sum_rows,
)
from .system import System
from .terms import Terms, total


def signal_range(system: System) -> Tensor | None:
    """Columns that span the couplings' joint range, or None if that is the whole space."""
    couplings = [term.coupling for term in system.separable_terms]
    summed = total(couplings)
    eps = torch.finfo(summed.dtype).eps
    factor, info = torch.linalg.cholesky_ex(summed)
    if not info and (diagonal(factor).real.square() > eps**0.5 * diagonal(summed).real).all():
        return None
    if not summed.sum().isfinite():
        return None
    scale = deviations(summed)
    scaled = [coupling / scale[:, None] / scale for coupling in couplings]
    scaled = [part / (part.abs().max() or 1) for part in scaled]
    pooled = total(scaled)
    values, vectors = torch.linalg.eigh(pooled)
    keep = values.abs() > 16 * eps * values.abs().max()
    if keep.all() or not keep.any():
        return None
    # Terms that are not positive one by one can cancel in the sum and yet reach outside its range.
    if any(mm(part, vectors[:, ~keep]).abs().max() > 1e3 * eps for part in scaled):
        return None
    return scale[:, None] * vectors[:, keep]


class LatentProjection:
    """Couplings of joint rank R < d: whiten the noise and keep the R directions they span."""

    def __init__(self, system: System, span: Tensor) -> None:
        self.system, rank = system, span.shape[1]
        factor = cholesky(system.noise[0])
        self.logdet = system.shape[0] * factor_logdet(factor)
        whiten = half_solve(factor, identity(len(factor), factor))
        rotation = mm(torch.linalg.qr(mm(whiten, span), mode="complete").Q.mH, whiten)
        self.keep, self.drop = rotation[:rank], rotation[rank:]
        terms = tuple(term.congruence(self.keep, self.keep) for term in system.terms)
        self.reduced = System(terms, identity(rank, factor.real)[None])


class Projected(Factorization):
    def __init__(self, projection: LatentProjection, inner: Factorization) -> None:
        self.system, self.inner = projection.system, inner
        self.keep, self.drop = projection.keep, projection.drop
        self.logdet = projection.logdet + inner.logdet

    def solve(self, rhs: Tensor) -> Tensor:
        signal = on_outputs(self.keep.mH, self.inner.solve(on_outputs(self.keep, rhs)))
        return signal + on_outputs(self.drop.mH, on_outputs(self.drop, rhs))

    def logdet_gradient(self) -> list[Tensor]:
        gradient, rest = self.inner.logdet_gradient(), self.drop.mH @ self.drop
        for t, term in enumerate(self.system.separable_terms):
            coupling = sandwich(self.keep.mH, gradient[2 * t + 1])
            gradient[2 * t + 1] = coupling + term.kernel.trace().conj() * rest
        gradient[-1] = sandwich(self.keep.mH, gradient[-1]) + self.system.shape[0] * rest
        return gradient

    def inverse_blocks(self) -> Tensor:
        return sandwich(self.keep.mH, self.inner.inverse_blocks()) + self.drop.mH @ self.drop

    def _project(self, cross: Terms) -> Terms:
        return tuple(term.congruence(None, self.keep) for term in cross)

    def explain(self, cross: Terms, extent: Extent) -> Tensor:
        return self.inner.explain(self._project(cross), extent)

    def explain_cost(self, cross: Terms) -> int:
        return self.inner.explain_cost(cross)


def _amplified(system: System, gains: Tensor) -> Terms:
    """The terms of gains · f. A kernel that only stands in for its size is left as it is."""
    return tuple(
        term.hadamard(gains.outer(gains)) if any(term.kernel.stride()) else term
        for term in system.separable_terms
    )


class Amplified(Factorization):
    """Built on `inner`, which observes gains · f, with a gain for each point or None for 1."""

    inner: Factorization
    gains: Tensor | None

    def _in_kernels(self, gradient: list[Tensor]) -> list[Tensor]:
        """A gradient in the terms of `inner` as one in the system's own."""
        if self.gains is not None:
            gradient[::2] = [(k * self.gains[:, None]).mul_(self.gains) for k in gradient[::2]]
        return gradient

    def signal_gradient(self) -> list[Tensor]:
        return self._in_kernels(self.inner.signal_gradient())

    def explain(self, cross: Terms, extent: Extent) -> Tensor:
        if self.gains is not None:
            cross = tuple(term.hadamard(self.gains[None]) for term in cross)
        return self.inner.explain(cross, extent)

    def is_traceable(self, cross: Terms) -> bool:
        return self.inner.is_traceable(cross)

    def explain_cost(self, cross: Terms) -> int:
        return self.inner.explain_cost(cross)


class Levelled(Amplified):
    """Noise w_i Σ in row i. With D = diag(w)^-½, the system D C D has the noise Σ in every row."""

    gains: Tensor

    def __init__(self, system: System, inner: Factorization) -> None:
        assert system.levels is not None
        self.system, self.inner, levels = system, inner, system.levels[0]
        self.gains = levels.rsqrt()
        logs = system.mask(levels.log()[:, None, None].expand(*system.shape, 1))
        self.logdet = inner.logdet + logs.sum()

    @staticmethod
    def applies(system: System) -> bool:
        """Whether the noise has that form, and scaling keeps most digits.

        The separable solvers round relative to the largest variance in D C D, so the quiet rows
        must not dwarf the others.
        """
        if system.shape[1] == 1 or system.levels is None:
            return False
        levels, noise = system.levels
        signal = total(term.diagonal().real for term in system.terms).mean(0)
        least, most = (signal / level + diagonal(noise).real for level in levels.aminmax()[::-1])
        return bool((most <= torch.finfo(levels.dtype).eps ** -0.4 * least).all())

    @staticmethod
    def reduce(system: System) -> System:
        """D C D."""
        assert system.levels is not None
        levels, noise = system.levels
        return replace(system, terms=_amplified(system, levels.rsqrt()), noise=noise)

    def solve(self, rhs: Tensor) -> Tensor:
        gains = self.gains[:, None, None]
        return gains * self.inner.solve(gains * rhs)

    def gram(self, vectors: Tensor) -> Tensor:
        return self.inner.gram(self.gains[:, None, None] * vectors)

    def logdet_gradient(self) -> list[Tensor]:
        return [*self.signal_gradient(), self.inverse_blocks()]

    def inverse_blocks(self) -> Tensor:
        return self.gains[:, None, None].square() * self.inner.inverse_blocks()


class Replicates:
    """Complete rows with one noise covariance: the c_p rows of a point, summed and over √c_p."""

    def __init__(self, system: System) -> None:
        assert system.points is not None
        self.system, self.points, self.noise = system, system.points, NoiseAlone(system)
        self.gains = self.points.bincount().to(system.dtype.to_real()).sqrt()
        self.reduced = System(_amplified(system, self.gains), system.noise)
        self.precision = self.noise.inverse
        self.logdet = -self.noise.logdet * len(self.gains) / len(self.points)
        self.fitted = self.summary = self.gains.reciprocal()[self.points, None, None]


class PointStatistics:
    """Many values at one point, replaced by at most d sufficient statistics.

    Point p has the information Λ_p = Σ A_i* N_i⁻¹ A_i, summed over its rows. If every Λ_p is a
    multiple c_p Λ of one invertible matrix, the statistics are √c_p f(p) plus noise Λ⁻¹, and
    separable terms stay separable. Otherwise they are Λ_p^½ f(p) plus white noise.
    """

    def __init__(self, system: System) -> None:
        self.system, self.noise = system, NoiseAlone(system)
        (u, d), self.points = system.grid, system.point_of_row
        directions = system.observe(identity(d, system.noise.real).expand(u, d, d))
        weighted = self.noise.solve(directions)
        information = sum_rows(mm(directions.mH, weighted), self.points, u)

        scale, eps = deviations(information), torch.finfo(information.dtype).eps
        values, vectors = torch.linalg.eigh(correlation(information))
        keep = values > 8 * d * eps * values[:, -1:]
        gains = scale[:, 0] / scale[0, 0]
        mismatch = (information / gains[:, None, None] ** 2 - information[0]).abs()
        self.gains: Tensor | None = None
        if (
            len(system.separable_terms) == len(system.terms)
            and keep.all()
            and (mismatch <= 1e3 * eps * scale[0, :, None] * scale[0]).all()
        ):
            self.gains, factor = gains, cholesky(information[0])
            self.reduced = System(_amplified(system, gains), torch.cholesky_inverse(factor)[None])
            self.precision, self.logdet = information[:1], u * factor_logdet(factor)
            recover = identity(d, gains) / gains[:, None, None]
        else:
            roots = torch.where(keep, values, 1).sqrt()
            recover = vectors / scale[..., None] * (keep / roots)[:, None]
            statistics = (keep * roots)[..., None] * vectors.mH * scale[:, None]
            self.precision, self.logdet = identity(d, scale)[None], scale.new_zeros(())
            self.reduced = System(system.terms, self.precision, None, statistics, keep)
        self.fitted = mm(directions, recover[self.points])  # y = fitted · z + residual
        self.summary = mm(self.reduced.noise, mm(weighted, recover[self.points]).mH)  # M, by row


class Collapsed(Amplified):
    def __init__(self, statistics: PointStatistics | Replicates, inner: Factorization) -> None:
        self.system, self.statistics, self.inner = statistics.system, statistics, inner
        self.gains = statistics.gains
        self.logdet = statistics.noise.logdet + statistics.logdet + inner.logdet

    def solve(self, rhs: Tensor) -> Tensor:
        stats, u = self.statistics, self.system.grid[0]
        summary = sum_rows(on_rows(stats.summary, rhs), stats.points, u)
        residual = rhs - on_rows(stats.fitted, summary[stats.points])
        # N⁻¹ magnifies what rounding left of the signal in the residual, so project twice.
        left_over = sum_rows(on_rows(stats.summary, residual), stats.points, u)
        residual = residual - on_rows(stats.fitted, left_over[stats.points])
        signal = on_rows(stats.summary.mH, self.inner.solve(summary)[stats.points])
        return signal + stats.noise.solve(residual)

    def logdet_gradient(self) -> list[Tensor]:
        *gradient, noise = self.inner.logdet_gradient()
        stats, gradient = self.statistics, self._in_kernels(gradient)
        if isinstance(stats, Replicates):  # without a block for each row
            return [*gradient, noise + (len(stats.points) - len(stats.gains)) * stats.precision]
        return [*gradient, self.system.pool(self.inverse_blocks())]

    def inverse_blocks(self) -> Tensor:
        stats = self.statistics
        change = (self.inner.inverse_blocks() - stats.precision)[stats.points]
        return stats.noise.inverse + on_rows(stats.summary.mH, on_rows(stats.summary.mH, change).mH)
