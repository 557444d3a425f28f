"""Distances for `kernels.Radial`. Each is a squared Hilbert distance, so takes any profile."""

from .radial.curves import CovarianceForm, Derivative, Embedding, Hilbert, Lp, Metric
from .radial.kernel import Distance, Verdict
from .radial.measures import Fourier, MeanEmbedding, RadialProfiles, StationaryKernels
from .radial.transport import Monge

__all__ = [
    "CovarianceForm",
    "Derivative",
    "Distance",
    "Embedding",
    "Fourier",
    "Hilbert",
    "Lp",
    "MeanEmbedding",
    "Metric",
    "Monge",
    "RadialProfiles",
    "StationaryKernels",
    "Verdict",
]
