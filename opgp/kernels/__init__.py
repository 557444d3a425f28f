"""Operator-valued kernels, all `gpytorch.kernels.Kernel`s, and their couplings."""

from .algebra import Congruence, Modulated, OperatorKernel, Scaled, Signed, Sum, Warped
from .couplings import Isotropic, TensorProduct
from .covariance import Coupling, Covariance
from .factored import Factored
from .functional import Integral, Multiplication
from .maps import CompletelyPositive, Resolvent, Szego
from .separable import Separable
from .spaces import Basis, Grid
from .stock import as_operator_kernel

__all__ = [
    "Basis",
    "CompletelyPositive",
    "Congruence",
    "Coupling",
    "Covariance",
    "Factored",
    "Grid",
    "Integral",
    "Isotropic",
    "Modulated",
    "Multiplication",
    "OperatorKernel",
    "Resolvent",
    "Scaled",
    "Separable",
    "Signed",
    "Sum",
    "Szego",
    "TensorProduct",
    "Warped",
    "as_operator_kernel",
]
