"""Turning what users pass into checked tensors."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

ArrayLike = Any
"""A tensor, a NumPy array, a number, or nested lists of these."""


def as_tensor(value: ArrayLike, name: str) -> Tensor:
    """A floating or complex tensor that later changes to `value` do not reach.

    Integers and Python numbers become double precision, and masked entries NaN. A tensor that
    requires a gradient is returned itself, so that it follows its optimiser.
    """
    if isinstance(value, list | tuple) and any(isinstance(item, Tensor) for item in value):
        items = [as_tensor(item, name) for item in value]
        if len({item.shape for item in items}) > 1:
            raise ValueError(f"{name} has rows of different lengths; pad them to one length.")
        return torch.stack(items)
    if not isinstance(value, Tensor):
        return torch.as_tensor(_as_array(value, name))
    if value.dtype not in (torch.float32, torch.float64, torch.complex64, torch.complex128):
        return value.to(torch.float64)
    return value if value.requires_grad else value.clone().resolve_conj()


def _as_array(value: ArrayLike, name: str) -> np.ndarray:
    try:
        array = np.ma.asanyarray(value)
    except ValueError as error:
        raise ValueError(f"{name} has rows of different lengths; pad them to one.") from error
    cell_types = set(map(type, array.flat)) if array.dtype.kind == "O" else set()
    if array.dtype.kind in "mM" or cell_types & {np.datetime64, np.timedelta64}:
        raise TypeError(f"{name} holds dates or durations; convert them to numbers, e.g. days.")
    if value is None or array.dtype.kind not in "biufcO":
        found = "None" if value is None else f"values of type {array.dtype}"
        raise TypeError(f"{name} must hold numbers, but got {found}.")
    is_complex = array.dtype.kind == "c" or any(
        issubclass(cell_type, complex | np.complexfloating) for cell_type in cell_types
    )
    dtype = {"f": "f", "F": "F"}.get(array.dtype.char, "D" if is_complex else "d")
    try:
        return np.array(np.ma.filled(array.astype(dtype), np.nan), order="C")
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must hold numbers, with NaN for gaps: {error}") from error


def first_index(mask: Tensor) -> str:
    """The position of the first true entry, as it is written in a subscript."""
    index = mask.nonzero()[0].tolist()
    return str(index) if index else ""


def require_finite(value: Tensor, name: str, remedy: str) -> None:
    bad = ~value.isfinite()
    if bad.any():
        raise ValueError(f"{name}{first_index(bad)} is {value[bad][0].item()}; {remedy}.")


def as_inputs(x: ArrayLike, name: str = "x", *, batched: bool = False) -> Tensor:
    """Finite real points, (n, p). Leading batch axes are allowed if `batched`."""
    points = as_tensor(x, name)
    if points.is_complex():
        raise TypeError(f"{name} is complex; pass real columns, or kernel.encode({name}).")
    if points.ndim == 0 or (points.ndim > 2 and not batched) or 0 in points.shape[1:][-1:]:
        raise ValueError(
            f"{name} must have shape (n,) or (n, p), not {tuple(points.shape)}. "
            f"Other kinds of points go through kernel.encode({name})."
        )
    require_finite(points, name, "inputs must be finite, so drop or fill that row")
    return points[:, None] if points.ndim == 1 else points


def as_indices(value: ArrayLike, name: str, count: float = math.inf) -> Tensor:
    """Whole numbers from 0 to count - 1."""
    numbers, limit = as_tensor(value, name).detach(), min(count, 2.0**63)
    bad = (numbers != numbers.real.round()) | ~((numbers.real >= 0) & (numbers.real < limit))
    if bad.any():
        found = numbers[bad][0].cpu().numpy()[()]  # NumPy prints the digits of its own precision
        span = (
            "≥ 0"
            if count == math.inf and not found.real >= limit
            else f"from 0 to {int(limit) - 1}"
        )
        raise ValueError(
            f"{name}{first_index(bad)} is {str(found).removesuffix('.0')}; "
            f"it must be a whole number {span}."
        )
    return numbers.real.long()


def as_covariance(value: ArrayLike, name: str, *, batched: bool = False) -> Tensor:
    """Hermitian positive semidefinite matrices, judged relative to each output's variance."""
    matrix = as_tensor(value, name)
    if matrix.ndim not in ((2, 3) if batched else (2,)) or matrix.shape[-1] != matrix.shape[-2]:
        shapes = "(d, d) or (n, d, d)" if batched else "(d, d)"
        raise ValueError(f"{name} must have shape {shapes}, not {tuple(matrix.shape)}.")
    require_finite(matrix, name, "a covariance must be finite")
    if matrix.numel() == 0:
        return matrix
    scaled = correlation(matrix.detach())
    tolerance = 100 * matrix.shape[-1] * torch.finfo(matrix.dtype).eps
    if (scaled - scaled.mH).abs().max() > tolerance:
        raise ValueError(f"{name} is not Hermitian; if that is rounding, pass (M + M.mH) / 2.")
    lowest = torch.linalg.eigvalsh(scaled).min().item()
    if lowest < -tolerance:
        raise ValueError(
            f"{name} is not positive semidefinite: scaled to unit variances it has the "
            f"eigenvalue {lowest:.3g}. Build it as A @ A.mH, or learn it with opgp.Covariance."
        )
    return matrix


def deviations(covariance: Tensor) -> Tensor:
    """Square roots of the diagonal, with 1 in place of 0 so that they can divide."""
    variances = covariance.diagonal(dim1=-2, dim2=-1).abs()
    return torch.where(variances > 0, variances, 1).sqrt()


def correlation(covariance: Tensor) -> Tensor:
    scale = deviations(covariance)
    return covariance / scale[..., :, None] / scale[..., None, :]


def with_precision(value: Tensor, dtype: torch.dtype) -> Tensor:
    """`value` at the precision of `dtype`, staying real or complex."""
    return value.to(dtype.to_complex() if value.is_complex() else dtype.to_real())


def pack(value: Tensor) -> Tensor:
    """A real view with a last axis of length 1 (real) or 2 (complex), for storing in a module.

    `Module.double()` skips complex tensors and `Module.to(float64)` drops their imaginary part.
    """
    return torch.view_as_real(value.resolve_conj()) if value.is_complex() else value[..., None]


def unpack(stored: Tensor) -> Tensor:
    return torch.complex(*stored.unbind(-1)) if stored.shape[-1] == 2 else stored[..., 0]


def spread(x: Tensor) -> Tensor:
    """The deviation of each column; for a constant one its size, or 1."""
    deviation, size = (x - x[:1]).std(0, correction=0), x[0].abs()
    return deviation.where(deviation > 0, size.where(size > 0, 1))


def same_width(rows: list[Tensor]) -> list[Tensor]:
    """Points whose trailing zeros are padding, padded to one length."""
    width = max(part.shape[-1] for part in rows)
    return [torch.nn.functional.pad(part, (0, width - part.shape[-1])) for part in rows]


def some(x: Tensor, count: int = 500) -> Tensor:
    """At most `count` rows, evenly spread."""
    return x if len(x) <= count else x[torch.arange(count, device=x.device) * len(x) // count]


def as_weights(value: ArrayLike, name: str, points: Tensor) -> Tensor:
    """A mass for each point, not scaled to sum to 1."""
    weights = as_tensor(value, name).to(points)
    if (
        weights.shape != points.shape[:1]
        or not ((weights >= 0) & weights.isfinite()).all()
        or not weights.any()
    ):
        raise ValueError(f"{name} must be {len(points)} finite numbers ≥ 0, not all zero.")
    return weights


def rounding_of(y: Tensor) -> Tensor:
    """For each column that often has one same value, as counts and grades do, the variance of
    rounding to its finest step; zero for the others. Without it, a model that made the noise vanish
    on the ties would gain without end."""
    ranked = y.real.sort(0).values
    lag = ((~y.isnan()).sum(0) // 5).clamp_min(2)
    later = (torch.arange(len(y), device=y.device)[:, None] + lag).clamp_max(len(y))
    padded = torch.cat([ranked, ranked[:1] * torch.nan])
    gaps = padded.diff(dim=0)
    steps = gaps.where(gaps > 0, torch.inf).amin(0).nan_to_num(posinf=0)
    return steps.square() / 12 * (padded.gather(0, later) == ranked).any(0)
