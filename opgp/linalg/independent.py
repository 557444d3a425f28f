"""Outputs that are independent as they stand, each with its own noise and gaps."""

from functools import cached_property

import torch
from torch import Tensor

from .decoupled import column_products
from .factorization import Extent, Factorization, is_joint
from .matrices import cholesky, diagonal, factor_logdet, factor_solve, half_solve, mm
from .system import System
from .terms import SeparableTerm, Terms, total


def is_diagonal(matrices: Tensor) -> bool:
    return bool(matrices.count_nonzero() == diagonal(matrices).count_nonzero())


def have_diagonal_couplings(terms: Terms) -> bool:
    return all(
        isinstance(t, SeparableTerm) and t.shape[1] == t.shape[3] and is_diagonal(t.coupling)
        for t in terms
    )


class IndependentOutputs(Factorization):
    """Diagonal couplings and noise: a scalar system for each output that is ever observed."""

    def __init__(self, system: System) -> None:
        self.system = system
        observed = system.mask(system.noise.new_ones(*system.shape, 1, dtype=torch.bool))[..., 0]
        self.outputs = observed.any(0).nonzero()[:, 0]
        self.observed = observed.T[self.outputs]
        matrices = self._by_output(system.terms).mul_(self.observed[..., None])
        noise = diagonal(system.noise).real.T[self.outputs]
        diagonal(matrices).add_(noise.where(self.observed, 1))  # the identity at gaps
        self.factors = cholesky(matrices)
        self.logdet = factor_logdet(self.factors)

    def _by_output(self, terms: Terms) -> Tensor:
        """(outputs, m, n): each one's scalar kernel, with zero columns at its gaps."""
        pairs = (term.tensors for term in terms)
        kernels = total(diagonal(b)[self.outputs, None, None] * k for k, b in pairs)
        return kernels.mul_(self.observed[:, None])

    def _placed(self, values: Tensor) -> Tensor:
        """(outputs, ...) as (..., d)."""
        whole = values.new_zeros(self.system.shape[1], *values.shape[1:])
        return whole.index_copy_(0, self.outputs, values).movedim(0, -1)

    @cached_property
    def _inverses(self) -> Tensor:
        inverses = torch.cholesky_inverse(self.factors).contiguous()
        diagonal(inverses).mul_(self.observed)
        return inverses

    def solve(self, rhs: Tensor) -> Tensor:
        columns = self.system.mask(rhs).transpose(0, 1)[self.outputs]
        return self._placed(factor_solve(self.factors, columns)).mT

    def logdet_gradient(self) -> list[Tensor]:
        flat, gradient = self._inverses.flatten(1), []
        for term in self.system.separable_terms:
            traces = mm(flat, term.kernel.conj().reshape(-1, 1))[:, 0].real
            gradient += [
                mm(diagonal(term.coupling).real[None, self.outputs], flat).view(term.kernel.shape),
                self._placed(traces).diag(),
            ]
        return [*gradient, torch.diag_embed(self.system.pool(self.inverse_diagonal()))]

    def inverse_diagonal(self) -> Tensor:
        return self._placed(diagonal(self._inverses).real)

    def inverse_blocks(self) -> Tensor:
        return torch.diag_embed(self.inverse_diagonal())

    def explain(self, cross: Terms, extent: Extent) -> Tensor:
        if not have_diagonal_couplings(cross):
            return super().explain(cross, extent)
        whitened = half_solve(self.factors, self._by_output(cross).mH)
        products = self._placed(column_products(whitened, extent))
        if extent == "variance":
            return products
        blocks = torch.diag_embed(products)
        return blocks.transpose(-3, -2) if is_joint(extent) else blocks

    def explain_cost(self, cross: Terms) -> int:
        n, d = self.system.shape
        return 3 * n * d if have_diagonal_couplings(cross) else super().explain_cost(cross)
