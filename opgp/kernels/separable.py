"""k(s, t) · B."""

from typing import Any

from gpytorch.kernels import Kernel, ScaleKernel
from torch import Tensor

from .._utils.arrays import ArrayLike
from .algebra import OperatorKernel, require_scalar
from .base import Scaling
from .couplings import Fixed, Grouped, Isotropic, TensorProduct, as_coupling
from .covariance import Coupling, Covariance
from .scalar import lower_scalar, scalar_gram
from .seasons import Trend
from .start import parts_with_points, start_scalar
from .symbolic import Lowered, SymbolicTerm


class Separable(OperatorKernel):
    """K(s, t) = k(s, t) B, whose Gram matrix is a Kronecker product.

    Args:
        base_kernel: k, any scalar GPyTorch kernel.
        coupling: B: a fixed Hermitian positive semidefinite (d, d) matrix, an `opgp.Covariance` to
            learn it, or another `Coupling`. `.coupling.matrix` reads it in every case.
        **kwargs: options of `gpytorch.kernels.Kernel`, such as `active_dims`.

    Raises:
        TypeError: if `base_kernel` is not a scalar GPyTorch kernel.
        ValueError: if a fixed B is not a finite Hermitian positive semidefinite matrix.

    Examples:
        >>> from gpytorch.kernels import RBFKernel
        >>> from opgp import kernels
        >>> kernel = kernels.Separable(RBFKernel(), [[2.0, 1.0], [1.0, 2.0]])
        >>> kernel.blocks([0.0], [0.0])[0, 0].tolist()
        [[2.0, 1.0], [1.0, 2.0]]
    """

    def __init__(self, base_kernel: Kernel, coupling: Coupling | ArrayLike, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        require_scalar(base_kernel, "base_kernel")
        self.base_kernel, self.coupling = base_kernel, as_coupling(coupling)

    @property
    def output_scaling(self) -> Scaling:
        parts = [part for part in self.coupling.modules() if isinstance(part, Coupling)]
        if any(isinstance(part, Grouped) for part in parts):
            return "field"
        return "none" if all(isinstance(part, Fixed | TensorProduct) for part in parts) else "each"

    @property
    def output_shape(self) -> tuple[int, ...] | None:
        return self.coupling.output_shape

    def structure(self, x1: Tensor, x2: Tensor) -> Lowered:
        unit: Any = self.coupling.term(x1.new_ones(1, 1))
        source = self.coupling if type(self.coupling) is Covariance else None
        return (SymbolicTerm(lower_scalar(self.base_kernel, x1, x2), unit, source=source),)

    def start(self, x: Tensor, covariance: Tensor) -> OperatorKernel:
        has_size = any(
            isinstance(part, Covariance | Isotropic | ScaleKernel) for part in self.modules()
        )
        if self.output_scaling == "each" and not has_size:
            self.base_kernel = ScaleKernel(self.base_kernel).to(x)
        takes_size = isinstance(self.coupling, Grouped) or any(
            isinstance(part, Covariance) and part.is_untouched for part in self.modules()
        )
        if takes_size:
            start_scalar(self.base_kernel, x)
        for part, points in parts_with_points(self.base_kernel, x):
            if isinstance(part, Trend):  # its variance depends on where it is centred
                part.start_from_points(points)
        level = scalar_gram(self.base_kernel, x[:, None], x[:, None]).real.mean().item() or 1
        self.coupling.start(covariance / level)
        if not takes_size:
            size = self.coupling.matrix.trace().real.item() or 1
            start_scalar(self.base_kernel, x, covariance.trace().real.item() / size)
        return self
