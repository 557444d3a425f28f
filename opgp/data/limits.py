"""What data are too wide, too large or too fine for the arithmetic."""

import torch
from torch import Tensor

from .._utils.arrays import first_index

MAX_COLUMNS = 100_000
"""Of x, in `fit`."""
MAX_OUTPUTS = 10_000
"""Of a model, which holds a few (d, d) matrices."""
MAX_CORRELATED = 2_000
"""Outputs with a learned `Covariance`, whose every step takes d³ operations."""
_ROUNDING = 8  # distinct values, which rounding alone can give a constant column


def require_at_most(count: int, limit: int, what: str, remedy: str) -> None:
    if count > limit:
        raise ValueError(f"opgp is limited to {limit:,} {what}, and these are {count:,}. {remedy}")


def require_magnitude(values: Tensor, name: str, dtype: torch.dtype) -> None:
    """Each column's square, which sizes its variance, must be representable with room to spare."""
    sizes, limit = values.nan_to_num().abs().amax(0), torch.finfo(dtype).max ** 0.46
    if (bad := (sizes > limit) | ((sizes > 0) & (sizes < 1 / limit))).any():
        raise ValueError(
            f"Column {first_index(bad)} of {name} reaches {sizes[bad][0]:.3g} in size, and in "
            f"{dtype} that must lie between {1 / limit:.0e} and {limit:.0e}. Change its unit."
        )


def require_variation(values: Tensor, name: str, dtype: torch.dtype) -> None:
    """Refuses columns whose variation would drown in their offset at that precision."""
    if dtype == torch.float64:
        return
    centre = values.nan_to_num().sum(0) / (~values.isnan()).sum(0)
    width = (values - centre).nan_to_num().abs().amax(0)
    if (lost := (width > 0) & (width < 1e-4 * centre.abs())).any():
        raise ValueError(
            f"Column {first_index(lost)} of {name} varies too little about its offset for "
            "dtype=torch.float32. Subtract the offset, or use double precision."
        )


@torch.no_grad()
def require_distinct(x: Tensor, dtype: torch.dtype, *, offsets_only: bool = False) -> None:
    """Refuses points, (n, p), that single precision merges, or has merged, with their neighbours.

    That is where its spacing exceeds a fifth of the typical gap between a column's values, unless
    other columns keep the points apart. With `offsets_only`, and for values that came in single
    precision, a column is blamed only if an offset takes its digits.
    """
    if torch.float32 not in (dtype, x.dtype) or len(x) < 2:
        return
    low, high = x.aminmax(dim=0)
    width, size, rounded = high - low, x.abs().amax(0), x.dtype == torch.float32
    suspect = (width > 0) & (size * len(x) * 1e-4 > width)
    suspect &= (size > 10 * width) | (not (rounded or offsets_only))
    for column in suspect.nonzero()[:, 0].tolist():
        values = x[:, column].unique().double()
        spacing = 2.0 ** (values[1:].abs().log2().floor() - 23)
        if (spacing / values.diff()).median() <= 0.2:
            continue
        if x.shape[1] > 1:
            before = len(x) if rounded else len(x.unique(dim=0))
            if len(values) <= _ROUNDING or len(x.float().unique(dim=0)) > 0.9 * before:
                continue
        raise ValueError(
            f"Column [{column}] of x is too fine for single precision: the data's values lie "
            f"{values.diff().median():.3g} apart, and float32 rounds them to steps of "
            f"{spacing.median():.3g}. Subtract its offset first, or keep it in float64."
        )
