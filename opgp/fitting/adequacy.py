"""Whether inducing points are enough for the data.

The bound cannot say: with too few points it is highest for a smooth kernel and much noise, under
which the points seem to miss nothing. So the fit is compared with an exact fit to a subset.
"""

import torch
from torch import Tensor

from ..linalg.matrices import squared_modulus
from ..models.exact import ExactModel

_FOLDS = 5
_EXCESS = 0.2  # of the exact fit's squared error, which the approximation's may exceed it by


@torch.no_grad()
def held_out_errors(model: ExactModel, rows: Tensor) -> Tensor:
    """The squared errors on those rows of its data, each fifth of them left out in turn.

    The result is (rows, q), with NaN at gaps. The hyperparameters stay as they are.
    """
    data, errors = model.process.data, model.data.values.real[rows].clone()
    assert data is not None
    for fold in range(min(_FOLDS, len(rows))):
        held, kept = rows[fold::_FOLDS], torch.ones_like(data.observed[:, 0])
        kept[held] = False
        out = data.take(held)
        posterior = model.prior.given(data.take(kept), solver=model.solver)
        mean = posterior.predict(out.x, directions=out.directions).mean
        errors[fold::_FOLDS] = squared_modulus(out.values - mean.reshape(out.values.shape))
    return errors


def shortfall(errors: Tensor, exact: Tensor) -> float | None:
    """The ratio of the worst column's mean squared errors, if it is too high beyond doubt."""
    excess = errors - (1 + _EXCESS) * exact
    mean, count = excess.nanmean(0), (~excess.isnan()).sum(0)
    doubt = ((excess - mean).square().nanmean(0) / (count - 1)).sqrt()
    ratios = (errors.nanmean(0) / exact.nanmean(0))[(mean > 3 * doubt) & (count >= 10)]
    return ratios.max().item() if len(ratios) else None
