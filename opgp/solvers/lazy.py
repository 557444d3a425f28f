"""Observations as the approximate solvers see them, with the kernel left unevaluated."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ..linalg.factorization import whitener
from ..linalg.matrices import NotPositiveDefinite, cholesky, diagonal, jitters
from ..linalg.system import System
from ..linalg.terms import tensors_of
from .base import Solver
from .deferred import leaves_of
from .problem import Problem


@dataclass(frozen=True)
class LazySystem:
    """A problem's system without its Gram matrix. It keeps what it computes, graph included, so
    each call of `solver` makes its own."""

    problem: Problem
    solver: Solver

    @cached_property
    def system(self) -> System:
        """Its terms only stand in for the kernel, and it holds all directions itself."""
        return self.problem.system(self.problem.stand_ins(), folding=False)

    @cached_property
    def residual(self) -> Tensor:
        return self.problem.residual(self.system)

    @cached_property
    def whitener(self) -> tuple[Tensor, Tensor]:
        """W with W N W* = I on what was observed, and log det N."""
        try:
            return whitener(self.system)
        except NotPositiveDefinite:
            raise NotPositiveDefinite(
                f"solver={self.solver} needs noise on every value, but the noise is zero or "
                "singular. Give some, let fit learn it, or use an exact solver."
            ) from None

    @property
    def leaves(self) -> list[Tensor]:
        """What the kernels depend on, besides their points."""
        if not torch.is_grad_enabled():
            return []
        problem, x = self.problem, self.problem.x[:2].detach()
        kernels = [problem.kernel, *(kernel for kernel, _ in problem.noise_kernels)]
        own = [raw for kernel in kernels for raw in kernel.parameters()]
        return leaves_of([*own, *tensors_of(problem.terms(x, x))])


def padded_factor(gram: Tensor, first: int = 2) -> tuple[Tensor, float]:
    """The Cholesky factor and the jitter it took, tried from the `first` of `jitters` on.

    Jitter here is noise on the summary, which leaves a bound a bound.
    """
    variances = diagonal(gram).real
    variances = variances.where(variances != 0, 1)
    for jitter in jitters(gram.dtype)[first:]:
        try:
            return cholesky(gram + torch.diag(jitter * variances)), jitter
        except NotPositiveDefinite:
            continue
    raise NotPositiveDefinite("The kernel is not finite and positive semidefinite on the points.")
