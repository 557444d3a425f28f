"""Operator-valued kernels, all `gpytorch.kernels.Kernel`s, and their couplings."""

from . import distances, profiles
from .algebra import Congruence, Modulated, OperatorKernel, Scaled, Signed, Sum, Warped
from .bump import Bump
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
from .own import OwnKernels, SharedPlusOwn, Triangular
from .radial.bags import Bag
from .radial.kernel import DistanceKernel, Radial
from .seasons import Season, Trend
from .separable import Separable
from .spaces import Basis, Grid
from .stock import as_operator_kernel
from .varying import VaryingNoise

__all__ = [
    "AffineMixing",
    "Bag",
    "Basis",
    "Bump",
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
    "OwnKernels",
    "Radial",
    "Resolvent",
    "Scaled",
    "Season",
    "Separable",
    "SharedPlusOwn",
    "Signed",
    "SpectralMixture",
    "Sum",
    "Szego",
    "TensorProduct",
    "Trend",
    "Triangular",
    "VaryingMixing",
    "VaryingNoise",
    "Views",
    "Warped",
    "WithGradients",
    "as_operator_kernel",
    "distances",
    "profiles",
]
