"""Rank-revealing eigendecompositions of Gram matrices that keep Kronecker factors apart."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from .._utils.memory import require_memory
from .matrices import NotPositiveDefinite, mm, on_kronecker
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

NEGLIGIBLE = 1e-14
"""An output with this fraction of the largest variance may be rounding error itself."""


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


def output_scales(terms: Terms, negligible: float = 0.0) -> Tensor | None:
    """Each output's deviation, if they differ so much that a cut relative to the largest could
    lose a small one. A variance below `negligible` times the largest counts as none."""
    variances = total(term.diagonal().abs() for term in terms).amax(0)
    variances = variances.where(variances > negligible * variances.max(), variances.max())
    return variances.sqrt() if variances.max() > 1e4 * variances.min() else None


def balanced(terms: Terms, scales: Tensor | None) -> Terms:
    """The terms of f / scales."""
    if scales is None:
        return terms
    return tuple(term.congruence(*2 * [scales.reciprocal().diag()]) for term in terms)


@dataclass(frozen=True)
class Spectrum:
    """G ≈ U diag(values) U*, where U holds the columns `index` of the product of `factors`.

    Attributes:
        values: the r eigenvalues kept, descending.
        scales: if set, `values` are those of G with each output divided by its scale, and U is
            that matrix's eigenvectors multiplied by the scales again.
    """

    factors: list[Tensor]
    index: Tensor
    values: Tensor
    scales: Tensor | None = None

    @classmethod
    def of(
        cls,
        terms: Terms,
        *,
        tolerance: float | None = None,
        rank: int | None = None,
        signed: bool = False,
    ) -> "Spectrum":
        """Keeps at most `rank` eigenvalues above `tolerance` times the largest. Without either it
        drops only rounding, judged for each output at its own scale.

        Unless `signed`, which keeps negative ones too, it raises if G is indefinite.
        """
        if tolerance is not None or rank is not None:
            return cls._cut(terms, TOLERANCE if tolerance is None else tolerance, rank, signed)
        scales = output_scales(terms)
        try:
            return cls._cut(balanced(terms, scales), TOLERANCE, None, signed).in_units(scales)
        except (NotPositiveDefinite, ValueError):
            if scales is None or scales.min() ** 2 > NEGLIGIBLE * scales.max() ** 2:
                raise
        scales = output_scales(terms, NEGLIGIBLE)  # the smallest outputs were rounding error
        return cls._cut(balanced(terms, scales), TOLERANCE, None, signed).in_units(scales)

    @classmethod
    def _cut(cls, terms: Terms, tolerance: float, rank: int | None, signed: bool) -> "Spectrum":
        # Terms may cancel, and then they set the size of the rounding error.
        size = torch.stack([term.diagonal().abs().max() for term in terms]).max()
        sides = [t.left for t in terms if isinstance(t, FactoredTerm) and torch.equal(*t.tensors)]
        if len(sides) == len(terms):
            vectors, singular, _ = torch.linalg.svd(
                torch.cat(sides, -1).flatten(0, 1), full_matrices=False
            )
            factors, values = [vectors], singular.square()
        else:
            matrices = kronecker_factors(terms) or [dense_matrix(terms)]
            for matrix in matrices:
                require_hermitian(matrix, size if len(terms) > 1 else 0.0)
            spectra, factors = map(list, zip(*map(torch.linalg.eigh, matrices), strict=True))
            values = outer_product(spectra)
        size = torch.cat([values.abs(), size[None]]).max()
        if not signed:
            require_positive(values, size, "The kernel")
        order = values.argsort(descending=True, stable=True)
        index = order[(values.abs() if signed else values)[order] > tolerance * size][:rank]
        return cls(factors, index, values[index])

    def in_units(self, scales: Tensor | None) -> "Spectrum":
        if scales is None:
            return self
        *others, last = self.factors
        last = last * scales.repeat(len(last) // len(scales))[:, None]
        return Spectrum([*others, last], self.index, self.values, scales)

    @property
    def dual(self) -> "Spectrum":
        """That of a generalised inverse: its U' has U'* U = I. Without scales it is this one."""
        return self if self.scales is None else self.in_units(self.scales**-2)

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


def require_hermitian(matrix: Tensor, size: Tensor | float = 0.0) -> None:
    """`eigh` takes that on trust. `size` is that of any terms that cancelled in the matrix."""
    probe = torch.arange(len(matrix), dtype=matrix.real.dtype, device=matrix.device).cos()[:, None]
    there, back = mm(matrix, probe), mm(matrix.mH, probe)
    if not (there - back).norm() <= 1e-6 * matrix.norm() + 1e-12 * size:
        raise ValueError("The kernel must be finite and Hermitian on x: K(s, t) = K(t, s)*.")


def require_positive(values: Tensor, scale: Tensor, name: str) -> None:
    if len(values) and values.min() < -1e-6 * scale:
        raise NotPositiveDefinite(
            f"{name} is not positive semidefinite on x: it has the eigenvalue "
            f"{values.min():.4g}, against a largest of {values.max():.4g}."
        )
