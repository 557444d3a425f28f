"""Exact, fast Gaussian processes with operator-valued kernels."""

from . import dilation, kernels, quantum, solvers, stats, testing
from .fitting import ConvergenceWarning, fit
from .joint import JointProcess
from .kernel_ridge import ridge, ridge_path
from .kernels import Covariance
from .likelihood import GaussianNoise
from .models import ExactModel
from .observations import Observations
from .prediction import Prediction
from .process import GaussianProcess
from .storage import load

__all__ = [
    "ConvergenceWarning",
    "Covariance",
    "ExactModel",
    "GaussianNoise",
    "GaussianProcess",
    "JointProcess",
    "Observations",
    "Prediction",
    "dilation",
    "fit",
    "kernels",
    "load",
    "quantum",
    "ridge",
    "ridge_path",
    "solvers",
    "stats",
    "testing",
]
