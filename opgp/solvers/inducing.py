"""The collapsed variational bound, from sums over the data.

With K_uu = L L* at the inducing points, W N W* = I and Φ = W A K_fu L⁻*, the data enter through
G = Φ*Φ, c = Φ* W r and τ = tr(W A K_ff A* W*). The bound is the density of r under N + W⁻¹ΦΦ*W⁻*,
less (τ - tr G)/2.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral, Number
from typing import NamedTuple, Self

import torch
from torch import Tensor

from .._utils.arrays import ArrayLike, as_inputs, some, spread
from .._utils.memory import require_memory, tile_size
from ..linalg.factorization import Extent, outer
from ..linalg.inverse import Report
from ..linalg.matrices import (
    cholesky,
    factor_logdet,
    half_solve,
    hermitian_product,
    identity,
    mm,
    on_rows,
    sandwich,
    squared_modulus,
)
from ..linalg.terms import Noise, Terms, total
from .base import Conditioning, Solver, gaussian_density, require_count
from .deferred import deferred
from .lazy import LazySystem
from .problem import Problem

FIRST_COUNT = 256
"""The fewest points that are taken if no count is given."""
_MISSED = 0.05  # of the noise: the variance that so many points may miss
_VALUES = 2048  # inducing values, beyond which only a failed fit brings more


def spread_out(x: Tensor, count: int) -> Tensor:
    """Up to `count` distinct rows, each the farthest from those before it."""
    x = some(x.detach(), 50 * count)
    scaled = (x - x.mean(0)) / spread(x)
    gaps, chosen = x.new_full((len(x),), torch.inf), [scaled.square().sum(1).argmin()]
    while len(chosen) < count:
        gap, farthest = torch.minimum(
            gaps, (scaled - scaled[chosen[-1]]).square().sum(1), out=gaps
        ).max(0)
        if gap == 0:
            break
        chosen.append(farthest)
    return x[torch.stack(chosen)]


class _Sums(NamedTuple):
    gram: Tensor
    projection: Tensor
    trace: Tensor


def _sums(
    lazy: LazySystem, whitened: Tensor, z: Tensor, factor: Tensor, known: _Sums | None
) -> _Sums:
    system, x, fixed = lazy.system, lazy.problem.x, factor.detach()
    q, size, white = system.shape[1], len(factor), lazy.whitener[0]
    step = max(2 * tile_size(x.device) // size, size) // max(q, system.grid[1]) + 1
    points = system.point_of_row
    readout = white if system.directions is None else mm(white, system.directions)
    columns = (x[points].split(step), whitened.split(step))
    readouts = [readout] * len(columns[0]) if len(readout) == 1 else readout.split(step)
    chunks = list(zip(points.split(step), *columns, readouts, strict=True))

    def features(at: Tensor, own: Tensor, a: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
        """W A K_fu and the share of τ."""
        cross = total(term.dense() for term in lazy.problem.terms(own, z, at)).flatten(2)
        alone = lazy.problem.terms(own[:, None], own[:, None], at[:, None], at[:, None])
        blocks = total(term.dense()[:, 0, :, 0] for term in alone)
        trace = (mm(a, blocks) * a.conj()).real.sum()
        return mm(a, cross).flatten(0, 1), trace

    if known is None:
        with torch.no_grad():
            sums = 3 * [x.new_zeros(())]
            for at, own, y, a in chunks:
                cross, trace = features(at, own, a, z)
                phi = half_solve(fixed, cross.mH)
                parts = hermitian_product(phi, phi.mH), mm(phi, y.flatten(0, 1)), trace
                sums = [before + part for before, part in zip(sums, parts, strict=True)]
            known = _Sums(*sums)

    shared: list[Tensor] = []

    def share(at: Tensor, gram: Tensor, projection: Tensor, *inputs: Tensor) -> Iterator[Tensor]:
        to_trace, own, y, a, z = inputs
        if not shared or shared[0] is not gram:  # the same for every piece of a backward pass
            inner = half_solve(fixed, gram + gram.mH, adjoint=True)
            shared[:] = gram, half_solve(fixed, inner.mH, adjoint=True)
        cross, trace = features(at, own, a, z)
        pulled = mm(cross, half_solve(fixed, projection, adjoint=True))
        quadratic = (cross.conj() * mm(cross.detach(), shared[1])).real.sum()
        yield quadratic + (pulled.conj() * y.flatten(0, 1)).real.sum() + to_trace * trace

    pieces = [(partial(share, at), (*inputs, z)) for at, *inputs in chunks]
    gram, projection, trace = deferred(known, pieces, lazy.leaves)
    if not factor.requires_grad:
        return _Sums(gram, projection, trace)
    change = half_solve(factor, fixed)  # the identity, with the gradient of L⁻¹
    return _Sums(sandwich(change, gram), mm(change, projection), trace)


@dataclass(frozen=True)
class Variational(Conditioning):
    """x holds the inducing points, and `inner` is the Cholesky factor of I + G."""

    points: Tensor
    factor: Tensor
    inner: Tensor
    sums: _Sums
    bound: Tensor
    summary: Report

    def detach(self) -> Self:
        plain = {name: t.detach() for name, t in vars(self).items() if isinstance(t, Tensor)}
        return replace(self, **plain, sums=_Sums(*(part.detach() for part in self.sums)))  # type: ignore[arg-type]

    @property
    def report(self) -> Report:
        return self.summary

    @property
    def x(self) -> Tensor:
        return self.points

    def explain(self, cross: Terms, extent: Extent, variances: Tensor) -> Tensor:
        columns = total(term.dense() for term in cross).flatten(2).flatten(0, 1).mH
        known = half_solve(self.factor, columns)
        sides = (s.mH.unflatten(0, variances.shape) for s in (known, half_solve(self.inner, known)))
        seen, unsure = (outer(side, side, extent) for side in sides)
        return seen - unsure

    def explain_cost(self, cross: Terms) -> int:
        return 3 * len(self.factor) * cross[0].shape[1]

    def simulate(self, values: Tensor, noise: Noise, skip: int = 0) -> Tensor:
        values = self.with_noise_kernels(values, noise, skip)
        # The summary has the jitter as noise.
        deviations = (
            self.summary.jitter * squared_modulus(self.factor).sum(1, keepdim=True)
        ).sqrt()
        summary = values.flatten(0, 1) + deviations * noise(len(deviations))
        unsure = half_solve(self.inner, noise(len(self.inner)), adjoint=True)
        weights = half_solve(self.factor, half_solve(self.factor, summary) - unsure, adjoint=True)
        return weights.unflatten(0, values.shape[:2])


class Inducing(Solver):
    """The collapsed variational bound of Titsias (2009): time linear in n, and memory O(M²).

    It needs noise on every value. `fit` raises a `ValueError` if the points are too few.

    Args:
        points: where the process is summarised, like x; or how many of the data's points to use,
            which are then spread as evenly as possible. By default as many as are needed, from 256
            up. Each brings d of the M inducing values. A tensor that requires a gradient gets one.
    """

    def __init__(self, points: int | ArrayLike | None = None) -> None:
        self.points: int | Tensor | None = None
        if isinstance(points, Number):
            require_count("points", points)
        if points is not None:
            self.points = (
                int(points) if isinstance(points, Integral) else as_inputs(points, "points")
            )
        if isinstance(self.points, Tensor) and not len(self.points):
            raise ValueError("points is empty.")

    def __repr__(self) -> str:
        count = f"<{len(self.points)} given>" if isinstance(self.points, Tensor) else self.points
        return "Inducing()" if count is None else f"Inducing(points={count})"

    def _count(self, problem: Problem) -> int:
        """Of the points, or the least if that is open. Raises `MemoryError` if they cannot fit."""
        x, points = problem.x, self.points
        count = len(points) if isinstance(points, Tensor) else min(points or FIRST_COUNT, len(x))
        size = count * problem.data.d
        require_memory(
            12 * size**2 * x.element_size() * (1 + problem.data.dtype.is_complex),
            x.device,
            f"solver={self}, with {size:,} inducing values,",
            "Use fewer points.",
        )
        return count

    @torch.no_grad()
    def enough(self, problem: Problem) -> int:
        """The count, doubled from 256, at which little of the variance is missed in a sample."""
        count, data = self._count(problem), problem.data
        sample = replace(problem, data=data.take(some(data.layout.rows, 1000)))
        while count < len(problem.x) and 2 * count * data.d <= _VALUES:
            if self._summarise(sample, spread_out(problem.x, count), None)[1] <= _MISSED:
                break
            count *= 2
        return min(count, len(problem.x))

    def _points(self, problem: Problem) -> Tensor:
        x, points, count = problem.x, self.points, self._count(problem)
        if not isinstance(points, Tensor):
            return spread_out(x, self.enough(problem) if points is None else count)
        if points.shape[1] != x.shape[1] and not problem.kernel.ragged:
            raise ValueError(
                f"The inducing points have {points.shape[1]} columns, but x {x.shape[1]}."
            )
        return points.to(x).clone()

    def _flops(self, problem: Problem, count: int) -> float:
        size = problem.data.d * count
        return problem.data.y.numel() * size * (4.0 * size + 1000) + 20.0 * size**3

    def cost(self, problem: Problem) -> float:
        return self._flops(problem, self._count(problem))

    def log_prob(self, problem: Problem) -> Tensor:
        return self.condition(problem.frozen()).bound

    def condition(self, problem: Problem, known: Variational | None = None) -> Variational:
        chosen = known is not None and not isinstance(self.points, Tensor)
        z = known.points if known is not None and chosen else self._points(problem)
        return self._summarise(problem, z, None if known is None else known.sums)[0]

    def _summarise(
        self, problem: Problem, z: Tensor, known: _Sums | None
    ) -> tuple[Variational, float]:
        """With the variance that the points z miss, as a share of the noise."""
        lazy = LazySystem(problem, self)
        (factor, jitter), (white, logdet) = lazy.factor_at(z), lazy.whitener
        whitened = on_rows(white, lazy.residual)
        sums = _sums(lazy, whitened, z, factor, known)
        inner = cholesky(sums.gram + identity(len(factor), sums.gram))
        explained = half_solve(inner, sums.projection)
        quadratic = squared_modulus(whitened).sum() - squared_modulus(explained).sum()
        lost, size = sums.trace - sums.gram.trace().real, lazy.system.size
        exponent = quadratic + logdet + factor_logdet(inner) + lost
        bound = gaussian_density(exponent, size, lazy.residual.is_complex())
        weights = half_solve(factor, half_solve(inner, explained, adjoint=True), adjoint=True)
        missed = max(lost.item(), 0) / size
        reason = (
            f"solver={self} was asked for. The variance that its {len(factor):,} inducing values "
            f"miss is {missed:.2g} of the noise, on average"
        )
        flops = self._flops(problem, len(z))
        report = Report("inducing points", reason, flops, jitter, is_bound=True)
        weights = weights.unflatten(0, (len(z), -1))
        return Variational(problem, weights, z, factor, inner, sums, bound, report), missed
