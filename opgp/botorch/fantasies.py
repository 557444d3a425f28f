"""A few further observations, in batches, on top of a posterior."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad


def joined(first: Tensor, second: Tensor) -> Tensor:
    """The rows of both, (..., n1 + n2, p). Batch axes broadcast."""
    batch = torch.broadcast_shapes(first.shape[:-2], second.shape[:-2])
    return torch.cat([first.expand(*batch, -1, -1), second.expand(*batch, -1, -1)], -2)


def cells_of(rows: range, outputs: list[int], d: int) -> list[int]:
    """The positions of those outputs of those rows, in a flattened table with d columns."""
    return [row * d + output for row in rows for output in outputs]


def between(covariance: Tensor, rows: list[int], columns: list[int]) -> Tensor:
    """Those rows and columns of each matrix."""
    whole = rows == columns == list(range(covariance.shape[-1]))
    return covariance if whole else covariance[..., rows, :][..., columns]


class Fantasies(NamedTuple):
    """k values at n points, on the modelled scale. The batch axes of y include all the others."""

    x: Tensor  # (..., n, p)
    y: Tensor  # (..., k, 1)
    noise: Tensor  # (..., k, k), all the noise that the values have
    cells: list[int]  # where they lie in the flattened table of all outputs at x

    def then(self, later: "Fantasies") -> "Fantasies":
        """Both together. The cells of `later` already count the rows of these."""
        old, new = len(self.cells), len(later.cells)
        noise = pad(self.noise, (0, new, 0, new)) + pad(later.noise, (old, 0, old, 0))
        x, y = joined(self.x, later.x), joined(self.y, later.y)
        return Fantasies(x, y, noise, self.cells + later.cells)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Fantasies":
        return Fantasies(function(self.x), function(self.y), function(self.noise), self.cells)
