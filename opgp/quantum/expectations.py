"""Expectation values with their errors, as readings."""

import torch
from torch import Tensor

from .._utils.arrays import ArrayLike, as_covariance, as_tensor, first_index
from ..data.observations import as_variances
from .objects import TOLERANCE
from .readings import Readings
from .space import Space


def as_real(values: ArrayLike, name: str = "values") -> Tensor:
    table = as_tensor(values, name).detach().cpu()
    if table.is_complex() and (bad := table.imag.abs() > 1e-6 * (1 + table.real.abs())).any():
        raise ValueError(f"{name}{first_index(bad)} is complex; an expectation value is real.")
    return torch.atleast_1d(table.real.double())


def squared_errors(errors: ArrayLike, table: Tensor) -> Tensor:
    deviations = as_real(errors, "errors")
    if (bad := deviations < 0).any():
        raise ValueError(f"errors{first_index(bad)} is negative; they are standard errors.")
    shape = tuple(table.shape[1:]) if table.shape[1] > 1 else ()
    return as_variances(deviations.square(), ~table.isnan(), shape, "errors").expand(table.shape)


def require_no_lone_zero(variances: Tensor, table: Tensor, name: str) -> None:
    seen = ~table.isnan()
    if (zero := (variances == 0) & seen).any() and ((variances > 0) & seen).any():
        raise ValueError(
            f"{name} makes values{first_index(zero)} exact, but not the others. Shots that all "
            "agree are not exact: pass shots=, or use from_counts. If the value is known, add it "
            "as Measurements of its own."
        )


def two_outcomes(space: Space, effects: Tensor, table: Tensor, shots: ArrayLike) -> Readings:
    """Each value as a row of its own, with the effects (I ± O) / 2."""
    matrices = space.operators(effects) * space.size
    if (bad := (matrices @ matrices - torch.eye(space.size)).abs().amax((1, 2)) > TOLERANCE).any():
        raise ValueError(f"shots= needs eigenvalues ±1, which operators{first_index(bad)} lacks.")
    counts = as_variances(shots, ~table.isnan(), tuple(table.shape[1:]), "shots").double()
    counts = (counts[..., None] * torch.stack([1 + table, 1 - table], -1) / 2).nan_to_num()
    halves = torch.stack([effects, -effects], 1).flatten(0, 1) / 2
    halves[:, 0] += 0.5
    index = torch.arange(counts.numel())
    return Readings.counted(halves, index % len(halves), index // 2, counts.flatten())


def decorrelated(effects: Tensor, table: Tensor, covariance: ArrayLike) -> Readings:
    """Each row's values along the principal axes of its covariance."""
    (n, q), seen = table.shape, ~table.isnan()
    blocks = as_real(covariance, "covariance")
    if blocks.shape == (n, q, q):
        blocks = blocks.where(seen[:, :, None] & seen[:, None], 0)
    blocks = as_covariance(blocks, "covariance", batched=True)
    if blocks.shape not in ((q, q), (n, q, q)):
        raise ValueError(f"covariance must have shape {(q, q)} or {(n, q, q)}, not {blocks.shape}.")
    require_no_lone_zero(blocks.diagonal(dim1=-2, dim2=-1), table, "covariance")
    # A gap gets a negative variance, which sets it apart from the axes that were measured.
    gaps = torch.diag_embed(~seen) * (1 + blocks.abs().max())
    variances, axes = torch.linalg.eigh(blocks * (seen[:, :, None] & seen[:, None]) - gaps)
    values = (table.nan_to_num()[:, None] @ axes)[:, 0].masked_fill(variances < -0.5, torch.nan)
    effect = torch.arange(n * q).view(n, q)
    return Readings.stated((axes.mT @ effects).flatten(0, 1), effect, values, variances)
