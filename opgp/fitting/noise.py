"""Noise as the data show it: constant or varying, and with or without gross outliers."""

import copy
import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ..data.observations import Observations
from ..kernels import Covariance, VaryingNoise
from ..models.transforms import picks_outputs
from .candidate import Candidate
from .residuals import Residuals
from .search import Comparison, Fitted
from .training import Training, Variation

VARYING = ", varying noise"

_ROUNDS = 6
_MARGIN = 2.0  # nats by which setting values aside must win

Step = Callable[[Comparison], None]


def residuals_of(found: Comparison, whole: Observations | None = None) -> Residuals:
    """Of the best candidate, on all rows."""
    leader = found.leader
    if whole is not None or leader.residuals is None:
        found.training.use(leader.candidate, None)
        leader.residuals = Residuals.of(leader.candidate, whole)
        found.training.use(leader.candidate, found.rows)
    return leader.residuals


def with_noise(training: Training, fitted: Fitted, variation: Variation | None) -> Candidate:
    """The same kernel, started where it ended, under other noise."""
    training = replace(training, variation=variation)
    candidate = training.begin(copy.deepcopy(fitted.parts.kernel), scan=False)
    candidate.start_as(fitted.candidate, kernel=True)
    return candidate


def vary_noise(found: Comparison, skipped: list[bool]) -> None:
    """Gives the best candidate constant noise if it has the other kind, or the reverse if its
    errors call for that. Later candidates get the better kind."""
    name, leader, training = found.best, found.leader, found.training
    if isinstance(leader.parts.noise, VaryingNoise):
        other, variation = name.replace(VARYING, ""), None
    elif type(leader.parts.noise) is Covariance and name + VARYING not in found:
        other, variation = name + VARYING, residuals_of(found).variation(skipped)
        if variation is None:
            return
    else:
        return
    if other not in found:
        found.attempt(other, with_noise(training, leader, variation))
        if found.best == other:
            training.variation = variation


def screen(
    prepare: Callable[[Tensor], Training], first: Step, mask: Tensor, held: Tensor | None = None
) -> tuple[Comparison, Tensor]:
    """Runs `first` on the data, and on the data less their suspects, for as long as those change.

    Args:
        prepare: from the values to leave out, (n, q), to a training on the others.
        first: attempts a few candidates.
        mask: a mask of no values.
        held: the rows that a network was not trained on, if there is one.

    Returns:
        The comparison that explains all the values best, and its outliers.
    """
    tried: list[tuple[float, Comparison, Tensor]] = []
    whole = None
    for _ in range(_ROUNDS):
        first(found := Comparison(prepare(mask)))
        data = found.training.data
        if data.directions is not None and not picks_outputs(data.directions):
            return found, mask
        residuals, whole = residuals_of(found, whole), whole or data
        suspects = residuals.suspects(mask, held)
        if not tried and not suspects.any():
            return found, mask
        tried.append((_score(found) - _cost(residuals, mask), found, mask))
        found.leader.residuals = None if mask.any() else residuals
        if any(torch.equal(suspects, earlier) for _, _, earlier in tried):
            break
        mask = suspects
    return max(tried, key=lambda each: each[0])[1:]


@torch.no_grad()
def _score(found: Comparison) -> float:
    """On all rows."""
    leader = found.leader
    if found.rows is None:
        return leader.score
    found.training.use(leader.candidate, None)
    gain = leader.candidate.log_prob().item() - leader.outcome.evidence
    found.training.use(leader.candidate, found.rows)
    return leader.score + gain


def _cost(residuals: Residuals, mask: Tensor) -> float:
    """The negative log density of the outliers: of which values they are, and of errors that may
    be of any size over four powers of ten."""
    count, values = int(mask.sum()), int(residuals.data.observed.sum())
    if not count:
        return 0.0
    which = math.lgamma(values + 1) - math.lgamma(count + 1) - math.lgamma(values - count + 1)
    logs = residuals.errors[mask].clamp_min(1e-300).log()
    sizes = 2 * logs + 4 if residuals.data.dtype.is_complex else logs + 2.9
    return _MARGIN + which + sizes.sum().item()
