"""A factorization as differentiable functions of its system.

Gradients come from differentiating the equations, never the decomposition:
d log det C = <C⁻¹, dC> and d(C⁻¹) = -C⁻¹ dC C⁻¹.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .._utils.modules import first_order
from .factorization import Extent, Factorization, is_joint
from .matrices import NotPositiveDefinite, jitters, mm, slices
from .plans import Request, choose
from .system import System
from .terms import Terms, flatten, rebuild, tensors_of

_CHUNK = 2**23  # numbers in the columns that a backward pass solves for at once


@dataclass(frozen=True)
class Report:
    """How a system was solved. It prints as a short summary.

    Attributes:
        solver: its steps, outermost first, such as "gaps + eigendecomposition".
        reason: why it was chosen.
        flops: the estimated operations of a density with its gradient.
        jitter: the fraction of each output's variance added to make the covariance invertible.
        is_bound: whether the log density is only a lower bound.
        residual: of an iterative solve, relative to y, in units of the noise; otherwise None.
        standard_error: of an estimated log density, in nats; otherwise None.
        sweeps: those of expectation propagation, if some outputs are not Gaussian; otherwise None.
    """

    solver: str
    reason: str
    flops: float
    jitter: float = 0.0
    is_bound: bool = False
    residual: float | None = None
    standard_error: float | None = None
    sweeps: int | None = None

    def __str__(self) -> str:
        jitter = f" Relative jitter {self.jitter:g} was needed." if self.jitter else ""
        if self.is_bound:
            return (
                f"Approximate, by {self.solver}: {self.reason}. The log density is a lower bound."
            )
        if self.residual is not None:
            return (
                f"Approximate, by {self.solver}: {self.reason}. The residual is {self.residual:.1e}"
                f", and the log density has a standard error of {self.standard_error:.2g}."
            )
        if self.sweeps is not None:
            return (
                f"Approximate, by expectation propagation, which settled at sweep {self.sweeps}. "
                f"Each is solved by {self.solver}: {self.reason}.{jitter}"
            )
        return f"Exact, by {self.solver}: {self.reason}.{jitter}"


@dataclass(frozen=True)
class Inverse:
    """C⁻¹ for a system whose tensors may require gradients."""

    system: System
    factorization: Factorization
    report: Report

    @classmethod
    def of(cls, system: System, solver: Request | None = None) -> "Inverse":
        """Factors the system, with the least jitter that works."""
        values = system.detach()
        for jitter in jitters(system.dtype):
            shifted = values.with_jitter(jitter) if jitter else values
            plan, reason = choose(shifted, solver)
            try:
                factorization = plan.build()
            except NotPositiveDefinite:
                if not all(tensor.isfinite().all() for tensor in values.tensors):
                    raise NotPositiveDefinite(
                        "The kernel or the noise gave NaN or infinity; check their parameters."
                    ) from None
                continue
            report = Report(str(plan), reason, plan.flops, jitter)
            return cls(system, factorization, report)
        raise NotPositiveDefinite(
            f"The covariance of the observations is not positive definite, even with a relative "
            f"jitter of {jitter:g}. Check that the kernel is Hermitian and positive semidefinite."
        )

    def attach(self, system: System) -> "Inverse":
        """The same factorization for a system of equal values in another graph."""
        return replace(self, system=system)

    def solve(self, rhs: Tensor) -> Tensor:
        """C⁻¹ rhs, for vectors (n, q, k)."""
        return _Solve.apply(self.factorization, rhs, *self.system.tensors)

    @torch.no_grad()
    def require_range(self, rhs: Tensor) -> None:
        """Raises if no solution of C x = rhs exists, which jitter would otherwise hide."""
        miss = (self.system.matmul(self.solve(rhs)) - rhs).norm() / rhs.norm()
        if miss > 10 * torch.finfo(rhs.dtype).eps ** 0.3:
            raise ValueError(
                f"y cannot occur: its covariance is singular, and a fraction {miss:.3g} of y lies "
                "outside its range. Check for contradictory values, or allow noise."
            )

    def quadratic_logdet(self, rhs: Tensor) -> tuple[Tensor, Tensor]:
        """y* C⁻¹ y for each of the k vectors y, and log det C."""
        return _QuadraticLogdet.apply(self.factorization, rhs, *self.system.tensors)

    def explain(self, cross: Terms, extent: Extent) -> Tensor:
        """See `Factorization.explain`."""
        if self.factorization.is_traceable(cross) and not any(
            t.requires_grad for t in self.system.tensors
        ):
            return self.factorization.explain(cross, extent)
        kinds = [type(term) for term in cross]
        tensors = *tensors_of(cross), *self.system.tensors
        return _Explain.apply(self.factorization, kinds, extent, *tensors)


def _remember(ctx: Any, factorization: Factorization, *inputs: Tensor) -> None:
    ctx.factorization = factorization
    ctx.layouts = [(tensor.shape, tensor.is_complex()) for tensor in inputs]


def _conform(ctx: Any, gradients: Sequence[Tensor]) -> list[Tensor | None]:
    """Each gradient in the shape of its input, and real if that is. Later inputs get None."""
    conformed: list[Tensor | None] = [None] * len(ctx.layouts)
    for i, gradient in enumerate(gradients):
        shape, is_complex = ctx.layouts[i]
        gradient = gradient.to(gradient.dtype.to_complex()) if is_complex else gradient.real
        conformed[i] = gradient.sum_to_size(shape)
    return conformed


class _Solve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, factorization: Factorization, rhs: Tensor, *tensors: Tensor) -> Tensor:
        _remember(ctx, factorization, rhs, *tensors)
        ctx.solution = factorization.solve(rhs)
        return ctx.solution.clone()

    @staticmethod
    @first_order
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        back = ctx.factorization.solve(upstream)
        gradient = []
        if any(ctx.needs_input_grad[2:]):  # the Hermitian part of -back · solution*
            left, right = torch.cat([back, ctx.solution], -1), torch.cat([ctx.solution, back], -1)
            gradient = ctx.factorization.system.outer_gradient(-0.5 * left, right)
        return None, *_conform(ctx, [back, *gradient])


class _QuadraticLogdet(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, factorization: Factorization, rhs: Tensor, *tensors: Tensor
    ) -> tuple[Tensor, Tensor]:
        _remember(ctx, factorization, rhs, *tensors)
        ctx.rhs, ctx.solution = rhs.detach(), factorization.solve(rhs)
        return (rhs.conj() * ctx.solution).real.sum((0, 1)), factorization.logdet.clone()

    @staticmethod
    @first_order
    def backward(ctx: Any, quadratic: Tensor, logdet: Tensor) -> tuple[Tensor | None, ...]:
        gradient = ctx.factorization.density_gradient(
            ctx.rhs, ctx.solution, quadratic, logdet.item(), noise=ctx.needs_input_grad[-1]
        )
        return None, *_conform(ctx, [2 * quadratic * ctx.solution, *gradient])


class _Explain(torch.autograd.Function):
    """X* C⁻¹ X. With Z = C⁻¹ X and Hermitian upstream G, X gets 2 Z G and C gets -Z G Z*."""

    @staticmethod
    def forward(
        ctx: Any, factorization: Factorization, kinds: list, extent: Extent, *tensors: Tensor
    ) -> Tensor:
        _remember(ctx, factorization, *tensors)
        cross = rebuild(kinds, [tensor.detach() for tensor in tensors])
        ctx.cross, ctx.extent = cross, extent
        return factorization.explain(cross, extent)

    @staticmethod
    @first_order
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        system, (m, e, _, _) = ctx.factorization.system, ctx.cross[0].shape
        leaves = [tensor.detach().requires_grad_() for tensor in tensors_of(ctx.cross)]
        cross, sums = rebuild(map(type, ctx.cross), leaves), None
        step = m if is_joint(ctx.extent) else _CHUNK // (math.prod(system.shape) * e)
        for rows in slices(m, step):
            with torch.enable_grad():
                columns = system.columns(tuple(term.select(rows, slice(None)) for term in cross))
            solved = ctx.factorization.solve(columns.detach())
            weighted = _weighted(solved, upstream if step == m else upstream[rows], ctx.extent)
            pull = 2 * (weighted if columns.is_complex() else weighted.real)
            parts = list(torch.autograd.grad(columns, leaves, pull))
            if any(ctx.needs_input_grad[3 + len(leaves) :]):
                parts += system.outer_gradient(-weighted, solved)
            sums = parts if sums is None else list(map(torch.add, sums, parts))
        assert sums is not None
        return None, None, None, *_conform(ctx, sums)


def _weighted(solved: Tensor, upstream: Tensor, extent: Extent) -> Tensor:
    """Z G."""
    flat = solved.flatten(0, 1)
    if extent == "variance":
        weighted = flat * upstream.flatten()
    elif extent != "joint":
        upstream = upstream if extent == "point" else flatten(upstream)
        by_point = flat.unflatten(1, upstream.shape[:2]).transpose(0, 1)
        weighted = mm(by_point, (upstream + upstream.mH) / 2).transpose(0, 1)
    else:
        weighted = mm(flat, (flatten(upstream) + flatten(upstream).mH) / 2)
    return weighted.reshape(solved.shape)
