"""Predicting values of the training table itself: those held out in turn, and its gaps."""

from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._utils.arrays import with_precision
from .._utils.memory import require_memory
from ..data.layout import Layout
from ..linalg.factorization import Extent
from ..linalg.inverse import Inverse
from ..linalg.matrices import diagonal, generalised_inverse, identity, mm, slices
from ..process.prediction import Prediction
from ..process.process import GaussianProcess
from ..solvers import Automatic
from ..solvers.exact import Exact
from ..solvers.problem import Problem
from ..solvers.sites import likelihoods_of

BLOCK_JITTER = 1e-8
"""For a singular C. Inverting a block of C⁻¹ loses ε/jitter, and the jitter itself is an error."""

_CHUNK = 2**20  # numbers in the columns of C⁻¹ that are solved for at once


def leave_one_out(given: Exact, by: str | Tensor) -> Prediction:
    """For a held-out block I of y: covariance S = ((C⁻¹)_II)⁻¹ and mean y_I - S (C⁻¹ y)_I.

    `by` is "point", "entry", or the number of each row's group.
    """
    if isinstance(by, str) and by not in ("point", "entry"):
        raise ValueError(
            f'by must be "point", "entry" or a label for each row, such as a column, not {by!r}.'
        )
    if given.problem.data.sites is not None:
        return _without_sites(given, by)
    return _held_out(given, by)


def _without_sites(given: Exact, by: str | Tensor) -> Prediction:
    """The latent values behind the sites, in place of those."""
    data, likelihoods = given.problem.data, likelihoods_of(given.problem.data)
    assert data.sites is not None and data.noise is not None
    extra = data.sites[..., 2]
    if likelihoods.d > len(likelihoods.each):  # each row needs the questions that it was not asked
        if isinstance(by, str) and by == "entry":
            raise ValueError('With three or more classes, loo takes by="point" or groups.')
        unasked = data.observed[:, likelihoods.firsts][:, likelihoods.owners] & ~data.observed
        vague = unasked * torch.finfo(extra.dtype).eps ** -0.5
        data, extra = data.map(lambda tensor: tensor), extra + vague
        data.y, data.noise = data.y.masked_fill(unasked, 0), vague.where(unasked, data.noise)
        given = Automatic().condition(replace(given.problem, data=data))
    law = _held_out(given, by)

    def covariance(extent: Extent) -> Tensor:
        return law._covariance(extent) - (extra if extent == "variance" else extra.diag_embed())

    return Prediction(law._mean, covariance, law._draw, shape=law._shape)


def _held_out(given: Exact, by: str | Tensor) -> Prediction:
    data, system = given.problem.data, given.inverse.system
    layout, values = data.layout, with_precision(data.values, given.problem.dtype)
    inverse = given.inverse
    if 0 < inverse.report.jitter < BLOCK_JITTER:
        inverse = Inverse.of(system.with_jitter(BLOCK_JITTER))
    solution = inverse.solve(given.problem.residual(system))
    unit, gaps, blocks = by if isinstance(by, str) else "group", values.isnan(), None
    if unit == "entry" or (unit == "point" and layout.cells is not None):  # a long row is an entry
        precision = inverse.factorization.inverse_diagonal()
        variances = 1 / (precision if system.observed is None else precision + ~system.observed)
        errors = layout.restore(variances * solution[..., 0], values)
        variances = layout.restore(variances, values)
    else:
        arguments = inverse, solution, layout, values
        errors, blocks = _by_row(*arguments) if isinstance(by, str) else _by_group(*arguments, by)
        variances = diagonal(blocks).real

    def covariance(extent: Extent) -> Tensor:
        if extent == "variance":
            return variances.masked_fill(gaps, torch.nan)
        if extent == "joint" or unit == "entry":
            not_joint()
        each = torch.diag_embed(variances.to(errors.dtype)) if blocks is None else blocks
        return each.masked_fill(gaps[:, :, None] | gaps[:, None], torch.nan)

    def not_joint(*_: Any) -> NoReturn:
        raise TypeError(f"Each {unit} is predicted from different data, so they have no joint law.")

    return Prediction(values - errors, covariance, not_joint, shape=data.row_shape)


def _by_row(
    inverse: Inverse, solution: Tensor, layout: Layout, values: Tensor
) -> tuple[Tensor, Tensor]:
    """The errors of the user's rows, (n, q), and their covariances, (n, q, q)."""
    precision, observed = inverse.factorization.inverse_blocks(), inverse.system.observed
    if observed is not None:
        precision = precision + torch.diag_embed(~observed)
    blocks = torch.linalg.inv(precision)
    errors = layout.restore(mm(blocks, solution)[..., 0], values)
    if len(blocks) < len(values):
        blocks = blocks.new_zeros(len(values), *blocks.shape[1:]).index_copy(0, layout.rows, blocks)
    return errors, blocks


def _by_group(
    inverse: Inverse, solution: Tensor, layout: Layout, values: Tensor, groups: Tensor
) -> tuple[Tensor, Tensor]:
    """As `_by_row`. Groups of one size are taken together, as many as fill a chunk."""
    rows, columns = (~values.isnan()).nonzero().T
    numbered = torch.arange(solution.numel(), dtype=torch.float64, device=values.device)
    places = layout.restore(numbered.view(solution.shape[:2]), values)[rows, columns].long()
    groups = groups.to(values.device)[rows]
    order = groups.argsort(stable=True)
    sizes, step = groups.bincount()[groups[order]], _CHUNK // solution.numel()
    largest = int(sizes.max())
    require_memory(
        4 * largest**2 * solution.element_size(),
        values.device,
        f"Leaving out a group of {largest:,} values",
        "Use smaller groups, or predict that one from a model of the other rows.",
    )
    errors = solution.new_zeros(values.shape)
    blocks = solution.new_zeros(*values.shape, values.shape[1])
    for size in sizes.unique().tolist():
        for held in order[sizes == size].view(-1, size).split(max(step // size, 1)):
            row, column, place = rows[held], columns[held], places[held]
            covariance = torch.linalg.inv(_precisions(inverse, solution, place, step))
            errors[row, column] = mm(covariance, solution.reshape(-1, 1)[place])[..., 0]
            g, i, j = (row[:, :, None] == row[:, None]).nonzero().T
            blocks[row[g, i], column[g, i], column[g, j]] = covariance[g, i, j]
    return errors, blocks


def _precisions(inverse: Inverse, like: Tensor, places: Tensor, step: int) -> Tensor:
    """(C⁻¹)_II for each row I of `places`, from `step` solves at a time on vectors `like`."""
    count, size = places.shape
    result = like.new_empty(count * size, size)
    for part in slices(count * size, step):
        wanted = torch.arange(part.start, part.stop, device=like.device)
        each = wanted - part.start
        units = like.real.new_zeros(like.numel(), len(wanted))
        units[places.flatten()[part], each] = 1
        solved = inverse.solve(units.unflatten(0, like.shape[:2])).flatten(0, 1)
        result[part] = solved[places[wanted // size], each[:, None]]
    return result.view(count, size, size).mT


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
