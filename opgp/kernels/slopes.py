"""Derivatives of a scalar kernel's matrix in the logarithms of its parameters."""

from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from ..linalg.matrices import mm
from ..linalg.stationary import distances, times_squares, weighted_squares


@dataclass(frozen=True)
class Slope:
    """The derivative in one number is `matrix`, (n, n). `source` is the `id` of its parameter."""

    source: int
    matrix: Tensor

    def times(self, factor: Tensor) -> Self:
        """That of the kernel's product with `factor`, entry by entry."""
        return replace(self, matrix=self.matrix * factor)

    def tied(self) -> "Slope":
        """That in the common factor of all the parameter's entries."""
        return self

    def pull(self, gradient: Tensor) -> Tensor:
        """A Hermitian gradient in the matrix, as one in the k logarithms."""
        return (gradient.conj() * self.matrix).real.sum()[None]

    def push(self, values: Tensor) -> Tensor:
        """Each derivative times `values`, (n, d), as (n, d, k)."""
        return mm(self.matrix, values)[..., None]


@dataclass(frozen=True)
class Stretch(Slope):
    """That in a column's lengthscale is `size` · `matrix` · the squared differences of `points`
    there."""

    points: Tensor
    size: float

    def tied(self) -> Slope:
        squares = distances(self.points, self.points).square_()
        return Slope(self.source, squares.mul_(self.size) * self.matrix)

    def pull(self, gradient: Tensor) -> Tensor:
        return self.size * weighted_squares((gradient.conj() * self.matrix).real, self.points)

    def push(self, values: Tensor) -> Tensor:
        return times_squares(self.matrix, self.points, self.size * values)
