"""Operator-valued kernels, all `gpytorch.kernels.Kernel`s, and their couplings."""

from . import distances, profiles
from .algebra import Congruence, Modulated, OperatorKernel, Scaled, Signed, Sum, Warped
from .categorical import Categorical
from .couplings import Grouped, Isotropic, TensorProduct
from .covariance import Coupling, Covariance
from .cross import Convolved, MultivariateMatern, SpectralMixture
from .factored import Factored
from .fields import CurlFree, DivergenceFree, Helmholtz, WithGradients
from .functional import Integral, Multiplication
from .lattice import Lattice
from .lines import Fading, Lines
from .maps import CompletelyPositive, Resolvent, Szego
from .mixing import AffineMixing, OrthogonalMixing, VaryingMixing, Views
from .radial.bags import Bag
from .radial.kernel import DistanceKernel, Radial
from .seasons import Season, Trend
from .separable import Separable
from .spaces import Basis, Grid
from .stock import as_operator_kernel

__all__ = [
    "AffineMixing",
    "Bag",
    "Basis",
    "Categorical",
    "CompletelyPositive",
    "Congruence",
    "Convolved",
    "Coupling",
    "Covariance",
    "CurlFree",
    "DistanceKernel",
    "DivergenceFree",
    "Factored",
    "Fading",
    "Grid",
    "Grouped",
    "Helmholtz",
    "Integral",
    "Isotropic",
    "Lattice",
    "Lines",
    "Modulated",
    "Multiplication",
    "MultivariateMatern",
    "OperatorKernel",
    "OrthogonalMixing",
    "Radial",
    "Resolvent",
    "Scaled",
    "Season",
    "Separable",
    "Signed",
    "SpectralMixture",
    "Sum",
    "Szego",
    "TensorProduct",
    "Trend",
    "VaryingMixing",
    "Views",
    "Warped",
    "WithGradients",
    "as_operator_kernel",
    "distances",
    "profiles",
]
