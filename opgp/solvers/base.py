"""What a posterior needs of its observations."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from torch import Tensor

from ..kernels import OperatorKernel
from ..linalg.factorization import Extent
from ..linalg.inverse import Report
from ..linalg.terms import Noise, Terms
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

    @classmethod
    @abstractmethod
    def of(cls, problem: Problem, solver: Any, known: Any = None) -> Self:
        """`known` is the `detach` of one with the same values, whose work is then reused."""

    @classmethod
    @abstractmethod
    def log_prob(cls, problem: Problem, solver: Any) -> Tensor: ...

    @classmethod
    @abstractmethod
    def flops(cls, problem: Problem, solver: Any) -> float:
        """Of a density with its gradient. It raises if memory is short."""

    @abstractmethod
    def detach(self) -> Self: ...

    @property
    @abstractmethod
    def report(self) -> Report: ...

    @property
    def x(self) -> Tensor:
        return self.problem.x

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


def gaussian_density(quadratic_and_logdet: Tensor, size: int, is_complex: bool) -> Tensor:
    if is_complex:
        return -(quadratic_and_logdet + size * math.log(math.pi))
    return -0.5 * (quadratic_and_logdet + size * math.log(2 * math.pi))
