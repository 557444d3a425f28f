"""One Cholesky factorization of the observed values. It serves every structure."""

from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from .factorization import Extent, Factorization, outer
from .matrices import cholesky, factor_inverse, factor_logdet, factor_solve, half_solve, slices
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

    def solve(self, rhs: Tensor) -> Tensor:
        return self.system.pad(factor_solve(self.factor, rhs.flatten(0, 1)[self.system.index]))

    def logdet_gradient(self) -> list[Tensor]:
        gradient = [part for term in self.system.terms for part in self._term_gradient(term)]
        return [*gradient, self.system.pool(self.inverse_blocks())]

    def _term_gradient(self, term: Term) -> list[Tensor]:
        if _is_whole(self.system, term):
            return [self._inverse.view(term.shape)]
        entries, term = self.system.entries, term.map(lambda t: t.detach().requires_grad_())
        with torch.enable_grad():
            for rows in _panels(self.system):
                panel = term.entries(entries.take(rows), entries)
                panel.backward(
                    self._inverse[rows] if panel.is_complex() else self._inverse[rows].real
                )
        return [leaf.grad for leaf in term.tensors if leaf.grad is not None]

    def inverse_blocks(self) -> Tensor:
        same_row, first, second = _block_entries(self.system)
        blocks = self.factor.new_zeros(same_row.shape)
        return blocks.masked_scatter_(same_row, self._inverse[first, second])

    def is_traceable(self, cross: Terms) -> bool:
        return True

    def explain(self, cross: Terms, extent: Extent) -> Tensor:
        columns = self.system.columns(cross).flatten(0, 1)[self.system.index]
        whitened = half_solve(self.factor, columns).mH.unflatten(0, cross[0].shape[:2])
        return outer(whitened, whitened, extent)
