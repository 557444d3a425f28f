"""One Cholesky factorization of the observed values. It serves every structure."""

from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from .factorization import Extent, Factorization, outer
from .linalg import cholesky, factor_inverse, factor_logdet, factor_solve, half_solve, slices
from .system import System
from .terms import Terms, total


def _panels(system: System) -> Iterator[slice]:
    return slices(system.size, max(256, system.size // 16))


def _block_entries(system: System) -> tuple[Tensor, Tensor, Tensor]:
    """Which entries of the (n, q, q) diagonal blocks exist, and their rows and columns in C."""
    count = torch.arange(1, system.size + 1, device=system.noise.device)
    position = system.pad(count[:, None]) - 1
    first, second = torch.broadcast_tensors(position, position.mT)
    both = (first >= 0) & (second >= 0)
    return both, first[both], second[both]


def assemble(system: System, *, lower: bool) -> Tensor:
    """C on the observed values. If `lower`, only its lower triangle is sure to be filled."""
    entries = system.entries
    matrix = system.noise.new_zeros(system.size, system.size, dtype=system.dtype)
    for rows in _panels(system):
        columns = slice(rows.stop if lower else None)
        for term in system.terms:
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
        entries, inverse = self.system.entries, self._inverse
        leaves = [tensor.detach().requires_grad_() for tensor in self.system.tensors]
        terms = self.system.with_tensors(leaves).terms
        with torch.enable_grad():
            for rows in _panels(self.system):
                panel = total(term.entries(entries.take(rows), entries) for term in terms)
                panel.backward(inverse[rows] if panel.is_complex() else inverse[rows].real)
        gradient = [leaf.grad for leaf in leaves if leaf.grad is not None]
        return [*gradient, self.system.pool(self.inverse_blocks())]

    def inverse_blocks(self) -> Tensor:
        same_row, first, second = _block_entries(self.system)
        blocks = self.factor.new_zeros(same_row.shape)
        return blocks.masked_scatter_(same_row, self._inverse[first, second])

    def explain(self, cross: Terms, extent: Extent) -> Tensor:
        columns = self.system.columns(cross).flatten(0, 1)[self.system.index]
        whitened = half_solve(self.factor, columns).mH.unflatten(0, cross[0].shape[:2])
        return outer(whitened, whitened, extent)
