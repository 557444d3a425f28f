"""Conditioning on a factorization."""

from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from ..kernels import OperatorKernel
from ..kernels.stationary import markov_terms
from ..linalg.factorization import Extent
from ..linalg.inverse import Inverse, Report
from ..linalg.matrices import on_rows
from ..linalg.plans import Solver
from ..linalg.terms import Noise, Terms, total
from .base import Conditioning, gaussian_density
from .problem import Problem


@dataclass(frozen=True)
class Exact(Conditioning):
    """The weights are A* C⁻¹ (y - mean)."""

    inverse: Inverse

    @classmethod
    def of(cls, problem: Problem, solver: Solver | None, known: Self | None = None) -> Self:
        system = problem.system(solver)
        # Noise that needs a gradient in each row has a block for each.
        if known is not None and system.noise.shape == known.inverse.system.noise.shape:
            inverse = known.inverse.attach(system)
        else:
            inverse = Inverse.of(system, solver)
        return cls(problem, system.spread(inverse.solve(problem.residual(system))), inverse)

    @classmethod
    def log_prob(cls, problem: Problem, solver: Solver | None) -> Tensor:
        system = problem.system(solver)
        residual = problem.residual(system)
        quadratic, logdet = Inverse.of(system, solver).quadratic_logdet(residual)
        return gaussian_density(quadratic[0] + logdet, system.size, residual.is_complex())

    @classmethod
    def flops(cls, problem: Problem, solver: Solver | None) -> float:
        return problem.plan(solver).flops

    def detach(self) -> Self:
        inverse = self.inverse.attach(self.inverse.system.detach())
        return replace(self, weights=self.weights.detach(), inverse=inverse)

    @property
    def report(self) -> Report:
        return self.inverse.report

    @property
    def folded(self) -> Tensor | None:
        return self.problem.data.layout.folded(self.problem.matrices)

    def terms(self, kernel: OperatorKernel, x1: Tensor, x2: Tensor) -> Terms:
        chain = markov_terms(kernel, x1, x2) if self.inverse.system.is_markov else None
        return chain or kernel.terms(x1, x2)

    def explain(self, cross: Terms, extent: Extent, variances: Tensor) -> Tensor:
        return self.inverse.explain(cross, extent)

    def explain_cost(self, cross: Terms) -> int:
        return self.inverse.factorization.explain_cost(cross)

    def require_range(self) -> None:
        """Raises if the observations cannot occur under their singular covariance."""
        self.inverse.require_range(self.problem.residual(self.inverse.system))

    def simulate(self, values: Tensor, noise: Noise, skip: int = 0) -> Tensor:
        system = self.inverse.system
        for kernel, weights in self.problem.noise_kernels[skip:]:
            extra = total(term.draw(noise) for term in self.terms(kernel, self.x, self.x))
            values = values + (extra if weights is None else extra * weights[:, None, None])
        values = values if self.folded is None else on_rows(self.folded, values)
        return system.spread(self.inverse.solve(system.simulate(values, noise)))


def exactly(given: Conditioning | None, job: str) -> Exact:
    if not isinstance(given, Exact):
        raise ValueError(f"{job} needs an exact solver; pass solver=None.")
    return given
