"""Conditioning by conjugate gradients.

They run in coordinates where the noise is white. If one separable term is observed in full, those
also make the outputs independent, and one Nyström factor of the scalar kernel preconditions all.
The preconditioner P never exceeds C, so r* P⁻¹ r bounds the error r* C⁻¹ r of a quadratic form.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..evidence import Evidence
from ..solvers import Iterative, Report
from ..solvers.decoupled import sole_separable
from ..solvers.factorization import Extent, outer
from ..solvers.krylov import LowRank, Solution, conjugate_gradients, dots, log_quadratures
from ..solvers.linalg import half_solve, mm, on_rows, sandwich, slices, squared_modulus
from ..solvers.memory import available, require_memory
from ..solvers.terms import Noise, Terms, multiplied_out, total
from .base import Conditioning, gaussian_density
from .products import Gram
from .rows import Rows, padded_factor, tile_size
from .team import Team


def _is_kronecker(rows: Rows) -> bool:
    system = rows.system
    plain = system.directions is None and system.observed is None and len(system.noise) == 1
    return plain and sole_separable(system.terms) is not None


def _rank(rows: Rows, solver: Iterative) -> int:
    """How many points the preconditioner takes."""
    system, device = rows.system, rows.evidence.x.device
    (n, q), (u, d) = system.shape, system.grid
    height, each = (n, 1) if _is_kronecker(rows) else (n * q, d)
    size = system.dtype.itemsize
    rank = solver.rank or int(min(10 * height**0.5, available(device) / (4 * size * height)))
    rank = each * min(max(rank // each, 1), u)
    require_memory(
        size * (height * rank + 12 * n * max(q, d) * (solver.probes + 1)) + 48 * rank**2,
        device,
        f"solver={solver} on {system.size:,} values",
        "Lower its rank, or use solver=opgp.solvers.Inducing(points=...).",
    )
    return rank // each


class _Krylov:
    """C⁻¹, at fixed values of everything."""

    @torch.no_grad()
    def __init__(self, rows: Rows, solver: Iterative) -> None:
        self.solver, self.team, self.system = solver, Team(solver.distributed), rows.system
        self.gram, (self.white, self.noise_logdet) = Gram(rows, self.team), rows.whitener
        x, self.kronecker = rows.evidence.x, _is_kronecker(rows)
        self.tolerance = solver.tolerance or (1e-6 if x.dtype == torch.float64 else 1e-3)
        probe = total(term.dense() for term in rows.evidence.terms(x[:2], x[:2]))
        self.team.require_same(x, rows.residual, self.system.noise, probe)
        count = int(self.team.agree(torch.tensor(_rank(rows, solver), device=x.device)))
        order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
        chosen, gains = order[:count].to(x.device), x.new_ones(1)
        if self.kronecker:
            coupling = multiplied_out(self.system.terms[0]).tensors[1]
            gains, rotation = torch.linalg.eigh(sandwich(self.white[0], coupling))
            self.white = mm(rotation.mH, self.white)
        self.preconditioner = LowRank(self._features(rows, chosen), gains.clamp_min(0))

    def _features(self, rows: Rows, chosen: Tensor) -> Tensor:
        system, x = self.system, rows.evidence.x

        def cross(at: Tensor) -> Tensor:
            terms = rows.evidence.terms(x[at], x[chosen], at, chosen)
            if self.kronecker:
                return terms[0].tensors[0][:, None]
            return total(term.dense() for term in terms).flatten(2)

        factor, (n, q) = padded_factor(cross(chosen).flatten(0, 1))[0], system.shape
        points = torch.arange(n, device=x.device) if system.points is None else system.points
        dtype = factor.dtype if self.kronecker else torch.promote_types(factor.dtype, system.dtype)
        features = factor.new_empty(n, 1 if self.kronecker else q, len(factor), dtype=dtype)
        for part in slices(n, 4 * tile_size(x.device) // features[0].numel() + 1):
            values = cross(points[part])
            if system.directions is not None:
                values = mm(system.directions[part], values)
            if not self.kronecker:
                values = mm(self.white if len(self.white) == 1 else self.white[part], values)
            features[part] = half_solve(factor, values.flatten(0, 1).mH).mH.reshape(values.shape)
        return features.flatten(0, 1)

    def whiten(self, vectors: Tensor) -> Tensor:
        """The system's vectors as those of the iteration."""
        values = on_rows(self.white, vectors)
        return values if self.kronecker else values.flatten(0, 1)[:, None]

    def restore(self, solution: Tensor) -> Tensor:
        """The adjoint of `whiten`."""
        return on_rows(self.white.mH, solution.reshape(*self.system.shape, -1))

    def _operator(self, vectors: Tensor) -> Tensor:
        system = self.system
        signal = system.observe(self.gram.matmul(system.spread(self.restore(vectors))))
        return vectors + self.whiten(signal)

    @torch.no_grad()
    def iterate(self, rhs: Tensor, excess: Any = None) -> Solution:
        """By default until each residual is `tolerance` times its right-hand side."""
        rhs = rhs.to(torch.promote_types(rhs.dtype, self.system.dtype))
        sizes = dots(rhs, rhs).sum(0).clamp_min(torch.finfo(rhs.dtype).tiny)

        def agreed(x: Tensor, r: Tensor, error: Tensor) -> float:
            if excess is not None:
                return self.team.agree(excess(x, r, error)).item()
            return self.team.agree((dots(r, r).sum(0) / sizes).max().sqrt()).item() / self.tolerance

        limit = self.solver.max_iterations
        found = conjugate_gradients(self._operator, self.preconditioner.solve, rhs, agreed, limit)
        return found._replace(values=self.team.agree(found.values))

    def solve(self, rhs: Tensor) -> Tensor:
        return self.restore(self.iterate(self.whiten(rhs)).values)

    @torch.no_grad()
    def with_probes(self, rhs: Tensor) -> tuple[Tensor, Solution, Tensor]:
        """Solves for whitened `rhs` and for probes z of covariance P.

        Returns:
            P⁻¹ z, all solutions, and each probe's estimate of log det C.
        """
        like, count = rhs.new_empty(0, dtype=self.system.dtype), self.solver.probes
        probes = self.preconditioner.draw(
            count, like, torch.Generator().manual_seed(self.solver.seed)
        )
        smoothed, found = (
            self.preconditioner.solve(probes),
            self.iterate(torch.cat([rhs, probes], -1)),
        )
        rest = (dots(probes, smoothed) * log_quadratures(found.lanczos)[:, -count:]).sum(0)
        estimates = rest.to(self.noise_logdet) + self.preconditioner.logdet + self.noise_logdet
        return smoothed, found, self.team.agree(estimates)

    @cached_property
    def logdet_error(self) -> float:
        nothing = self.whiten(self.white.new_zeros(*self.system.shape, 1))
        return self.with_probes(nothing)[2].std().item() / self.solver.probes**0.5


def _tangent(rows: Rows, team: Team, vectors: Tensor) -> Tensor:
    """Zero, with the gradient of C · vectors, for constant vectors of the system."""
    system, gram = rows.system, Gram(rows, team)
    spread = system.spread(vectors)
    signal = gram.tangent(spread)
    if spread.requires_grad:  # the directions are learned
        signal = signal + _Hermitian.apply(gram.matmul, spread)
    product = system.observe(signal) + system.mask(on_rows(system.noise, vectors))
    return product - product.detach()


class _Hermitian(torch.autograd.Function):
    """A constant Hermitian map. Its value may be given, and then it runs only backwards."""

    @staticmethod
    def forward(ctx: Any, operator: Any, vectors: Tensor, value: Tensor | None = None) -> Tensor:
        ctx.operator, ctx.real = operator, not vectors.is_complex()
        return operator(vectors) if value is None else value.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradient = ctx.operator(upstream)
        return None, gradient.real if ctx.real else gradient, None


@dataclass(frozen=True)
class MatrixFree(Conditioning):
    """`solution` is C⁻¹ (y - mean)."""

    krylov: _Krylov
    solution: Tensor
    residual: float
    iterations: int
    has_prior_draws = False

    @classmethod
    def of(cls, evidence: Evidence, solver: Iterative, known: Self | None = None) -> Self:
        rows = Rows(evidence, solver)
        if known is None:
            krylov = _Krylov(Rows(evidence, solver), solver)
            rhs = krylov.whiten(rows.residual.detach())
            found = krylov.iterate(rhs)
            residual = (found.residual.norm() / rhs.norm()).nan_to_num().item()
            known = cls(
                evidence, rhs, krylov, krylov.restore(found.values), residual, found.iterations
            )
        krylov, solution = known.krylov, known.solution
        if torch.is_grad_enabled():
            change = rows.residual - _tangent(rows, krylov.team, solution)
            solution = _Hermitian.apply(krylov.solve, change, solution)
        return replace(known, evidence=evidence, weights=rows.system.spread(solution))

    @classmethod
    def log_prob(cls, evidence: Evidence, solver: Iterative) -> Tensor:
        """d log det C = E <P⁻¹ z, dC C⁻¹ z>, and d(r* C⁻¹ r) = 2 <α, dr> - <α, dC α>."""
        rows, krylov = Rows(evidence, solver), _Krylov(Rows(evidence, solver), solver)
        residual = rows.residual
        smoothed, found, estimates = krylov.with_probes(krylov.whiten(residual.detach()))
        solved = krylov.restore(found.values)
        alpha = solved[..., :1]
        # The quadratic form in its stationary form, whose error is of second order.
        leftover = dots(found.values[..., :1], found.residual[..., :1]).sum()
        exponent = (
            krylov.team.agree(dots(alpha, residual.detach()).sum() + leftover) + estimates.mean()
        )
        if torch.is_grad_enabled():
            pull = torch.cat([-alpha, krylov.restore(smoothed) / solver.probes], -1)
            exponent = exponent + dots(pull, _tangent(rows, krylov.team, solved)).sum()
            exponent = exponent + 2 * dots(alpha, residual - residual.detach()).sum()
        return gaussian_density(exponent, rows.system.size, residual.is_complex())

    @classmethod
    @torch.no_grad()
    def flops(cls, evidence: Evidence, solver: Iterative) -> float:
        """For twenty iterations."""
        rows = Rows(evidence, solver)
        _rank(rows, solver)
        (n, d), count = rows.system.grid, len(rows.system.terms)
        return 20.0 * count * n**2 * (300 + 2 * d * (solver.probes + 1))

    def detach(self) -> Self:
        return replace(self, weights=self.weights.detach())

    @property
    def report(self) -> Report:
        krylov = self.krylov
        rank = krylov.preconditioner.features.shape[1]
        return Report(
            "conjugate gradients",
            f"solver=Iterative was asked for. It took {self.iterations} iterations with a "
            f"preconditioner of rank {rank:,}{' shared by the outputs' * krylov.kronecker}",
            self.flops(self.evidence, krylov.solver),
            residual=self.residual,
            standard_error=krylov.logdet_error / (1 if self.weights.is_complex() else 2),
        )

    def explain(self, cross: Terms, extent: Extent, variances: Tensor) -> Tensor:
        """B* X + X* B - X* C X for X ≈ C⁻¹ B. It falls short of B* C⁻¹ B by r* C⁻¹ r ⪰ 0."""
        krylov, rows = self.krylov, Rows(self.evidence, self.krylov.solver)
        columns = rows.system.columns(cross)
        with torch.no_grad():
            solved, image = self._solve_columns(cross, columns, variances)
        if torch.is_grad_enabled():
            image = image + _tangent(rows, krylov.team, solved)
        b, x, cx = (
            v.flatten(0, 1).mH.unflatten(0, variances.shape) for v in (columns, solved, image)
        )
        return outer(b, x, extent) + outer(x, b - cx, extent)

    def _solve_columns(
        self, cross: Terms, columns: Tensor, variances: Tensor
    ) -> tuple[Tensor, Tensor]:
        """X and C X."""
        krylov, system = self.krylov, self.krylov.system
        term = sole_separable(cross) if krylov.kronecker else None
        if term is None:
            rhs, mixing = krylov.whiten(columns), None
        else:  # one solve for each point serves all its outputs
            scalar = term.kernel.mH if system.points is None else term.kernel.mH[system.points]
            rhs = scalar[:, None].expand(-1, system.shape[1], -1)
            mixing = mm(krylov.white[0], term.coupling.mH)

        def gathered(values: Tensor) -> Tensor:
            if mixing is None:
                return values.sum(0).view(variances.shape)
            return values.T @ squared_modulus(mixing)

        def excess(x: Tensor, r: Tensor, error: Tensor) -> Tensor:
            error = gathered(error)
            least = variances - gathered(dots(x, rhs + r)) - error
            allowed = krylov.tolerance * least.clamp_min(0) + torch.finfo(x.dtype).eps * variances
            return (error / allowed).nan_to_num(0).max().clamp_min(0).sqrt()

        found = krylov.iterate(rhs, excess)
        solved, left = found.values, found.residual
        if mixing is not None:
            solved, left = ((v[..., None] * mixing[:, None]).flatten(2) for v in (solved, left))
        solved = krylov.restore(solved)
        # C X = B - W⁻¹ r, and W⁻¹ = N W*.
        return solved, columns - system.mask(on_rows(system.noise, krylov.restore(left)))

    def explain_cost(self, cross: Terms) -> int:
        n, q = self.krylov.system.shape
        return n * q * cross[0].shape[1]

    def simulate(self, values: Tensor, noise: Noise, skip: int = 0) -> Tensor:
        if self.evidence.noise_kernels[skip:]:
            raise ValueError("With a noise kernel, solver=Iterative draws no paths; use .sample.")
        system = self.krylov.system
        return system.spread(self.krylov.solve(system.simulate(values, noise)))
