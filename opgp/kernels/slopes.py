"""Derivatives of a scalar kernel's matrix in the logarithms of its parameters."""

from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from ..linalg.matrices import mm
from ..linalg.stationary import times_squares, weighted_squares


@dataclass(frozen=True)
class Slope:
    """The derivative in one number is `matrix`, (n, n). `source` is the `id` of its parameter."""

    source: int
    matrix: Tensor

    def times(self, factor: Tensor) -> Self:
        """That of the kernel's product with `factor`, entry by entry."""
        return replace(self, matrix=self.matrix * factor)

    def tied(self) -> Self:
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
    there. If the lengthscale is `shared`, those add up."""

    points: Tensor
    size: float
    shared: bool

    def tied(self) -> Self:
        return replace(self, shared=True)

    def pull(self, gradient: Tensor) -> Tensor:
        each = self.size * weighted_squares((gradient.conj() * self.matrix).real, self.points)
        return each.sum()[None] if self.shared else each

    def push(self, values: Tensor) -> Tensor:
        each = times_squares(self.matrix, self.points, self.size * values)
        return each.sum(-1, keepdim=True) if self.shared else each
