"""K ⊗ B1 ⊗ B2 + σ² I, from three small eigendecompositions."""

from functools import cached_property

import torch
from torch import Tensor

from .decoupled import KernelEigen, OutputBasis
from .factorization import Extent, Factorization
from .matrices import mm, on_kronecker, squared_modulus
from .system import System
from .terms import TensorTerm, Terms


class TensorEigen(KernelEigen):
    """Only the covariances between outputs at a point form a (d, d) matrix, d = d1·d2."""

    def __init__(self, system: System) -> None:
        (term,) = system.terms
        assert isinstance(term, TensorTerm)
        self.system, self.kernels = system, [term.kernel]
        self.spectra, self.rotations = zip(*map(torch.linalg.eigh, term.tensors[1:]), strict=True)
        self.signal = torch.kron(*self.spectra)
        self.logdet = self._decompose(self.signal, system.noise.real.flatten())

    @cached_property
    def basis(self) -> OutputBasis:  # type: ignore[override]
        matrix = torch.kron(*(rotation.mH.contiguous() for rotation in self.rotations))
        noise = self.system.noise.real.flatten()
        return OutputBasis(matrix, self.signal[None], noise, 0 * self.logdet)

    def solve(self, rhs: Tensor) -> Tensor:
        factors = [self.vectors, *self.rotations]
        rotated = on_kronecker([factor.mH for factor in factors], rhs.flatten(0, 1))
        return on_kronecker(factors, rotated * self.precisions.view(-1, 1)).view(rhs.shape)

    gram = Factorization.gram  # which forms no (d, d) matrix

    def logdet_gradient(self) -> list[Tensor]:
        first, second = self.spectra
        traces = (self.values @ self.precisions).view(len(first), len(second))
        weights = self.precisions @ self.signal, traces @ second, first @ traces
        pairs = zip([self.vectors, *self.rotations], weights, strict=True)
        return [*((u * w) @ u.mH for u, w in pairs), self.precisions.sum().view(1, 1, 1)]

    def explain(self, cross: Terms, extent: Extent) -> Tensor:
        term = cross[0]
        if extent != "variance" or len(cross) > 1 or not isinstance(term, TensorTerm):
            return super().explain(cross, extent)
        pairs = zip(term.tensors[1:], self.rotations, strict=True)
        mixings = [squared_modulus(mm(coupling, rotation)) for coupling, rotation in pairs]
        return on_kronecker(mixings, self._quadratics(term.kernel, "variance").T).T
