"""Operator-valued kernels. All are `gpytorch.kernels.Kernel`s."""

from .algebra import Congruence, Modulated, OperatorKernel, Scaled, Sum, Warped
from .covariance import Covariance
from .factored import Factored
from .separable import Separable
from .stock import as_operator_kernel

__all__ = [
    "Congruence",
    "Covariance",
    "Factored",
    "Modulated",
    "OperatorKernel",
    "Scaled",
    "Separable",
    "Sum",
    "Warped",
    "as_operator_kernel",
]
