"""The protocol of all solvers, and what they return."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from numbers import Integral
from typing import Any, ClassVar, Self

from torch import Tensor

from ..kernels import OperatorKernel
from ..linalg.factorization import Extent
from ..linalg.inverse import Report
from ..linalg.terms import Noise, Terms, total
from .problem import Problem


@dataclass(frozen=True)
class Conditioning(ABC):
    """Solved observations. The posterior mean at s is K(s, x) · weights.

    Attributes:
        weights: (len(x), d, 1), complex if the process is.
    """

    problem: Problem
    weights: Tensor
    has_prior_draws: ClassVar[bool] = True
    """Whether the prior can be drawn at x, for Matheron's rule."""

    @abstractmethod
    def detach(self) -> Self: ...

    @property
    @abstractmethod
    def report(self) -> Report: ...

    @property
    def x(self) -> Tensor:
        return self.problem.x

    @property
    def whole(self) -> "Conditioning":
        """The same, from one factorization of all the rows."""
        return self

    @property
    def folded(self) -> Tensor | None:
        """Directions that the weights are given in, as `Layout.folded`."""
        return None

    def terms(self, kernel: OperatorKernel, x1: Tensor, x2: Tensor) -> Terms:
        """The kernel, in the form that this method works with."""
        return kernel.terms(x1, x2)

    @abstractmethod
    def explain(self, cross: Terms, extent: Extent, variances: Tensor) -> Tensor:
        """The covariance that the data explain, of new values with these prior `variances`."""

    @abstractmethod
    def explain_cost(self, cross: Terms) -> int:
        """How many numbers `explain` holds for each new point."""

    @abstractmethod
    def simulate(self, values: Tensor, noise: Noise, skip: int = 0) -> Tensor:
        """The weights that draws of f at x would give, once observed with noise.

        `values` already hold the first `skip` noise kernels.
        """

    def with_noise_kernels(self, values: Tensor, noise: Noise, skip: int) -> Tensor:
        """Draws at x, plus draws of the noise kernels after the first `skip`."""
        for kernel, weights in self.problem.noise_kernels[skip:]:
            extra = total(term.draw(noise) for term in self.terms(kernel, self.x, self.x))
            at_data = weights is not None and self.x is self.problem.x
            values = values + (extra * weights[:, None, None] if at_data else extra)  # type: ignore[index]
        return values


class Solver(ABC):
    """A way to get densities and posteriors. Pass one as `solver=`.

    Attributes:
        exact: whether its results are exact up to rounding.
    """

    exact: ClassVar[bool] = False

    @abstractmethod
    def cost(self, problem: Problem) -> float:
        """What a density with its gradient takes.

        Args:
            problem: the observations under a prior.

        Returns:
            The estimated number of operations.

        Raises:
            MemoryError: if it cannot fit in memory.
        """

    @abstractmethod
    def log_prob(self, problem: Problem) -> Tensor:
        """The log density of the observations.

        Args:
            problem: the observations under a prior.

        Returns:
            A scalar, with its gradient.
        """

    @abstractmethod
    def condition(self, problem: Problem, known: Any = None) -> Conditioning:
        """Solves the observations.

        Args:
            problem: the observations under a prior.
            known: the `detach` of a result for the same values, whose work is then reused.

        Returns:
            The weights of the posterior mean, with the means to predict covariances.
        """

    def state(self) -> list[Any]:
        """What a posterior watches for changes.

        Returns:
            The settings on which the results depend.
        """
        return list(vars(self).values())

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


def require_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def gaussian_density(quadratic_and_logdet: Any, size: int, is_complex: bool) -> Any:
    if is_complex:
        return -(quadratic_and_logdet + size * math.log(math.pi))
    return -0.5 * (quadratic_and_logdet + size * math.log(2 * math.pi))
