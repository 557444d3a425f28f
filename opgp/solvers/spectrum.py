"""Rank-revealing eigendecompositions of Gram matrices that keep Kronecker factors apart."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from .linalg import NotPositiveDefinite, mm, on_kronecker
from .memory import require_memory
from .terms import (
    FactoredTerm,
    SeparableTerm,
    TensorTerm,
    Terms,
    common_dtype,
    flatten,
    tensors_of,
    total,
)

TOLERANCE = 1e-13
"""Eigenvalues below this fraction of the largest are rounding, in double precision."""


def kronecker_factors(terms: Terms) -> list[Tensor] | None:
    """Matrices whose Kronecker product is the sum of `terms`, if that is plain to see."""
    first = terms[0]
    if len(terms) == 1 and isinstance(first, TensorTerm):
        return list(first.tensors)
    if not all(isinstance(term, SeparableTerm) for term in terms):
        return None
    for side in (0, 1):  # terms that share one factor, up to a number, add up in the other
        shared = first.tensors[side]
        ratios = [r for term in terms if (r := _ratio(term.tensors[side], shared)) is not None]
        if len(ratios) == len(terms):
            other = total(r * t.tensors[1 - side] for r, t in zip(ratios, terms, strict=True))
            return [other, shared] if side else [shared, other]
    return None


def _ratio(matrix: Tensor, base: Tensor) -> Tensor | None:
    if matrix is base:
        return base.real.new_ones(())
    ratio = matrix.trace().real / base.trace().real
    error = (matrix - ratio * base).abs().max()
    return ratio if error <= 8 * torch.finfo(matrix.dtype).eps * matrix.abs().max() else None


def dense_matrix(terms: Terms) -> Tensor:
    size, first = math.prod(terms[0].shape), terms[0].tensors[0]
    require_memory(
        5 * size * common_dtype(tensors_of(terms)).itemsize,
        first.device,
        "Decomposing the Gram matrix of x",
        "Use fewer points, or a single Separable or Factored kernel.",
    )
    return flatten(total(term.dense() for term in terms))


def outer_product(vectors: Sequence[Tensor]) -> Tensor:
    return reduce(torch.kron, vectors)


@dataclass(frozen=True)
class Spectrum:
    """G ≈ U diag(values) U*, where U holds the columns `index` of the product of `factors`.

    Attributes:
        values: the r eigenvalues kept, descending.
    """

    factors: list[Tensor]
    index: Tensor
    values: Tensor

    @classmethod
    def of(
        cls,
        terms: Terms,
        *,
        tolerance: float | None = None,
        rank: int | None = None,
        signed: bool = False,
    ) -> "Spectrum":
        """Keeps at most `rank` eigenvalues above `tolerance` times the largest.

        Unless `signed`, which keeps negative ones too, it raises if G is indefinite.
        """
        sides = [t.left for t in terms if isinstance(t, FactoredTerm) and torch.equal(*t.tensors)]
        if len(sides) == len(terms):
            vectors, singular, _ = torch.linalg.svd(
                torch.cat(sides, -1).flatten(0, 1), full_matrices=False
            )
            factors, values = [vectors], singular.square()
        else:
            matrices = kronecker_factors(terms) or [dense_matrix(terms)]
            spectra, factors = map(list, zip(*map(hermitian_eigen, matrices), strict=True))
            values = outer_product(spectra)
        # Terms may cancel, and then they set the size of the rounding error.
        scale = torch.cat([values, *(term.diagonal().flatten() for term in terms)]).abs().max()
        if not signed:
            require_positive(values, scale, "The kernel")
        floor = (TOLERANCE if tolerance is None else tolerance) * scale
        order = values.argsort(descending=True, stable=True)
        index = order[(values.abs() if signed else values)[order] > floor][:rank]
        return cls(factors, index, values[index])

    @property
    def dtype(self) -> torch.dtype:
        return common_dtype(self.factors)

    def analyse(self, columns: Tensor) -> Tensor:
        """U* columns: (N, k) to (r, k)."""
        return on_kronecker([factor.mH for factor in self.factors], columns)[self.index]

    def synthesise(self, coordinates: Tensor) -> Tensor:
        """U coordinates: (r, k) to (N, k)."""
        size = math.prod(factor.shape[1] for factor in self.factors)
        whole = coordinates.new_zeros(size, coordinates.shape[1])
        return on_kronecker(self.factors, whole.index_copy(0, self.index, coordinates))

    def rows(self, rows: slice) -> Tensor:
        """U[rows]."""
        wanted = torch.arange(rows.start, rows.stop, device=self.index.device)
        places = torch.unravel_index(wanted, [len(factor) for factor in self.factors])
        columns = torch.unravel_index(self.index, [factor.shape[1] for factor in self.factors])
        parts = zip(self.factors, places, columns, strict=True)
        return reduce(torch.mul, (factor[place][:, column] for factor, place, column in parts))


def hermitian_eigen(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """`eigh`, after checking what it takes on trust."""
    require_hermitian(matrix)
    values, vectors = torch.linalg.eigh(matrix)
    return values, vectors


def require_hermitian(matrix: Tensor) -> None:
    probe = torch.arange(len(matrix), dtype=matrix.real.dtype, device=matrix.device).cos()[:, None]
    there, back = mm(matrix, probe), mm(matrix.mH, probe)
    if not (there - back).norm() <= 1e-6 * matrix.norm():
        raise ValueError("The kernel must be finite and Hermitian on x: K(s, t) = K(t, s)*.")


def require_positive(values: Tensor, scale: Tensor, name: str) -> None:
    if len(values) and values.min() < -1e-6 * scale:
        raise NotPositiveDefinite(
            f"{name} is not positive semidefinite on x: it has the eigenvalue "
            f"{values.min():.4g}, against a largest of {values.max():.4g}."
        )
