"""Predicting values of the training table itself: those held out in turn, and its gaps."""

from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._utils.arrays import with_precision
from ..data.layout import Layout
from ..linalg.factorization import Extent
from ..linalg.inverse import Inverse
from ..linalg.matrices import diagonal, generalised_inverse, identity, mm
from ..process.prediction import Prediction
from ..process.process import GaussianProcess
from ..solvers.exact import Exact
from ..solvers.problem import Problem

BLOCK_JITTER = 1e-8
"""For a singular C. Inverting a block of C⁻¹ loses ε/jitter, and the jitter itself is an error."""


def leave_one_out(given: Exact, by: str) -> Prediction:
    """For a held-out block I of y: covariance S = ((C⁻¹)_II)⁻¹ and mean y_I - S (C⁻¹ y)_I."""
    if by not in ("point", "entry"):
        raise ValueError(f'by must be "point" or "entry", not {by!r}.')
    data, system = given.problem.data, given.inverse.system
    layout, values = data.layout, with_precision(data.values, given.problem.dtype)
    inverse = given.inverse
    if 0 < inverse.report.jitter < BLOCK_JITTER:
        inverse = Inverse.of(system.with_jitter(BLOCK_JITTER))
    solution = inverse.solve(given.problem.residual(system))
    precision = inverse.factorization.inverse_blocks()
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

    return Prediction(mean, covariance, not_joint, shape=data.row_shape)


def fill_gaps(posterior: GaussianProcess, problem: Problem) -> Prediction:
    """The law of the whole table y, given the values of it that were observed.

    With N a row's noise covariance and o its observed outputs, G = N[:, o] N[o, o]⁺ regresses the
    noise on its observed part, and the row is G y + (I - G)(f + fresh noise).
    """
    data = problem.data
    if data.directions is not None:
        raise ValueError("fill needs a wide table, without task= or directions; use predict.")
    observed, known = data.observed, data.x.new_zeros(len(data), data.d, data.d)
    if data.noise is not None:
        known = known + torch.diag_embed(data.noise)
    if data.noise_covariance is not None:
        known = known + data.noise_covariance
    with torch.no_grad():
        noise = replace(problem, data=data.replace(layout=Layout.plain(data.x, data.d))).noise()
    seen = noise * (observed[:, :, None] & observed[:, None])
    gain = noise @ generalised_inverse(seen)
    unit = identity(data.d, gain)
    gain = torch.where(observed[..., None], unit, gain * observed[:, None])
    rest = posterior.predict(
        data.x, noisy=True, noise_covariance=known, directions=(unit - gain).conj()
    )
    offset = mm(gain, with_precision(data.values, problem.dtype).where(observed, 0)[..., None])
    return rest.shifted(offset[..., 0], data.row_shape)
