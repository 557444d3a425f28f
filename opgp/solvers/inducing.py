"""The collapsed variational bound, from sums over the data.

With K_uu = L L* at the inducing points, W N W* = I and Φ = W A K_fu L⁻*, the data enter through
G = Φ*Φ, c = Φ* W r and τ = tr(W A K_ff A* W*). The bound is the density of r under N + W⁻¹ΦΦ*W⁻*,
less (τ - tr G)/2.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import torch
from torch import Tensor

from .._utils.arrays import some, spread
from .._utils.memory import require_memory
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
from .approximate import Inducing
from .base import Conditioning, gaussian_density
from .deferred import deferred
from .problem import Problem
from .rows import Rows, tile_size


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


def _points(problem: Problem, solver: Inducing) -> Tensor:
    x, points = problem.x, solver.points
    count = min(points, len(x)) if isinstance(points, int) else len(points)
    size = count * problem.data.d
    require_memory(
        12 * size**2 * x.element_size() * (1 + problem.data.dtype.is_complex),
        x.device,
        f"solver={solver}, with {size:,} inducing values,",
        "Use fewer points.",
    )
    if isinstance(points, int):
        return spread_out(x, count)
    if points.shape[1] != x.shape[1] and not problem.kernel.ragged:
        raise ValueError(f"The inducing points have {points.shape[1]} columns, but x {x.shape[1]}.")
    return points.to(x).clone()


class _Sums(NamedTuple):
    gram: Tensor
    projection: Tensor
    trace: Tensor


def _sums(rows: Rows, z: Tensor, factor: Tensor, known: _Sums | None) -> _Sums:
    system, x, fixed = rows.system, rows.problem.x, factor.detach()
    (n, q), size, white = system.shape, len(factor), rows.whitener[0]
    step = max(2 * tile_size(x.device) // size, size) // max(q, system.grid[1]) + 1
    points = torch.arange(n, device=x.device) if system.points is None else system.points
    readout = white if system.directions is None else mm(white, system.directions)
    columns = (x[points].split(step), on_rows(white, rows.residual).split(step))
    readouts = [readout] * len(columns[0]) if len(readout) == 1 else readout.split(step)
    chunks = list(zip(points.split(step), *columns, readouts, strict=True))

    def features(at: Tensor, own: Tensor, a: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
        """W A K_fu and the share of τ."""
        cross = total(term.dense() for term in rows.problem.terms(own, z, at)).flatten(2)
        alone = rows.problem.terms(own[:, None], own[:, None], at[:, None], at[:, None])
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
    gram, projection, trace = deferred(known, pieces, rows.leaves)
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

    @classmethod
    def of(cls, problem: Problem, solver: Inducing, known: Self | None = None) -> Self:
        rows, z = Rows(problem, solver), _points(problem, solver)
        factor, jitter = rows.factor_at(z)
        same = known is not None and torch.equal(known.points, z)
        sums = _sums(rows, z, factor, known.sums if known is not None and same else None)
        inner = cholesky(sums.gram + identity(len(factor), sums.gram))
        explained = half_solve(inner, sums.projection)
        white, logdet = rows.whitener
        quadratic = squared_modulus(on_rows(white, rows.residual)).sum()
        lost = sums.trace - sums.gram.trace().real
        exponent = quadratic - squared_modulus(explained).sum() + logdet + factor_logdet(inner)
        is_complex, size = rows.residual.is_complex(), rows.system.size
        weights = half_solve(factor, half_solve(inner, explained, adjoint=True), adjoint=True)
        reason = (
            f"solver={solver} was asked for. The variance that its {len(factor):,} inducing values "
            f"miss is {max(lost.item(), 0) / size:.2g} of the noise, on average"
        )
        report = Report(
            "inducing points", reason, cls.flops(problem, solver), jitter, is_bound=True
        )
        bound = gaussian_density(exponent + lost, size, is_complex)
        return cls(
            problem, weights.unflatten(0, (len(z), -1)), z, factor, inner, sums, bound, report
        )

    @classmethod
    def log_prob(cls, problem: Problem, solver: Inducing) -> Tensor:
        return cls.of(problem.frozen(), solver).bound

    @classmethod
    def flops(cls, problem: Problem, solver: Inducing) -> float:
        points, data = solver.points, problem.data
        size = data.d * (min(points, len(data)) if isinstance(points, int) else len(points))
        return data.y.numel() * size * (4.0 * size + 1000) + 20.0 * size**3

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
        for kernel, _ in self.problem.noise_kernels[skip:]:
            values = values + total(term.draw(noise) for term in kernel.terms(self.x, self.x))
        # The summary has the jitter as noise.
        deviations = (
            self.summary.jitter * squared_modulus(self.factor).sum(1, keepdim=True)
        ).sqrt()
        summary = values.flatten(0, 1) + deviations * noise(len(deviations))
        unsure = half_solve(self.inner, noise(len(self.inner)), adjoint=True)
        weights = half_solve(self.factor, half_solve(self.factor, summary) - unsure, adjoint=True)
        return weights.unflatten(0, values.shape[:2])
