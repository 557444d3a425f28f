"""A few more rows, conditioned on a factorization that is already there.

Given the old rows, f is again a Gaussian process, and the new rows are a small dense problem under
it. That is the Schur complement, at one solve with the old factorization for each new value of f.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from ..data.layout import Layout
from ..linalg.factorization import Extent
from ..linalg.inverse import Inverse, Report
from ..linalg.matrices import mm
from ..linalg.terms import DenseTerm, Noise, Terms, total
from .base import Conditioning, Solver
from .exact import Exact
from .problem import Problem

_CHEAP = 2e8  # operations a step, below which factoring again is as fast
_MOST = 256  # new values of f, beyond which they slow each prediction too much
_NOISE = 1e-8  # of the variance, below which the complement loses digits


@dataclass(frozen=True)
class Extended(Conditioning):
    """x holds the points of `base` and then those of the new rows.

    Attributes:
        cross: the prior's covariance of the new points with the old.
        gains: (old points, d, new points · d), by which each new value of f is regressed on the old
            observations.
        inner: of the new rows, given the old.
    """

    solver: Solver
    base: Exact
    points: Tensor
    cross: Terms
    gains: Tensor
    inner: Inverse

    @property
    def x(self) -> Tensor:
        return self.points

    @property
    def report(self) -> Report:
        report, rows = self.base.report, len(self.points) - len(self.base.x)
        reason = f"{report.reason}, and the last {rows} rows reuse that factorization"
        return replace(report, reason=reason)

    def detach(self) -> Self:
        return self

    @cached_property
    @torch.inference_mode(False)
    @torch.no_grad()
    def whole(self) -> Conditioning:
        return self.solver.condition(self.problem)

    def explain(self, cross: Terms, extent: Extent, variances: Tensor) -> Tensor:
        count = len(self.base.x)
        old = tuple(term.select(slice(None), slice(count)) for term in cross)
        new = total(term.select(slice(None), slice(count, None)).dense() for term in cross)
        rest = new - total(term.matmul(self.gains) for term in old).reshape(new.shape)
        explained = self.inner.explain((DenseTerm(rest),), extent)
        return self.base.explain(old, extent, variances) + explained

    def explain_cost(self, cross: Terms) -> int:
        old = tuple(term.select(slice(None), slice(len(self.base.x))) for term in cross)
        return self.base.explain_cost(old) + 3 * cross[0].shape[1] * self.gains.shape[-1]

    def simulate(self, values: Tensor, noise: Noise, skip: int = 0) -> Tensor:
        old, new = values.tensor_split([len(self.base.x)])
        return self.corrected(
            self.base.simulate(old, noise), self.inner.system.simulate(new, noise)
        )

    def corrected(self, weights: Tensor, residual: Tensor) -> Tensor:
        """The weights on all points, from those of the old rows alone and the new rows' values."""
        system = self.inner.system
        expected = system.observe(total(term.matmul(weights) for term in self.cross))
        new = system.spread(self.inner.solve(residual - expected))
        return torch.cat([weights - mm(self.gains, new.flatten(0, 1)), new])


def extendable(given: Conditioning) -> Exact | None:
    """The factorization in `given` that more rows may reuse, if it is worth it."""
    base = given.base if isinstance(given, Extended) else given
    if type(base) is not Exact or base.report.flops < _CHEAP or base.folded is not None:
        return None
    system = base.inverse.system
    plain = not (base.problem.noise_kernels or system.is_markov or system.is_isotropic)
    return base if plain and system.has_noise(_NOISE) else None


def extend(given: Conditioning, problem: Problem, solver: Solver) -> Extended | None:
    """For a problem whose first rows and prior are those of `given`. None if starting afresh is
    cheaper or more accurate."""
    data, base = problem.data, extendable(given)
    if base is None or problem.noise_kernels or base.x.shape[1] != data.x.shape[1]:
        return None
    system, (u, d) = base.inverse.system, base.inverse.system.grid
    rows = data.take(torch.arange(len(base.problem.data), len(data), device=base.x.device))
    done = given.gains if isinstance(given, Extended) else base.weights[..., :0]
    solves = 4.0 * u * d * (u + d) * (len(rows) * d - done.shape[-1])
    if len(rows) * d > _MOST or solves > base.report.flops / 10:
        return None
    layout = Layout.by_row(rows.observed, rows.directions is not None, d)
    tail = replace(problem, data=rows.replace(layout=layout))
    own, cross = tail.system(tail.gram()), problem.terms(tail.x, base.x)
    if not own.has_noise(_NOISE):
        return None
    fresh = tuple(term.select(slice(done.shape[-1] // d, None), slice(None)) for term in cross)
    gains = system.spread(base.inverse.solve(system.columns(fresh)))
    gains = torch.cat([done, gains], -1) if done.shape[-1] else gains
    prior = total(term.dense() for term in own.terms)
    left = prior - total(term.matmul(gains) for term in cross).reshape(prior.shape)
    inner = Inverse.of(replace(own, terms=(DenseTerm(left),)))
    result = Extended(
        problem, base.weights, solver, base, torch.cat([base.x, tail.x]), cross, gains, inner
    )
    return replace(result, weights=result.corrected(base.weights, tail.residual(own)))
