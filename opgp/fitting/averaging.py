"""Drawing the plausible parameters of the plausible candidates.

Laplace's method gives a normal law about the peak. The peak understates variances, as a sum of
squares over n does, so that law is first moved to where the loss is flat on average over its draws.
"""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from ..models.average import Average, Parts
from ..solvers import NotPositiveDefinite
from .optimiser.blocks import Array, Correlated, Standard
from .optimiser.candidate import Candidate
from .optimiser.objective import Objective
from .optimiser.optimise import Outcome, Peak, optimise

_PAIRS = 5  # of opposite draws, shared among the candidates
_PLAUSIBLE = 0.04  # the least weight of a candidate that takes part
_DRAWN_FLOPS = 3e9  # of a step, beyond which the data are too many to leave much doubt
_OVERLAP = 40  # rows that pin down an output's correlations

Draw = tuple[Parts, float]
"""A copy of a candidate's parts, and the log density of the data under it."""


def average_of(rivals: list[tuple[Candidate, Outcome]], weights: Array) -> Average | None:
    """None if one candidate has all the weight, and the data pin its parameters down."""
    members: list[Draw] = []
    shares: list[float] = []
    for (candidate, outcome), weight in zip(rivals, weights, strict=True):
        if weight >= _PLAUSIBLE:
            found = _draws(candidate, outcome, max(round(_PAIRS * weight), 1))
            if not found and weight > 1 - _PLAUSIBLE:
                return None
            found = found or [(candidate.frozen(), outcome.evidence)]
            members, shares = members + found, shares + len(found) * [weight / len(found)]
    if len(members) < 2:
        return None
    parts, densities = zip(*members, strict=True)
    values = int(rivals[0][0].problem.data.observed.sum())
    return Average(list(parts), [float(s / sum(shares)) for s in shares], list(densities), values)


def _is_pinned(peak: Peak) -> bool:
    """Whether the signal has many degrees of freedom for each parameter that shapes it, and each
    output many rows in common with others."""
    objective, data = peak.objective, peak.objective.candidate.problem.data
    kernel = {id(raw) for raw in objective.candidate.parts.kernel.parameters()}
    sizes = [place.stop - place.start for place in objective.places]
    pairs = zip(objective.blocks, sizes, strict=True)
    shaping = sum(size for block, size in pairs if id(block.raw) in kernel)
    coupled = any(isinstance(block, Correlated | Standard) for block in objective.blocks)
    if coupled and data.d > 1 and objective.candidate.overlap.min() < _OVERLAP:
        return False
    values = int(data.observed.sum())
    strict = 1 if data.layout.observed is None else 1.5  # gaps lean on the correlations
    many = values >= 8 * strict * sum(sizes)
    return many and objective.density.freedom >= 2 * strict * max(shaping, 2)


def _draws(candidate: Candidate, outcome: Outcome, pairs: int) -> list[Draw]:
    if not candidate.blocks or candidate.has_network or not outcome.converged or candidate.rows < 2:
        return []
    peak = outcome.peak or optimise(Objective(candidate), 1, bool).peak
    assert peak is not None
    objective = peak.objective
    if not objective.groups.any() or _is_pinned(peak):
        return []
    if (cost := candidate.cost) > _DRAWN_FLOPS:
        return []
    with np.errstate(all="ignore"):
        cloud = _Cloud(peak, pairs)
        if cost < _DRAWN_FLOPS / 10:
            cloud.recentre()
        found = [(candidate.frozen(), density) for density in cloud.draws()]
    objective.place(peak.u)
    objective.density.forget()
    return found


class _Cloud:
    """Pairs of opposite draws from a normal law over the groups of coordinates."""

    def __init__(self, peak: Peak, pairs: int) -> None:
        self.peak, self.objective = peak, peak.objective
        objective, groups = peak.objective, peak.objective.groups
        self.centre, self.precision = peak.u, objective.laplace(peak.curvature)[1]
        common = np.concatenate([block.common for block in objective.blocks])
        # The signs of the slopes beside the peak orient the axes, whatever those of the outputs.
        self._tamed(0.2 * common)
        self.signs = np.where(np.bincount(groups, objective.gradient() * ~common)[1:] < 0, -1, 1)
        self.amplitudes = np.concatenate([b.amplitude * b.common for b in objective.blocks])
        normal = np.random.default_rng(0).normal(size=(pairs, len(self.signs)))
        left, _, right = np.linalg.svd(normal, full_matrices=False)
        white = left @ right  # as nearly uncorrelated as so few can be
        white = white * (pairs / np.square(white).sum(0)) ** 0.5
        self.normal = np.concatenate([white, -white])

    def _steps(self) -> Array:
        unit = self.signs / self.precision.diagonal() ** 0.5
        values, vectors = np.linalg.eigh(self.precision * unit * unit[:, None])
        return self.objective.spread(
            self.normal @ (vectors / values.clip(1e-12) ** 0.5 @ vectors.T) * unit
        )

    def _tamed(self, step: Array, *, tracked: bool = True) -> None:
        """Evaluates the objective there, or as far that way as a draw could have its loss."""
        objective, most = self.objective, self.peak.loss + 3 * len(self.precision) + 3
        step = step / max(1, abs(step / objective.reach).max() / 4)
        for _ in range(5):
            with suppress(NotPositiveDefinite, np.linalg.LinAlgError):
                if objective.value(self.centre + step, tracked=tracked) < most:
                    return
            step = step * 0.6
        objective.value(self.peak.u, tracked=tracked)

    def recentre(self) -> None:
        """Takes one Newton step on the loss averaged over the draws."""
        objective, slope, precision = self.objective, 0 * self.precision[0], 0 * self.precision
        for step in self._steps():
            self._tamed(step)
            slope += np.bincount(objective.groups, objective.gradient())[1:]
            precision += objective.laplace(objective.curvature())[1]
        shift = self.objective.spread(np.linalg.solve(precision, -slope))
        if np.isfinite(shift).all():
            self.centre = self.centre + shift / max(1, abs(shift / objective.reach).max())
            self._tamed(0 * shift)
            self.precision = objective.laplace(objective.curvature())[1]

    def draws(self) -> Iterator[float]:
        """Gives the modules each draw in turn, and yields its log density.

        An amplitude that is known from few degrees of freedom has a long upper tail, and all that
        scales with it has long tails too, as under Student's t. That holds all the more for an
        output that is regressed on others from a few rows, and where any output has few values.
        """
        steps = self._steps()
        doubt = np.square(steps * self.amplitudes).mean(0).max() ** 0.5
        candidate = self.objective.candidate
        scarce = candidate.overlap.min() < min(candidate.rows / 2, 5 * len(candidate.variances))
        wider = (
            1 + (1.5 if scarce else 0.4) * min(doubt, 0.7) + (3.5 / max(candidate.fewest, 4)) ** 2
        )
        for step in wider * steps + 0.3 * self.amplitudes * steps**2:
            self._tamed(step, tracked=False)
            self.objective.density.write()
            yield self.objective.evidence
