"""Conditioning by conjugate gradients.

The preconditioner P never exceeds C, so r* P⁻¹ r bounds the error r* C⁻¹ r of a quadratic form.
"""

from dataclasses import InitVar, dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from .._utils.modules import first_order
from ..linalg.decoupled import sole_separable
from ..linalg.factorization import Extent, outer
from ..linalg.inverse import Report
from ..linalg.krylov import dots
from ..linalg.matrices import mm, on_rows, squared_modulus
from ..linalg.terms import Noise, Terms
from .base import Conditioning, Solver, gaussian_density, require_count
from .lazy import LazySystem
from .problem import Problem
from .products import Gram
from .whitened import Krylov, preconditioner_points
from .workers import Workers


def _tangent(lazy: LazySystem, workers: Workers, vectors: Tensor) -> Tensor:
    """Zero, with the gradient of C · vectors, for constant vectors of the system."""
    system, gram = lazy.system, Gram(lazy, workers)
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
    @first_order
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradient = ctx.operator(upstream)
        return None, gradient.real if ctx.real else gradient, None


@dataclass(frozen=True)
class MatrixFree(Conditioning):
    """`solution` is C⁻¹ (y - mean)."""

    krylov: Krylov
    solution: Tensor
    residual: float
    iterations: int
    has_prior_draws = False

    def detach(self) -> Self:
        return replace(self, weights=self.weights.detach())

    @property
    def report(self) -> Report:
        krylov = self.krylov
        rank = krylov.preconditioner.features.shape[1]
        return Report(
            "conjugate gradients",
            f"solver=Iterative was asked for. It took {self.iterations} iterations with a "
            f"preconditioner of rank {rank:,}{' shared by the outputs' * krylov.kronecker}, "
            f"by the {krylov.gram.method}",
            krylov.solver.cost(self.problem),
            residual=self.residual,
            standard_error=krylov.logdet_error / (1 if self.weights.is_complex() else 2),
        )

    def explain(self, cross: Terms, extent: Extent, variances: Tensor) -> Tensor:
        """B* X + X* B - X* C X for X ≈ C⁻¹ B. It falls short of B* C⁻¹ B by r* C⁻¹ r ⪰ 0."""
        krylov, lazy = self.krylov, LazySystem(self.problem, self.krylov.solver)
        columns = lazy.system.columns(cross)
        with torch.no_grad():
            solved, image = self._solve_columns(cross, columns, variances)
        if torch.is_grad_enabled():
            image = image + _tangent(lazy, krylov.workers, solved)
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
            rounding = 64 * torch.finfo(x.dtype).eps * variances
            allowed = krylov.tolerance * least.clamp_min(0) + rounding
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
        if self.problem.noise_kernels[skip:]:
            raise ValueError("With a noise kernel, solver=Iterative draws no paths; use .sample.")
        system = self.krylov.system
        return system.spread(self.krylov.solve(system.simulate(values, noise)))


@dataclass(frozen=True, kw_only=True)
class Iterative(Solver):
    """Conjugate gradients on kernel products in tiles: time quadratic and memory linear in n.

    Args:
        tolerance: by default 1e-6, or 1e-3 in single precision. A solve's true residual is at most
            this fraction of its right-hand side, both in units of the noise. A variance is never
            too small, and at most this fraction too large.
        max_iterations: after which it raises `NotConverged`.
        rank: of the Nyström preconditioner, which takes memory n · rank. By default 10 √n, or what
            a quarter of the free memory holds.
        probes: random vectors for the log-determinant, whose standard error is in the report.
        generator: seeds them, once. By default every solver has the same ones.
        distributed: whether to share each product among the processes of `torch.distributed`.
            All must make the same calls on the same data.

    Raises:
        ValueError: unless `tolerance` lies between 0 and 1, `max_iterations` and `rank` are whole
            numbers ≥ 1 and `probes` is one ≥ 2; or, when it is used, if distributed processes hold
            different data or parameters.
        NotConverged: when it is used, if a solve does not reach the tolerance.
        NotPositiveDefinite: when it is used, if the noise is zero or singular, or the kernel is not
            finite and positive.
        RuntimeError: when it is used, if it is `distributed` and there is no process group.

    Examples:
        >>> import torch
        >>> from gpytorch.kernels import RBFKernel
        >>> from opgp import GaussianProcess, Observations, kernels, solvers
        >>> kernel = kernels.Separable(RBFKernel(), kernels.Covariance(2))
        >>> data = Observations([0, 1, 2], torch.ones(3, 2), noise=0.1)
        >>> GaussianProcess(kernel).condition(data, solver=solvers.Iterative()).report.solver
        'conjugate gradients'
    """

    tolerance: float | None = None
    max_iterations: int = 1000
    rank: int | None = None
    probes: int = 16
    generator: InitVar[torch.Generator | None] = None
    distributed: bool = False
    seed: int = field(default=0, init=False, repr=False)

    def __post_init__(self, generator: torch.Generator | None) -> None:
        if self.tolerance is not None and not 0 < self.tolerance < 1:
            raise ValueError(f"tolerance must lie between 0 and 1, not {self.tolerance}.")
        require_count("max_iterations", self.max_iterations)
        require_count("rank", 1 if self.rank is None else self.rank)
        require_count("probes", self.probes, 2)
        if generator is not None:
            seed = torch.randint(2**62, (), generator=generator, device=generator.device)
            object.__setattr__(self, "seed", int(seed))

    def condition(self, problem: Problem, known: MatrixFree | None = None) -> MatrixFree:
        lazy = LazySystem(problem, self)
        wanted = lazy.residual  # read before `Krylov` would read it without a graph
        if known is None:
            krylov = Krylov(lazy, self)
            rhs = krylov.whiten(wanted.detach())
            found = krylov.iterate(rhs)
            residual = (found.residual.norm() / rhs.norm()).nan_to_num().item()
            solution = krylov.restore(found.values)
            known = MatrixFree(problem, rhs, krylov, solution, residual, found.iterations)
        krylov, solution = known.krylov, known.solution
        if torch.is_grad_enabled():
            change = wanted - _tangent(lazy, krylov.workers, solution)
            solution = _Hermitian.apply(krylov.solve, change, solution)
        return replace(known, problem=problem, weights=lazy.system.spread(solution))

    def log_prob(self, problem: Problem) -> Tensor:
        """Estimates the log density of the observations, and its gradient, with the random probes.

        For covariance C, preconditioner P, probes z and α = C⁻¹ r, the gradient comes from
        d log det C = E <P⁻¹ z, dC C⁻¹ z> and d(r* C⁻¹ r) = 2 <α, dr> - <α, dC α>.

        Args:
            problem: the prior and the observations.

        Returns:
            The estimate, a scalar.

        Raises:
            NotConverged: if a solve does not reach the tolerance.
            NotPositiveDefinite: if the noise is singular, or the kernel is not finite and positive.
        """
        problem = problem.frozen()
        lazy = LazySystem(problem, self)
        residual, krylov = lazy.residual, Krylov(lazy, self)
        smoothed, found, estimates = krylov.with_probes(krylov.whiten(residual.detach()))
        solved = krylov.restore(found.values)
        alpha = solved[..., :1]
        # The quadratic form in its stationary form, whose error is of second order.
        leftover = dots(found.values[..., :1], found.residual[..., :1]).sum()
        quadratic = krylov.workers.agree(dots(alpha, residual.detach()).sum() + leftover)
        exponent = quadratic + estimates.mean()
        if torch.is_grad_enabled():
            pull = torch.cat([-alpha, krylov.restore(smoothed) / self.probes], -1)
            exponent = exponent + dots(pull, _tangent(lazy, krylov.workers, solved)).sum()
            exponent = exponent + 2 * dots(alpha, residual - residual.detach()).sum()
        return gaussian_density(exponent, lazy.system.size, residual.is_complex())

    @torch.no_grad()
    def cost(self, problem: Problem) -> float:
        """Estimates the work of a density with its gradient.

        Args:
            problem: the prior and the observations.

        Returns:
            The number of operations in twenty iterations.

        Raises:
            MemoryError: if the preconditioner does not fit.
        """
        lazy = LazySystem(problem, self)
        preconditioner_points(lazy, self)
        (n, d), count = lazy.system.grid, len(lazy.system.terms)
        return 20.0 * count * n**2 * (300 + 2 * d * (self.probes + 1))
