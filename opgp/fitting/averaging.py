"""Drawing the plausible parameters of the plausible candidates.

Laplace's method gives the directions. Each draw then moves along its ray until the true loss has
risen by as much as a normal law's would, which follows a posterior that is skewed or has flat ends.
"""

import math
from contextlib import suppress

import numpy as np

from .._utils.modules import independent_copy
from ..models.average import Average, Parts
from ..solvers import NotPositiveDefinite
from .blocks import Array, LearnedCovariance
from .candidate import Candidate
from .objective import Objective
from .optimise import Outcome, Peak, optimise

_PAIRS = 5  # of opposite draws, shared among the candidates
_PLAUSIBLE = 0.04  # the least weight of a candidate that takes part
_OVERLAP = 40  # rows that pin down the correlation of two outputs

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
            found = found or [(_copy(candidate), outcome.evidence)]
            members, shares = members + found, shares + len(found) * [weight / len(found)]
    if len(members) < 2:
        return None
    parts, densities = zip(*members, strict=True)
    values = int(rivals[0][0].problem.data.observed.sum())
    return Average(list(parts), [float(s / sum(shares)) for s in shares], list(densities), values)


def _copy(candidate: Candidate) -> Parts:
    return independent_copy(candidate.parts).requires_grad_(False).eval()


def _is_pinned(peak: Peak) -> bool:
    """Whether the signal has many degrees of freedom for each parameter that shapes it, and any
    two outputs many rows in common."""
    objective, data = peak.objective, peak.objective.candidate.problem.data
    kernel = {id(raw) for raw in objective.candidate.parts.kernel.parameters()}
    sizes = [place.stop - place.start for place in objective.places]
    pairs = zip(objective.blocks, sizes, strict=True)
    shaping = sum(size for block, size in pairs if id(block.raw) in kernel)
    seen = data.observed if data.layout.cells is None else data.layout.observed
    if seen is not None and data.layout.directions == "none" and not seen.all():
        coupled = any(
            isinstance(b, LearnedCovariance) and b.count > data.d for b in objective.blocks
        )
        if coupled and (seen.T.double() @ seen.double()).min() < _OVERLAP:
            return False
    values = int(data.observed.sum())
    return objective.density.freedom >= 3 * max(shaping, 1) and values >= 15 * sum(sizes)


def _draws(candidate: Candidate, outcome: Outcome, pairs: int) -> list[Draw]:
    if not candidate.blocks or candidate.has_network or not outcome.converged:
        return []
    peak = outcome.peak or optimise(Objective(candidate), 1, bool).peak
    assert peak is not None
    objective = peak.objective
    if not objective.groups.any() or _is_pinned(peak):
        return []
    found: list[Draw] = []
    with np.errstate(all="ignore"):
        for ray, shift, rise in _rays(peak, pairs):
            with suppress(NotPositiveDefinite, np.linalg.LinAlgError):
                size = _size(peak, ray, rise)
                if objective.value(peak.u + size * ray + shift, tracked=False) < math.inf:
                    objective.density.write()
                    found.append((_copy(candidate), objective.evidence))
    objective.move(peak.u)
    objective.density.write()
    objective.density.forget()
    return found


def _rays(peak: Peak, pairs: int) -> list[tuple[Array, Array, float]]:
    """Steps from the peak, each with the rise of the loss that Laplace's method expects of it.

    The constant mean follows the other parameters. Its own doubt, given those, is a separate shift
    of exactly one deviation, since that law is normal.
    """
    objective = peak.objective
    precision, groups = objective.laplace(peak.curvature)[1], objective.groups
    is_mean = np.zeros(len(precision), bool)
    for block, place in zip(objective.blocks, objective.places, strict=True):
        is_mean[place] = block.raw is objective.candidate.parts.mean.raw_constant
    order, count = np.argsort(~is_mean, stable=True), int((~is_mean).sum())
    # The signs of the slopes beside the peak orient the axes, whatever the signs of the outputs.
    objective.value(peak.u + 0.2 * np.concatenate([block.common for block in objective.blocks]))
    signs = np.where(np.bincount(groups, objective.gradient())[1:] < 0, -1, 1)
    signs[
        [
            g - 1
            for b, s in zip(objective.blocks, objective.spans, strict=True)
            for g in groups[s][b.common]
        ]
    ] = 1
    oriented = (precision * signs * signs[:, None])[np.ix_(order, order)]
    root = np.zeros((len(order) + 1, len(order)))
    root[1 + order] = signs[order, None] * np.linalg.inv(np.linalg.cholesky(oriented)).T
    of_mean, of_rest = np.split(root[groups], [len(order) - count], 1)

    generator = np.random.default_rng(0)
    left, _, right = np.linalg.svd(generator.normal(size=(pairs, count)), full_matrices=False)
    rays = []
    for z in left @ right * max(pairs, count) ** 0.5:  # as nearly white as so few can be
        shift = of_mean @ generator.choice([-1, 1], of_mean.shape[1])
        rays += [(sign * of_rest @ z, sign * shift, z @ z / 2) for sign in (1, -1)]
    return rays


def _size(peak: Peak, ray: Array, rise: float) -> float:
    """The multiple of `ray` at which the loss has risen by about `rise`."""
    size = min(1.0, 4 / max(abs(ray / peak.objective.reach).max(), 1e-9))
    for _ in range(4 if rise else 0):
        try:
            found = peak.objective.value(peak.u + size * ray, tracked=False) - peak.loss
        except (NotPositiveDefinite, np.linalg.LinAlgError):
            found = math.inf
        factor = (rise / max(found, rise / 3)) ** 0.5 if found < math.inf else 0.0
        size *= max(factor, 0.3)
        if factor > 0.75:
            break
    return size
