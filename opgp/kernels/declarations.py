"""How files hold the kernels and their parts. Other arguments are kept under their own names."""

from collections.abc import Callable
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from .._utils.arrays import pack, unpack, with_precision
from ..saving import declare
from ..saving.stock import children, listed
from . import distances, profiles
from .algebra import Congruence, InUnits, Modulated, Scaled, Signed, Sum, Warped
from .bump import Bump
from .categorical import Categorical
from .couplings import Fixed, Grouped, Isotropic, Lifted, TensorProduct
from .covariance import Coupling, Covariance
from .cross import Convolved, MultivariateMatern, SpectralMixture
from .factored import Factored
from .fields import CurlFree, DivergenceFree, Helmholtz, WithGradients
from .functional import CurveNoise, Integral, Multiplication
from .lattice import Lattice
from .lines import Fading, Lines
from .maps import CompletelyPositive, Resolvent, Szego
from .means import Mean
from .mixing import AffineMixing, OrthogonalMixing, VaryingMixing, Views
from .own import Loadings, OwnKernels, SharedPlusOwn, Triangular, TriangularNoise
from .radial.kernel import DistanceKernel, Radial
from .seasons import Season, Trend
from .separable import Separable
from .spaces import Basis, FunctionSpace, Grid, quadrature
from .stock import Stock
from .varying import VaryingNoise


def as_first_given(build: Callable[[Tensor], Any], covariance: Tensor) -> Any:
    """A covariance that was once in single precision passes its checks only in that precision."""
    try:
        return build(covariance)
    except ValueError:
        return build(with_precision(covariance, torch.float32))


def declare_kernel(kind: type, build: Any = None, /, **options: Any) -> None:
    """`declare` for an `OperatorKernel`, which keeps its precision in an empty buffer."""
    settings = {"precision": "_like"} | options.pop("settings", {})
    declare(kind, build, settings=settings, **options)


def _unpacked(name: str) -> Callable[[Any], Tensor]:
    return lambda module: unpack(getattr(module, name).detach())


def _function_or(read: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda module: read(module) if module.function is None else module.function


def _fixed(matrix: Tensor) -> Fixed:
    coupling = as_first_given(Fixed, matrix)
    coupling.raw_matrix = pack(matrix)
    return coupling


def _basis(functions: Any, nodes: Tensor, weights: Tensor) -> Basis:
    """A whole `Grid` would take memory quadratic in the number of nodes."""
    nodes, weights = quadrature(nodes, weights)
    rule: Any = SimpleNamespace(nodes=nodes, weights=weights, d=len(nodes))
    return Basis(functions, rule)


def _spectral(d: int, couplings: list[Any], columns: int, complex: bool, **kwargs: Any) -> Any:
    kernel = SpectralMixture(d, len(couplings), columns=columns, complex=complex, **kwargs)
    kernel.couplings = nn.ModuleList(couplings)
    return kernel


def _summands(kernel: Sum) -> list[Any]:
    return [part for name, part in children(kernel).items() if name.isdigit()]


def _shared_plus_own(shared: Any, own: Any, **kwargs: Any) -> SharedPlusOwn:
    """From its two whole summands, which `start` may have wrapped."""
    kernel = SharedPlusOwn.__new__(SharedPlusOwn)
    Sum.__init__(kernel, shared, own, **kwargs)
    return kernel


def _fourier(kind: type) -> Callable[..., Any]:
    return lambda covariance, frequencies=None: as_first_given(
        lambda matrix: kind(matrix, frequencies=frequencies), covariance
    )


_kind: Any
_DEFAULT = {"is_default": "_is_default"}  # `fit` may start the part that was not given.

# Couplings, spaces and means

declare(
    Covariance,
    free=("scale",),
    settings={"assigned": "_assigned"},
    rank=lambda c: c.rank if c.rank < c.d else None,
)
declare(VaryingNoise, free=("scale",), settings={"assigned": "_assigned"})
declare(Lifted, transform=_unpacked("raw_transform"))
declare(Loadings)
declare(TriangularNoise, free=("units",))
declare(Fixed, _fixed, omit=("raw_matrix",), matrix=_unpacked("raw_matrix"))
declare(Isotropic, start=attrgetter("share"))
declare(TensorProduct, factors=listed("factors"))
declare(Multiplication, function=_function_or(attrgetter("values")))
declare(Basis, _basis, free=("analysis",))
declare(
    Mean,
    mean=_function_or(_unpacked("raw_constant")),
    learned=lambda mean: isinstance(mean.raw_constant, nn.Parameter),
)
declare(
    AffineMixing,
    free=("centre", "spread", "units"),
    columns=lambda mixing: len(mixing.slopes),
    d=lambda mixing: mixing.slopes.shape[1],
)
for _kind in Coupling, Grouped, Integral, CurveNoise, FunctionSpace, Grid:
    declare(_kind)

# Operator-valued kernels

for _kind in Scaled, Modulated, Signed, Warped, Stock:
    declare_kernel(_kind)
for _kind in Separable, Factored, VaryingMixing, Helmholtz, Convolved, MultivariateMatern:
    declare_kernel(_kind)
for _kind in Congruence, InUnits:
    declare_kernel(_kind, transform=_unpacked("raw_transform"))
for _kind in CurlFree, DivergenceFree, WithGradients:
    declare_kernel(_kind, settings=_DEFAULT)
for _kind in CompletelyPositive, Resolvent:
    declare_kernel(_kind, _kind.from_kraus, kraus=_unpacked("raw_kraus"))
declare_kernel(Szego, h=_unpacked("raw_h"))
declare_kernel(Sum, kernels=_summands)
declare_kernel(
    SharedPlusOwn, _shared_plus_own, shared=lambda k: _summands(k)[0], own=lambda k: _summands(k)[1]
)
declare_kernel(OwnKernels, free=("units",), latents=listed("latents"))
declare_kernel(
    Triangular,
    free=("units",),
    latents=listed("latents"),
    order=attrgetter("loadings.order"),
    complex=attrgetter("loadings.complex"),
)
declare_kernel(Lattice, Lattice.from_patches)
declare_kernel(SpectralMixture, _spectral, free=("peaks", "units"), couplings=listed("couplings"))
declare_kernel(Views, views=_function_or(attrgetter("columns")))
declare_kernel(
    OrthogonalMixing,
    free=("frame",),
    latents=listed("latents"),
    complex=lambda k: k.raw_rotation.shape[-1] == 2,
)

# Scalar kernels, their profiles and their distances

declare(Categorical)
declare(Lines, free=("signs",), frequencies=attrgetter("signs"))
declare(Trend)
declare(Bump, centre=attrgetter("origin"), width=attrgetter("unit"))
declare(Season, period=None, smoothness=None)
declare(Fading, free=("width",), high=lambda k: k.low + k.width)
for _kind in profiles.Mixture, profiles.Product:
    declare(_kind, profiles=listed("profiles"))
for _kind in distances.Fourier, distances.StationaryKernels:
    declare(_kind, _fourier(_kind), settings=_DEFAULT)
declare(distances.MeanEmbedding, settings=_DEFAULT)
declare(distances.RadialProfiles, omit=("kernel",), rate=attrgetter("kernel.rate"))
declare(
    distances.Monge,
    reference=lambda m: m.reference if m.exact or m.reference is not None else m.count,
)
for _kind in (
    *(Radial, DistanceKernel, profiles.Gaussian, profiles.Laplace, profiles.Matern),
    *(profiles.PoweredExponential, profiles.RationalQuadratic, profiles.Cauchy),
    *(distances.Hilbert, distances.Lp, distances.Derivative, distances.CovarianceForm),
    *(distances.Embedding, distances.Metric),
):
    declare(_kind)
