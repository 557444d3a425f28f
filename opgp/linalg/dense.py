"""One Cholesky factorization of the observed values. It serves every structure."""

from collections.abc import Iterator
from functools import cached_property
from itertools import chain

import torch
from torch import Tensor

from .factorization import Extent, Factorization, outer
from .matrices import cholesky, factor_inverse, factor_logdet, factor_solve, half_solve, mm, slices
from .system import System
from .terms import DenseTerm, Term, Terms, flatten


def _panels(system: System) -> Iterator[slice]:
    return slices(system.size, max(256, system.size // 16))


def _block_entries(system: System) -> tuple[Tensor, Tensor, Tensor]:
    """Which entries of the (n, q, q) diagonal blocks exist, and their rows and columns in C."""
    count = torch.arange(1, system.size + 1, device=system.noise.device)
    position = system.pad(count[:, None]) - 1
    first, second = torch.broadcast_tensors(position, position.mT)
    both = (first >= 0) & (second >= 0)
    return both, first[both], second[both]


def _is_whole(system: System, term: Term) -> bool:
    """Whether the term's values are entries of C as they stand."""
    plain = system.points is None and system.directions is None and system.observed is None
    return plain and isinstance(term, DenseTerm)


def assemble(system: System, *, lower: bool) -> Tensor:
    """C on the observed values. If `lower`, only its lower triangle is sure to be filled."""
    entries = system.entries
    matrix = system.noise.new_zeros(system.size, system.size, dtype=system.dtype)
    for term in system.terms:
        if _is_whole(system, term):
            matrix += flatten(term.dense())
            continue
        for rows in _panels(system):
            columns = slice(rows.stop if lower else None)
            matrix[rows, columns] += term.entries(entries.take(rows), entries.take(columns))
    same_row, first, second = _block_entries(system)
    matrix[first, second] += system.noise.expand(same_row.shape)[same_row]
    return matrix


class DenseCholesky(Factorization):
    """N³/3 operations for N values, and twice as many again for the gradient."""

    def __init__(self, system: System) -> None:
        self.system, self.factor = system, cholesky(assemble(system, lower=True))
        self.logdet = factor_logdet(self.factor)

    @cached_property
    def _inverse(self) -> Tensor:
        return factor_inverse(self.factor)

    def _observed(self, vectors: Tensor) -> Tensor:
        values = vectors.flatten(0, 1)
        return values if self.system.observed is None else values[self.system.index]

    def solve(self, rhs: Tensor) -> Tensor:
        return self.system.pad(factor_solve(self.factor, self._observed(rhs)))

    def gram(self, vectors: Tensor) -> Tensor:
        half = half_solve(self.factor, self._observed(vectors))
        return half.mH @ half

    def logdet_gradient(self) -> list[Tensor]:
        gradient = [part for term in self.system.terms for part in self._term_gradient(term)]
        return [*gradient, self.system.pool(self.inverse_blocks())]

    def _term_gradient(self, term: Term) -> list[Tensor]:
        if _is_whole(self.system, term):
            return [self._inverse.view(term.shape)]
        entries, sums = self.system.entries, None
        for rows in _panels(self.system):
            parts = term.entries_gradient(entries.take(rows), entries, self._inverse[rows])
            sums = parts if sums is None else list(map(Tensor.add_, sums, parts))
        return sums or []

    def inverse_diagonal(self) -> Tensor:
        return self.system.pad(self._inverse.diagonal().real[:, None])[..., 0]

    def inverse_blocks(self) -> Tensor:
        same_row, first, second = _block_entries(self.system)
        blocks = self.factor.new_zeros(same_row.shape)
        return blocks.masked_scatter_(same_row, self._inverse[first, second])

    def is_traceable(self, cross: Terms) -> bool:
        return True

    def explain(self, cross: Terms, extent: Extent) -> Tensor:
        columns = self._observed(self.system.columns(cross))
        whitened = half_solve(self.factor, columns).mH.unflatten(0, cross[0].shape[:2])
        return outer(whitened, whitened, extent)


class GridCholesky(DenseCholesky):
    """The same for separable terms on a small grid, which are all formed by one product."""

    def __init__(self, system: System) -> None:
        (n, d), self.system = system.shape, system
        self.kernels, self.couplings = (
            torch.stack(parts).flatten(1)
            for parts in zip(*(term.tensors for term in system.terms), strict=True)
        )
        blocks = mm(self.kernels.T, self.couplings).to(system.dtype)
        blocks[:: n + 1].add_(system.noise.flatten(1))
        matrix = flatten(blocks.view(n, n, d, d).transpose(1, 2))
        if system.observed is not None:
            matrix = matrix.index_select(0, system.index).gather(1, self._columns)
        self.factor = cholesky(matrix)
        self.logdet = factor_logdet(self.factor)

    @property
    def _columns(self) -> Tensor:
        return self.system.index.expand(self.system.size, -1)

    def logdet_gradient(self) -> list[Tensor]:
        return self._gradient(self._inverse)

    def density_gradient(
        self, rhs: Tensor, solution: Tensor, weights: Tensor, logdet: float, noise: bool = True
    ) -> list[Tensor]:
        values = self._observed(solution)
        inverse = self._inverse.to(values.dtype)
        return self._gradient(inverse.addmm(values * weights, values.mH, beta=logdet, alpha=-1))

    def _gradient(self, matrix: Tensor) -> list[Tensor]:
        """From that in C."""
        system, (n, d) = self.system, self.system.shape
        if system.observed is not None:
            matrix = system.pad(
                matrix.new_zeros(system.size, n * d).scatter_(1, self._columns, matrix)
            )
        blocks = matrix.reshape(n, d, n, d).transpose(1, 2).reshape(n * n, d * d)
        kernels = mm(self.couplings.conj(), blocks.T).view(-1, n, n)
        couplings = mm(self.kernels.conj(), blocks).view(-1, d, d)
        pairs = zip(kernels.unbind(), couplings.unbind(), strict=True)
        return [*chain.from_iterable(pairs), system.pool(blocks[:: n + 1].view(n, d, d))]
