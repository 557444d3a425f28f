"""The exact solvers: the automatic choice among the plans, and requests for one of them."""

from typing import ClassVar

import torch
from torch import Tensor

from .._utils.memory import SMALL
from ..linalg.inverse import Inverse
from ..linalg.plans import Plan, Step, cheapest, choose
from ..linalg.system import System
from .base import Solver, gaussian_density
from .exact import Exact
from .problem import Problem

_SHORT = 150  # points, below which a state space is never the cheapest
_LONG = 1e12  # operations a step


class Automatic(Solver):
    """The cheapest exact method that fits in memory. `solver=None` stands for it.

    Raises:
        MemoryError: when it or any other exact solver is used, if no method that it allows fits.
        NotPositiveDefinite: likewise, if the covariance cannot be factored even with jitter.

    Examples:
        >>> import torch
        >>> from gpytorch.kernels import RBFKernel
        >>> from opgp import GaussianProcess, Observations, kernels, solvers
        >>> kernel = kernels.Separable(RBFKernel(), kernels.Covariance(2))
        >>> data = Observations([0, 1, 2], torch.ones(3, 2), noise=0.1)
        >>> GaussianProcess(kernel).condition(data, solver=solvers.Automatic()).report.jitter
        0.0
    """

    exact = True
    _least_noise = 1e-8  # of the variance, for a state space where a matrix would fit

    @property
    def request(self) -> "Requested | None":
        """What narrows the choice of a method, if anything does."""
        return None

    def chain(self, problem: Problem) -> System | None:
        """The system as Markov terms, if it has that form and those are the way to solve it.

        Args:
            problem: the prior and the observations.

        Returns:
            That system, not yet factored, or None.
        """
        if len(problem.x) < _SHORT or (terms := problem.chain()) is None:
            return None
        system = problem.system(terms)
        with torch.no_grad():
            own, rival = cheapest(system), cheapest(self._sized(problem))
            # The filter loses digits where noise vanishes, so a matrix that fits is then preferred.
            wins = own < rival and (rival > _LONG or system.unfactored.has_noise(self._least_noise))
            return system if wins else None

    @torch.no_grad()
    def _sized(self, problem: Problem) -> System:
        return problem.system(problem.stand_ins(), factors=self.request is None)

    def matrix_system(self, problem: Problem) -> System:
        """The covariance of the observations with the kernels evaluated, never as a state space.

        Args:
            problem: the prior and the observations.

        Returns:
            The linear system, not yet factored.

        Raises:
            MemoryError: if it is large and no method would fit. The kernels are then not evaluated.
            ValueError: if it is large and the method that was asked for does not apply.
        """
        if 8 * len(problem.x) ** 2 > SMALL / 4:
            choose(self._sized(problem), self.request)
        return problem.system(problem.gram(), factors=self.request is None)

    def system(self, problem: Problem) -> System:
        """The covariance of the observations, in the form in which it is solved.

        Args:
            problem: the prior and the observations.

        Returns:
            The linear system, not yet factored: a state space or else the `matrix_system`.

        Raises:
            MemoryError: as for `matrix_system`.
            ValueError: as for `matrix_system`, or if `StateSpace` was asked for and does not apply.
        """
        return self.chain(problem) or self.matrix_system(problem)

    @torch.no_grad()
    def cost(self, problem: Problem) -> float:
        return choose(self.chain(problem) or self._sized(problem), self.request)[0].flops

    def log_prob(self, problem: Problem) -> Tensor:
        system = self.system(problem)
        residual = problem.residual(system)
        quadratic, logdet = Inverse.of(system, self.request).quadratic_logdet(residual)
        return gaussian_density(quadratic[0] + logdet, system.size, residual.is_complex())

    def condition(self, problem: Problem, known: Exact | None = None) -> Exact:
        system = self.system(problem)
        # Noise that needs a gradient in each row has a block for each.
        if known is not None and system.noise.shape == known.inverse.system.noise.shape:
            inverse = known.inverse.attach(system)
        else:
            inverse = Inverse.of(system, self.request)
        return Exact(problem, system.spread(inverse.solve(problem.residual(system))), inverse)


def as_solver(solver: Solver | None) -> Solver:
    if not isinstance(solver, Solver | None):
        raise TypeError(f"solver must be None or such as opgp.solvers.Dense(), not {solver!r}.")
    return solver or Automatic()


class Requested(Automatic):
    """A request for one method. Gaps and repeated points are handled around it as needed."""

    step: ClassVar[Step]

    @property
    def request(self) -> "Requested":
        return self

    def chain(self, problem: Problem) -> System | None:
        return None

    def accepts(self, plan: Plan) -> bool:
        return self.step in plan.steps


class Dense(Requested):
    """One Cholesky factorization of all observed values. It applies to everything.

    Examples:
        >>> import torch
        >>> from gpytorch.kernels import RBFKernel
        >>> from opgp import GaussianProcess, Observations, kernels, solvers
        >>> kernel = kernels.Separable(RBFKernel(), kernels.Covariance(2))
        >>> data = Observations([0, 1, 2], torch.ones(3, 2), noise=0.1)
        >>> GaussianProcess(kernel).condition(data, solver=solvers.Dense()).report.solver
        'dense'
    """

    def accepts(self, plan: Plan) -> bool:
        return plan.steps == (Step.DENSE,)


class Eigen(Requested):
    """An eigendecomposition of the scalar kernel, for one separable term and many outputs.

    Raises:
        ValueError: when it is used, if it does not apply to the kernel and the observations.

    Examples:
        >>> import torch
        >>> from gpytorch.kernels import RBFKernel
        >>> from opgp import GaussianProcess, Observations, kernels, solvers
        >>> kernel = kernels.Separable(RBFKernel(), kernels.Covariance(2))
        >>> data = Observations([0, 1, 2], torch.ones(3, 2), noise=0.1)
        >>> GaussianProcess(kernel).condition(data, solver=solvers.Eigen()).report.solver
        'eigendecomposition'
    """

    step = Step.EIGEN


class Band(Requested):
    """A reduction of the scalar kernel to a band, for one separable term and several outputs.

    Raises:
        ValueError: when it is used, if it does not apply to the kernel and the observations.

    Examples:
        >>> import torch
        >>> from gpytorch.kernels import RBFKernel
        >>> from opgp import GaussianProcess, Observations, kernels, solvers
        >>> kernel = kernels.Separable(RBFKernel(), kernels.Covariance(2))
        >>> data = Observations([0, 1, 2], torch.ones(3, 2), noise=0.1)
        >>> GaussianProcess(kernel).condition(data, solver=solvers.Band()).report.solver
        'band'
    """

    step = Step.BAND


class PerOutput(Requested):
    """One Cholesky factorization per output, for separable terms whose couplings commute.

    Raises:
        ValueError: when it is used, if it does not apply to the kernel and the observations.

    Examples:
        >>> import torch
        >>> from gpytorch.kernels import RBFKernel
        >>> from opgp import GaussianProcess, Observations, kernels, solvers
        >>> kernel = kernels.Separable(RBFKernel(), kernels.Covariance(2))
        >>> data = Observations([0, 1, 2], torch.ones(3, 2), noise=0.1)
        >>> GaussianProcess(kernel).condition(data, solver=solvers.PerOutput()).report.solver
        'Cholesky per output'
    """

    step = Step.CHOLESKY


class Independent(Requested):
    """One Cholesky factorization per output, for diagonal couplings with any variances and gaps.

    Raises:
        ValueError: when it is used, if it does not apply to the kernel and the observations.

    Examples:
        >>> import torch
        >>> from gpytorch.kernels import RBFKernel
        >>> from opgp import GaussianProcess, Observations, kernels, solvers
        >>> kernel = kernels.Separable(RBFKernel(), kernels.Isotropic(2))
        >>> data = Observations([0, 1, 2], torch.ones(3, 2), noise=0.1)
        >>> GaussianProcess(kernel).condition(data, solver=solvers.Independent()).report.solver
        'independent outputs'
    """

    step = Step.INDEPENDENT


class LowRankMixing(Requested):
    """A projection of the data onto the joint range of low-rank couplings.

    Raises:
        ValueError: when it is used, if it does not apply to the kernel and the observations.

    Examples:
        >>> import torch
        >>> from gpytorch.kernels import RBFKernel
        >>> from opgp import GaussianProcess, Observations, kernels, solvers
        >>> kernel = kernels.Separable(RBFKernel(), kernels.Covariance(2, rank=1))
        >>> data = Observations([0, 1, 2], torch.ones(3, 2), noise=0.1)
        >>> process = GaussianProcess(kernel).condition(data, solver=solvers.LowRankMixing())
        >>> process.report.solver.startswith("low-rank mixing")
        True
    """

    step = Step.MIXING


class StateSpace(Requested):
    """A Kalman filter and smoother, for one input column and sums of separable Matérn terms.

    `Trend`, `Season` and `Lines` may be among the terms and may multiply them. Factored terms, and
    so a linear mean, are a low-rank update on top.

    Raises:
        ValueError: when it is used, if x or the kernel is of another form, a noise kernel acts on
            only some rows, or the directions need a gradient.

    Examples:
        >>> import torch
        >>> from gpytorch.kernels import MaternKernel
        >>> from opgp import GaussianProcess, Observations, kernels, solvers
        >>> kernel = kernels.Separable(MaternKernel(1.5), kernels.Covariance(2))
        >>> data = Observations([0, 1, 2], torch.ones(3, 2), noise=0.1)
        >>> GaussianProcess(kernel).condition(data, solver=solvers.StateSpace()).report.solver
        'state space per output'
    """

    def accepts(self, plan: Plan) -> bool:
        return True  # the system that it builds has no other plans

    def chain(self, problem: Problem) -> System:
        if (terms := problem.chain()) is None:
            raise ValueError(
                "solver=StateSpace() needs one column in x, kernels that are sums of separable "
                "Matérn terms, trends and seasons and act on all rows, and directions that need no "
                "gradient."
            )
        return problem.system(terms)


class Woodbury(Requested):
    """The Woodbury identity, for kernels with factored terms.

    Raises:
        ValueError: when it is used, if it does not apply to the kernel and the observations.

    Examples:
        >>> import torch
        >>> from opgp import GaussianProcess, Observations, kernels, solvers
        >>> kernel = kernels.Factored(lambda x: torch.stack([x, 1 - x], 2))
        >>> data = Observations([0, 1, 2], torch.ones(3, 2), noise=0.1)
        >>> GaussianProcess(kernel).condition(data, solver=solvers.Woodbury()).report.solver
        'Woodbury'
    """

    step = Step.WOODBURY
