"""Noise as the data show it: constant or varying, and with or without gross outliers."""

import copy
import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..data.observations import Observations
from ..kernels import Covariance
from .optimiser.candidate import Candidate
from .residuals import Residuals
from .search import Comparison, Fitted
from .training import Training, Variation

VARYING = ", varying noise"

_ROUNDS = 6
_SILENT = 1e-5  # of the outputs' variances: less noise is none, and errors are the kernel's
_DOUBTED_FLOPS = 2e8  # of a step, up to which the choice of noise is worth many fits
_HIDDEN = 2.0  # times the mean squared error
_MARGIN = 2.0  # nats by which setting values aside must win

Step = Callable[[Comparison], None]


def residuals_of(found: Comparison, fitted: Fitted, whole: Observations | None = None) -> Residuals:
    """On all rows, and on the values of `whole` that were left out."""
    if whole is None and fitted.residuals is not None:
        return fitted.residuals
    found.training.use(fitted.candidate, None)
    residuals = Residuals.of(fitted.candidate, whole)
    found.training.use(fitted.candidate, found.rows)
    fitted.residuals = residuals if whole is None else fitted.residuals
    return residuals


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
    if leader.varies:
        other, variation = name.replace(VARYING, ""), None
        if leader.candidate.cost > _DOUBTED_FLOPS:
            return
    elif type(noise := leader.parts.noise) is Covariance and name + VARYING not in found:
        if (noise.matrix.diagonal().real < _SILENT * leader.candidate.variances).all():
            return
        other, variation = name + VARYING, residuals_of(found, leader).variation(skipped)
        if variation is None:
            return
    else:
        return
    if other not in found:
        found.attempt(other, with_noise(training, leader, variation))
        # A narrow win may be chance, and would keep later candidates from the plainer noise.
        if found[other].score > leader.score + (_MARGIN if variation else 0):
            training.variation = variation


def require_varying(found: Comparison, skipped: list[bool]) -> None:
    """Replaces the one candidate by its twin with varying noise, which later ones get too."""
    (name, fitted), training = found.popitem(), found.training
    if type(fitted.parts.noise) is Covariance:
        training.variation = residuals_of(found, fitted).variation(skipped, certain=True)
    if training.variation is None:
        raise ValueError(
            'likelihood="varying" needs a learned noise covariance, at least 8 rows, a numeric '
            "column of x that varies, and outputs whose values seldom tie."
        )
    found.attempt(name + VARYING, with_noise(training, fitted, training.variation))


def hides_signal(found: Comparison) -> bool:
    """Whether the best candidate has varying noise, and misses held-out values of some output by
    much more than the first did. Its noise has then taken up what a kernel could explain."""
    if not found.leader.varies:
        return False
    best, first = (
        residuals_of(found, fitted).errors.square().nanmean(0)
        for fitted in (found.leader, next(iter(found.values())))
    )
    return bool((best > _HIDDEN * first).any())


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
    tried: list[_Version] = []
    whole, waiting = None, [mask]
    while waiting and len(tried) < _ROUNDS:
        first(found := Comparison(prepare(mask := waiting.pop(0))))
        data, leader, plain = found.training.data, found.leader, next(iter(found.values()))
        if not data.unmixed:
            return found, mask
        # Varying noise or a bump may have bent to an outlier, which the plain fit still shows.
        each = [
            residuals_of(found, fit, whole) for fit in [leader, plain][: 1 + (leader is not plain)]
        ]
        whole, seen = whole or data, [mask, *waiting, *(version.mask for version in tried)]
        for residuals in each:
            suspects = residuals.suspects(mask, held)
            if not any(torch.equal(suspects, other) for other in seen + waiting):
                waiting.append(suspects)
        if not tried and not waiting:
            return found, mask
        score = _score(found) - _cost(each[0], mask)
        tried.append(_Version(score, found, mask, each[0].suspects(mask, held) & mask))
        # An error that dwarfs the others hides them, so that round does not count.
        hiding = (each[-1].scores.masked_fill(mask, 0).square().nan_to_num() > len(data) / 4).any()
        if len(tried) > 1 and not hiding and leader.candidate.cost > _DOUBTED_FLOPS:
            break
    _, found, mask, confirmed = max(tried, key=lambda version: version.score)
    if not torch.equal(mask, confirmed):
        same = [version.found for version in tried if torch.equal(version.mask, confirmed)]
        found = same[0] if same else Comparison(prepare(confirmed))
        if not same:
            first(found)
    return found, confirmed


class _Version(NamedTuple):
    """The data without `mask`, of which `confirmed` are still gross under the fit to the rest."""

    score: float
    found: Comparison
    mask: Tensor
    confirmed: Tensor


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
