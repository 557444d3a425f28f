"""A prior and observations as one linear system, and its log density."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from .arrays import with_precision
from .kernels import Isotropic, OperatorKernel, as_operator_kernel
from .layout import fold
from .means import Mean
from .observations import NoiseSource, Observations
from .solvers import Solver
from .solvers.choice import Plan, choose
from .solvers.inverse import Inverse
from .solvers.linalg import diagonal, mm, sandwich
from .solvers.memory import SMALL
from .solvers.system import System
from .solvers.terms import DenseTerm, SeparableTerm, TensorTerm, Term, Terms, multiplied_out, total

COMPLEX_MISMATCH = (
    "y, directions, mean or noise is complex, but the process is real. "
    "Give it a complex kernel, or pass complex=True."
)


def noise_matrix(source: NoiseSource, dtype: torch.dtype, d: int) -> Tensor:
    matrix = source.module(dtype)
    if len(matrix) != d:
        raise ValueError(f"The noise covariance has {len(matrix)} outputs, but the data {d}.")
    return matrix


@dataclass(frozen=True)
class Evidence:
    """Observations under the prior with this kernel and mean, computed at precision `dtype`."""

    kernel: OperatorKernel
    mean: Mean
    data: Observations
    dtype: torch.dtype
    complex: bool

    @cached_property
    def x(self) -> Tensor:
        """The points on which kernels are evaluated."""
        return self.data.x[self.data.layout.distinct].to(self.dtype)

    @cached_property
    def matrices(self) -> Tensor | None:
        """For each of the user's rows, the matrix that maps f to its values."""
        directions = self.data.directions
        return None if directions is None else with_precision(directions, self.dtype).conj()

    @property
    def noise_kernels(self) -> list[tuple[OperatorKernel, Tensor | None]]:
        """Each with a weight for every point, 1 where it acts and 0 elsewhere, or None for all."""
        distinct = self.data.layout.distinct
        return [
            (as_operator_kernel(module), None if rows is None else rows[distinct].to(self.dtype))
            for module, rows in self.data.sources
            if isinstance(module, Kernel)
        ]

    def _terms(self, points: slice) -> Terms:
        x = self.x[points]
        terms = self.kernel.terms(x, x)
        self._require_outputs(terms, "kernel")
        for kernel, weights in self.noise_kernels:
            extra = kernel.terms(x, x)
            self._require_outputs(extra, "noise_kernel")
            if weights is not None:
                extra = tuple(t.hadamard(weights[points, None] * weights[points]) for t in extra)
            terms += extra
        return terms

    def _require_outputs(self, terms: Terms, name: str) -> None:
        if (d := terms[0].shape[1]) != self.data.d:
            given = "y has" if self.data.directions is None else "directions have"
            raise ValueError(
                f"{name} has {d} outputs, but {given} {self.data.d} columns. "
                "Give the kernel a coupling of that size, or mark missing outputs with NaN."
            )

    def _assemble(self, terms: Terms, solver: Solver | None) -> System:
        if solver is None and len(terms) == 1 and isinstance(terms[0], TensorTerm):
            variance = self._isotropic_noise()
            if variance is not None:
                return System(terms, variance.view(1, 1, 1))
        layout, matrices = self.data.layout, self.matrices
        folded = layout.folded(matrices)
        return System(
            tuple(fold(multiplied_out(term), folded, folded) for term in terms),
            self.noise(),
            layout.points if layout.cells is None else None,
            matrices[layout.rows] if matrices is not None and layout.directions == "rows" else None,
            layout.observed,
        )

    def _isotropic_noise(self) -> Tensor | None:
        """The one variance of all values, if the data are a complete grid that has one."""
        data, layout = self.data, self.data.layout
        extras = layout.observed, layout.points, data.noise_covariance
        if layout.directions != "none" or data.d == 1 or any(part is not None for part in extras):
            return None
        variance = self.x.new_zeros(())
        for module, rows in data.sources:
            if not isinstance(module, Isotropic) or rows is not None:
                return None
            variance = variance + module.variance.to(self.x)
        if data.noise is None:
            return variance
        separate = data.noise.requires_grad and (len(data.noise) > 1 or data.noise.stride(1))
        if separate or (data.noise != data.noise[0, 0]).any():
            return None
        return variance + data.noise[0, 0].to(self.x)

    def noise(self) -> Tensor:
        """The noise blocks of the system."""
        data, layout = self.data, self.data.layout
        on_outputs = [] if data.noise_covariance is None else [data.noise_covariance]
        for source in data.sources:
            if not isinstance(source.module, Kernel):
                matrix = noise_matrix(source, self.dtype, data.d)[None]
                on_outputs += [
                    matrix if source.rows is None else matrix * source.rows[:, None, None]
                ]
        parts = []
        for blocks in (with_precision(blocks, self.dtype) for blocks in on_outputs):
            if layout.cells is not None and len(blocks) == 1:  # separate rows share no noise
                parts.append(torch.diag_embed(diagonal(blocks).real))
                continue
            if self.matrices is not None:
                shared = layout.directions == "shared"
                blocks = sandwich(
                    self.matrices[layout.rows[:1]] if shared else self.matrices, blocks
                )
            parts.append(layout.arrange_noise(blocks))
        if data.noise is not None:
            parts.append(layout.arrange_noise(torch.diag_embed(data.noise.to(self.dtype))))
        q = data.values.shape[1] if layout.cells is None else data.d
        return total(parts) if parts else self.x.new_zeros(1, q, q)

    @torch.no_grad()
    def plan(self, solver: Solver | None = None) -> Plan:
        """The solver and its cost, from the kernel at two points. Raises if memory is short."""
        u = len(self.x)
        terms: list[Term] = []
        for term in self._terms(slice(2)):
            if isinstance(term, SeparableTerm | TensorTerm):
                terms.append(replace(term, kernel=term.kernel[:1, :1].expand(u, u)))
            elif isinstance(term, DenseTerm):
                terms.append(replace(term, values=term.values[:1, :, :1].expand(u, -1, u, -1)))
            else:
                terms.append(term.map(lambda side: side[:1].expand(u, -1, -1)))
        return choose(self._assemble(tuple(terms), solver), solver)[0]

    def system(self, solver: Solver | None = None) -> System:
        if 8 * len(self.x) ** 2 > SMALL / 4:
            self.plan(solver)  # refuses before the kernel is evaluated
        return self._assemble(self._terms(slice(None)), solver)

    def residual(self, system: System) -> Tensor:
        """y less its prior mean, as one of the system's vectors; complex if the process is."""
        data = self.data
        expected = self.mean.at(data.x.to(self.dtype), data.d)[..., None]
        if self.matrices is not None:
            expected = mm(self.matrices, expected)
        residual = data.layout.arrange(
            with_precision(data.values, self.dtype)[..., None] - expected
        )
        if not (self.complex or residual.is_complex() or system.dtype.is_complex):
            return residual
        if not (self.complex or self.kernel.output_space(self.x).complex):
            raise ValueError(COMPLEX_MISMATCH)
        return residual.to(self.dtype.to_complex())

    def log_prob(self, solver: Solver | None = None) -> Tensor:
        system = self.system(solver)
        residual = self.residual(system)
        quadratic, logdet = Inverse.of(system, solver).quadratic_logdet(residual)
        if residual.is_complex():
            return -(quadratic[0] + logdet + system.size * math.log(math.pi))
        return -0.5 * (quadratic[0] + logdet + system.size * math.log(2 * math.pi))
