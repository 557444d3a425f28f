"""k(s, t) · B."""

from typing import Any

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from ..arrays import ArrayLike, as_covariance, pack, unpack, with_precision
from ..solvers.terms import SeparableTerm, Terms
from .algebra import OperatorKernel, require_scalar
from .base import Scaling
from .covariance import Covariance
from .scalar import scalar_gram
from .start import start_scalar


class Separable(OperatorKernel):
    """K(s, t) = k(s, t) B, whose Gram matrix is a Kronecker product.

    Args:
        base_kernel: k, any scalar GPyTorch kernel.
        coupling: B, a fixed Hermitian positive semidefinite (d, d) matrix, or an
            `opgp.Covariance` to learn it.
    """

    def __init__(
        self, base_kernel: Kernel, coupling: Covariance | ArrayLike, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        require_scalar(base_kernel, "base_kernel")
        self.base_kernel = base_kernel
        if isinstance(coupling, Covariance):
            self.coupling: Covariance | None = coupling
        else:
            self.coupling = None
            self.register_buffer("fixed_coupling", pack(as_covariance(coupling, "coupling")))

    def coupling_matrix(self, dtype: torch.dtype = torch.float64) -> Tensor:
        """B, whether learned or fixed."""
        if self.coupling is None:
            return with_precision(unpack(self.fixed_coupling), dtype)
        return self.coupling(dtype)

    @property
    def output_scaling(self) -> Scaling:
        return "none" if self.coupling is None else "each"

    def structure(self, x1: Tensor, x2: Tensor) -> Terms:
        kernel = scalar_gram(self.base_kernel, x1, x2)
        if kernel.shape[-2:] != (x1.shape[-2], x2.shape[-2]):
            raise ValueError("base_kernel must be scalar, but has several outputs per input.")
        return (SeparableTerm(kernel, self.coupling_matrix(x1.dtype)),)

    def start(self, x: Tensor, covariance: Tensor) -> OperatorKernel:
        if self.coupling is not None and self.coupling.is_untouched:
            start_scalar(self.base_kernel, x)
            level = scalar_gram(self.base_kernel, x[:, None], x[:, None]).real.mean().item()
            self.coupling.approximate(covariance / (level or 1))
        else:
            size = self.coupling_matrix().trace().real.item() or 1
            start_scalar(self.base_kernel, x, covariance.trace().real.item() / size)
        return self
