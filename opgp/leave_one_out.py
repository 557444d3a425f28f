"""Leave-one-out prediction in closed form (Rasmussen and Williams 2006, section 5.4.2)."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from .arrays import with_precision
from .posterior import Conditioning
from .prediction import Prediction
from .solvers.factorization import Extent
from .solvers.linalg import diagonal, mm


def leave_one_out(given: Conditioning, by: str) -> Prediction:
    """For a held-out block I of y: covariance S = ((C⁻¹)_II)⁻¹ and mean y_I - S (C⁻¹ y)_I."""
    if by not in ("point", "entry"):
        raise ValueError(f'by must be "point" or "entry", not {by!r}.')
    data, system = given.evidence.data, given.inverse.system
    layout, values = data.layout, with_precision(data.values, given.evidence.dtype)
    solution = given.inverse.solve(given.evidence.residual(system))
    precision = given.inverse.factorization.inverse_blocks()
    if by == "entry" or layout.cells is not None:  # in long format a row is one entry
        precision = torch.diag_embed(diagonal(precision).real)
    if system.observed is not None:
        precision = precision + torch.diag_embed(~system.observed)
    blocks = torch.linalg.inv(precision)
    mean = values - layout.restore(mm(blocks, solution)[..., 0], values)
    variance = layout.restore(diagonal(blocks).real, values)

    def covariance(extent: Extent) -> Tensor:
        if extent == "variance":
            return variance
        if extent == "joint" or by == "entry":
            not_joint()
        full = torch.diag_embed(variance).to(blocks.dtype)
        if layout.cells is None:
            full[layout.rows] = blocks
        return full.masked_fill(values[:, :, None].isnan() | values[:, None].isnan(), torch.nan)

    def not_joint(*_: Any) -> NoReturn:
        raise TypeError(f"Each {by} is predicted from different data, so they have no joint law.")

    return Prediction(mean, covariance, not_joint, vector=data.y.ndim == 1)
