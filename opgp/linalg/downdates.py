"""Inverses of the form P - Z Z*, where P is the inverse of a simpler system."""

from collections.abc import Iterator

import torch
from torch import Tensor

from .decoupled import KernelEigen, sole_separable
from .factorization import Extent, Factorization, NoiseAlone, outer
from .matrices import (
    cholesky,
    diagonal,
    factor_inverse,
    factor_logdet,
    factor_solve,
    half_solve,
    hermitian_product,
    identity,
    mm,
    sandwich,
    slices,
    sum_rows,
)
from .system import System
from .terms import FactoredTerm, Terms, total


class Downdate(Factorization):
    """C⁻¹ = P - P W M⁻¹ W* P and log det C = log det P⁻¹ + log det M, for tall W and small M."""

    base: Factorization
    factor: Tensor  # of M
    columns: Tensor  # Z = P W L⁻*

    def _complete(self, inner: Tensor, solved: Tensor | None = None) -> None:
        """Factors M. `solved` is P W."""
        self.factor = cholesky(inner)
        self.logdet = self.base.logdet + factor_logdet(self.factor)
        if solved is not None:
            self.columns = half_solve(self.factor, solved.flatten(0, 1).mH).mH.reshape(solved.shape)

    def _column_chunks(self) -> Iterator[Tensor]:
        yield self.columns

    def _downdated(self, gradient: list[Tensor]) -> list[Tensor]:
        """The leading parts of the gradient of log det C, from those of log det P⁻¹."""
        lost = self.base.system.outer_gradient(self.columns, self.columns)
        return list(map(torch.sub, gradient, lost))

    def inverse_blocks(self) -> Tensor:
        return self.base.inverse_blocks() - total(z @ z.mH for z in self._column_chunks())


class LowRankUpdate(Downdate):
    """Factored terms W W* of total rank r on top of the other terms: M = I + W* P W."""

    def __init__(self, system: System, base: Factorization) -> None:
        self.system, self.base = system, base
        self.factored = [term for term in system.terms if isinstance(term, FactoredTerm)]
        self.features = system.observe(torch.cat([term.left for term in self.factored], -1))
        solved = base.solve(self.features)
        inner = mm(self.features.flatten(0, 1).mH, solved.flatten(0, 1))
        diagonal(inner).add_(1)
        self._complete(inner, solved)

    def solve(self, rhs: Tensor) -> Tensor:
        def once(vectors: Tensor) -> tuple[Tensor, Tensor]:
            weights = mm(self.columns.flatten(0, 1).mH, vectors.flatten(0, 1))
            weights = half_solve(self.factor, weights, adjoint=True)
            fitted = mm(self.features.flatten(0, 1), weights).view(vectors.shape)
            return self.base.solve(vectors - fitted), weights

        # W* C⁻¹ rhs must equal the weights. At low noise rounding spoils that, so restore it.
        solution, weights = once(rhs)
        defect = mm(self.features.flatten(0, 1).mH, solution.flatten(0, 1)) - weights
        correction = mm(self.columns.flatten(0, 1), half_solve(self.factor, defect))
        return solution - correction.view(solution.shape)

    def logdet_gradient(self) -> list[Tensor]:
        if isinstance(self.base, NoiseAlone):
            return self._with_own([self.system.pool(self.inverse_blocks())])
        return self._with_own(self._downdated(self.base.logdet_gradient()))

    def signal_gradient(self) -> list[Tensor]:
        alone = isinstance(self.base, NoiseAlone)
        return self._with_own([] if alone else self._downdated(self.base.signal_gradient()))

    def _with_own(self, parts: list[Tensor]) -> list[Tensor]:
        """The parts of a gradient in `base`, with those of the factored terms in their places."""
        flat = half_solve(self.factor, self.columns.flatten(0, 1).mH, adjoint=True).mH
        solved = self.system.spread(flat.reshape(self.columns.shape))  # A* C⁻¹ W
        own = iter(solved.split([term.left.shape[-1] for term in self.factored], -1))
        others = iter(parts)
        gradient: list[Tensor] = []
        for term in self.system.terms:
            is_own = isinstance(term, FactoredTerm)
            gradient += 2 * [next(own)] if is_own else [next(others) for _ in term.tensors]
        return [*gradient, *others]

    def _split(self, cross: Terms) -> tuple[Tensor, Terms] | None:
        """F and X with cross = F W* + X, if the factored terms of `cross` lead this system's."""
        factored = [term for term in cross if isinstance(term, FactoredTerm)]
        if len(factored) > len(self.factored) or not all(
            torch.equal(new.right, own.right)
            for new, own in zip(factored, self.factored, strict=False)
        ):
            return None
        new = self.factor.new_zeros(*cross[0].shape[:2], 0)
        new = torch.cat([new, *(term.left for term in factored)], -1)
        new = torch.nn.functional.pad(new, (0, len(self.factor) - new.shape[-1]))
        return new, tuple(term for term in cross if not isinstance(term, FactoredTerm))

    def explain(self, cross: Terms, extent: Extent) -> Tensor:
        """X P X* + F F* - U U*, where U = F L⁻* - X Z."""
        if (parts := self._split(cross)) is None:
            return super().explain(cross, extent)
        new, others = parts
        explained = outer(new, new, extent)
        unsure = half_solve(self.factor, new.flatten(0, 1).mH).mH.reshape(new.shape)
        if others:
            columns = self.system.spread(self.columns)
            unsure = unsure - total(term.matmul(columns) for term in others)
            explained = explained + self.base.explain(others, extent)
        return explained - outer(unsure, unsure, extent)

    def explain_cost(self, cross: Terms) -> int:
        if (parts := self._split(cross)) is None:
            return super().explain_cost(cross)
        rest = self.base.explain_cost(parts[1]) if parts[1] else 0
        return rest + 3 * len(self.factor) * cross[0].shape[1]


class Gaps(Downdate):
    """g missing values in a grid whose complete system is `base`: W picks them, M = P_gg."""

    def __init__(self, system: System, base: Factorization) -> None:
        assert system.observed is not None
        self.system, self.base = system, base
        self.outputs, self.points = (~system.observed).T.nonzero().unbind(1)  # sorted by output
        self._factor_gaps()

    def _factor_gaps(self) -> None:
        solved = self.base.solve(self._place(identity(len(self.points), self.system.noise.real)))
        self._complete(solved[self.points, self.outputs], solved)

    def _place(self, values: Tensor) -> Tensor:
        """W values: vectors that are zero outside the gaps."""
        vectors = values.new_zeros(*self.system.shape, values.shape[-1])
        return vectors.index_put_((self.points, self.outputs), values)

    def solve(self, rhs: Tensor) -> Tensor:
        def filling(solution: Tensor) -> Tensor:
            return self._place(factor_solve(self.factor, solution[self.points, self.outputs]))

        # Solving the filled grid afresh avoids subtracting two huge solutions. The second pass
        # removes what rounding left in the gaps.
        solution = self.base.solve(rhs - filling(self.base.solve(rhs)))
        return self.system.mask(solution - self.base.solve(filling(solution)))

    def logdet_gradient(self) -> list[Tensor]:
        return self._downdated(self.base.logdet_gradient())

    def inverse_blocks(self) -> Tensor:
        return self.system.mask(self.system.mask(super().inverse_blocks()).mT).mT

    def _lost(self, cross: Terms) -> Tensor:
        """cross Z, (m, e, g)."""
        chunks = [total(term.matmul(z) for term in cross) for z in self._column_chunks()]
        return torch.cat(chunks, -1)

    def explain(self, cross: Terms, extent: Extent) -> Tensor:
        lost = self._lost(cross)
        return self.base.explain(cross, extent) - outer(lost, lost, extent)

    def explain_cost(self, cross: Terms) -> int:
        return self.base.explain_cost(cross) + len(self.points) * cross[0].shape[1]


class EigenGaps(Gaps):
    """Gaps on top of K = U diag(λ) U*, without ever forming the (n, d, g) array Z.

    With E the rows of U at the gaps, o_a the output of gap a, and T and s as in `KernelEigen`,
    P_gg[a, b] = Σ_k E_ak conj(E_bk) Σ_j conj(T[j, o_a]) s_kj T[j, o_b]. The inner sum depends on
    the two outputs alone, so each output's rows take one matrix product.
    """

    base: KernelEigen

    def _groups(self) -> Iterator[tuple[int, slice]]:
        """Each output that has gaps, with their positions."""
        outputs, counts = self.outputs.unique_consecutive(return_counts=True)
        stops = counts.cumsum(0).tolist()
        return zip(outputs.tolist(), map(slice, [0, *stops], stops), strict=False)

    def _factor_gaps(self) -> None:
        basis, at_gaps = self.base.basis.matrix, self.base.vectors[self.points]
        inner = at_gaps.new_zeros(len(at_gaps), len(at_gaps), dtype=self.system.dtype)
        for output, rows in self._groups():
            weights = mm(basis.T * basis[:, output].conj(), self.base.precisions.T)
            right = at_gaps[: rows.stop].conj() * weights[self.outputs[: rows.stop]]
            inner[rows, : rows.stop] = mm(at_gaps[rows], right.T)
        self._complete(inner)

    def _column_chunks(self) -> Iterator[Tensor]:
        n, d = self.system.shape
        root = half_solve(self.factor, identity(len(self.factor), self.factor), adjoint=True)
        for chunk in slices(len(root), n // d):
            yield self.base.solve(self._place(root[:, chunk]))

    def logdet_gradient(self) -> list[Tensor]:
        inverse = factor_inverse(self.factor)
        return [self._kernel_gradient(inverse), *self._output_gradients(inverse)]

    def _kernel_gradient(self, inverse: Tensor) -> Tensor:
        """U (diag(s μ) - Σ_j μ_j s_j s_jᵀ ∘ U* M_j U) U*; M_j is M⁻¹ as system j sees it."""
        vectors, precisions, basis = self.base.vectors, self.base.precisions, self.base.basis
        points, slot = self.points.unique(return_inverse=True)
        at_points = vectors[points]
        inner = torch.diag(precisions @ basis.signal[0]).to(vectors.dtype)
        for row, signal, s in zip(basis.matrix, basis.signal[0], precisions.T, strict=True):
            seen = inverse.new_zeros(len(points), len(inverse))
            for output, rows in self._groups():
                seen.index_add_(0, slot[rows], inverse[rows], alpha=row[output].item())
            seen = sum_rows((seen * row[self.outputs].conj()).T.contiguous(), slot, len(points)).T
            scaled = at_points * s
            product = (seen if vectors.is_complex() else seen.real) @ scaled
            inner.sub_(hermitian_product(scaled.mH, product), alpha=signal.item())
        return hermitian_product(vectors @ inner, vectors.mH)

    def _output_gradients(self, inverse: Tensor) -> tuple[Tensor, Tensor]:
        basis, precisions = self.base.basis.matrix, self.base.precisions.T
        at_gaps = self.base.vectors[self.points]
        weighted = torch.stack([precisions * self.base.values, precisions])  # for B, and for Σ
        inner = torch.diag_embed(weighted.sum(-1)).to(self.system.dtype)
        for output, rows in self._groups():
            paired = mm(inverse[rows].T, at_gaps[rows].conj()).mul_(at_gaps)
            right = mm(basis.conj(), sum_rows(paired, self.outputs, len(basis))) * precisions
            inner -= basis[:, output, None] * mm(weighted, right.T)
        coupling, noise = sandwich(basis.mH, inner)
        return coupling, noise[None]

    def _lost(self, cross: Terms) -> Tensor:
        term = sole_separable(cross)
        if term is None:
            return super()._lost(cross)
        basis, vectors = self.base.basis.matrix, self.base.vectors
        points, slot = self.points.unique(return_inverse=True)
        rotated, at_points = mm(term.kernel, vectors), vectors[points].mH
        weights = torch.stack([(rotated * s) @ at_points for s in self.base.precisions.T], 1)
        mixing = mm(term.coupling, basis.mH)
        lost = mm(mixing, weights[..., slot] * basis[:, self.outputs])
        return half_solve(self.factor, lost.flatten(0, 1).mH).mH.reshape(lost.shape)
