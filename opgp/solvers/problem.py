"""A prior and observations as one linear system."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from .._utils.arrays import with_precision
from .._utils.modules import evaluating, snapshot
from ..data.layout import fold
from ..data.observations import NoiseSource, Observations
from ..kernels import Coupling, Isotropic, OperatorKernel, as_operator_kernel
from ..kernels.chains import markov_terms
from ..kernels.means import Mean
from ..linalg.matrices import diagonal, mm, sandwich
from ..linalg.system import System
from ..linalg.terms import (
    DenseTerm,
    FactoredTerm,
    SeparableTerm,
    TensorTerm,
    Term,
    Terms,
    multiplied_out,
    total,
)

Index = Tensor | slice | None

COMPLEX_MISMATCH = (
    "y, directions, mean or noise is complex, but the process is real. "
    "Give it a complex kernel, or pass complex=True."
)


def noise_at(source: NoiseSource, x: Tensor, d: int) -> Tensor:
    """Its covariance at each point, (n, d, d), or at all alike, (1, d, d)."""
    module = source.module
    blocks = module.at(x) if isinstance(module, Coupling) else module(x.dtype)[None]
    if blocks.shape[1] != d:
        raise ValueError(f"The noise covariance has {blocks.shape[1]} outputs, but the data {d}.")
    return blocks


@dataclass(frozen=True)
class Problem:
    """Observations under the prior with this kernel and mean, computed at precision `dtype`."""

    kernel: OperatorKernel
    mean: Mean
    data: Observations
    dtype: torch.dtype
    complex: bool

    @cached_property
    @torch.enable_grad()  # whoever asks first
    def x(self) -> Tensor:
        """The points on which kernels are evaluated."""
        return self.data.x[self.data.layout.distinct].to(self.dtype)

    @cached_property
    @torch.enable_grad()  # whoever asks first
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

    def frozen(self) -> "Problem":
        """With copies of the kernels, in eval mode, that gradients pass through. Evaluated again in
        a backward pass, they give the same values."""
        sources = tuple(
            s._replace(module=snapshot(s.module, linked=True)) for s in self.data.sources
        )
        data = self.data.replace(sources=sources)
        return replace(self, kernel=snapshot(self.kernel, linked=True), data=data)

    def terms(self, x1: Tensor, x2: Tensor, rows: Index = None, columns: Index = None) -> Terms:
        """Of the kernel and the noise kernels. `rows` and `columns` say where in `x` the points
        are. Points from elsewhere see every noise kernel."""
        terms = self.kernel.terms(x1, x2)
        self._require_outputs(terms, "kernel")
        for kernel, weights in self.noise_kernels:
            extra = kernel.terms(x1, x2)
            self._require_outputs(extra, "noise_kernel")
            if weights is not None and rows is not None:
                mask = weights[rows][..., None] * (
                    1 if columns is None else weights[columns][..., None, :]
                )
                extra = tuple(term.hadamard(mask) for term in extra)
            terms += extra
        return terms

    def _require_outputs(self, terms: Terms, name: str) -> None:
        if (d := terms[0].shape[1]) != self.data.d:
            given = "y has" if self.data.directions is None else "directions have"
            raise ValueError(
                f"{name} has {d} outputs, but {given} {self.data.d} columns. "
                "Give the kernel a coupling of that size, or mark missing outputs with NaN."
            )

    def system(self, terms: Terms, *, factors: bool = False, folding: bool = True) -> System:
        """The covariance of the observations, if these terms are the Gram matrix at x.

        Args:
            factors: whether a tensor product may stay in its factors.
            folding: whether directions that all rows share, or that are learned, go into the terms.
        """
        if factors and len(terms) == 1 and isinstance(terms[0], TensorTerm):
            variance = self._isotropic_noise()
            if variance is not None:
                return System(terms, variance.view(1, 1, 1))
        layout, matrices = self.data.layout, self.matrices
        folded = layout.folded(matrices) if folding else None
        if folding:
            terms = tuple(fold(multiplied_out(term), folded, folded) for term in terms)
        held = matrices is not None and folded is None and layout.directions != "none"
        return System(
            terms,
            self.noise(),
            layout.points if layout.cells is None else None,
            matrices[layout.rows] if matrices is not None and held else None,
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
                matrix = noise_at(source, data.x.to(self.dtype), data.d)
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
    def stand_ins(self) -> Terms:
        """Terms of the right kinds and sizes that take no memory, from the kernel at two points."""
        u, x = len(self.x), self.x[:2]
        terms: list[Term] = []
        with evaluating(self.kernel):
            few = self.terms(x, x, slice(2), slice(2))
        for term in few:
            if isinstance(term, SeparableTerm | TensorTerm):
                terms.append(replace(term, kernel=term.kernel[:1, :1].expand(u, u)))
            elif isinstance(term, DenseTerm):
                terms.append(replace(term, values=term.values[:1, :, :1].expand(u, -1, u, -1)))
            else:
                terms.append(term.map(lambda side: side[:1].expand(u, -1, -1)))
        return tuple(terms)

    def gram(self) -> Terms:
        """`terms` at all the points."""
        return self.terms(self.x, self.x, slice(None), slice(None))

    def chain(self) -> Terms | None:
        """`gram` as Markov terms, or None if it has no such form."""
        kernels = [self.kernel, *(kernel for kernel, _ in self.noise_kernels)]
        partial = any(weights is not None for _, weights in self.noise_kernels)
        if partial or self.data.layout.directions == "learned":
            return None

        def at(x: Tensor) -> Terms | None:
            return markov_terms(tuple(term for kernel in kernels for term in kernel.lower(x, x)))

        with torch.no_grad(), evaluating(self.kernel):  # other terms are costly at all the points
            if at(self.x[:2]) is None:
                return None
        terms = at(self.x)
        if any(isinstance(t, FactoredTerm) and not torch.equal(*t.tensors) for t in terms or ()):
            return None
        for term in terms or ():
            self._require_outputs((term,), "kernel")
        return terms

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
