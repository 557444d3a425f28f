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


def require_at_most(count: int, limit: int, what: str, remedy: str) -> None:
    if count > limit:
        raise ValueError(f"opgp is limited to {limit:,} {what}, and these are {count:,}. {remedy}")


def require_magnitude(values: Tensor, name: str, dtype: torch.dtype) -> None:
    """Fits multiply variances together, so each column's fourth power must be representable."""
    sizes, limit = values.nan_to_num().abs().amax(0), torch.finfo(dtype).max ** 0.24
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
def require_distinct(x: Tensor, dtype: torch.dtype) -> None:
    """Refuses points, (n, p), that single precision merges, or has merged, with their neighbours.

    That is where its spacing exceeds a fifth of the typical gap between a column's values. Values
    that came in single precision are blamed only if an offset took their digits.
    """
    if torch.float32 not in (dtype, x.dtype) or len(x) < 2:
        return
    low, high = x.aminmax(dim=0)
    width, size = high - low, x.abs().amax(0)
    offset = size > 10 * width
    suspect = (width > 0) & (size * len(x) * 1e-4 > width) & (offset | (x.dtype != torch.float32))
    for column in suspect.nonzero()[:, 0].tolist():
        values = x[:, column].unique().double()
        spacing = 2.0 ** (values[1:].abs().log2().floor() - 23)
        # With other columns, neighbours lie further apart than in any one of them.
        room = 1 if offset[column] else len(values) ** (1 - 1 / x.shape[1])
        if (spacing / (room * values.diff())).median() > 0.2:
            raise ValueError(
                f"Column [{column}] of x is too fine for single precision: its values lie "
                f"{values.diff().median():.3g} apart, and float32 rounds them to steps of "
                f"{spacing.median():.3g}. Subtract its offset first, or keep it in float64."
            )
