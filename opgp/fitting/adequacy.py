"""Whether inducing points are enough for the data.

The bound cannot say: with too few points it is highest for a smooth kernel and much noise, under
which the points seem to miss nothing. So the fit is compared with an exact fit to a subset.
"""

import copy
from typing import NamedTuple

import torch
from torch import Tensor

from ..linalg.matrices import squared_modulus
from ..solvers import Inducing
from .optimiser.candidate import Candidate
from .optimiser.optimise import Outcome
from .training import Training

_MOST = 8192  # features, up to which more points are taken unasked
_LEAST = 30  # values, below which a standard error means little
_FOLDS = 5
_EXCESS = 0.2


def run_inducing(
    training: Training, candidate: Candidate, solver: Inducing, rows: Tensor
) -> Outcome:
    """Trains a model that was fitted exactly to `rows` on all the data, with enough points.

    Raises:
        ValueError: if the points that were given are too few, or the most that are taken unasked.
    """
    parts, most = candidate.parts, len(training.data.layout.distinct)
    training.use(candidate, rows)
    exact = _Standard.of(candidate)
    start, outcome = copy.deepcopy(parts.state_dict()), Outcome(0.0, 0, False)
    training.use(candidate, None)
    problem = candidate.problem
    count = solver.enough(problem) if solver.points is None else 0
    while True:
        training.solver = Inducing(count) if count else solver
        outcome = training.run(candidate, None).after(outcome)
        if count >= most or (ratio := exact.shortfall(*_held_out(candidate, rows))) is None:
            return outcome
        if not count or 2 * count * solver.width(problem) > _MOST:
            more = "" if count else "Inducing() takes as many as it needs. "
            raise ValueError(
                f"solver={training.solver} has too few points for these data: its squared errors "
                f"are {ratio:.3g} times those of an exact fit to {len(rows):,} rows. {more}"
                "Give more points, or use solver=Iterative() or an exact solver."
            )
        count = min(2 * count, most)
        parts.load_state_dict(start)


@torch.no_grad()
def _held_out(candidate: Candidate, rows: Tensor, *, variances: bool = False) -> list[Tensor]:
    """The squared errors on those rows of its data, each fifth of them left out in turn; and on
    request the variances of the function there. Each is (rows, q), with NaN at gaps."""
    data = candidate.problem.data
    found = [data.values.real[rows].clone() for _ in range(1 + variances)]
    for fold in range(min(_FOLDS, len(rows))):
        held, kept = rows[fold::_FOLDS], torch.ones_like(data.observed[:, 0])
        kept[held] = False
        out = data.take(held)
        posterior = candidate.prior.given(data.take(kept), solver=candidate.solver)
        law = posterior.predict(out.x, directions=out.directions)
        found[0][fold::_FOLDS] = squared_modulus(out.values - law.mean.reshape(out.values.shape))
        if variances:
            found[1][fold::_FOLDS] = law.variance.reshape(out.values.shape)
    return found


class _Standard(NamedTuple):
    """What an exact fit achieves on held-out values, (rows, q).

    Attributes:
        errors: their squared errors.
        latent: the variances of the function.
        total: those of the values, noise included, by which errors are weighed.
    """

    errors: Tensor
    latent: Tensor
    total: Tensor

    @classmethod
    def of(cls, candidate: Candidate) -> "_Standard":
        rows = torch.arange(len(candidate.problem.data), device=candidate.problem.x.device)
        errors, latent = _held_out(candidate, rows, variances=True)
        return cls(errors, latent, candidate.held_out("point").variance.reshape(errors.shape))

    def shortfall(self, errors: Tensor) -> float | None:
        """The worst column's ratio of squared errors, if some are higher both beyond doubt and by
        much: by the variance of the function, or by `_EXCESS` of that of the values."""
        excess = (errors - self.errors) / self.total
        mean, count = excess.nanmean(0), (~excess.isnan()).sum(0)
        doubt = ((excess - mean).square().nanmean(0) / (count - 1)).sqrt()
        much = (self.latent / self.total).nanmean(0).clamp_max(_EXCESS)
        ratios = 1 + mean / (self.errors / self.total).nanmean(0)
        ratios = ratios[(mean > 3 * doubt) & (mean > much) & (count >= _LEAST)]
        return ratios.max().item() if len(ratios) else None
