"""Exact, fast Gaussian processes with operator-valued kernels."""

from . import kernels, solvers
from .fitting import ConvergenceWarning, fit
from .kernels import Covariance
from .likelihood import GaussianNoise
from .models import ExactModel
from .observations import Observations
from .prediction import Prediction
from .process import GaussianProcess

__all__ = [
    "ConvergenceWarning",
    "Covariance",
    "ExactModel",
    "GaussianNoise",
    "GaussianProcess",
    "Observations",
    "Prediction",
    "fit",
    "kernels",
    "solvers",
]
