"""Expectation propagation: Gaussian sites in place of other likelihoods, on any exact solver.

Each value that is not Gaussian is stood for by a made-up value with known noise, its site. Leaving
that one out gives a normal law of its latent value, the cavity. The site is then moved so that with
the cavity it has the moments that the true likelihood would give. All sites move at once, so a
sweep costs one factorization and the diagonal of its inverse.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..data.observations import Observations
from ..likelihoods import Likelihood
from ..likelihoods.outputs import Likelihoods
from ..likelihoods.quadrature import Tilted
from ..linalg.inverse import Inverse, Report
from ..linalg.krylov import NotConverged
from ..linalg.system import System
from ..linalg.terms import total
from .base import Solver, gaussian_density
from .choice import Automatic
from .exact import Exact
from .problem import Problem

_SWEEPS = 600
_MEMORY = 6  # sweeps, from which the next sites are extrapolated


def likelihoods_of(data: Observations | None) -> Likelihoods:
    assert data is not None
    return next(module for module, _ in data.sources if isinstance(module, Likelihoods))


class Sites:
    """Those of one set of data, as vectors in double precision. They start as the data hold them.

    Attributes:
        sweeps: how many the last `settle` took.
    """

    def __init__(self, data: Observations) -> None:
        assert data.sites is not None
        self.data, layout = data, data.layout
        outputs = data.outputs.to(data.x)
        table = layout.arrange(torch.cat([data.sites, torch.stack([data.values, outputs], -1)], -1))
        self.mask = table[..., 2] > 0
        self.y, self.settings, variance, mean, outputs = table[self.mask].detach().double().T
        self.first = mean, variance
        self.mean, self.variance = mean, variance
        groups = likelihoods_of(data).groups(outputs.long(), variance > 0)
        self.groups = [(one, own.nonzero()[:, 0]) for one, own in groups if own.any()]

    def _placed(self, values: Tensor, like: Tensor) -> Tensor:
        return like.new_zeros(self.mask.shape).masked_scatter_(self.mask, values.to(like.dtype))

    def applied(self, system: System, residual: Tensor) -> tuple[System, Tensor]:
        """The system and the residual of the data, with the present sites in place of the first."""
        noise = self._placed(self.variance - self.first[1], residual).diag_embed()
        shift = self._placed(self.mean - self.first[0], residual)[..., None]
        return replace(system, noise=system.noise + noise), residual + shift

    def _tilted_at(self, one: Likelihood, own: Tensor) -> Tilted:
        return one._tilted(*(vector[own] for vector in (self.y, self.settings, *self.cavity)))

    def _tilted(self) -> Tensor:
        """(3, sites), as in `Tilted`."""
        result = self.y.new_zeros(3, len(self.y))
        for one, own in self.groups:
            result = result.index_copy(1, own, torch.stack(self._tilted_at(one, own)))
        return result

    def _widths(self) -> Tensor:
        """The squared widths of the likelihoods. A cavity that is far narrower may as well be a
        point, and one that rounding has made so must not pull its site along."""
        result = torch.zeros_like(self.y)
        for one, own in self.groups:
            width = one._peak(self.y[own], self.settings[own])[1]
            result[own] = 0 if width is None else width.square()
        return result

    def _rounding(self, system: System) -> float:
        """By about how many deviations rounding stirs the sites, however long they are swept."""
        eps = torch.finfo(system.dtype).eps
        signal = system.observe(total(term.diagonal() for term in system.terms)[..., None])
        ratio = (signal[..., 0][self.mask] / self.variance).max().item()
        return max(30 * (eps * max(len(self.y) / 1000, 1)) ** 0.5, min(10 * eps * ratio, 0.5))

    @torch.no_grad()
    def settle(self, system: System, residual: Tensor, request: Any, tolerance: float) -> Inverse:
        """Sweeps until the next would move the posterior by under `tolerance` of its deviations.

        Returns:
            The factorization under the sites that it leaves.

        Raises:
            NotConverged: if they do not settle. They are then as they were before.
        """
        before, eps = (self.mean, self.variance), torch.finfo(residual.dtype).eps
        tolerance = max(tolerance * max(len(self.y) / 1000, 1) ** 0.5, self._rounding(system))
        steps, origin, error, widths = _Steps(), self.mean, math.inf, self._widths()
        for self.sweeps in range(1, _SWEEPS + 1):
            shifted, rhs = self.applied(system, residual)
            inverse = Inverse.of(shifted, request)
            both = 1 / inverse.factorization.inverse_diagonal()[self.mask].double()
            miss = both * inverse.factorization.solve(rhs)[..., 0][self.mask]
            self.cavity = mean, variance = (
                self.mean - miss,
                (both - self.variance).maximum(16 * eps * both + 1e-8 * widths),
            )
            self.log_masses, shift, gain = self._tilted()
            # The solvers need positive noise, so a site that would widen its cavity only moves it.
            precision = gain.maximum(eps**0.4 / variance.maximum(widths))
            if self.sweeps == 1:
                origin = mean + shift
            now = torch.stack([1 / self.variance, (self.mean - origin) / self.variance])
            wanted = torch.stack(
                [precision, precision * (mean + shift - origin) + shift / variance]
            )
            unit = precision.maximum(now[0])
            for _, own in self.groups:
                unit[own] += unit[own].mean()
            change = wanted - now
            change[1] -= change[0] * (mean + shift - origin)
            change *= torch.stack([0.7 / unit, unit.rsqrt()])
            if (error := change.norm().item()) < tolerance:
                return inverse
            if not math.isfinite(error):
                break
            precision, pull = steps.after(now, wanted, change, error)
            self.mean, self.variance = origin + pull / precision, 1 / precision
        self.mean, self.variance = before
        raise NotConverged(
            f"Expectation propagation did not settle in {self.sweeps} sweeps; its error is "
            f"{error:.3g} posterior deviations. The data may be far too precise for this "
            "kernel: try a rougher one, or likelihood=None. A likelihood of your own must have a "
            "finite log density."
        )

    def correction(self) -> Tensor:
        """What the log density of the sites lacks for that of the data. Its gradient is in the
        likelihoods' parameters; that in all else vanishes where the sites have settled."""
        mean, variance = self.cavity
        both = variance + self.variance
        own = ((self.mean - mean).square() / both + (math.tau * both).log()).sum() / 2
        learned = any(p.requires_grad for one, _ in self.groups for p in one.parameters())
        logs = self._tilted()[0] if learned and torch.is_grad_enabled() else self.log_masses
        return logs.sum() + own

    def changes(self, raw: Tensor) -> Tensor:
        """Of each value's log density under its cavity, since that parameter moved."""
        result = torch.zeros_like(self.y)
        for one, own in self.groups:
            if any(raw is parameter for parameter in one.parameters()):
                result[own] = self._tilted_at(one, own).log_mass - self.log_masses[own]
        return result

    def start(self) -> Tensor:
        """Their means and variances in the shape of the data, (n, q, 2), for a later run."""
        data = self.as_data()
        assert data.sites is not None
        return torch.stack([data.values.nan_to_num(), data.sites[..., 2]], -1)

    def as_data(self) -> Observations:
        """The observations, with the present sites in place of the first."""
        data = self.data
        assert data.sites is not None and data.noise is not None
        mean, variance = (
            data.layout.restore(self._placed(now - first, data.values), data.values).nan_to_num()
            for now, first in zip((self.mean, self.variance), self.first, strict=True)
        )
        sites = data.sites.clone()
        sites[..., 2] += variance
        y = data.y + mean.view(data.y.shape)
        return data.replace(y=y, noise=data.noise + variance, sites=sites)


@dataclass(frozen=True)
class Propagated(Exact):
    """The exact posterior given the sites, which are the data of its `problem`."""

    correction: float
    sweeps: int

    @property
    def report(self) -> Report:
        return replace(self.inverse.report, sweeps=self.sweeps)

    def log_prob(self) -> float:
        return super().log_prob() + self.correction


class Propagation(Solver):
    """For data that have `sites`, around the exact solver `inner`.

    If it is `warm`, as while fitting, it goes on from its last sites and settles them less finely.
    """

    exact = True  # in that it serves all that a factorization does

    def __init__(self, inner: Solver, *, warm: bool = False) -> None:
        if not isinstance(inner, Automatic):
            raise ValueError(
                f"solver={inner} serves only Gaussian outputs. Pass solver=None, or train an "
                "opgp.VariationalModel."
            )
        self.inner, self.warm = inner, warm
        self.last: Sites | None = None

    def state(self) -> list[Any]:
        return [type(self.inner), *self.inner.state()]

    def cost(self, problem: Problem) -> float:
        return 2 * self.inner.cost(problem)

    def settled(
        self, data: Observations, system: System, residual: Tensor
    ) -> tuple[Sites, Inverse, Tensor]:
        """The sites, and under them the differentiable inverse and the residual."""
        if system.dtype.is_complex:
            raise ValueError("A likelihood other than the Gaussian needs a real kernel.")
        sites = self.last if self.last and self.last.data is data else Sites(data)
        self.last, tolerance = (sites, 0.05) if self.warm else (None, 2e-3)
        inverse = sites.settle(system.detach(), residual.detach(), self.inner.request, tolerance)
        system, residual = sites.applied(system, residual)
        return sites, inverse.attach(system), residual

    def log_prob(self, problem: Problem) -> Tensor:
        system = self.inner.system(problem)
        sites, inverse, residual = self.settled(problem.data, system, problem.residual(system))
        quadratic, logdet = inverse.quadratic_logdet(residual)
        density = gaussian_density(quadratic[0] + logdet, system.size, False)
        return density + sites.correction().to(density)

    def condition(self, problem: Problem, known: Propagated | None = None) -> Propagated:
        """Gradients of predictions hold the sites fixed."""
        if known is not None:
            old, data = known.problem.data, problem.data
            assert old.sites is not None
            y = old.y.where((old.sites[..., 2] > 0).view(old.y.shape), data.y)
            problem = replace(problem, data=data.replace(y=y, noise=old.noise, sites=old.sites))
            return replace(known, **vars(self.inner.condition(problem, known)))
        system = self.inner.system(problem)
        sites, inverse, residual = self.settled(problem.data, system, problem.residual(system))
        with torch.no_grad():
            correction = sites.correction().item()
        problem, weights = (
            replace(problem, data=sites.as_data()),
            system.spread(inverse.solve(residual)),
        )
        return Propagated(problem, weights, inverse, correction, sites.sweeps)


class _Steps:
    """Damped steps towards a fixed point, with Anderson's extrapolation while that helps."""

    def __init__(self) -> None:
        self.history: list[tuple[Tensor, Tensor]] = []
        self.size, self.best, self.stalled = 0.8, math.inf, 0

    def after(self, now: Tensor, wanted: Tensor, change: Tensor, error: float) -> Tensor:
        self.stalled = 0 if error < 0.95 * self.best else self.stalled + 1
        self.best = min(self.best, error)
        if self.stalled >= _MEMORY:
            self.size, self.best, self.stalled = max(self.size / 2, 0.05), error, 0
            self.history = []
        plain = now.lerp(wanted, self.size)
        self.history = [*self.history[1 - _MEMORY :], (plain, change.flatten())]
        if len(self.history) < 2 or self.size < 0.2:
            return plain
        points, changes = (
            torch.stack(part).diff(dim=0) for part in zip(*self.history, strict=True)
        )
        gram = changes @ changes.T
        gram.diagonal().mul_(1 + 1e-6).add_(1e-300)
        mixed = plain - torch.tensordot(
            torch.linalg.solve(gram, changes @ change.flatten()), points, 1
        )
        return mixed.where(mixed[0] > 0.3 * plain[0], plain)


def for_data(solver: Solver, data: Observations, *, warm: bool = False) -> Solver:
    return solver if data.sites is None else Propagation(solver, warm=warm)
