"""Conditioning on a factorization."""

from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from ..kernels import OperatorKernel
from ..kernels.chains import markov_terms
from ..kernels.symbolic import evaluated
from ..linalg.factorization import Extent
from ..linalg.inverse import Inverse, Report
from ..linalg.matrices import on_rows
from ..linalg.terms import Noise, Terms
from .base import Conditioning, gaussian_density


@dataclass(frozen=True)
class Exact(Conditioning):
    """The weights are A* C⁻¹ (y - mean)."""

    inverse: Inverse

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
        terms = kernel.lower(x1, x2)
        return (markov_terms(terms) if self.inverse.system.is_markov else None) or evaluated(terms)

    def explain(self, cross: Terms, extent: Extent, variances: Tensor) -> Tensor:
        return self.inverse.explain(cross, extent)

    def explain_cost(self, cross: Terms) -> int:
        return self.inverse.factorization.explain_cost(cross)

    def log_prob(self) -> float:
        residual = self.problem.residual(self.inverse.system)
        quadratic, logdet = self.inverse.quadratic_logdet(residual)
        size = self.inverse.system.size
        return gaussian_density((quadratic[0] + logdet).item(), size, residual.is_complex())

    def require_range(self) -> None:
        """Raises if the observations cannot occur under their singular covariance."""
        self.inverse.require_range(self.problem.residual(self.inverse.system))

    def simulate(self, values: Tensor, noise: Noise, skip: int = 0) -> Tensor:
        system, values = self.inverse.system, self.with_noise_kernels(values, noise, skip)
        values = values if self.folded is None else on_rows(self.folded, values)
        return system.spread(self.inverse.solve(system.simulate(values, noise)))


def exactly(given: Conditioning | None, job: str) -> Exact:
    given = given and given.whole
    if not isinstance(given, Exact):
        raise ValueError(f"{job} needs an exact solver; pass solver=None.")
    return given
